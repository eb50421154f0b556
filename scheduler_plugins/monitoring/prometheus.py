"""Prometheus metrics, appended to Dask's own on `/metrics`.

Labels name teams and GPUs, never jobs or users.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

from scheduler_plugins.admin.reports import GPU_STATES, RUNNING_STATES, flagged_idleness, gpus_of
from scheduler_plugins.controller import Controller
from scheduler_plugins.dask_internals import rule_served_by
from scheduler_plugins.jobs.commands import JobCommands
from scheduler_plugins.monitoring.events import ACTIONS
from scheduler_plugins.monitoring.team_stats import WAIT_BOUNDS, EventCounters, team_statuses
from scheduler_plugins.policy import WHOLE_GPU
from scheduler_plugins.validation import printable

# Each one's type, labels and meaning, by its name after `gpuboost_`.
METRICS = {
    "gpus": ("gauge", ("state",), "GPUs in each state."),
    "gpu_held_ratio": ("gauge", ("host", "gpu", "team"), "The part of a GPU that a team holds."),
    "gpu_utilisation_ratio": ("gauge", ("host", "gpu"), "The part of the time in which a kernel ran."),
    "gpu_memory_used_bytes": ("gauge", ("host", "gpu"), "A GPU's memory in use."),
    "gpu_memory_size_bytes": ("gauge", ("host", "gpu"), "All of a GPU's memory."),
    "reservations": ("gauge", ("team", "state"), "Requests that wait, and reservations."),
    "jobs": ("gauge", ("state",), "Submitted jobs in each state, until they are deleted."),
    "team_held_gpus": ("gauge", ("team",), "GPUs that a team holds."),
    "team_idle_gpus": ("gauge", ("team",), "GPUs that its idle reservations hold."),
    "team_waiting_gpus": ("gauge", ("team",), "GPUs that its waiting requests ask for."),
    "team_quota_gpus": ("gauge", ("team",), "GPUs that it can always have."),
    "team_limit_gpus": ("gauge", ("team",), "The most GPUs that it may hold."),
    "team_share_ratio": ("gauge", ("team",), "Its part of all teams' weights."),
    "team_recent_use_ratio": ("gauge", ("team",), "Its part of all GPU time, decayed as for fair share."),
    "longest_wait_seconds": ("gauge", ("team",), "How long its oldest request has waited."),
    "reserved_gpu_seconds_total": ("counter", ("team",), "GPU time that it has reserved."),
    "events_total": ("counter", ("team", "action"), "Events in the lives of its requests."),
    "wait_seconds": ("histogram", ("team",), "Time from a request to its grant."),
    "problems": ("gauge", (), "Warnings that `gpuboost status` prints."),
}

Sample = tuple[str, tuple[str, ...], Any]  # A metric, its labels' values, and its value if it has one.


def serve_metrics(
    controller: Controller, jobs: JobCommands, counters: EventCounters, problems: Callable[[], list[str]]
) -> None:
    """Extend Dask's `/metrics` route. It avoids the global registry, where two schedulers would collide."""
    rule: Any = rule_served_by(controller.scheduler, "PrometheusHandler")
    if rule is None:  # The route is off, or prometheus-client is not installed.
        return

    class MetricsWithGpus(rule.target):
        """Dask's own handler of /metrics, with gpuboost's samples added."""

        async def get(self) -> None:
            samples = [
                *_of_gpus(controller, counters),
                *_of_teams(controller, counters),
                *_of_counters(counters),
                *(("jobs", (state,), count) for state, count in jobs.count_jobs().items()),
            ]
            # Most of the time goes into formatting, during which the event loop may go on.
            text = await asyncio.to_thread(_Scrape([*samples, ("problems", (), len(problems()))]).as_text)
            super().get()
            self.write(text)

    controller.scheduler.http_application.add_handlers(
        ".*", [(rule.matcher, MetricsWithGpus, rule.target_kwargs)]
    )


def _of_gpus(controller: Controller, counters: EventCounters) -> Iterator[Sample]:
    gpus, allocations = gpus_of(controller), controller.cluster.allocations
    states = Counter(gpu["state"] for gpu in gpus)
    yield from (("gpus", (state,), states[state]) for state in GPU_STATES)
    for gpu in gpus:
        labels = printable(gpu["host"]), gpu["uuid"] or gpu["workers"][0]
        yield "gpu_utilisation_ratio", labels, gpu["utilisation"]
        yield "gpu_memory_used_bytes", labels, gpu["memory_used"]
        yield "gpu_memory_size_bytes", labels, gpu["memory"]
        for id, share in gpu["shares"].items():
            yield "gpu_held_ratio", (*labels, counters.label(allocations[id].request.team)), share


def _of_teams(controller: Controller, counters: EventCounters) -> Iterator[Sample]:
    now, idle = controller.now(), Counter[str]()
    for id, allocation in controller.cluster.allocations.items():
        if flagged_idleness(controller.leases.get(id), now):
            idle[allocation.request.team] += allocation.occupied_gpus
    for team in team_statuses(controller.cluster, now):
        counters.of(team.team)  # So that its counters start from 0, and Prometheus sees their first rise.
        label = counters.label(team.team)
        for state in ("waiting", *RUNNING_STATES):
            yield "reservations", (label, state), team.reservations[state]
        yield "team_held_gpus", (label,), team.held_gpus
        yield "team_idle_gpus", (label,), idle[team.team] / WHOLE_GPU
        yield "team_waiting_gpus", (label,), team.waiting_gpus
        yield "team_quota_gpus", (label,), team.quota
        yield "team_limit_gpus", (label,), team.limit
        yield "team_share_ratio", (label,), team.share
        yield "team_recent_use_ratio", (label,), team.recent_use
        yield "longest_wait_seconds", (label,), team.longest_wait


def _of_counters(counters: EventCounters) -> Iterator[Sample]:
    bounds = [*(str(float(bound)) for bound in WAIT_BOUNDS), "+Inf"]
    for label, team in counters.by_label.items():
        yield "reserved_gpu_seconds_total", (label,), team.gpu_seconds
        yield from (("events_total", (label, action), team.events[action]) for action in ACTIONS)
        counts = accumulate(team.waits[index] for index in range(len(bounds)))
        yield "wait_seconds", (label,), (list(zip(bounds, counts, strict=True)), team.seconds_waited)


class _Scrape:
    """A Prometheus collector for the samples of one scrape."""

    def __init__(self, samples: list[Sample]) -> None:
        self._samples = samples

    def as_text(self) -> bytes:
        from prometheus_client import generate_latest

        return generate_latest(self)

    def collect(self) -> Iterator[Any]:
        from prometheus_client import core

        families: dict[str, Any] = {
            "gauge": core.GaugeMetricFamily,
            "counter": core.CounterMetricFamily,
            "histogram": core.HistogramMetricFamily,
        }
        merged = self._merged()
        for name, (kind, label_names, meaning) in METRICS.items():
            family = families[kind](f"gpuboost_{name}", meaning, labels=label_names)
            for labels, value in merged[name].items():
                family.add_metric(labels, *(value if kind == "histogram" else [value]))
            yield family

    def _merged(self) -> defaultdict[str, dict[tuple[str, ...], Any]]:
        """Combine samples with equal labels: teams can share a label, and a team's fractions a GPU."""
        merged: defaultdict[str, dict[tuple[str, ...], Any]] = defaultdict(dict)
        for name, labels, value in self._samples:
            if (other := merged[name].get(labels)) is not None and value is not None:
                value = max(other, value) if name == "longest_wait_seconds" else other + value
            if value is not None:
                merged[name][labels] = value
        return merged
