"""The dashboard page, and the JSON snapshot of the cluster that it shows. Times are seconds since 1970.

The page is drawn in the browser, so it needs no bokeh and costs the scheduler little. Dask's HTTP port asks
for no certificate, so every route here only reads.
"""

import gzip
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import distributed.http
import jinja2
from distributed import Scheduler
from tornado import web

from scheduler_plugins.admin.reports import cluster_status, gpu_units, jobs_report
from scheduler_plugins.controller import Controller
from scheduler_plugins.dask_internals import dashboard_prefix, join_navigation
from scheduler_plugins.jobs.commands import JobCommands
from scheduler_plugins.monitoring.events import EventLog, TimelineEntry
from scheduler_plugins.monitoring.team_stats import team_statuses
from scheduler_plugins.policy import WHOLE_GPU, Worker
from scheduler_plugins.protocol import Message

MAX_WAITING = 200
_MAX_HELD = 50
_MAX_TEAMS = 50
_MAX_EVENTS = 10  # Of each job's history.
# Anybody who reaches the HTTP port can read these, so a job's new fields are left out by default.
_PUBLIC_FIELDS = (
    "id",
    "name",
    "user",
    "team",
    "what",  # The name of a function or a program, without its arguments.
    "state",
    "reason",
    "n_gpus",
    "n_workers",
    "priority",
    "submitted",
    "restarts",
)
_FRESH_SECONDS = 0.9  # The page asks once a second.
# However many watch, and however large the cluster, they get this part of the scheduler's time.
_MAX_LOAD = 0.02

PAGE = "reservations"

_HERE = Path(__file__).parent
# Dask's navigation has a script of its own, inline.
_POLICY = "default-src 'self' 'unsafe-inline'; base-uri 'none'; form-action 'none'"


class SnapshotCache:
    """A snapshot of the cluster of bounded size, which all viewers share and which is renewed when stale."""

    def __init__(
        self,
        controller: Controller,
        jobs: JobCommands,
        event_log: EventLog,
        problems: Callable[[], list[str]],
    ) -> None:
        self._controller, self._event_log, self._problems = controller, event_log, problems
        self._jobs = jobs
        self._latest, self._stale_at = b"", 0.0

    def latest(self) -> bytes:
        """Return a recent snapshot, as gzipped JSON."""
        if (now := self._controller.now()) >= self._stale_at:
            start = time.thread_time()
            text = json.dumps(self._take(now), separators=(",", ":"), allow_nan=False)
            self._latest = gzip.compress(text.encode(), compresslevel=1)
            self._stale_at = now + max(_FRESH_SECONDS, (time.thread_time() - start) / _MAX_LOAD)
        return self._latest

    def _take(self, now: float) -> dict[str, Any]:
        cluster, to_calendar = self._controller.cluster, time.time() - now
        teams = sorted(team_statuses(cluster, now), key=lambda team: (-team.share, -team.recent_use))
        submitted = jobs_report(self._jobs)
        return {
            "time": now + to_calendar,
            "problems": self._problems(),
            **cluster_status(self._controller, MAX_WAITING),
            "jobs": [_public(job) for job in submitted["jobs"]],
            # Apart, since a long queue would crowd them out of "jobs".
            "held": [_public(job) for job in self._jobs.list_held_jobs(_MAX_HELD)],
            "job_counts": submitted["job_counts"],
            "n_waiting": len(cluster.queue.pending),
            "waiting_gpus": sum(team.waiting_gpus for team in teams),
            "longest_wait": max((team.longest_wait for team in teams), default=0),
            "teams": [vars(team) for team in sorted(teams[:_MAX_TEAMS], key=lambda team: team.team)],
            "n_teams": len(teams),
            "half_life": cluster.settings.half_life,
            "timeline": self._timeline(to_calendar),
        }

    def _timeline(self, to_calendar: float) -> dict[str, Any]:
        """Describe the timeline.

        Its lanes are the GPUs in the order of `gpus`, then CPU workers and former GPUs.
        """
        event_log = self._event_log
        lanes = {unit: index for index, unit in enumerate(gpu_units(self._controller))}
        other_lanes = []

        def lane_of(worker: Worker) -> int:
            if worker.unit not in lanes:
                lanes[worker.unit] = len(lanes)
                other_lanes.append({"host": worker.host, "is_gpu": worker.gpu is not None})
            return lanes[worker.unit]

        def describe(item: TimelineEntry) -> dict[str, Any]:
            request = item.request
            return {
                "id": request.id,
                "name": request.name,
                "user": request.user,
                "team": request.team,
                "share": request.fraction / WHOLE_GPU,
                "lanes": [lane_of(worker) for worker in item.ranks],
                "start": round(item.start + to_calendar, 2),
                "end": item.end and round(item.end + to_calendar, 2),
                "outcome": item.outcome,
                "was_preempted": item.was_preempted,
                "was_resized": item.was_resized,
            }

        spans = [describe(item) for item in (*event_log.past, *event_log.present.values())]
        return {"spans": spans, "other_lanes": other_lanes, "since": event_log.complete_since + to_calendar}


def _public(job: Message) -> Message:
    """Return what the page shows of a submitted job."""
    return {
        **{name: job[name] for name in _PUBLIC_FIELDS},
        "history": job["history"][-_MAX_EVENTS:],
    }


def serve_page(scheduler: Scheduler, snapshots: SnapshotCache) -> None:
    """Add the page's routes to the scheduler's dashboard, if it has one."""
    if (prefix := dashboard_prefix(scheduler)) is None:
        return
    folders = [_HERE, Path(distributed.http.__file__).parent / "templates"]
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(folders), autoescape=True)
    template = templates.get_template("page.html")
    routes = [
        (f"{prefix}{PAGE}", _Page, {"html": template.render(join_navigation(scheduler, PAGE))}),
        (f"{prefix}{PAGE}/", web.RedirectHandler, {"url": f"../{PAGE}"}),
        (rf"{prefix}{PAGE}/snapshot\.json", _Snapshot, {"snapshots": snapshots}),
        (rf"{prefix}{PAGE}/(\w+\.(?:js|css))", _Static, {"path": _HERE / "static"}),
    ]
    scheduler.http_application.add_handlers(".*", routes)


class _ReadOnlyHandler(web.RequestHandler):
    """The base of the page's handlers, which sets their security headers."""

    def set_default_headers(self) -> None:
        self.set_header("Cache-Control", "no-cache")
        self.set_header("Content-Security-Policy", _POLICY)
        self.set_header("X-Content-Type-Options", "nosniff")


class _Page(_ReadOnlyHandler):
    """Serves the page's HTML."""

    def initialize(self, html: str) -> None:
        self._html = html

    def get(self) -> None:
        self.write(self._html)


class _Snapshot(_ReadOnlyHandler):
    """Serves the snapshot as JSON."""

    def initialize(self, snapshots: SnapshotCache) -> None:
        self._snapshots = snapshots

    def get(self) -> None:
        self.set_header("Content-Type", "application/json")
        self.set_header("Vary", "Accept-Encoding")
        if "gzip" in self.request.headers.get("Accept-Encoding", ""):
            self.set_header("Content-Encoding", "gzip")
            self.write(self._snapshots.latest())
        else:
            self.write(gzip.decompress(self._snapshots.latest()))


class _Static(_ReadOnlyHandler, web.StaticFileHandler):
    """Serves the page's scripts and style sheet."""

    def get_content_type(self) -> str:
        # A browser runs a module only under the right type, which a system's own table may lack.
        return f"text/{'css' if self.path.endswith('.css') else 'javascript'}; charset=utf-8"
