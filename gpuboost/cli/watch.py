"""`gpuboost status --watch`. It outlasts a scheduler that freezes or restarts, and ends with Ctrl-C."""

import gzip
import json
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Empty, Queue

import click
from distributed import Client
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from gpuboost.cli.glance import glance
from gpuboost.cli.shared import open_client
from gpuboost.cli.tables import Row, open_console
from gpuboost.cluster.operating import ask_scheduler
from scheduler_plugins.validation import printable

_PATIENCE_SECONDS = 5.0

Ask = Callable[[Client], Row]
Answer = Row | str  # Or why there is none.


def watch_status(scheduler: str | None, interval: float, as_json: bool) -> None:
    logging.disable(logging.ERROR)  # Dask's account of a lost connection would scroll ours away.
    console = open_console()
    answers = _answers(scheduler, _status if as_json else _snapshot, interval)
    with suppress(KeyboardInterrupt):
        if as_json:
            _append(answers, lambda status: console.out(json.dumps(status), highlight=False))
        elif console.is_terminal and not console.is_dumb_terminal:
            _redraw(answers, console)
        else:
            _append(answers, lambda snapshot: console.print(glance(snapshot)))


def _append(answers: Iterator[Answer], show: Callable[[Row], None]) -> None:
    answered_at, told = time.time(), set[str]()
    for answer in answers:
        if not isinstance(answer, str):
            show(answer)
            answered_at, told = time.time(), set()
        elif answer not in told:
            told.add(answer)
            click.echo(f"Warning: {_silence(answered_at, answer)}", err=True)


def _redraw(answers: Iterator[Answer], console: Console) -> None:
    latest = next(answers)  # Before the screen is taken, so that a failure to connect can be read.
    assert not isinstance(latest, str)
    with Live(glance(latest, console.size), console=console, screen=True, auto_refresh=False) as live:
        live.refresh()
        for answer in answers:
            notice: list[Text] = []
            if isinstance(answer, str):
                notice += Text(_silence(latest["time"], answer), style="bold red").wrap(
                    console, console.width
                )
            else:
                latest = answer
            screen = console.width, console.height - len(notice)
            live.update(Group(*notice, glance(latest, screen)), refresh=True)


def _silence(since: float, cause: str) -> str:
    when = time.strftime("%X", time.localtime(since))
    return f"No status from the scheduler since {when}; trying again. {printable(cause)}"


def _answers(scheduler: str | None, ask: Ask, interval: float) -> Iterator[Answer]:
    """Only a failure to get the first is an error."""
    client = open_client(scheduler)
    address = client.scheduler.address
    yield ask(client)
    inbox: Queue[Answer] = Queue(maxsize=1)
    # In a thread, since a frozen scheduler leaves a question open for ever.
    threading.Thread(target=_keep_asking, args=(client, address, ask, interval, inbox), daemon=True).start()
    while True:
        try:
            yield inbox.get(timeout=interval + _PATIENCE_SECONDS)
        except Empty:
            yield "It is busy, frozen or out of reach."


def _keep_asking(client: Client, address: str, ask: Ask, interval: float, inbox: Queue[Answer]) -> None:
    while True:
        time.sleep(interval)
        try:
            if client.status == "closed":  # Until then it tries to reconnect by itself.
                client = Client(address, timeout=_PATIENCE_SECONDS)
            inbox.put(ask(client))
        except Exception as error:
            # A client that is reconnecting says to connect a new one, which is not for our user to do.
            inbox.put(str(error) if client.status == "running" else "The connection is lost.")


def _status(client: Client) -> Row:
    return ask_scheduler(client, "status")[0]


def _snapshot(client: Client) -> Row:
    """Unlike `status`, it costs the scheduler little however long the queue is."""
    return json.loads(gzip.decompress(ask_scheduler(client, "snapshot")[0]["gzipped_json"]))
