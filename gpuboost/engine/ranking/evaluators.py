"""What the sort-based metrics share: evaluators whose results stay on the device, and access to the rows."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuboost.engine.boosting.interfaces import DatasetContext
from gpuboost.engine.boosting.margins import CachedPage
from gpuboost.engine.ranking.groups import (
    ONE,
    QueryGroups,
    group_starts,
    has_weights,
    positions_of,
    relative_group_weights,
)
from gpuboost.errors import DataError
from gpuboost.runtime.arrays import Array

_MAX_GATHERED_ROWS = 2**31 - 1  # Groups number their rows in 32 bits.


class DeviceEvaluator:
    """A `MetricEvaluator` whose `measure` gives a small device array, which `finish` makes a value on the
    host.
    """

    is_capturable = False

    def __init__(
        self, context: DatasetContext, measure: Callable[[], Array], finish: Callable[[np.ndarray], float]
    ) -> None:
        self._context, self._measure, self._finish = context, measure, finish
        self._kept: list[Array] = []

    def measure(self) -> None:
        self._latest = self._measure()

    def keep(self) -> None:
        self._kept.append(self._latest)

    def collect(self, rounds: int) -> list[float]:
        return [self._finish(result) for result in self._results()]

    def _results(self) -> np.ndarray:
        backend = self._context.backend
        kept, self._kept = backend.xp.stack(self._kept), []
        return backend.download(kept)


class SummingEvaluator(DeviceEvaluator):
    """An evaluator whose value is `factor` times the sum, over all ranks, of the fixed-point `terms`."""

    def __init__(
        self, context: DatasetContext, terms: Callable[[], list[Array]], factor: float = 1.0
    ) -> None:
        def measure() -> Array:
            return sum((part.sum() for part in terms()), context.backend.xp.zeros(1, np.int64))

        super().__init__(context, measure, lambda total: float(total[0]) / ONE * factor)

    def _results(self) -> np.ndarray:
        return self._context.comm.allreduce(super()._results())


def always_nan(context: DatasetContext) -> DeviceEvaluator:
    """Return an evaluator for a metric that is undefined on this dataset."""
    return SummingEvaluator(context, list, math.nan)


def predictions_of(cached: CachedPage, context: DatasetContext) -> Array:
    """Return a page's current predictions, `[outputs, rows]`."""
    values = context.backend.xp.empty_like(cached.margins)
    context.task.objective.link.predict(context.backend.apply, cached.margins, cached.scratch, values)
    return values


class PageGroups(NamedTuple):
    """The query groups of one page."""

    groups: QueryGroups
    label: Array
    group_weights: Array  # float64, by group: its part of all groups' weight.
    scores: Callable[[], Array]


def page_groups_of(context: DatasetContext) -> list[PageGroups]:
    """Return the query groups of each of this rank's pages."""

    def of_page(cached: CachedPage, group_weights: Array) -> PageGroups:
        groups = QueryGroups(group_starts(cached.page), context.backend)
        return PageGroups(
            groups=groups,
            label=cached.page.label,
            group_weights=group_weights,
            scores=lambda: predictions_of(cached, context)[0],
        )

    return [of_page(*both) for both in zip(context.cache.pages, relative_group_weights(context), strict=True)]


def require_one_output(context: DatasetContext, name: str) -> None:
    """Raise `DataError` if the model has several outputs."""
    if context.task.outputs > 1:
        raise DataError(
            f"{name} sorts rows by one score, but this model has {context.task.outputs} outputs. "
            "Use another eval_metric."
        )


class GatheredRows:
    """All ranks' rows as one group, on every rank, in their original order."""

    def __init__(self, context: DatasetContext, name: str) -> None:
        self._context, data = context, context.cache.data
        if data.total_rows > _MAX_GATHERED_ROWS:
            raise DataError(
                f"{name} sorts at most {_MAX_GATHERED_ROWS:,} rows; got {data.total_rows:,}. "
                "Evaluate on a sample."
            )
        self.groups = QueryGroups(np.array([0, data.total_rows]), context.backend)
        self._positions = [positions_of(page, context.backend) for page in data.pages]
        self._is_in_order = context.comm.size == 1 and [len(page.runs) for page in data.pages] == [1]
        self._predictions = [context.backend.xp.empty_like(cached.margins) for cached in context.cache.pages]
        self._scores = self._new_column()
        columns = max(context.comm.allgather(max((len(page.labels) for page in data.pages), default=0)))
        self.labels = [
            self._gather([page.labels[c] for page in data.pages], self._new_column()) for c in range(columns)
        ]

    def weight(self) -> Array | None:
        """Return all rows' weights, or None if there are none."""
        if not has_weights(self._context):
            return None
        return self._gather([page.weight for page in self._context.cache.data.pages], self._new_column())

    def scores(self) -> Callable[[int], Array]:
        """Return a function from an output to this round's predictions, which are valid until its next call.

        Neither allocates, so both can be captured.
        """
        context, link = self._context, self._context.task.objective.link
        for cached, values in zip(context.cache.pages, self._predictions, strict=True):
            link.predict(context.backend.apply, cached.margins, cached.scratch, values)
        return lambda output: self._gather([values[output] for values in self._predictions], self._scores)

    def _new_column(self) -> Array:
        return self._context.backend.xp.empty(0 if self._is_in_order else self.groups.layout.rows, np.int32)

    def _gather(self, by_page: list[Array], bits: Array) -> Array:
        """Gather by summing bits with zeros, since on a GPU only an all-reduce never waits for the host."""
        if self._is_in_order:
            return by_page[0]
        bits.fill(0)
        for positions, values in zip(self._positions, by_page, strict=True):
            bits.put(positions, values.view(np.int32))
        self._context.comm.reduce_in_place(bits)
        return bits.view(np.float32)
