"""`n_gpus="auto"`: reserving the workers that a `SizeChooser` asks for.

The choice is first made from what the client knows. What only workers can tell, the rows of a Dask collection
and the speed of a link, is learned on those that are granted. Any that then turn out not to pay are given
back before the data is loaded.
"""

import math
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, Protocol

from gpuboost.cluster import (
    Reservation,
    RetryStats,
    WaitCallback,
    elastic_range_of,
    hosts_of,
    run_with_retries,
    trim,
)
from gpuboost.cluster.client.survey import least_of
from gpuboost.errors import ReservationError, ReservationTimeout
from gpuboost.training.inputs import Inputs
from gpuboost.training.sampled_shapes import ShapeSampler
from gpuboost.training.size_choice import Demand, SizeChoice, SizeChooser


class Reserve(Protocol):
    """Reserves a range of workers for the job. The keywords replace those of its request."""

    def __call__(self, count: tuple[int, int], /, **changes: Any) -> Reservation: ...


class AutoSize:
    """Holds as many workers as a job's data and speed call for, and more if loading shows the need."""

    reservation: Reservation
    sizing: str  # For the report.

    def __init__(
        self, chooser: SizeChooser, demand: Demand, inputs: Inputs, on_wait: WaitCallback | None
    ) -> None:
        self.retries, self.sampler = RetryStats(), ShapeSampler(inputs.sources)
        self._chooser, self._max_ranks, self._on_wait = chooser, inputs.max_ranks, on_wait
        self._demand, self._is_search = demand, bool(demand.fits)
        self._reserve: Reserve | None = None
        self._is_elastic = self._is_paged = False
        self._is_refused = False  # Whether the scheduler has refused as many as the data needs.
        self._held = ExitStack()

    @property
    def may_enlarge(self) -> bool:
        """Whether to ask for more workers rather than page the data."""
        if self._reserve is None or self._is_refused or self._is_paged or self._demand.workers_per_fit:
            return False
        return len(self.reservation.workers) < min(
            self._max_ranks or math.inf, len(self._chooser.survey.workers)
        )

    def acquire(self, reserve: Reserve, is_elastic: bool) -> None:
        """Reserve workers, and reserve again if what they can tell calls for more."""
        self._reserve, self._is_elastic = reserve, is_elastic
        is_blind = self._is_blind
        asked = self._blind_choice() if is_blind else self._choose()
        while True:
            self._held.close()
            choice = self.settle(self._held.enter_context(self._reserve_for(reserve, asked)))
            held = len(self.reservation.workers)
            is_too_few = (asked.least if is_elastic else held) < choice.least
            # Speed alone is no reason to go to the back of a queue.
            could_have_more = is_blind and choice.most > asked.most and not self._chooser.survey.has_queue
            if not (is_too_few or could_have_more):
                return
            asked, is_blind = choice, False

    def settle(self, reservation: Reservation) -> SizeChoice:
        """Choose again with what these workers can tell, and give back those that do not pay."""
        self.reservation = reservation
        return run_with_retries(reservation, lambda _: self._settle(), lambda: 0, self._on_wait, self.retries)

    def enlarge(self, factor: float) -> None:
        """Exchange the workers for more, since the data needs `factor` times their memory."""
        assert self._reserve is not None
        held = len(self.reservation.workers)
        self._chooser.proven_least = max(math.ceil(held * factor), held + 1)
        self.acquire(self._reserve, self._is_elastic)

    def close(self) -> None:
        self._held.close()
        self.sampler.close()

    @property
    def _is_blind(self) -> bool:
        """Whether the choice depends on rows that have yet to be counted."""
        return not self.sampler.is_done and (self._is_search or self._max_ranks != 1)

    def _settle(self) -> SizeChoice:
        reservation, chooser = self.reservation, self._chooser
        if self._is_blind:
            self.sampler.sample(reservation)
            chooser.look()
        elif not chooser.survey.workers:  # An adaptive cluster may have had none.
            chooser.look()
        while True:
            hosts = hosts_of(reservation)
            if len(set(hosts)) > 1:
                chooser.max_per_host = hosts.count(hosts[0])
            choice = self._choose()
            if choice.most > choice.least and not self._is_search:
                chooser.links.measure(reservation)
                choice = self._choose()
            if not self._trim(choice.most):
                self.sizing = choice.describe(chooser.wants_gpus, len(hosts))
                self._is_paged = choice.is_paged
                return choice

    def _trim(self, most: int) -> bool:
        """Keep at most that many, with rank 0's host first. Return whether any were given back."""
        reservation, hosts = self.reservation, hosts_of(self.reservation)
        fixed = (elastic_range_of(reservation) or (1,))[0]
        ranks = sorted(range(len(hosts)), key=lambda rank: (rank >= fixed, hosts[rank] != hosts[0]))
        kept = ranks[: max(most, least_of(reservation))]
        if len(kept) < len(ranks):
            trim(reservation, [reservation.workers[rank] for rank in kept])
        return len(kept) < len(ranks)

    def _choose(self) -> SizeChoice:
        choice = self._chooser.choose(self._demand, self.sampler.shapes, self._max_ranks)
        if not self._is_refused:
            return choice
        return replace(choice, least=1, reason=f"{choice.reason} This job may not have that many.")

    def _blind_choice(self) -> SizeChoice:
        """One worker can take a sample. More are taken for a whole shuffle, or if others may recall them."""
        most = (
            len(self._chooser.survey.workers) if self._is_elastic or self.sampler.computes_everything else 1
        )
        return SizeChoice(1, max(most if self._is_search else min(most, self._max_ranks or most), 1), "")

    def _reserve_for(self, reserve: Reserve, choice: SizeChoice) -> Reservation:
        """If the job may never have `least` workers, it takes what it can get, and pages its data."""
        if choice.least > 1 and not self._is_refused:
            try:
                with suppress(ReservationTimeout):  # A refusal comes at once, unlike a cancellation.
                    return reserve((choice.least, choice.most), timeout=0)
            except ReservationError:
                self._is_refused = True
        return reserve((1 if self._is_refused else choice.least, choice.most))
