"""Watches whether a running job has the right number of workers.

An elastic job tells the scheduler what size would pay. Any other says so, once, if fewer would be faster.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from gpuboost.cluster import Reservation, SizeWish, elastic_range_of, holds_gpus, wishing
from gpuboost.cluster.client.request import build_request
from gpuboost.cluster.client.survey import client_of, survey_cluster
from gpuboost.data.diagnostics import warn
from gpuboost.engine.cost_model import CostModel, Workload
from gpuboost.engine.job_size import RanksReady
from gpuboost.engine.learner import Learner
from gpuboost.errors import ReservationError
from gpuboost.training.costs import JobCost, Links, device_speed, likely_rounds_left, spans_hosts
from gpuboost.training.inputs import Inputs

# Fewer workers count as faster only if they beat the model's error, and save time that a user would notice.
_SLOWER, _NOTICED_SECONDS = 1.25, 20.0
_TIMED_SECONDS = 2.0  # Rounds are timed for this long before their time counts.
_SECONDS_BETWEEN_DECISIONS = 0.25
_MAX_GROWTH = 64  # Workers in one step.
# A resumed job first predicts with the trees that it has, which takes about this share of their training.
_REPLAY_SHARE = 0.1
_MANY_ROWS = 1 << 20


class SizeWatch:
    """Times one job's attempts, and compares its size with others by the cost model."""

    def __init__(self, learner: Learner, inputs: Inputs, device: str, is_size_given: bool) -> None:
        self.wish: SizeWish | None = None
        self._learner, self._inputs, self._device, self._may_warn = learner, inputs, device, is_size_given
        self._round_times: dict[int, float] = {}
        self._ceiling: int | None = None  # Sizes above it have proved too slow.
        self._links: Links | None = None
        self._ready: RanksReady | None = None
        self._per_host = 0
        self._began = self._decide_at = 0.0
        self._first_batch: tuple[float, int] | None = None  # When it came, and the rounds by then.

    @contextmanager
    def watching(self, reservation: Reservation | None) -> Iterator[bool]:
        """Watch the attempt in this block, and yield whether there is reason to. It may time the link."""
        try:
            if reservation is None or not self._begin(reservation):
                yield False
                return
            with wishing(reservation, lambda: self.wish):
                yield True
        finally:
            self._ready = None

    def on_ready(self, ready: RanksReady) -> None:
        self._ready = ready

    def on_rounds(self, done: int) -> None:
        """Take note that the job has that many rounds by now."""
        now = time.monotonic()
        if self._ready is None or now < self._decide_at:
            return
        self._decide_at = now + _SECONDS_BETWEEN_DECISIONS
        first_at, first_done = self._first_batch = self._first_batch or (now, done)
        is_timed = now - first_at >= _TIMED_SECONDS and done > first_done
        if is_timed:
            self._round_times.pop(self._workers, None)
            self._round_times[self._workers] = (now - first_at) / (done - first_done)
        cost, left = (
            self._cost(self._ready, first_at - self._began, done),
            likely_rounds_left(self._learner, done),
        )
        fewer = self._faster_size(cost, self._ready, left) if is_timed else None
        if self._range:
            self.wish = self._wish(cost, left, fewer, self._range[1])
        elif fewer and self._may_warn:
            self._may_warn = False
            self._warn(cost, left, fewer)

    def _begin(self, reservation: Reservation) -> bool:
        self._workers, self._range = len(reservation.workers), elastic_range_of(reservation)
        self._links = self._links or Links(client_of(reservation), self._device)
        self._first_batch = None
        if not (self._range or (self._may_warn and self._could_lose_time(self._links))):
            return False
        self._across_hosts = spans_hosts(reservation)
        self.wish = SizeWish(
            self._workers, self._across_hosts, self.wish.resize_seconds if self.wish else 0.0
        )
        self._links.measure(reservation)
        self._has_gpus = holds_gpus(reservation)
        if self._range and not self._per_host:
            with suppress(ReservationError):  # A scheduler that is slow to answer must not end the job.
                anything = build_request(None, None, {})
                self._per_host = survey_cluster(client_of(reservation), anything, self._has_gpus).per_host
        self._began, self._decide_at = time.monotonic(), 0.0
        return True

    def _could_lose_time(self, links: Links) -> bool:
        """Whether even on a slow link the collectives could take long enough to mention."""
        if self._workers == 1:
            return False
        shape, params = self._inputs.shapes[0], self._learner.params
        workload = Workload.of(params, shape.rows or _MANY_ROWS, shape.features, params.num_class or 1)
        cost = CostModel(workload, device_speed(self._device, 1), links.at_worst())
        return (
            self._learner.rounds * workload.trees * cost.exchange_seconds(self._workers) >= _NOTICED_SECONDS
        )

    def _cost(self, ready: RanksReady, load_seconds: float, done: int) -> JobCost:
        assert self._links is not None
        cost = JobCost(
            ready.workload,
            device_speed(self._device, ready.threads),
            self._links.at_best(across_hosts=False),
            network=self._links.at_best(across_hosts=True),
            per_host=1 if self._across_hosts else max(self._per_host, self._workers),
            round_times=dict(self._round_times),
        )
        replay = 0 if ready.workload.forest_statistics else done * cost.round_seconds(self._workers)
        further = max(load_seconds - cost.load_seconds(self._workers), 0) + _REPLAY_SHARE * replay
        return replace(cost, further_load_seconds=further)

    def _faster_size(self, cost: JobCost, ready: RanksReady, left: int) -> int | None:
        """Return a smaller size on which the rest would take clearly less time, loading included."""
        now, least = self._workers, max(ready.fewest_ranks, self._range[0] if self._range else 1)
        if least >= now:
            return None
        size = min(range(least, now), key=lambda size: cost.job_seconds(size, left))
        # Whatever else slows the rounds must not count as a loss, unless the other size has been timed too.
        for model in (cost,) if size in self._round_times else (cost, replace(cost, round_times={})):
            staying, leaving = left * model.round_seconds(now), model.job_seconds(size, left)
            if staying < max(_SLOWER * leaving, leaving + _NOTICED_SECONDS):
                return None
        return size

    def _wish(self, cost: JobCost, left: int, fewer: int | None, most: int) -> SizeWish:
        now = self._workers
        seconds = round(cost.load_seconds(now), 0)
        if fewer:
            self._ceiling = fewer  # Or it might grow again, to a size that only looks better.
        most = min(most, self._inputs.max_ranks or most, now + _MAX_GROWTH)
        size = cost.choose_growth(left, now, min(most, self._ceiling or most))
        size = min(size, self._ceiling or size)
        pays_across = size > now and replace(cost, per_host=1).choose_growth(left, now, size) == size
        return SizeWish(size, self._across_hosts or size > cost.per_host or pays_across, seconds)

    def _warn(self, cost: JobCost, left: int, fewer: int) -> None:
        noun, argument = ("GPUs", "n_gpus") if self._has_gpus else ("CPU workers", "n_workers")
        here, there = (left * cost.round_seconds(size) for size in (self._workers, fewer))
        warn(
            f"This job is likely slower on {self._workers} {noun} than on {fewer}, as they spend much of "
            f"their time exchanging histograms. Its remaining rounds should take {here:,.0f} s, and would "
            f'take {there:,.0f} s there. Pass {argument}={fewer}, or "auto".'
        )
