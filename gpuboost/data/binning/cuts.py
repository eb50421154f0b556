"""Chooses each numeric feature's cuts. They depend on the rows and their order, never on who holds them.

A feature with few distinct values is cut between all of them. Any other is cut at exact quantiles of a sample
that a hash of the rows' positions picks. Merged sketches would depend on the partitioning.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.binning.bin_columns import max_cuts
from gpuboost.data.binning.distinct import few_distinct_values
from gpuboost.data.binning.quantiles import BYTES_PER_WORD, MAX_BATCH_FEATURES, SortedSample
from gpuboost.data.binning.sample import FeatureBatch, QuantileSampler
from gpuboost.data.ingest.blocks import EncodedRows
from gpuboost.data.schema import Schema
from gpuboost.data.sort_keys import LOWEST_KEY, value_of
from gpuboost.kernels.backend import Backend
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cpu.threads import Threads

_MIN_SAMPLE_ROWS = 1 << 16
_SAMPLE_ROWS_PER_CUT = 256
_SAMPLE_GROWTH = 16
_BYTES_PER_CUT = 128  # Of the queries that find it, and their temporaries.
# Smaller batches would take too many collectives; what outgrows the budget is sorted on the host.
_MIN_BATCH_BYTES, _MAX_BATCH_BYTES = 1 << 23, 1 << 29


def find_cuts(
    rows: EncodedRows,
    schema: Schema,
    max_bin: int,
    device: Backend,
    comm: Communicator,
    max_bytes: int = 1 << 30,
    host_bytes: int = 1 << 30,
    threads: Threads | None = None,
) -> list[np.ndarray]:
    """Return sorted, finite float32 cuts for every feature; none for a categorical one.

    The work takes at most `max_bytes` on a GPU. The blocks are read once for features with few values, and
    once for each size of sample, or more often if that sample is larger than `host_bytes`.
    """
    limit, max_bytes = max_cuts(max_bin), min(max_bytes, _MAX_BATCH_BYTES)
    needs_cuts = np.array([not feature.is_split_by_sets for feature in schema.features])
    cuts = [np.empty(0, np.float32)] * len(needs_cuts)
    few = few_distinct_values(rows, needs_cuts, limit + 1, device, comm, max_bytes, threads or Threads(1))
    for feature, values in few.items():
        cuts[feature], needs_cuts[feature] = values[1:], False
    if needs_cuts.any():
        sampler = QuantileSampler(rows, len(needs_cuts), device, comm, max_bytes, host_bytes)
        for feature, found in _QuantileCuts(rows, limit, device, comm, max_bytes).cuts(sampler, needs_cuts):
            cuts[feature] = found
    return cuts


class _QuantileCuts:
    """Finds the cuts of features with many values, a batch of features at a time."""

    def __init__(
        self, rows: EncodedRows, limit: int, device: Backend, comm: Communicator, max_bytes: int
    ) -> None:
        self._rows, self._limit, self._device, self._comm = rows, limit, device, comm
        self._max_bytes = max_bytes
        self._batch_bytes = max(min(comm.allgather(max_bytes)), _MIN_BATCH_BYTES)

    def cuts(self, sampler: QuantileSampler, is_wanted: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each feature with its cuts.

        A feature that too few of the sampled rows have is tried again, on ever larger samples.
        """
        total_rows, wanted_rows = self._rows.total_rows, self._limit * _SAMPLE_ROWS_PER_CUT
        first_size = size = min(max(_MIN_SAMPLE_ROWS, wanted_rows), total_rows)
        features = np.flatnonzero(is_wanted)
        expected = np.full(len(features), int(size * sampler.density) + 1)
        while len(features):
            batches, counts = self._batches(features, expected), []
            enough = wanted_rows / _SAMPLE_GROWTH if size < total_rows else 1
            samples = sampler.words(size, batches, drop_missing=size > first_size)
            for batch in batches:
                ordered = self._sorted(next(samples), len(batch.features))
                counts.append(ordered.counts)
                chosen = np.flatnonzero(ordered.counts >= enough)
                if len(chosen):
                    keys = _quantile_keys(ordered, chosen, self._limit)
                    yield from zip(batch.features[chosen].tolist(), _as_cuts(keys), strict=True)
                del ordered  # Before the next is made.
            if size == total_rows:
                return
            present, larger = np.concatenate(counts), min(size * _SAMPLE_GROWTH, total_rows)
            is_rare = present < enough
            features, expected, size = (
                features[is_rare],
                (present[is_rare] + 1) * (larger // size + 1),
                larger,
            )

    def _batches(self, features: np.ndarray, words: np.ndarray) -> list[FeatureBatch]:
        """Batch the features alike on every rank. `words` is how many each is expected to have."""
        ends = np.cumulative_sum(self._bytes_for(words, 1), include_initial=True)
        bounds = [0]
        while (first := bounds[-1]) < len(features):
            end = int(ends.searchsorted(ends[first] + self._batch_bytes, side="right")) - 1
            bounds.append(min(max(end, first + 1), first + MAX_BATCH_FEATURES))
        return [
            FeatureBatch(features[first:end], int(words[first:end].sum())) for first, end in pairwise(bounds)
        ]

    def _sorted(self, parts: list[Array], features: int) -> SortedSample:
        """Sort a sample, on all ranks' devices or all their hosts: sums on the two travel apart."""
        fits = self._bytes_for(sum(map(len, parts)), features) <= self._max_bytes
        device = self._device if all(self._comm.allgather(fits)) else None
        return SortedSample(parts, features, self._rows.is_weighted, device, self._comm)

    def _bytes_for(self, words: Array, features: int) -> Array:
        return words * BYTES_PER_WORD + features * self._limit * _BYTES_PER_CUT


def _quantile_keys(sample: SortedSample, features: np.ndarray, limit: int) -> np.ndarray:
    """Return keys `[features, limit]` that cut features into equal weights. A frequent value is one bin."""
    totals = sample.weights[features, None]
    keys = sample.select(features, totals * np.arange(1, limit + 1) // (limit + 1))
    repeated = np.flatnonzero((keys[:, 1:] == keys[:, :-1]).any(axis=1))
    if len(repeated):
        features, taken = features[repeated], keys[repeated]
        below, through = np.hsplit(sample.weight_below(features, np.hstack([taken, taken + 1])), 2)
        targets = _targets_around_frequent_values(taken, below, through, totals[repeated])
        keys[repeated] = sample.select(features, targets)
    return keys


def _targets_around_frequent_values(
    keys: np.ndarray, below: np.ndarray, through: np.ndarray, totals: np.ndarray
) -> np.ndarray:
    """Put two cuts round each value that took several, and spread the others over the remaining weight."""
    is_first = np.diff(keys, axis=1, prepend=LOWEST_KEY - 1) > 0
    frequent = np.nonzero(is_first[:, :-1] & ~is_first[:, 1:])
    owners, starts, ends = frequent[0], below[frequent], through[frequent]
    firsts = owners.searchsorted(np.arange(len(keys) + 1))
    spare, numbers = keys.shape[1] - 2 * np.diff(firsts)[:, None], np.arange(1, keys.shape[1] + 1)
    # The features' weights are laid end to end, so that one search serves them all.
    origins = np.cumulative_sum(totals[:, 0] + 1, include_initial=True)
    skipped = np.cumulative_sum(ends - starts, include_initial=True)
    marks, earlier = origins[owners] + starts - skipped[:-1], skipped[firsts[:-1], None]
    targets = (totals - np.diff(skipped[firsts])[:, None]) * np.minimum(numbers, spare) // (spare + 1)
    targets += skipped[marks.searchsorted(origins[:-1, None] + targets - earlier, side="right")] - earlier
    targets[numbers > spare] = np.stack([starts, ends], axis=1).ravel()
    return np.minimum(np.sort(targets, axis=1), totals - 1)


def _as_cuts(keys: np.ndarray) -> list[np.ndarray]:
    # Nothing lies below the lowest key; the model uses it to part missing values from all others.
    is_new = np.diff(keys, axis=1, prepend=LOWEST_KEY) > 0
    return [values[wanted] for values, wanted in zip(value_of(keys), is_new, strict=True)]
