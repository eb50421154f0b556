"""Resizing a reservation in place: what its client asks for and is told, and when its run must stop."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from scheduler_plugins.multiplexing import MultiplexedStream
from scheduler_plugins.policy import Paused, Resize, ResizeNotice, SizeWish, Trimmed, Vacated, Wished
from scheduler_plugins.protocol import Message, Op, message
from scheduler_plugins.validation import amount, texts

if TYPE_CHECKING:
    from scheduler_plugins.controller import Controller
    from scheduler_plugins.reservations.lease import LeaseState


class Resizer:
    """Carries one reservation's resizes out between the policy, its client and its runs."""

    def __init__(self, lease: "LeaseState", controller: "Controller") -> None:
        self.generation = 0  # How often its workers have changed. A run is for the workers of one generation.
        self.notice: ResizeNotice | None = None  # Of the resize that is pending.
        self._lease, self._controller = lease, controller
        self._news: asyncio.Queue[Message] = asyncio.Queue()
        self._is_announced = False

    def announce(self) -> Message:
        """Return the GRANTED message, to be sent at once. Only changes from now on are news to the client."""
        self._is_announced = True
        if self.notice:
            self._post_notice(self.notice)
        return self._lease.describe_grant(Op.GRANTED)

    async def serve(self, client: MultiplexedStream) -> Message:
        """Exchange messages about resizes with the client, and return its first message of another kind."""
        telling = asyncio.create_task(self._tell(client))
        try:
            while (received := await client.read())["op"] in (Op.WISH, Op.PAUSED, Op.TRIM):
                self._on_message(received)
            return received
        finally:
            telling.cancel()

    def notify(self, notice: ResizeNotice) -> None:
        self.notice = notice if notice.joining or notice.leaving else None
        self._post_notice(notice)
        self.check()

    def check(self) -> None:
        """Ask a run to stop for the pending resize. Give recalled workers back at once if no work is lost."""
        runs = self._lease.runs
        if self.notice is None:
            return
        if self.notice.leaving and not runs.has_work_to_lose:
            self._controller.dispatch(Paused(self._lease.id))
        else:
            runs.stop_for_resize()

    def resize(self, decision: Resize) -> None:
        """Move the reservation to its new workers, and abort any run on the earlier ones."""
        lease = self._lease
        if lease.ended.done():  # By an earlier decision of the same cycle. It clears the workers that it had.
            joined = [worker.address for worker in decision.ranks if worker not in lease.ranks]
            self._controller.dispatch(Vacated(lease.id, joined))
            return
        self.generation, self.notice = self.generation + 1, None
        lease.runs.stop("it was resized")
        lease.move_to(decision.ranks)
        if decision.is_trim and not lease.request.elastic:  # A renewal must not take the workers again.
            lease.request = replace(lease.request, extra=len(decision.ranks) - lease.request.count)
            keyword = "n_gpus" if decision.ranks[0].gpu else "n_workers"
            lease.on_amended({keyword: [lease.request.count, len(decision.ranks)]})
        self._post(lease.describe_grant(Op.RESIZED) | {"is_trim": decision.is_trim})

    def _post_notice(self, notice: ResizeNotice) -> None:
        self._post(message(Op.RESIZE_NOTICE, joining=notice.joining, leaving=notice.leaving))

    def _post(self, news: Message) -> None:
        if self._is_announced:
            self._news.put_nowait(news)

    async def _tell(self, client: MultiplexedStream) -> None:
        while True:
            news = await self._news.get()
            if news["op"] == Op.RESIZED:
                await self._lease.wait_for_evictions()
            client.send(news)

    def _on_message(self, received: Mapping[str, Any]) -> None:
        id, dispatch = self._lease.id, self._controller.dispatch
        if received["op"] == Op.WISH:
            workers, seconds = (amount(name, received[name], 0) for name in ("workers", "resize_seconds"))
            dispatch(Wished(id, SizeWish(int(workers), bool(received["across_hosts"]), seconds)))
        elif received["op"] == Op.TRIM:
            dispatch(Trimmed(id, texts("keep", received["keep"])))
        elif received["generation"] == self.generation:  # Otherwise it has crossed the resize on its way.
            dispatch(Paused(id))
