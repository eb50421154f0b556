"""How many of a GPU's dense rows also get their bins by columns.

Routing reads one byte a row, so that copy makes a tree about a quarter faster. It gets only the memory
that leaves a job no larger than XGBoost's would be, by the sizes that `benchmarks/memory.py` compares.
"""

from dataclasses import replace

import numpy as np

from gpuboost.data.blocks import Block, Rows
from gpuboost.data.layouts import DenseLayout, Extent
from gpuboost.data.slabs import stored_entries
from gpuboost.data.sparse import Sparse
from gpuboost.runtime.arrays import to_host

_SMALL_COPY_BYTES = 1 << 24  # Not worth a look at the rows.
_MODEST_BYTES = 1e9  # For bins and rows together, if no value is missing.
_OWN_ROW_BYTES, _SPARE_ROW_BYTES = 22, 22
_LOOKED_AT_CELLS = 1 << 16


def with_affordable_columns(layout: DenseLayout, rows: Rows) -> DenseLayout:
    count, lanes = rows.own_rows, layout.lanes
    if not layout.column_percent or count * lanes <= _SMALL_COPY_BYTES:
        return layout
    present = _present_share(rows.blocks[len(rows.blocks) // 2], lanes)
    packed = min(lanes, 8 + 3 * present * lanes)  # About what a row's bins take without its missing values.
    allowed = max(
        _MODEST_BYTES * present / count - _OWN_ROW_BYTES,
        packed + _SPARE_ROW_BYTES,
        2 * packed + 8 - _OWN_ROW_BYTES,  # XGBoost holds its bins twice while it makes them.
    )
    tiles = replace(layout, column_percent=0).size(Extent(1, 0))
    return replace(layout, column_percent=int(np.clip(100 * (allowed - tiles) / lanes, 0, 100)))


def _present_share(block: Block, lanes: int) -> float:
    stored = block.stored
    if isinstance(stored, Sparse):
        return stored_entries(stored) / (block.rows * stored.width)
    sample = to_host(stored[:: block.rows * lanes // _LOOKED_AT_CELLS + 1])
    return float(np.mean(sample == sample))
