"""Samples the rows that cuts are taken from. They depend on positions alone, and stay on their rank."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.adapters.sparse import CsrMatrix
from gpuboost.data.binning.quantiles import (
    BYTES_PER_WORD,
    MAX_BATCH_FEATURES,
    WEIGHT_BITS,
    pack_word,
    pack_words,
    take_cells,
    without_missing,
)
from gpuboost.data.ingest.blocks import EncodedBlock, EncodedRows
from gpuboost.data.ingest.weights import WeightSummary, summarize_weights
from gpuboost.data.sort_keys import MISSING_KEY, key_of_bits
from gpuboost.kernels.backend import Backend
from gpuboost.runtime.arrays import Array, is_on_gpu, to_host
from gpuboost.runtime.cpu.threads import kernel
from gpuboost.runtime.cuda.launch import Kernel, blocks_for

_PICK_ROWS = Kernel("pick_rows", Path(__file__).parents[2] / "kernels" / "cuda" / "quantile_sample.cu")
_GPU_THREADS = 256
_HELD_BYTES_PER_WORD = 8
_MIN_FILTERED_WORDS = 1 << 20
_UNWANTED = -1
# Beyond this the heavy rows would take all the cuts, so the light ones count for a part of the mean.
_MAX_MEAN_PER_LIGHT_WEIGHT = 32


@dataclass(frozen=True)
class Strata:
    """A stratified sample: equal ranges of all ranks' rows, each of which gives one row.

    A hash picks that row, so that periodic data is not sampled in step.
    """

    total_rows: int
    count: int  # Of strata, and so of sampled rows. At most `total_rows`.

    def picks_between(self, first_row: int, end_row: int, xp: ModuleType) -> Array:
        """Return the sampled rows in a range of the rows of all ranks."""
        if self.count == self.total_rows:
            return xp.arange(first_row, end_row)
        return self._picks(self._picks_before(first_row), self._picks_before(end_row), xp)

    def _picks_before(self, row: int) -> int:
        if row in (0, self.total_rows):
            return self.count if row else 0
        stratum = ((row + 1) * self.count - 1) // self.total_rows
        return stratum + int(self._picks(stratum, stratum + 1, np)[0] < row)

    def _picks(self, begin: int, end: int, xp: ModuleType) -> Array:
        if xp is not np:
            picks = xp.empty(end - begin, np.int64)
            blocks = blocks_for(len(picks), _GPU_THREADS)
            _PICK_ROWS(blocks, _GPU_THREADS, picks, len(picks), begin, self.total_rows, self.count)
            return picks
        numbers = np.arange(begin, end + 1)
        bounds = numbers * self.total_rows // self.count
        mixed = numbers[1:].view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
        return bounds[:-1] + (mixed >> np.uint64(24)).view(np.int64) % (bounds[1:] - bounds[:-1])


class FeatureBatch(NamedTuple):
    """Features whose samples are sorted together."""

    features: np.ndarray  # Sorted.
    expected_words: int


class QuantileSampler:
    """Reads the sampled rows of this rank's blocks, as the words that `SortedSample` sorts."""

    def __init__(
        self,
        rows: EncodedRows,
        width: int,
        device: Backend,
        comm: Communicator,
        max_bytes: int,
        host_bytes: int,
    ) -> None:
        self._rows, self._width, self._device, self._comm = rows, width, device, comm
        self._max_words, self._host_words = max_bytes // BYTES_PER_WORD, host_bytes // _HELD_BYTES_PER_WORD
        # A search for rare values should take less memory than the bins will.
        self._filtered_words = max(rows.local_rows * width // (2 * BYTES_PER_WORD), _MIN_FILTERED_WORDS)
        weights = (
            summarize_weights((block.weight for block in rows.blocks), comm)
            if rows.is_weighted
            else WeightSummary()
        )
        is_skewed = weights.mean > _MAX_MEAN_PER_LIGHT_WEIGHT * weights.light
        self._max_weight, self._min_weight = weights.heaviest, weights.mean / 4 if is_skewed else 0.0
        entries = [block.entries for block in rows.blocks]
        self._is_dense = all(count is None for count in entries)
        density = 1.0 if None in entries else sum(filter(None, entries)) / max(rows.local_rows * width, 1)
        self.density = max(comm.allgather(density))  # The fraction of the cells that are stored.

    def words(self, size: int, batches: list[FeatureBatch], drop_missing: bool) -> Iterator[list[Array]]:
        """Yield for each batch this rank's part of a sample of `size` rows, as arrays of words."""
        strata = Strata(self._rows.total_rows, size)
        for group in self._passes(batches):
            is_small = len(group) == 1 and size * len(group[0]) <= self._max_words
            keep = self._device.upload if is_small and self._is_dense else to_host
            sampled: list[list[Array]] = [[] for _ in group]
            for block in self._rows.blocks:
                for number, words in self._read(block, strata, group, drop_missing):
                    self._comm.raise_if_aborted()
                    sampled[number].append(keep(words))
                    del words
            yield from sampled

    def _passes(self, batches: list[FeatureBatch]) -> Iterator[list[np.ndarray]]:
        """Group the batches. One pass over the blocks serves as many as the host can hold."""
        is_cheap = self._is_dense and all(block.xp is not np for block in self._rows.blocks)
        group: list[np.ndarray] = []
        words = 0
        for batch in batches:
            words += batch.expected_words
            if group and (is_cheap or words > self._host_words):
                yield group
                group, words = [], batch.expected_words
            group.append(batch.features)
        yield group

    def _read(
        self, block: EncodedBlock, strata: Strata, group: list[np.ndarray], drop_missing: bool
    ) -> Iterator[tuple[int, Array]]:
        """Yield words, each with the number of their batch."""
        values, weight, first_row = block.values, block.weight, block.first_row
        if isinstance(values, CsrMatrix):
            yield from self._read_entries(values, weight, first_row, strata, group)
            return
        max_words = min(self._max_words, self._filtered_words) if drop_missing else self._max_words
        picks_at_once = max(max_words // (max(map(len, group)) + 1), 1)
        step = picks_at_once * strata.total_rows // strata.count
        for begin in range(first_row, first_row + block.rows, step):
            picked = strata.picks_between(begin, min(begin + step, first_row + block.rows), block.xp)
            if first_row:
                picked -= first_row
            weights = (
                None
                if weight is None
                else self._device.upload(self._integer_weights(weight, picked)[:, None])
            )
            for number, features in enumerate(group):
                yield number, self._pack(take_cells(values, picked, features), weights, drop_missing)

    def _pack(self, cells: Array, weights: Array | None, drop_missing: bool) -> Array:
        cells = self._device.upload(cells)
        if weights is not None:
            cells = self._device.xp.where(weights > 0, cells, np.float32(np.nan))
        words = pack_words(cells, weights, self._device)
        return without_missing(words) if drop_missing else words

    def _read_entries(
        self,
        matrix: CsrMatrix,
        weight: Array | None,
        first_row: int,
        strata: Strata,
        group: list[np.ndarray],
    ) -> Iterator[tuple[int, np.ndarray]]:
        destinations = np.full(self._width, _UNWANTED, np.int32)
        for number, features in enumerate(group):
            destinations[features] = number * MAX_BATCH_FEATURES + np.arange(len(features))
        for begin, chunk in matrix.host_chunks():
            start = first_row + begin
            picked = strata.picks_between(start, start + chunk.rows, np) - start
            weights = (
                None if weight is None else self._integer_weights(weight[begin : begin + chunk.rows], picked)
            )
            bits = chunk.data.view(np.int32)
            words, ends = _sample_entries(
                chunk.indptr, chunk.indices, bits, picked, weights, destinations, len(group)
            )
            yield from enumerate(np.split(words, ends[:-1]))

    def _integer_weights(self, weight: Array, picked: Array) -> np.ndarray:
        """Return the picked rows' weights as integers, which are positive where the weights are."""
        weights = to_host(weight[picked if is_on_gpu(weight) else to_host(picked)])
        weights = np.where(
            weights > 0, np.clip(weights.astype(np.float64), self._min_weight, self._max_weight), 0
        )
        return np.ceil(weights / self._max_weight * (2**WEIGHT_BITS - 1)).astype(np.int64)


@kernel
def _sample_entries(
    indptr: np.ndarray,
    indices: np.ndarray,
    bits: np.ndarray,
    picked: np.ndarray,
    weights: np.ndarray | None,
    destinations: np.ndarray,
    batches: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the picked rows' words by batch, and where each batch ends.

    A feature's destination is its batch times `MAX_BATCH_FEATURES`, plus its position in that batch.
    """
    found, batch_of, count = np.empty(len(bits), np.int64), np.empty(len(bits), np.int32), 0
    for index, row in enumerate(picked):
        weight = 0 if weights is None else weights[index]
        if weights is not None and not weight:
            continue
        for entry in range(indptr[row], indptr[row + 1]):
            destination, key = destinations[indices[entry]], key_of_bits(bits[entry])
            found[count], batch_of[count] = (
                pack_word(destination % MAX_BATCH_FEATURES, key, weight),
                destination // MAX_BATCH_FEATURES,
            )
            count += (destination != _UNWANTED) & (key != MISSING_KEY)  # A branch could not be predicted.
    offsets, words = np.zeros(batches + 1, np.int64), np.empty(count, np.int64)
    for index in range(count):
        offsets[batch_of[index] + 1] += 1
    for batch in range(batches):
        offsets[batch + 1] += offsets[batch]
    for index in range(count):
        words[offsets[batch_of[index]]] = found[index]
        offsets[batch_of[index]] += 1
    return words, offsets[:-1]
