"""Query groups that can be sorted and summed reproducibly, and checks of a dataset before training."""

from collections.abc import Callable

import numpy as np

from gpuboost.data.binning.pages import Page
from gpuboost.engine.boosting.interfaces import DatasetContext
from gpuboost.errors import DataError
from gpuboost.kernels import exact_sum
from gpuboost.kernels.backend import Backend
from gpuboost.kernels.ranking_structs import GroupLayout, SortOrder
from gpuboost.runtime import math
from gpuboost.runtime.arrays import Array, namespace_of

ONE = 2.0**56  # In fixed point, so a sum must stay below 128.
_CACHED_ROWS = 1 << 16  # Their temporaries stay in a core's cache.


def to_fixed_point(values: Array, scale: Array | float = ONE) -> Array:
    """Round values to int64, in which a sum does not depend on the order."""
    return namespace_of(values).rint(values * scale).astype(np.int64)


def exp(values: Array, backend: Backend) -> Array:
    """Return the exponential of a float64 vector, with the same bits on every backend."""
    return _applied(math.exp, values, backend)


def log(values: Array, backend: Backend) -> Array:
    """Return the logarithm of a positive float64 vector, with the same bits on every backend."""
    return _applied(math.log, values, backend)


def _applied(function: Callable[[Array], Array], values: Array, backend: Backend) -> Array:
    results = backend.xp.empty_like(values)
    backend.apply(function, (values,), (results,))
    return results


class QueryGroups:
    """Rows divided into non-empty groups, with a sort and sums within each. No method waits for the device.

    A slot is a position in the order of the last `sort`, and a place is a position within one group.
    """

    def __init__(self, starts: np.ndarray, backend: Backend) -> None:
        """`starts` is int64 `[groups + 1]`, on the host."""
        xp, rows, sizes = backend.xp, int(starts[-1]), np.diff(starts)
        self.xp, self.backend, self.count = xp, backend, len(sizes)
        self.starts, self.sizes = backend.upload(np.ascontiguousarray(starts)), backend.upload(sizes)
        group_of = xp.searchsorted(self.starts[1:], xp.arange(rows), side="right").astype(np.int32)
        self.layout = GroupLayout(rows=rows, max_size=int(sizes.max()), starts=self.starts, group_of=group_of)
        self.ranking = SortOrder(xp.empty(rows, np.int64), xp.empty(rows, np.int32), xp.empty(rows, np.int32))
        self._spare = xp.empty(rows, np.int64)

    def sort(self, scores: Array) -> Array:
        """Sort each group by descending score, and return the row in each slot. On a GPU it allocates
        nothing.
        """
        self.backend.sort_groups(self.layout, scores, self.ranking, self._spare)
        return self.ranking.rows

    def places(self) -> Array:
        """Return each slot's place in its group, from 0."""
        return self.xp.arange(self.layout.rows) - self.spread(self.starts[:-1])

    def ties(self) -> tuple[Array, Array]:
        """Return, for each slot, where the slots with its score begin and end."""
        rising = (self.layout.group_of.astype(np.int64) << 32) + (self.ranking.keys >> 32)
        return self.xp.searchsorted(rising, rising), self.xp.searchsorted(rising, rising, side="right")

    def spread(self, by_group: Array) -> Array:
        """Return an array that broadcasts to each slot its group's value."""
        return by_group if self.count == 1 else by_group[self.layout.group_of]

    def prefix(self, integers: Array) -> Array:
        """Return the int64 sums before each slot and after the last. Differences undo any wrapping."""
        sums = self.xp.zeros(len(integers) + 1, np.int64)
        self.xp.cumsum(integers.view(np.uint64), out=sums[1:].view(np.uint64))
        return sums

    def running(self, integers: Array) -> Array:
        """Return the cumulative sums of int64 values within each group."""
        sums = self.prefix(integers)
        return sums[1:] - self.spread(sums[self.starts[:-1]])

    def totals(self, integers: Array) -> Array:
        """Return each group's sum of int64 values."""
        if self.count == 1:
            return integers.sum(keepdims=True)
        ends = self.prefix(integers)[self.starts]
        return ends[1:] - ends[:-1]

    def sums(self, fractions: Array) -> Array:
        """Return each group's sum of float64 values, taken in fixed point."""
        return self.totals(to_fixed_point(fractions)) / ONE


def positions_of(page: Page, backend: Backend) -> Array:
    """Return the int64 position of each of a page's rows among all ranks' rows."""
    xp, runs = backend.xp, backend.upload(page.runs)
    rows = xp.arange(page.rows)
    return rows + (runs[:, 1] - runs[:, 0])[xp.searchsorted(runs[:, 0].copy(), rows, side="right") - 1]


def has_groups(context: DatasetContext) -> bool:
    """Return whether any rank has query groups."""
    return any(context.comm.allgather(any(p.group_starts is not None for p in context.cache.data.pages)))


def has_weights(context: DatasetContext) -> bool:
    """Return whether any rank has weights."""
    return any(context.comm.allgather(any(p.weight is not None for p in context.cache.data.pages)))


def require_labels(context: DatasetContext, is_valid: Callable[[np.ndarray], np.ndarray], need: str) -> None:
    """Raise on every rank if any has an invalid label. `need` ends the message."""
    backend, wrong = context.backend, []
    for page in context.cache.data.pages:
        labels = backend.download(page.labels)
        runs = (labels[:, begin : begin + _CACHED_ROWS] for begin in range(0, page.rows, _CACHED_ROWS))
        if not all(is_valid(run).all() for run in runs):
            rows, columns = np.nonzero(~is_valid(labels).T)
            position = backend.download(positions_of(page, backend))[rows[0]]
            wrong.append((int(position), float(labels[columns[0], rows[0]])))
    if found := [one for of_rank in context.comm.allgather(wrong) for one in of_rank]:
        position, label = min(found)
        raise DataError(f"Row {position} has the label {label:g}, but {need}.")


def _total_of(weights: list[Array], context: DatasetContext) -> float:
    """The exact sum of every rank's float32 arrays."""
    backend = context.backend
    limbs = backend.zeros((1, 1, exact_sum.LIMBS), np.int64)
    for values in weights:
        backend.add_exactly(values.reshape(1, -1, 1), limbs)
    return exact_sum.to_float(context.comm.allreduce(backend.download(limbs))[0, 0])


def relative_group_weights(context: DatasetContext) -> list[Array]:
    """Return, for each page, its groups' float64 fractions of the total weight of all groups."""
    backend, weights = context.backend, []
    for page in context.cache.data.pages:
        firsts = group_starts(page)[:-1]
        weight = None if page.weight is None else backend.download(page.weight[backend.upload(firsts)])
        weights.append(np.ones(len(firsts), np.float32) if weight is None else weight)
    total = _total_of([backend.upload(weight) for weight in weights], context)
    if not 0 < total < np.inf:
        raise DataError(f"The groups' weights add up to {total:g}. Their sum must be positive and finite.")
    return [backend.upload(weight.astype(np.float64) / total) for weight in weights]


def group_starts(page: Page) -> np.ndarray:
    """Return where each group starts in a page that has groups."""
    assert page.group_starts is not None
    return page.group_starts


def to_float64(values: Array, backend: Backend) -> Array:
    """Convert float32 to float64 by way of the host, since CuPy's cast would flush tiny values to zero."""
    return backend.upload(backend.download(values).astype(np.float64))
