"""Rendering of the scheduler's answers, and of leaderboards, as tables for a terminal."""

from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpuboost.cluster import format_clock_time
from scheduler_plugins.protocol import job_of
from scheduler_plugins.validation import printable

_MAX_OTHER_JOBS = _MAX_EVENTS = 10

Row = Mapping[str, Any]
Columns = Mapping[str, str | Callable[[Row], object]]  # A field's name, or how to work the cell out.


def print_status(status: Row) -> None:
    """Print the answer of `status`."""
    _print_table("GPUs", status["gpus"], _GPUS)
    by_id = {job["id"]: job["restarts"] for job in status["jobs"]}
    restarts: Columns = {"Restarts": lambda row: by_id.get(job_of(row["id"]))} if by_id else {}
    _print_table("Running", status["running"], {**RUNNING, **restarts})
    _print_table("Waiting", status["pending"], PENDING)
    if not status["jobs"]:
        return
    _print_table("Other submitted jobs", other_jobs(status)[:_MAX_OTHER_JOBS], JOBS)
    events = [{**job, **event} for job in status["jobs"] for event in job["history"]]
    _print_table("Latest events", sorted(events, key=lambda row: row["time"])[-_MAX_EVENTS:], _EVENTS)
    counts = ", ".join(f"{count:,} {state}" for state, count in status["job_counts"].items() if count)
    print(f"Submitted jobs: {counts}. `gpuboost jobs` lists them.")


def other_jobs(status: Row) -> list[Row]:
    """Return the submitted jobs that are in neither the table of reservations nor that of the queue."""
    listed = {job_of(row["id"]) for row in (*status["running"], *status["pending"])}
    return [job for job in status["jobs"] if job["id"] not in listed]


def print_jobs(answer: Row) -> None:
    """Print the answer of `jobs`."""
    _print_table("Jobs", answer["jobs"], JOBS)


def print_usage(usage: Row) -> None:
    """Print the answer of `usage`."""
    _print_table("Teams", usage["teams"], _TEAMS)
    _print_table("Users", usage["users"], _USERS)
    used = f"{usage['gpu_hours']:,.2f} of {usage['available_gpu_hours']:,.2f} GPU-hours"
    print(f"{used} were reserved ({usage['utilisation']:.0%}).")


def print_leaderboard(rows: Iterable[Row], metric: str) -> None:
    """Print the rows of a tuned model's leaderboard."""
    columns: Columns = {
        "Name": "name",
        metric: lambda row: f"{row[metric]:.5g}",
        "Weight": lambda row: f"{row['weight']:.0%}",
        "Rounds": lambda row: f"{row['rounds']:,}",
        "Seconds": lambda row: f"{row['seconds']:,.1f}",
        "Parameters": _parameters,
    }
    _print_table("Leaderboard, scored out of fold", rows, columns)


def open_console() -> Console:
    """Return a console that does not wrap lines unless it is a terminal."""
    console = Console()
    if not console.is_terminal:
        console.width = 10_000  # One row a line, for grep.
    return console


def table_of(title: str, rows: Iterable[Row], columns: Columns) -> Table | Text:
    """Return a table of the rows, or a line that says that there are none."""
    table = Table(title=title, title_justify="left", title_style="bold", box=None, pad_edge=False)
    for heading in columns:
        table.add_column(as_text(heading), overflow="fold")
    for row in rows:
        table.add_row(*(cell_of(row, how) for how in columns.values()))
    return table if table.rows else Text(f"{title}: none")


def _print_table(title: str, rows: Iterable[Row], columns: Columns) -> None:
    console = open_console()
    console.print(table_of(title, rows, columns))
    console.print()


def cell_of(row: Row, how: str | Callable[[Row], object]) -> Text:
    """Return a row's cell in a column, which is given by a field's name or by a function of the row."""
    return as_text(row[how] if isinstance(how, str) else how(row))


def as_text(value: object) -> Text:
    """Wrap a value in `Text`, so that a name is never read as markup or as a terminal's escape code."""
    return Text("-" if value is None else printable(str(value)))


def _steps(row: Row) -> str | None:
    if not (progress := row["progress"]):
        return row["reason"]
    steps = (
        f"{progress['done']}/{progress['total']} {progress['unit']}"
        if progress["done"]
        else progress["phase"]
    )
    return ": ".join(filter(None, [steps, row["reason"]]))


