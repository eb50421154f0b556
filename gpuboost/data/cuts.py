"""Chooses each numeric feature's cuts. They depend on the rows and their order, never on who holds them."""

from collections.abc import Iterator

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.blocks import Block, Rows
from gpuboost.data.columns import Kind
from gpuboost.data.kernels import FREE_SLOT, BinningDevice
from gpuboost.data.lanes import most_cuts
from gpuboost.data.quantiles import (
    LOWEST_KEY,
    MOST_FEATURES,
    WORDS_PER_SORT,
    SortedSample,
    order_key,
    value_of,
)
from gpuboost.data.sample import Sample
from gpuboost.data.schema import Schema
from gpuboost.runtime.arrays import Array, to_host

_LEAST_SAMPLE_ROWS = 1 << 16
_SAMPLE_ROWS_PER_CUT = 256
_SAMPLE_GROWTH = 16
_SLAB_CELLS = 1 << 24  # Copied at once, to leave out the rows that weigh nothing.


def find_cuts(
    rows: Rows,
    schema: Schema,
    max_bin: int,
    device: BinningDevice,
    comm: Communicator,
    most_bytes: int = 1 << 30,
) -> list[np.ndarray]:
    """Return rising, finite float32 cuts for every feature; none for a categorical one."""
    limit = most_cuts(max_bin)
    numeric = [index for index, feature in enumerate(schema.features) if feature.kind != Kind.CATEGORY]
    distinct = _few_distinct_values(rows, len(schema.features), numeric, limit + 1, device, comm)
    cuts = {index: value_of(np.unique(order_key(values))[1:]) for index, values in distinct.items()}
    cuts |= _quantile_cuts(rows, [index for index in numeric if index not in distinct], limit, device, comm)
    return [cuts.get(index, np.empty(0, np.float32)) for index in range(len(schema.features))]


def _quantile_cuts(
    rows: Rows, features: list[int], limit: int, device: BinningDevice, comm: Communicator
) -> dict[int, np.ndarray]:
    """A feature that too few of the sampled rows show is tried again, on ever larger samples."""
    first_size = size = min(max(_LEAST_SAMPLE_ROWS, limit * _SAMPLE_ROWS_PER_CUT), rows.total_rows)
    step = min(max(WORDS_PER_SORT // first_size, 1), MOST_FEATURES)
    cuts: dict[int, np.ndarray] = {}
    while features:
        sample, rare = Sample(rows, size, device, comm), []
        for begin in range(0, len(features), step):
            batch = np.array(features[begin : begin + step])
            ordered = SortedSample(
                sample.words(batch, drop_missing=size > first_size), len(batch), device, comm
            )
            counts, totals = ordered.totals()
            cuts.update(zip(batch.tolist(), _as_cuts(_quantile_keys(ordered, totals, limit)), strict=True))
            rare += batch[counts[:, 0] * _SAMPLE_GROWTH < limit * _SAMPLE_ROWS_PER_CUT].tolist()
        features = rare if size < rows.total_rows else []
        size = min(size * _SAMPLE_GROWTH, rows.total_rows)
    return cuts


def _few_distinct_values(
    rows: Rows, features: int, wanted: list[int], limit: int, device: BinningDevice, comm: Communicator
) -> dict[int, np.ndarray]:
    """The values of each feature that has at most `limit`. All rows count: a sample misses rare values."""
    slots = device.xp.full((features, 2 << limit.bit_length()), FREE_SLOT, np.int32)
    counts = np.full(features, limit + 1, np.int32)
    counts[wanted] = 0
    device_counts = device.upload(counts)
    slabs = (slab for block in rows.blocks for slab in _rows_with_weight(block))
    while counts.min() <= limit and (slab := next(slabs, None)) is not None:
        device.collect_distinct(device.upload(slab), slots, device_counts, limit)
        counts = device.download(device_counts)
        del slab  # Before the next block is made dense.
    few = np.flatnonzero(np.max(comm.allgather(counts), axis=0) <= limit)
    if not len(few):
        return {}
    tables = np.hstack(comm.allgather(device.download(slots[device.upload(few)])))
    found = {
        int(index): np.unique(table[table != FREE_SLOT]) for index, table in zip(few, tables, strict=True)
    }
    return {index: bits.view(np.float32) for index, bits in found.items() if len(bits) <= limit}


def _rows_with_weight(block: Block) -> Iterator[Array]:
    # By the bits, since CuPy takes a subnormal for zero.
    weighs = None if block.weight is None else block.weight.view(np.int32) > 0
    if weighs is None or weighs.all():
        yield block.values
        return
    values, kept = block.values, np.flatnonzero(to_host(weighs))
    step = max(_SLAB_CELLS // values.shape[1], 1)
    for begin in range(0, len(kept), step):
        yield values[block.xp.asarray(kept[begin : begin + step])]


def _quantile_keys(sample: SortedSample, totals: np.ndarray, limit: int) -> np.ndarray:
    """Keys `[features, limit]` that cut features into equal weights, a frequent value being one bin."""
    targets = totals * np.arange(1, limit + 1) // (limit + 1)
    keys = sample.select(targets)
    crowded = np.flatnonzero((keys[:, 1:] == keys[:, :-1]).any(axis=1) & (totals[:, 0] > 0))
    if len(crowded):
        bounded = np.where(totals > 0, keys, 0)
        below, through = np.hsplit(sample.weight_below(np.hstack([bounded, bounded + 1])), 2)
        for index in crowded:
            targets[index] = _targets_around_frequent_values(
                keys[index], below[index], through[index], totals[index, 0]
            )
        keys = sample.select(targets)
    return np.where(totals > 0, keys, LOWEST_KEY)


def _targets_around_frequent_values(
    keys: np.ndarray, below: np.ndarray, through: np.ndarray, total: int
) -> np.ndarray:
    """Two cuts fence in each value that took several; the others share out the remaining weight."""
    _, first, taken = np.unique(keys, return_index=True, return_counts=True)
    starts, ends = below[first[taken > 1]], through[first[taken > 1]]
    skipped = np.cumulative_sum(ends - starts, include_initial=True)
    spare = len(keys) - 2 * len(starts)
    even = (total - skipped[-1]) * np.arange(1, spare + 1) // (spare + 1)
    even += skipped[np.searchsorted(starts - skipped[:-1], even, side="right")]
    return np.minimum(np.sort(np.concatenate([starts, ends, even])), total - 1)


def _as_cuts(keys: np.ndarray) -> list[np.ndarray]:
    # Nothing lies below the lowest key; the model uses it to part missing values from all others.
    is_new = np.diff(keys, axis=1, prepend=LOWEST_KEY) > 0
    return [values[wanted] for values, wanted in zip(value_of(keys), is_new, strict=True)]
