"""The binned matrix: a rank's rows as one-byte bins, in pages."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from gpuboost.data.adapters.sparse import CsrMatrix
from gpuboost.data.binning.external_memory import PagedBins, group_bounds
from gpuboost.data.ingest.blocks import EncodedBlock, EncodedRows
from gpuboost.data.ingest.checksum import ROLES, ChecksumBuilder
from gpuboost.kernels.backend import Backend
from gpuboost.kernels.layouts import BinColumnTables, Bins, SparseBins
from gpuboost.runtime.arrays import Array

_BYTES_PER_VALUE = 16  # On its way to a bin, with the temporaries of making it dense or converting it.
_SPARSIFY_COST = 4  # Times that, since a value gets two indices. Every value may be present.
_MAX_SPARSIFIED_CELLS = 1 << 24


@dataclass(frozen=True)
class Page:
    """A page's labels, weights and row positions, which stay on the device wherever its bins are."""

    labels: Array  # float32 [columns, rows]
    weight: Array | None  # The same throughout a query group.
    # int64 [runs, 2], on the host: where each run of adjacent rows starts, in this page and among all rows.
    runs: np.ndarray
    base_margin: Array | None = None  # float32 [columns, rows]
    group_starts: np.ndarray | None = None  # int64 [groups + 1], on the host. A query group is in one page.

    @property
    def label(self) -> Array:
        return self.labels[0]

    @property
    def rows(self) -> int:
        return self.labels.shape[1]

    @property
    def weight_or_one(self) -> Array | float:
        return 1.0 if self.weight is None else self.weight

    @property
    def has_weight(self) -> Array:
        """Whether each row's weight is above zero. By the bits, since CuPy takes a subnormal for zero."""
        return True if self.weight is None else self.weight.view(np.int32) > 0


@dataclass(frozen=True)
class BinnedMatrix:
    """This rank's shard of a dataset, binned. It may have no pages."""

    pages: list[Page]
    total_rows: int
    bins: PagedBins


@dataclass(frozen=True)
class _BlockSlice:
    """The rows of one block that go into one page.

    Dense arrays are added to the checksum once they are on the device, which sums them fastest.
    """

    block: EncodedBlock
    values: Array | CsrMatrix  # The whole block's.
    block_rows: slice
    checksum: ChecksumBuilder | None

    def upload_features(self, begin: int, end: int, device: Backend) -> Array:
        """Return some of the block's rows on the device, dense. Each row must be asked for once."""
        if isinstance(self.values, CsrMatrix):
            return device.upload(self.values.slice(begin, end).dense())
        values = device.upload(self.values[begin:end])
        if self.checksum:
            self.checksum.add_features(values, self.block.first_row + begin)
        return values

    def upload_role(self, role: str, device: Backend) -> Array | None:
        """Return the rows' labels, weights or base margins on the device, if they have any."""
        if (given := getattr(self.block, role)) is None:
            return None
        given = given[None] if role == "label" and given.ndim == 1 else given
        values = device.upload(given[..., self.block_rows])
        if self.checksum:
            self.checksum.add_role(role, values, self.block.first_row + self.block_rows.start)
        return values