def _activity(row: Row) -> str | None:
    if row["idle_seconds"] is None:
        return _steps(row)
    warned = row["reclaimable_from"] and f"reclaimable from {_clock(row['reclaimable_from'])}"
    return ", ".join(filter(None, [f"idle for {_duration(row['idle_seconds'])}", warned, row["reason"]]))


def _last_metric(row: Row) -> str | None:
    for name, value in reversed(row["progress"]["metrics"].items() if row["progress"] else ()):
        return f"{name} {'-' if value is None else format(value, '.5g')}"
    return None


def _parameters(row: Row) -> str | None:
    shown = {
        name: f"{value:g}" if isinstance(value, float) else value for name, value in row["params"].items()
    }
    return " ".join(f"{name}={value}" for name, value in shown.items()) or None


def _memory(row: Row) -> str | None:
    if row["memory"] is None or row["memory_used"] is None:
        return None
    return f"{row['memory_used'] / 2**30:.0f}/{row['memory'] / 2**30:.0f} GiB"


def _size(row: Row) -> str:
    counts = {"GPU": row["n_gpus"], "CPU": row["n_workers"]}
    return " + ".join(f"{count} {kind}" for kind, count in counts.items() if count)


def _size_and_range(row: Row) -> str:
    if not row["elastic"]:
        return _size(row)
    coming = f", going to {row['resizing_to']}" if row.get("resizing_to") else ""
    resizes = f", resized {row['resizes']}x" if row.get("resizes") else ""
    return f"{_size(row)} (elastic {row['elastic'][0]}-{row['elastic'][1]}{resizes}{coming})"


def _priority(row: Row) -> str:
    return f"{row['priority']}, preemptible" if row["preemptible"] else str(row["priority"])


def _duration(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))


def _clock(when: float | None) -> str | None:
    return None if when is None else format_clock_time(when)


_GPUS: Columns = {
    "Host": "host",
    "GPU": "uuid",
    "Model": "model",
    "Workers": lambda row: " ".join(row["workers"]),
    "State": lambda row: ": ".join(filter(None, [row["state"], row["reason"]])),
    "Busy": lambda row: None if row["utilisation"] is None else f"{row['utilisation']:.0%}",
    "Memory": _memory,
    "Held by": lambda row: " ".join(row["shares"]) or None,
}
_REQUEST: Columns = {
    "Id": "id",
    "Name": "name",
    "User": "user",
    "Team": "team",
    "Size": _size_and_range,
    "Priority": _priority,
}
RUNNING: Columns = {
    **_REQUEST,
    "State": "state",
    "For": lambda row: _duration(row["seconds"]),
    "Ends by": lambda row: _clock(row["deadline"]),
    "Progress": _activity,
    "Metric": _last_metric,
}
PENDING: Columns = {
    **_REQUEST,
    "For": lambda row: _duration(row["seconds"]),
    "Expected": lambda row: _clock(row["expected_start"]),
    "Reason": "reason",
}
HELD: Columns = {
    **_REQUEST,
    "Size": _size,
    "Priority": "priority",
    "Submitted": lambda row: _clock(row["submitted"]),
    "Reason": "reason",
}
JOBS: Columns = {
    "Id": "id",
    "Name": "name",
    "User": "user",
    "What": "what",
    "Size": _size,
    "State": "state",
    "Submitted": lambda row: _clock(row["submitted"]),
    "Ended": lambda row: _clock(row["ended"]),
    "Restarts": "restarts",
    "Detail": _steps,
}
_EVENTS: Columns = {
    "Time": lambda row: _clock(row["time"]),
    "Job": lambda row: row["name"] or row["id"],
    "User": "user",
    "Event": "event",
}
_USAGE: Columns = {
    "GPUs now": "gpus",
    "GPU-hours": lambda row: f"{row['gpu_hours']:,.2f}",
    "Utilisation": lambda row: f"{row['utilisation']:.0%}",
    "Grants": "grants",
    "Mean wait": lambda row: _duration(row["mean_waiting_seconds"]),
    "Preempted": "preemptions",
}
_TEAMS: Columns = {
    "Team": "team",
    "Share": lambda row: f"{row['share']:.0%}",
    "Quota": "quota",
    "Limit": "limit",
    **_USAGE,
}
_USERS: Columns = {"User": "user", "Team": "team", **_USAGE}
