"""The live view of `gpuboost status --watch`: a line for each host and job, as far as they fit the screen.

It outlasts a scheduler that freezes or restarts, and ends with Ctrl-C.
"""

import gzip
import json
import logging
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from queue import Empty, Queue
from statistics import fmean

import click
from distributed import Client
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from gpuboost.cli.options import open_client
from gpuboost.cli.tables import HELD, PENDING, RUNNING, Columns, Row, as_text, cell_of, open_console, table_of
from gpuboost.cluster.client.admin import ask_scheduler
from scheduler_plugins.validation import printable

_COLUMNS_TO_DROP = ("Priority", "Ends by", "State", "Team", "Metric", "Id")
_MAX_STALLS = 3
_MAX_CELL_WIDTH, _GAP = 32, 2
_LINES_BESIDE_ROWS = 3  # Of a table: a gap, its title and its headings.


_ANSWER_SECONDS = 5.0

Ask = Callable[[Client], Row]
Answer = Row | str  # Or why there is none.


def watch_status(scheduler: str | None, interval: float, as_json: bool) -> None:
    """Show the status every `interval` seconds: redrawn on a terminal, and appended elsewhere."""
    logging.disable(logging.ERROR)  # Dask's account of a lost connection would scroll ours away.
    console = open_console()
    answers = _answers(scheduler, _status if as_json else _snapshot, interval)
    with suppress(KeyboardInterrupt):
        if as_json:
            _append(answers, lambda status: console.out(json.dumps(status), highlight=False))
        elif console.is_terminal and not console.is_dumb_terminal:
            _redraw(answers, console)
        else:
            _append(answers, lambda snapshot: console.print(render_snapshot(snapshot)))


def _append(answers: Iterator[Answer], show: Callable[[Row], None]) -> None:
    answered_at, told = time.time(), set[str]()
    for answer in answers:
        if not isinstance(answer, str):
            show(answer)
            answered_at, told = time.time(), set()
        elif answer not in told:
            told.add(answer)
            click.echo(f"Warning: {_no_status_message(answered_at, answer)}", err=True)


def _redraw(answers: Iterator[Answer], console: Console) -> None:
    latest = next(answers)  # Before the screen is taken, so that a failure to connect can be read.
    assert not isinstance(latest, str)
    with Live(
        render_snapshot(latest, console.size), console=console, screen=True, auto_refresh=False
    ) as live:
        live.refresh()
        for answer in answers:
            banner: list[Text] = []
            if isinstance(answer, str):
                banner += Text(_no_status_message(latest["time"], answer), style="bold red").wrap(
                    console, console.width
                )
            else:
                latest = answer
            screen = console.width, console.height - len(banner)
            live.update(Group(*banner, render_snapshot(latest, screen)), refresh=True)


def _no_status_message(since: float, cause: str) -> str:
    when = time.strftime("%X", time.localtime(since))
    return f"No status from the scheduler since {when}; trying again. {printable(cause)}"


def _answers(scheduler: str | None, ask: Ask, interval: float) -> Iterator[Answer]:
    """Yield the scheduler's answers, or why there is none. Only a failure to get the first is an error."""
    client = open_client(scheduler)
    address = client.scheduler.address
    yield ask(client)
    inbox: Queue[Answer] = Queue(maxsize=1)
    # In a thread, since a frozen scheduler leaves a question open for ever.
    threading.Thread(target=_keep_asking, args=(client, address, ask, interval, inbox), daemon=True).start()
    while True:
        try:
            yield inbox.get(timeout=interval + _ANSWER_SECONDS)
        except Empty:
            yield "It is busy, frozen or out of reach."


def _keep_asking(client: Client, address: str, ask: Ask, interval: float, inbox: Queue[Answer]) -> None:
    while True:
        time.sleep(interval)
        try:
            if client.status == "closed":  # Until then it tries to reconnect by itself.
                client = Client(address, timeout=_ANSWER_SECONDS)
            inbox.put(ask(client))
        except Exception as error:
            # A client that is reconnecting says to connect a new one, which is not for our user to do.
            inbox.put(str(error) if client.status == "running" else "The connection is lost.")


def _status(client: Client) -> Row:
    return ask_scheduler(client, "status")[0]


def _snapshot(client: Client) -> Row:
    """Fetch the dashboard's snapshot. Unlike `status`, it costs the scheduler little however long the queue
    is.
    """
    return json.loads(gzip.decompress(ask_scheduler(client, "snapshot")[0]["gzipped_json"]))


