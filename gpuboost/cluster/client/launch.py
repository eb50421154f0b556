"""The client's side of the RUN exchange: one call of a function on every rank."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from gpuboost.cluster.client.connection import RunChannel
from gpuboost.cluster.client.grant import GrantedWorkers
from gpuboost.cluster.serialize import Payload, pack, unpack, unpack_error
from gpuboost.errors import GPUBoostError, ReservationError
from scheduler_plugins import protocol
from scheduler_plugins.protocol import Message, Op, message


@dataclass(frozen=True)
class RunResult:
    """What the ranks of a run returned."""

    results: list[Any]  # In rank order.
    stopped_for_resize: bool  # Whether they were asked to return early for one.


def launch(
    grant: GrantedWorkers,
    jobs: Sequence[Payload],
    on_message: Callable[[Any], object] | None = None,
    supply: Callable[[Any], Any] | None = None,
    *,
    stops_for_resize: bool = False,
) -> RunResult:
    """Call each job on its rank.

    `on_message` gets what the ranks send, and asks them to stop by returning `True`. `supply` answers their
    requests for values. Both run in the calling thread.
    """
    channel, clean = RunChannel(grant.client, grant.run_slots), False
    try:
        run = {"generation": grant.generation, "resumes": grant.resumes, "stops_for_resize": stops_for_resize}
        grant.wait_on(channel.open(protocol.RUN, reservation=grant.id, **run, jobs={"payloads": list(jobs)}))
        while (received := grant.wait_on(channel.read()))["op"] in (Op.MESSAGE, Op.WANT):
            if received["op"] == Op.WANT and supply:
                reply = message(Op.GIVE, rank=received["rank"], payload=pack(supply(received["item"])))
                grant.wait_on(channel.write(reply))
            elif on_message and on_message(unpack(received["payload"])) is True:
                grant.wait_on(channel.write(message(Op.FINISH_EARLY)))
        if received["op"] == Op.LOST:
            raise grant.wait_on(grant.ended())
        with suppress(ReservationError):  # The outcome stands, whatever has become of the workers since.
            grant.wait_on(channel.write(message(Op.STOP)))
            clean = True
    finally:
        channel.close(clean=clean)
    return _results(received, grant)


def _results(outcome: Message, grant: GrantedWorkers) -> RunResult:
    if outcome["op"] == Op.DONE:
        return RunResult([unpack(payload) for payload in outcome["results"]], outcome["stopped_for_resize"])
    if outcome["op"] == Op.FAILED:
        raise GPUBoostError(f"The run on reservation {grant.id} failed: {outcome['reason']}.")
    error = unpack_error(outcome["payload"], outcome["text"])
    error.add_note(f"Raised on rank {outcome['rank']}, worker {grant.workers[outcome['rank']]}.")
    raise error
