"""Draws the bootstrap samples of a forest's trees, and chooses the fixed point of their sums."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.binning.pages import Page
from gpuboost.data.ingest.labels import Classes
from gpuboost.data.ingest.weights import require_resolvable, summarize_weights
from gpuboost.engine.class_weights import balanced, weights_by_class
from gpuboost.engine.forest.params import ForestParams
from gpuboost.engine.random import hashed
from gpuboost.errors import DataError
from gpuboost.kernels.backend import Backend
from gpuboost.kernels.cpu.math import LN2, exp
from gpuboost.kernels.forest_structs import MAX_DRAWS, ROOT_COPIES, BootstrapSample, Criterion, Statistics
from gpuboost.runtime.arrays import Array

# A mean weight is about this many units. The largest label then takes what is left of int64, but for room
# for every row to be drawn `MAX_DRAWS` times.
_WEIGHT_BITS, _SUM_BITS = 20, 57
_MIN_WEIGHT_BITS, _MIN_LABEL_BITS = 6, 6  # Of a typical row.
_MIN_LABEL = 2.0**-100  # Well above what a GPU's reductions flush to zero.
_ONCE_CDF = np.array([0.0] + [1.0] * (MAX_DRAWS - 1))  # Every row is drawn once.


def statistic_count(classes: Classes | None, targets: int) -> int:
    """Count a node's sums: its rows, and each class's weight or else the weight and each target."""
    return 1 + len(classes) if classes else 2 + targets


def choose_statistics(
    pages: Sequence[Page],
    classes: Classes | None,
    targets: int,
    weight: float,
    rows: int,
    backend: Backend,
    comm: Communicator,
) -> Statistics:
    """Choose the scales at which weights and labels become integers.

    `weight` and `rows` are the totals over all ranks. Rows without weight are ignored.
    """
    weights = summarize_weights((page.weight for page in pages), comm)
    # Beside a few huge weights the others need more bits, which the labels give up.
    max_bits = max(_SUM_BITS - rows.bit_length() - _MIN_LABEL_BITS, _WEIGHT_BITS)
    require_resolvable(weights, 2.0 ** (max_bits - _MIN_WEIGHT_BITS))
    wanted_bits = _MIN_WEIGHT_BITS + math.frexp(weights.mean / weights.typical)[1]
    weight_bits = min(max(wanted_bits, _WEIGHT_BITS), max_bits)
    weight_scale = 2.0 ** (weight_bits - math.frexp(weight / rows)[1])
    largest = np.full(targets, _MIN_LABEL)
    for page in () if classes else pages:
        labels = page.labels if page.weight is None else page.labels * page.has_weight
        largest = np.maximum(largest, backend.download(abs(labels).max(axis=1)))
    bits = _SUM_BITS - weight_bits - rows.bit_length() - np.frexp(comm.allreduce(largest, "max"))[1]
    scales = backend.upload(np.ldexp(1.0, bits))
    return Statistics(
        count_=statistic_count(classes, targets),
        has_classes=bool(classes),
        weight_scale=weight_scale,
        label_scales=scales,
    )


class BootstrapSampler:
    """Draws each tree's bootstrap sample.

    A row's count in a tree is Poisson, from a hash of its position, so each rank draws for its own rows.
    """

    def __init__(
        self,
        pages: Sequence[Page],
        classes: Classes | None,
        statistics: Statistics,
        params: ForestParams,
        seed: int,
        backend: Backend,
        comm: Communicator,
    ) -> None:
        self._pages, self.statistics, self._params, self._seed = pages, statistics, params, seed
        self._backend, self._comm = backend, comm
        self.totals = self._draw(range(1), _ONCE_CDF)[1][0]
        self.rows = int(self.totals[0])  # Those with any weight.
        self._cdf = _poisson_cdf(params.draws_per_row(self.rows)) if params.bootstrap else _ONCE_CDF
        self._units = np.full(statistics.count_, 1 / statistics.weight_scale)
        if classes:
            self._units[1:] *= weights_by_class(params.class_weight, classes, self.totals[1:])
        else:
            self._units[2:] /= backend.download(statistics.label_scales)
        if not self.totals[1:] @ self._units[1:] and classes:
            raise DataError("class_weight is zero for every class that has rows.")

    def keys(self, numbers: range, purpose: str) -> np.ndarray:
        """Return the key of each tree's random stream for one purpose."""
        return np.array([hashed(self._seed, number, purpose) for number in numbers], np.int64)

    def draw(self, numbers: range) -> tuple[list[BootstrapSample], np.ndarray, np.ndarray]:
        """Return each page's sample, each root's sums, and whether the root has any weight.

        One that has none gets the sums of all rows, so that its tree predicts their mean.
        """
        samples, sums = self._draw(numbers, self._cdf)
        has_weight = sums[:, 1:] @ self._units[1:] > 0 if self.statistics.has_classes else sums[:, 1] > 0
        return samples, np.where(has_weight[:, None], sums, self.totals), has_weight

    def counts_in(self, page: Page, numbers: range) -> Array:
        """Return how often each tree draws each row of any page, as uint8 `[trees, rows]`."""
        return self._draw_page(page, numbers, self._cdf, self._zero_sums(numbers)).counts

    def criterion(self, roots: np.ndarray) -> Criterion:
        """Return the split criterion for trees whose roots have these sums."""
        params, has_classes = self._params, self.statistics.has_classes
        factors = np.tile(self._units, (len(roots), 1))
        if params.class_weight == "balanced_subsample":
            factors[:, 1:] *= [balanced(root[1:]) for root in roots]
        weights = np.array([math.fsum(one[1 : None if has_classes else 2]) for one in roots * factors])
        # scikit-learn's impurity is a mean over the weight and the targets, and its entropy is in bits.
        per_impurity = LN2 if params.criterion == "entropy" else 1 if has_classes else roots.shape[1] - 2
        upload = self._backend.upload
        return Criterion(
            uses_logs=params.criterion in ("entropy", "poisson"),
            min_rows=params.min_rows(self.rows)[0],
            factors=upload(factors),
            min_weights=upload(params.min_weight_fraction_leaf * weights),
            min_gains=upload(params.min_impurity_decrease * per_impurity * weights),
        )

    def _draw(self, numbers: range, cdf: np.ndarray) -> tuple[list[BootstrapSample], np.ndarray]:
        sums = self._zero_sums(numbers)
        samples = [self._draw_page(page, numbers, cdf, sums) for page in self._pages]
        return samples, self._comm.allreduce(self._backend.download(sums).sum(axis=1))

    def _zero_sums(self, numbers: range) -> Array:
        return self._backend.zeros((len(numbers), ROOT_COPIES, self.statistics.count_), np.int64)

    def _draw_page(self, page: Page, numbers: range, cdf: np.ndarray, sums: Array) -> BootstrapSample:
        backend, shape = self._backend, (len(numbers), page.rows)
        sample = BootstrapSample(
            rows=page.rows,
            positions=backend.row_array(shape, np.int32),
            counts=backend.row_array(shape, np.uint8),
            labels=page.labels,
            weight=backend.xp.empty(0, np.float32) if page.weight is None else page.weight,
            is_weighted=page.weight is not None,
        )
        runs, keys, cdf = map(backend.upload, (page.runs, self.keys(numbers, "rows"), cdf))
        self._backend.bootstrap_rows(sample, self.statistics, runs, keys, cdf, sums)
        return sample


def _poisson_cdf(mean: float) -> np.ndarray:
    """Return the cumulative probabilities of a Poisson distribution."""
    probabilities = accumulate(
        range(1, MAX_DRAWS), lambda probability, count: probability * mean / count, initial=exp(-mean)
    )
    return np.array(list(accumulate(probabilities)))