def render_snapshot(snapshot: Row, screen: tuple[int, int] | None = None) -> Group:
    """Render a snapshot to fit `screen`, which is a width and a height. Without one, nothing is cut."""
    hosts, running = _hosts(snapshot), sorted(snapshot["running"], key=lambda row: -row["n_gpus"])
    top = [
        _summary(snapshot),
        *(Text.assemble(as_text(each), style="yellow") for each in snapshot["problems"]),
        *(Text.assemble(as_text(each), style="yellow") for each in _stalls(running)),
    ]
    tables = [
        ("Hosts", hosts, len(hosts), _HOSTS),
        ("Running", running, len(running), RUNNING),
        ("Waiting", snapshot["pending"], snapshot["n_waiting"], PENDING),
    ]
    if snapshot["held"]:
        tables.append(("Held", snapshot["held"], snapshot["job_counts"]["held"], HELD))
    counts = [len(rows) for _, rows, _, _ in tables]
    if screen:
        counts = _divide_lines(screen[1] - len(top) - _LINES_BESIDE_ROWS * len(tables), counts)
    parts: list[RenderableType] = [*top]
    for (title, rows, total, columns), count in zip(tables, counts, strict=True):
        title += f" ({count:,} of {total:,})" if count < total else ""
        shown = rows[:count]
        parts += [
            Text(),
            _fit_table(title, shown, columns, screen[0]) if screen else table_of(title, shown, columns),
        ]
    return Group(*parts, *([] if screen else [Text()]))


def _summary(snapshot: Row) -> Text:
    states = _format_counts(Counter(gpu["state"] for gpu in snapshot["gpus"]))
    when = time.strftime("%Y-%m-%d %X", time.localtime(snapshot["time"]))
    jobs = f"{len(snapshot['running']):,} running, {snapshot['n_waiting']:,} waiting"
    return Text(f"{when}  GPUs: {states or 'none'}.  Jobs: {jobs}.", style="bold")


def _stalls(running: Sequence[Row]) -> list[str]:
    """Return a full line for each of the first stalled jobs, since a cell of the table would cut it short."""
    stalled = [job for job in running if job["reason"]]
    return [
        f"{job['name'] or job['id']} makes no progress: {job['reason']}." for job in stalled[:_MAX_STALLS]
    ]


def _hosts(snapshot: Row) -> list[Row]:
    users = {job["id"]: job["user"] for job in snapshot["running"]}
    hosts: defaultdict[str, list[Row]] = defaultdict(list)
    for gpu in snapshot["gpus"]:
        hosts[gpu["host"]].append(gpu)
    return [{"host": host, "gpus": gpus, "users": users} for host, gpus in hosts.items()]


def _divide_lines(lines: int, wanted: Sequence[int]) -> list[int]:
    """Divide the lines equally among the tables, and give what one does not need to the others."""
    given = [0] * len(wanted)
    for place, index in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        given[index] = min(wanted[index], max(1, lines // (len(wanted) - place)))
        lines -= given[index]
    return given


def _fit_table(title: str, rows: Sequence[Row], columns: Columns, width: int) -> RenderableType:
    """Fit a table to one line a row. Long names are cut, lesser columns go, and the last takes the rest."""
    widths = {
        heading: min(_MAX_CELL_WIDTH, max(len(heading), 0, *(cell_of(row, how).cell_len for row in rows)))
        for heading, how in columns.items()
    }
    for heading in _COLUMNS_TO_DROP:
        if sum(widths.values()) + _GAP * (len(widths) - 1) > width:
            widths.pop(heading, None)
    table = table_of(title, rows, {heading: columns[heading] for heading in widths})
    if isinstance(table, Table):
        *firsts, _ = widths.values()
        rest = max(1, width - sum(firsts) - _GAP * len(firsts))
        for column, max_width in zip(table.columns, [*firsts, rest], strict=True):
            column.no_wrap, column.overflow, column.max_width = True, "ellipsis", max_width
    return table


def _format_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,g} {name}" for name, count in counts.most_common())


def _busy(host: Row) -> str | None:
    loads = [gpu["utilisation"] for gpu in host["gpus"] if gpu["utilisation"] is not None]
    return f"{fmean(loads):.0%}" if loads else None


def _owners(host: Row) -> str | None:
    held: Counter[str] = Counter()
    for gpu in host["gpus"]:
        for id, fraction in gpu["shares"].items():
            held[host["users"][id]] += fraction
    return ", ".join(f"{user} {count:g}" for user, count in held.most_common()) or None


_HOSTS: Columns = {
    "Host": "host",
    "GPUs": lambda host: _format_counts(Counter(gpu["state"] for gpu in host["gpus"])),
    "Busy": _busy,
    "Held by": _owners,
}
