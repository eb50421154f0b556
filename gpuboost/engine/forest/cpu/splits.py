"""Chooses each node's lanes, and goes through them. Mirrors `cuda/splits.cu`."""

from typing import Any, NamedTuple

import numpy as np

from gpuboost.data.lanes import BINS, LaneTables
from gpuboost.engine.cpu.intrinsics import count_bits
from gpuboost.engine.cpu.sampling import random_bits
from gpuboost.engine.cpu.sparse import bin_at
from gpuboost.engine.forest.cpu.lane import search_lane
from gpuboost.engine.forest.cpu.rows import add_to, amount_count, amounts_of
from gpuboost.engine.forest.structures import (
    BIN_WORDS,
    KEY,
    NOWHERE,
    SHUFFLE_ROUNDS,
    SUMS,
    TREE,
    TRIED,
    Channels,
    Criterion,
    Histograms,
    Sample,
    Window,
)
from gpuboost.runtime.threads import borrowing, inlined, kernel


class _Bench(NamedTuple):
    """A thread's own."""

    cells: np.ndarray
    occupied: np.ndarray
    bins: np.ndarray  # By cell.
    cell_of: np.ndarray  # By bin.
    amounts: np.ndarray  # By row of the node, like the next two.
    first_channels: np.ndarray
    row_bins: np.ndarray


@inlined
def _below(bits: np.uint64, limit: int) -> int:
    return np.int64((bits >> np.uint64(32)) * np.uint64(limit) >> np.uint64(32))  # type: ignore[return-value]


@kernel
def choose_lanes(window: Window, first_lanes: np.ndarray, features: int, begin: int, end: int) -> None:
    total, keys = len(first_lanes) - 1, np.empty(SHUFFLE_ROUNDS + 1, np.uint64)
    for place in range(begin, end):
        node, slot = window.frontier[window.nodes[place]], 0
        for number in range(len(keys)):
            keys[number] = random_bits(np.uint64(node[KEY]), number)
        for position in range(node[TRIED], min(node[TRIED] + features, total)):
            feature = position
            for key in keys[:-1]:
                partner = _below(key, total) - feature
                partner += total * (partner < 0)
                swaps = random_bits(key, max(feature, partner)) >> np.uint64(63)
                feature += (partner - feature) * int(swaps > 0)
            feature += _below(keys[-1], total)
            feature -= total * (feature >= total)
            for lane in range(first_lanes[feature], first_lanes[feature + 1]):
                window.lanes[place, slot] = lane
                slot += 1
        window.lanes[place, slot:] = NOWHERE


@inlined
def _list_bins(occupied: np.ndarray, bins: np.ndarray) -> int:
    count = 0
    for word in range(BIN_WORDS):
        bits = occupied[word]
        while bits:
            bins[count] = 64 * word + count_bits(~bits & (bits - 1))
            bits &= bits - 1
            count += 1
    return count


@inlined
def _slots_in(part: int, window: Window) -> range:
    return range(window.slots * part // window.parts, window.slots * (part + 1) // window.parts)


@kernel
def search_small(
    bins: Any,
    sample: Sample,
    listed: np.ndarray,
    starts: np.ndarray,
    window: Window,
    lanes: LaneTables,
    channels: Channels,
    criterion: Criterion,
    begin: int,
    end: int,
) -> None:
    most = window.frontier[window.nodes[begin // window.parts : (end - 1) // window.parts + 1], SUMS].max()
    bench = _Bench(
        np.empty((BINS, channels.count_), np.int64),
        np.empty(BIN_WORDS, np.int64),
        np.empty(BINS, np.int64),
        np.empty(BINS, np.int64),
        np.empty((most, amount_count(channels)), np.int64),
        np.empty(most, np.int64),
        np.empty(most, np.int64),
    )
    for task in range(begin, end):
        _search_part(bins, sample, listed, starts, window, lanes, channels, criterion, task, bench)


@borrowing
def _search_part(
    bins: Any,
    sample: Sample,
    listed: np.ndarray,
    starts: np.ndarray,
    window: Window,
    lanes: LaneTables,
    channels: Channels,
    criterion: Criterion,
    task: int,
    bench: _Bench,
) -> None:
    cells, occupied, listed_bins, cell_of, amounts, first_channels, row_bins = bench
    place, part = divmod(task, window.parts)
    node, start = window.frontier[window.nodes[place]], starts[window.nodes[place]]
    rows, find = listed[start : start + node[SUMS]], window.finds[place, part]
    for index in range(len(rows)):
        first_channels[index] = amounts_of(sample, channels, node[TREE], rows[index], amounts[index])
    for slot in _slots_in(part, window):
        lane = window.lanes[place, slot]
        if lane == NOWHERE:
            break
        occupied.fill(0)
        for index in range(len(rows)):
            own = row_bins[index] = np.int64(bin_at(bins, lane, rows[index]))
            occupied[own >> 6] |= 1 << (own & 63)
        count = _list_bins(occupied, listed_bins)
        if count < 2:
            continue
        for cell in range(count):
            cell_of[listed_bins[cell]] = cell
        cells[:count].fill(0)
        for index in range(len(rows)):
            add_to(cells, cell_of[row_bins[index]], first_channels[index], amounts[index])
        is_categorical = lanes.first_category[lane] >= 0
        search_lane(
            cells[:count], listed_bins, lane, is_categorical, node, channels.has_classes, criterion, find
        )


@kernel
def search_large(
    window: Window,
    histograms: Histograms,
    lanes: LaneTables,
    channels: Channels,
    criterion: Criterion,
    begin: int,
    end: int,
) -> None:
    listed_bins = np.empty(BINS, np.int64)
    for task in range(begin, end):
        place, part = divmod(task, window.parts)
        node, find = window.frontier[window.nodes[place]], window.finds[place, part]
        for slot in _slots_in(part, window):
            count, lane = _list_bins(histograms.occupied[place, slot], listed_bins), window.lanes[place, slot]
            if count >= 2:
                last = histograms.ends[place * window.slots + slot]
                cells, is_categorical = histograms.cells[last - count : last], lanes.first_category[lane] >= 0
                search_lane(
                    cells, listed_bins, lane, is_categorical, node, channels.has_classes, criterion, find
                )
