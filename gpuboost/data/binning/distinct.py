"""Finds the values of features that have few. All rows count, since a sample misses rare values."""

from collections.abc import Iterator

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.adapters.sparse import CsrMatrix
from gpuboost.data.ingest.blocks import EncodedRows
from gpuboost.data.sort_keys import order_key, value_of
from gpuboost.kernels.backend import FREE_SLOT, Backend
from gpuboost.runtime.arrays import Array, namespace_of, to_host
from gpuboost.runtime.cpu.threads import Threads, inlined, kernel

_CHUNK_CELLS = 1 << 22  # Copied at once.
_BYTES_PER_CELL = 32  # Of the budget, half of which is for the tables.
_FIRST_SLOTS = 1 << 12
_STEPS_PER_LOOKUP = 1
_LOW_BITS = 2**32 - 1


def few_distinct_values(
    rows: EncodedRows,
    is_wanted: np.ndarray,
    limit: int,
    device: Backend,
    comm: Communicator,
    max_bytes: int,
    threads: Threads,
) -> dict[int, np.ndarray]:
    """Return the sorted values of each wanted feature that has at most `limit`, as `order_key` sees them."""
    counts = np.where(is_wanted, 0, limit + 1).astype(np.int32)
    on_device, on_host = (
        _DeviceHashTables(counts, limit, device),
        _HostHashTable(counts.copy(), limit, threads),
    )
    tables_fit = on_device.nbytes <= max_bytes // 2
    chunk_cells = min(_CHUNK_CELLS, max_bytes // _BYTES_PER_CELL)
    for chunk in _weighted_chunks(rows, chunk_cells, device if tables_fit else None):
        comm.raise_if_aborted()
        (on_device if tables_fit and not isinstance(chunk, CsrMatrix) else on_host).add(chunk)
        counts = np.maximum(on_device.counts, on_host.counts)
        if counts.min() > limit:
            break
    is_few = np.max(comm.allgather(counts), axis=0) <= limit
    if not is_few.any():
        return {}
    mine = np.concatenate([on_device.pairs(is_few), on_host.pairs(is_few)])
    return _by_feature(np.concatenate(comm.allgather(mine)), is_few, limit)


def _by_feature(pairs: np.ndarray, is_few: np.ndarray, limit: int) -> dict[int, np.ndarray]:
    pairs = _sorted_unique(pairs)
    few = np.flatnonzero(is_few & (np.bincount(pairs >> 32, minlength=len(is_few)) <= limit))
    keys = order_key(pairs.astype(np.int32).view(np.float32)).astype(np.int64)
    pairs = _sorted_unique(pairs & ~_LOW_BITS | keys + 2**31)
    values = value_of((pairs & _LOW_BITS) - 2**31)
    begins, ends = pairs.searchsorted([few << 32, few + 1 << 32]).tolist()
    return {
        feature: values[begin:end] for feature, begin, end in zip(few.tolist(), begins, ends, strict=True)
    }


def _sorted_unique(pairs: np.ndarray) -> np.ndarray:
    pairs.sort()
    return pairs[np.diff(pairs, prepend=-1) > 0]


def _weighted_chunks(rows: EncodedRows, cells: int, device: Backend | None) -> Iterator[Array | CsrMatrix]:
    """Yield the rows that have a positive weight. What `device` can read in place is not split."""
    for block in rows.blocks:
        values, weight = block.values, block.weight
        # By the bits, since CuPy takes a subnormal for zero.
        all_have_weight = weight is None or weight.view(np.int32).min() > 0
        has_weight = None if all_have_weight else to_host(weight).view(np.int32) > 0
        if isinstance(values, CsrMatrix):
            for begin, chunk in values.host_chunks():
                yield chunk if has_weight is None else _masked(chunk, has_weight[begin : begin + chunk.rows])
        elif has_weight is None and device and block.xp is device.xp:
            yield values
        else:
            yield from _split_rows(values, has_weight, max(cells // values.shape[1], 1))


def _masked(chunk: CsrMatrix, has_weight: np.ndarray) -> CsrMatrix:
    entries = np.where(np.repeat(has_weight, np.diff(chunk.indptr)), chunk.data, np.float32(np.nan))
    return CsrMatrix(chunk.indptr, chunk.indices, entries, chunk.width)


def _split_rows(values: Array, has_weight: np.ndarray | None, step: int) -> Iterator[Array]:
    for begin in range(0, len(values), step):
        chunk = values[begin : begin + step]
        if has_weight is None:
            yield chunk
        elif len(kept := np.flatnonzero(has_weight[begin : begin + step])):
            yield chunk[namespace_of(values).asarray(kept)]


class _DeviceHashTables:
    """A hash table for each feature, on the device. A feature is given up once its count passes `limit`."""

    def __init__(self, counts: np.ndarray, limit: int, device: Backend) -> None:
        self.counts, self._limit, self._device = counts, limit, device
        self._shape = len(counts), 2 << limit.bit_length()
        self.nbytes = 4 * self._shape[0] * self._shape[1]
        self._slots: Array = None
        self._device_counts: Array = None

    def add(self, values: Array) -> None:
        device = self._device
        if self._slots is None:
            self._slots = device.upload(np.full(self._shape, FREE_SLOT, np.int32))  # No kernel to compile.
            self._device_counts = device.upload(self.counts)
        device.collect_distinct(device.upload(values), self._slots, self._device_counts, self._limit)
        self.counts = device.download(self._device_counts)

    def pairs(self, is_wanted: np.ndarray) -> np.ndarray:
        if self._slots is None:
            return np.empty(0, np.int64)
        slots = self._device.download(self._slots)
        features, positions = np.nonzero((slots != FREE_SLOT) & is_wanted[:, None])
        return features << 32 | slots[features, positions].view(np.uint32)


class _HostHashTable:
    """One growing hash table on the host. A pair is an int64 of a feature above a value's bits."""

    def __init__(self, counts: np.ndarray, limit: int, threads: Threads) -> None:
        self.counts, self._limit, self._threads = counts, limit, threads
        self._slots = np.empty(0, np.int64)
        self._capacity = 0  # How many more pairs fit.

    def add(self, chunk: Array | CsrMatrix) -> None:
        if isinstance(chunk, CsrMatrix):
            self._insert(*self._without_known(chunk.indices, chunk.data))
            return
        features = np.flatnonzero(self.counts <= self._limit).astype(np.int32)
        self._insert(np.tile(features, len(chunk)), to_host(chunk)[:, features].ravel())

    def pairs(self, is_wanted: np.ndarray) -> np.ndarray:
        used = self._slots[self._slots != FREE_SLOT]
        return used[is_wanted[used >> 32]]

    def _without_known(self, features: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Drop what the table would ignore, which is nearly all. Unlike inserting, threads can share that."""
        if not len(self._slots) or self._threads.useful_threads(len(values), _STEPS_PER_LOOKUP) == 1:
            return features, values
        is_new = np.zeros(len(values), np.bool_)
        arguments = features, values, self._slots, self.counts, self._limit, is_new
        self._threads.parallel_for(len(values), _STEPS_PER_LOOKUP, _mark_new, *arguments)
        new = np.flatnonzero(is_new)
        return features[new], values[new]

    def _insert(self, features: np.ndarray, values: np.ndarray) -> None:
        features, values = features.view(), values.view()
        features.flags.writeable = values.flags.writeable = False  # Or numba compiles for both kinds.
        while len(values):
            if not self._capacity:
                self._grow()
            done, self._capacity = _insert(
                features, values, self._slots, self._capacity, self.counts, self._limit
            )
            features, values = features[done:], values[done:]

    def _grow(self) -> None:
        """Features that were given up are left behind."""
        kept = self.pairs(self.counts <= self._limit)
        self._slots = np.full(max(_FIRST_SLOTS, 1 << (3 * len(kept)).bit_length()), FREE_SLOT, np.int64)
        self._capacity = len(self._slots) // 2
        self.counts[self.counts <= self._limit] = 0
        self._insert((kept >> 32).astype(np.int32), kept.astype(np.int32).view(np.float32))


@kernel
def _insert(
    features: np.ndarray, values: np.ndarray, slots: np.ndarray, capacity: int, counts: np.ndarray, limit: int
) -> tuple[int, int]:
    """Insert values until the table is at its capacity. Returns how many were read, and the capacity left."""
    latest = np.full(len(counts), np.nan, np.float32)  # By feature, so that a repeat skips the table.
    for index in range(len(values)):
        feature, value = features[index], values[index] + np.float32(0)  # Makes -0 into 0.
        if value == latest[feature] or counts[feature] > limit or value != value:
            continue
        latest[feature] = value
        pair, slot = _find(feature, value, slots)
        if slots[slot] == FREE_SLOT:
            slots[slot] = pair
            counts[feature] += 1
            capacity -= 1
            if not capacity:
                return index + 1, capacity
    return len(values), capacity


@kernel
def _mark_new(
    features: np.ndarray,
    values: np.ndarray,
    slots: np.ndarray,
    counts: np.ndarray,
    limit: int,
    is_new: np.ndarray,
    begin: int,
    end: int,
) -> None:
    """Mark the values that `_insert` would add to the table as it is, except immediate repeats."""
    latest = np.full(len(counts), np.nan, np.float32)
    features, values, is_new = features[begin:end], values[begin:end], is_new[begin:end]
    for index in range(len(values)):
        feature, value = features[index], values[index] + np.float32(0)
        if value == latest[feature] or counts[feature] > limit or value != value:
            continue
        latest[feature] = value
        is_new[index] = slots[_find(feature, value, slots)[1]] == FREE_SLOT


@inlined
def _find(feature: int, value: np.float32, slots: np.ndarray) -> tuple[np.int64, np.int64]:
    """Return the pair, and the slot that holds it or else the free one where it belongs."""
    pair = np.int64(feature) << 32 | np.float32(value).view(np.int32) & _LOW_BITS
    mixed, last_slot = (pair ^ pair >> 29) * 0x2545F4914F6CDD1D, len(slots) - 1
    slot = (mixed >> 32) & last_slot
    while slots[slot] != pair and slots[slot] != FREE_SLOT:
        slot = (slot + 1) & last_slot
    return pair, slot
