"""Counts the bytes that one tree sends out of each worker, and prints them beside those of whole histograms.

The counts are those of a GPU, whose messages have fixed sizes. CPU workers send no more.
`tests/engine/tree/test_exchange.py` holds the engine to them.
"""

import argparse
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from benchmarks.shapes import PARAMS, PLAIN, Shape
from benchmarks.speed.reporting import print_header, print_row
from gpuboost.data.binning.bin_columns import BinColumns, build_bin_columns
from gpuboost.data.schema import Feature, Schema
from gpuboost.engine.boosting.params import BoostingParams
from gpuboost.engine.boosting.quantize import GradientScaling
from gpuboost.engine.tree.bin_format import WIDEST_FORMAT, choose_bin_format
from gpuboost.engine.tree.histogram_pool import max_pairs_by_level
from gpuboost.engine.tree.message_plan import HistogramSizes, plan_messages
from gpuboost.kernels.layouts import VALUES_PER_COLUMN
from gpuboost.kernels.message_structs import BinFormat
from gpuboost.kernels.structs import HISTOGRAM_BIN_BYTES

SETTINGS = {
    "Log loss": {},
    "Squared error": {"objective": "reg:squarederror"},
    "bytree 0.5": {"colsample_bytree": 0.5},
    "bytree 0.25": {"colsample_bytree": 0.25},
    "bylevel 0.5": {"colsample_bylevel": 0.5},
    "bylevel 0.25": {"colsample_bylevel": 0.25},
}


class Collective(NamedTuple):
    kind: str
    size: int  # The bytes of the whole array: before scattering, or after gathering.


def sent_bytes(collectives: list[Collective], ranks: int) -> float:
    """Return the bytes that leave each rank. An all-reduce is a reduce-scatter and an all-gather."""
    return sum(size * (2 if kind == "all-reduce" else 1) for kind, size in collectives) * (ranks - 1) / ranks


def collectives_of_tree(
    bin_columns: BinColumns,
    params: BoostingParams,
    rows: int,
    ranks: int,
    bin_format: BinFormat | None = None,
) -> list[Collective]:
    """List the collectives of a full tree on unweighted rows."""
    is_plain = params.objective == "reg:squarederror"
    bin_format = bin_format or choose_bin_format(rows, GradientScaling(), ranks, has_unit_hessians=is_plain)
    plan = plan_messages(HistogramSizes.of(bin_columns, params, rows), bin_format, ranks)
    kind, step = "all-reduce" if plan.shards == 1 else "reduce-scatter", plan.nodes_per_message("cuda")
    first_column = Collective("all-reduce", int(bin_columns.first_bin[1]) * HISTOGRAM_BIN_BYTES)
    found = [] if plan.holds_first_column else [first_column]
    for depth, pairs in enumerate(max_pairs_by_level(params.max_depth, rows)[:-1]):
        found += [
            Collective(kind, min(step, pairs - at) * plan.node_bytes(depth)) for at in range(0, pairs, step)
        ]
        if plan.shards > 1:
            found.append(Collective("all-gather", pairs * plan.gathered_bytes))
    return found


def _row_of(shape: Shape, ranks: int) -> list[str]:
    schema = Schema(tuple(Feature(str(number)) for number in range(shape.features)), has_names=False)
    columns = build_bin_columns(schema, [np.arange(VALUES_PER_COLUMN, dtype=np.float32)] * shape.features)
    plain = BoostingParams(objective="binary:logistic", max_depth=PARAMS["max_depth"])

    def sent(params: BoostingParams, bin_format: BinFormat | None = None) -> float:
        return sent_bytes(collectives_of_tree(columns, params, shape.rows, ranks, bin_format), ranks)

    whole = sent(plain, WIDEST_FORMAT)
    return [
        f"{whole / 1e6:,.1f}",
        *(f"{sent(replace(plain, **one)) / whole:.1%}" for one in SETTINGS.values()),
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.traffic", description=__doc__)
    parser.add_argument("--workers", nargs="+", type=int, default=[2, 8], help="each at least 2")
    options = parser.parse_args()
    if min(options.workers) < 2:
        parser.error("One worker sends nothing.")
    print_header("Shape", "Workers", "Whole histograms, MB", *SETTINGS)
    for ranks in options.workers:
        for name, shape in PLAIN.items():
            print_row(name, str(ranks), *_row_of(shape, ranks))


if __name__ == "__main__":
    main()