def bin_pages(
    rows: EncodedRows,
    bin_columns: BinColumnTables,
    bins: PagedBins,
    device: Backend,
    chunk_bytes: int,
    checksum: ChecksumBuilder | None = None,
) -> BinnedMatrix:
    """Bin encoded blocks into the pages of `bins`, with about `chunk_bytes` of working memory.

    It empties `rows`, so that each block is freed once it is binned. Each block is added to `checksum` on the
    way, since it may have to come from disk.
    """
    sizes, groups = [shape.rows for shape in bins.placement.page_shapes], group_bounds(rows)
    slices, max_values = _slice_blocks(rows, sizes, checksum), max(chunk_bytes // _BYTES_PER_VALUE, 1)
    pages = []
    for number, (first, size) in enumerate(zip(accumulate(sizes, initial=0), sizes, strict=False)):
        with bins.filling(number) as page_bins:
            page = _fill_page(slices, size, bin_columns, page_bins, device, max_values)
        if groups is not None:
            starts = groups[slice(*groups.searchsorted([first, first + size + 1]))] - first
            page = replace(page, group_starts=starts)
        pages.append(page)
    return BinnedMatrix(pages, rows.total_rows, bins)


def _fill_page(
    slices: Iterator[_BlockSlice],
    size: int,
    bin_columns: BinColumnTables,
    bins: Bins,
    device: Backend,
    max_values: int,
) -> Page:
    """Bin the next `size` rows into `bins`, and copy their other columns to the device."""
    columns: dict[str, Array] = {}
    runs: list[tuple[int, int]] = []
    filled = 0
    while filled < size:
        block_slice = next(slices)
        _bin_slice(block_slice, bin_columns, bins, filled, device, max_values)
        _copy_columns(block_slice, columns, filled, size, device)
        position = block_slice.block.first_row + block_slice.block_rows.start
        if not runs or runs[-1][1] - runs[-1][0] != position - filled:
            runs.append((filled, position))
        filled += block_slice.block_rows.stop - block_slice.block_rows.start
        device.wait()  # The block's memory may belong to another stream, which could reuse it.
        del block_slice
    return Page(
        labels=columns["label"],
        weight=columns.get("weight"),
        runs=np.array(runs, np.int64),
        base_margin=columns.get("base_margin"),
    )


def _slice_blocks(
    rows: EncodedRows, sizes: list[int], checksum: ChecksumBuilder | None
) -> Iterator[_BlockSlice]:
    """Pop the blocks, and split them where a page ends."""
    begin = end = 0
    for remaining in sizes:
        while remaining:
            if begin == end:
                block = rows.blocks.pop(0)
                values, begin, end = block.values, 0, block.rows
                if checksum:
                    checksum.add_groups(block)
                if checksum and isinstance(values, CsrMatrix):
                    checksum.add_features(values, block.first_row)
            count = min(end - begin, remaining)
            yield _BlockSlice(block, values, slice(begin, begin + count), checksum)
            begin, remaining = begin + count, remaining - count
            if begin == end:
                del block, values


def _bin_slice(
    block_slice: _BlockSlice,
    bin_columns: BinColumnTables,
    bins: Bins,
    first_row: int,
    device: Backend,
    max_values: int,
) -> None:
    values, block_rows = block_slice.values, block_slice.block_rows
    if isinstance(bins, SparseBins):
        for part in _as_sparse(block_slice, device, max_values):
            _bin_entries(part, bin_columns, bins, first_row, device, max_values)
            first_row += part.rows
            del part  # Before the next is made.
        return
    step = (
        block_rows.stop if isinstance(values, device.xp.ndarray) else max(max_values // bin_columns.count_, 1)
    )
    for begin in range(block_rows.start, block_rows.stop, step):
        end = min(begin + step, block_rows.stop)
        dense = block_slice.upload_features(begin, end, device)
        device.bin_rows(dense, bin_columns, bins, first_row + begin - block_rows.start)
        del dense  # Before the next is made.


def _as_sparse(block_slice: _BlockSlice, device: Backend, max_values: int) -> Iterator[CsrMatrix]:
    values, block_rows = block_slice.values, block_slice.block_rows
    if isinstance(values, CsrMatrix):
        yield values.slice(block_rows.start, block_rows.stop)
        return
    step = max(min(max_values // _SPARSIFY_COST, _MAX_SPARSIFIED_CELLS) // values.shape[1], 1)
    for begin in range(block_rows.start, block_rows.stop, step):
        yield CsrMatrix.from_dense(
            block_slice.upload_features(begin, min(begin + step, block_rows.stop), device)
        )


def _bin_entries(
    values: CsrMatrix,
    bin_columns: BinColumnTables,
    bins: SparseBins,
    first_row: int,
    device: Backend,
    max_values: int,
) -> None:
    first, end = int(values.indptr[0]), int(values.indptr[-1])
    shift = (int(device.download(bins.starts[first_row])) if first_row else 0) - first
    starts = bins.starts[first_row : first_row + values.rows + 1]
    starts[:] = device.upload(values.indptr)
    starts += shift
    for begin in range(first, end, max_values):
        part = slice(begin, min(begin + max_values, end))
        features = device.upload(values.indices[part].astype(np.int32, copy=False))
        device.bin_entries(features, device.upload(values.data[part]), bin_columns, bins, begin + shift)


def _copy_columns(
    block_slice: _BlockSlice, columns: dict[str, Array], first_row: int, size: int, device: Backend
) -> None:
    for role in ROLES:
        if (part := block_slice.upload_role(role, device)) is not None:
            if role not in columns:
                columns[role] = device.row_array((*part.shape[:-1], size), np.float32)
            # Unlike an assignment, a contiguous copy has no GPU kernel to compile.
            device.xp.copyto(columns[role][..., first_row : first_row + part.shape[-1]], part)
            del part  # Before the next is made.
