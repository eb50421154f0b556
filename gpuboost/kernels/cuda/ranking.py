"""Launches the ranking CUDA kernels."""

from pathlib import Path
from typing import Any

from gpuboost.kernels.ranking_structs import (
    ROC_TILE,
    GroupLayout,
    LambdaSums,
    PairSampling,
    PositionBias,
    RocSums,
    SortOrder,
    SwapDeltas,
)
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cuda.launch import Kernel, blocks_for

_HERE = Path(__file__).parent
_MAKE_KEYS = Kernel("make_keys", _HERE / "ranking_sort.cu")
_SORT_RUNS = Kernel("sort_runs", _HERE / "ranking_sort.cu")
_MERGE_RUNS = Kernel("merge_runs", _HERE / "ranking_sort.cu")
_READ_KEYS = Kernel("read_keys", _HERE / "ranking_sort.cu")
_COUNT_DIGITS = Kernel("count_digits", _HERE / "radix_sort.cu")
_SUM_DIGIT_COUNTS = Kernel("sum_digit_counts", _HERE / "radix_sort.cu")
_MOVE_BY_DIGIT = Kernel("move_by_digit", _HERE / "radix_sort.cu")
_SUM_POSITIVES = Kernel("sum_positives", _HERE / "roc_area.cu")
_SUM_TILES = Kernel("sum_tiles", _HERE / "roc_area.cu")
_ADD_ROC_AREA = Kernel("add_roc_area", _HERE / "roc_area.cu")
_ADD_PAIR_GRADIENTS = Kernel("add_pair_gradients", _HERE / "ranking_pairs.cu")
_WRITE_PAIR_GRADIENTS = Kernel("write_pair_gradients", _HERE / "ranking_pairs.cu")
_COUNT_LOWER_SCORES = Kernel("count_lower_scores", _HERE / "ranking_pairs.cu")

_THREADS = 256
_FIRST_RUN_BITS = 7
_RADIX_TILE, _DIGIT_VALUES = 2048, 256  # As in the kernels.
_MIN_RADIX_ROWS = 1 << 17  # For fewer rows, the merge sort takes fewer launches.


class CudaRankingKernels:
    """The ranking methods of `CudaBackend`."""

    def sort_groups(self, layout: GroupLayout, scores: Array, ranking: SortOrder, spare: Array) -> None:
        is_one_large_group = layout.max_size == layout.rows >= _MIN_RADIX_ROWS
        (_radix_sort if is_one_large_group else _merge_sort)(layout, scores, ranking, spare)
        _over_rows(_READ_KEYS, layout, ranking)

    def add_pair_gradients(
        self,
        layout: GroupLayout,
        ranking: SortOrder,
        margins: Array,
        swaps: SwapDeltas,
        pairing: PairSampling,
        round_key: Array,
        bias: PositionBias,
        lambdas: LambdaSums,
    ) -> None:
        draws = int(len(pairing.by_label) > 0)
        _over_rows(
            _ADD_PAIR_GRADIENTS, layout, ranking, margins, swaps, pairing, round_key, bias, lambdas, draws
        )

    def write_pair_gradients(
        self,
        layout: GroupLayout,
        ranking: SortOrder,
        lambdas: LambdaSums,
        weights: Array,
        normalize: int,
        out: Array,
    ) -> None:
        _over_rows(_WRITE_PAIR_GRADIENTS, layout, ranking, lambdas, weights, normalize, out)

    def count_lower_scores(self, layout: GroupLayout, scores: Array, counts: Array) -> None:
        _over_rows(_COUNT_LOWER_SCORES, layout, scores, counts)

    def roc_area(
        self, ranking: SortOrder, sums: RocSums, all_pairs: float, scale: float, area: Array
    ) -> None:
        rows, tiles = len(ranking.rows), len(sums.before_tiles)
        _SUM_POSITIVES(tiles, ROC_TILE, ranking, rows, sums)
        _SUM_TILES(1, ROC_TILE, tiles, sums, area)
        _ADD_ROC_AREA(tiles, ROC_TILE, ranking, rows, sums, all_pairs, scale, area)


def _merge_sort(layout: GroupLayout, scores: Array, ranking: SortOrder, spare: Array) -> None:
    merged = [1 << bits for bits in range(_FIRST_RUN_BITS, (layout.max_size - 1).bit_length())]
    passes = [(_SORT_RUNS, 1 << _FIRST_RUN_BITS), *((_MERGE_RUNS, width) for width in merged)]
    # Each pass moves the keys to the other array, and the last must leave them in the ranking.
    keys, out = (spare, ranking.keys) if len(passes) % 2 else (ranking.keys, spare)
    _over_rows(_MAKE_KEYS, layout, scores, keys)
    for launch, width in passes:
        _over_rows(launch, layout, keys, out, width)
        keys, out = out, keys


def _radix_sort(layout: GroupLayout, scores: Array, ranking: SortOrder, spare: Array) -> None:
    """Sort one group into `ranking.keys`. Its `rows` and `slots` serve as scratch space."""
    rows, tiles = layout.rows, blocks_for(layout.rows, _RADIX_TILE)
    keys, out, counts, totals = ranking.keys, spare, ranking.slots, ranking.rows
    _over_rows(_MAKE_KEYS, layout, scores, keys)
    for shift in range(32, 64, 8):
        _COUNT_DIGITS(tiles, _THREADS, keys, rows, shift, counts)
        _SUM_DIGIT_COUNTS(_DIGIT_VALUES, _THREADS, counts, tiles, totals)
        _MOVE_BY_DIGIT(tiles, _THREADS, keys, rows, shift, counts, totals, out)
        keys, out = out, keys


def _over_rows(launch: Kernel, layout: GroupLayout, *args: Any) -> None:
    launch(blocks_for(layout.rows, _THREADS), _THREADS, layout, *args)
