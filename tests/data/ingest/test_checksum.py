"""The checksum depends on every value, and not on the blocks, their layout or their device."""

from itertools import pairwise

import numpy as np
import pytest

from gpuboost.data.adapters.sparse import CsrMatrix
from gpuboost.data.binning.bin_columns import build_bin_columns
from gpuboost.data.binning.external_memory import (
    EntryCounter,
    PagedBins,
    PagePlacement,
    PageSplitter,
    StorageTier,
)
from gpuboost.data.binning.pages import bin_pages
from gpuboost.data.ingest import checksum
from gpuboost.data.ingest.blocks import EncodedBlock, EncodedRows
from gpuboost.data.schema import Feature, Schema
from gpuboost.data.sort_keys import order_key
from gpuboost.kernels.layouts import SparseLayout
from gpuboost.runtime.cpu.threads import Threads
from tests.samples import numeric_rows

VALUES, LABEL = numeric_rows(5000, 11)
VALUES[7, :8] = [np.inf, -np.inf, -0.0, 1e-40, -1e-40, -np.nan, 3.4028235e38, 1.2e-38]
WEIGHT = np.abs(LABEL)


def checksum_of(comm, values=VALUES, label=LABEL, weight=WEIGHT, cuts=(), place=np.asarray):
    blocks = [
        EncodedBlock(begin, place(values[begin:end]), label[begin:end], place(weight[begin:end]))
        for begin, end in pairwise([0, *cuts, len(values)])
    ]
    return checksum.checksum_rows(EncodedRows(blocks[::-1], len(values), True), Threads(3), comm)


@pytest.mark.parametrize("layout", [np.array, np.asfortranarray, lambda v: np.repeat(v, 2, axis=1)[:, ::2]])
def test_any_blocks_in_any_layout_on_either_device_give_one_checksum(comm, device, layout):
    for cuts in ((), (1, 2, 2100, 4999)):
        assert checksum_of(comm, layout(VALUES), cuts=cuts, place=device.upload) == checksum_of(comm)


def naive_sum(values, first_row):
    rows, columns = (np.arange(size, dtype=np.uint64) for size in values.shape)
    keys = checksum._key(rows + np.uint64(first_row))[:, None] * checksum._key(columns + np.uint64(2**62))
    return int((order_key(values).astype(np.uint32) * keys).sum())


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("shape", [(70_000, 9), (3_000_001, 1), (1, 1), (2, 700)])
def test_each_devices_kernel_agrees_with_array_operations(device, order, shape):
    any_bits = np.random.default_rng(0).integers(0, 2**32, shape, np.uint32).view(np.float32)
    for values in (VALUES, any_bits):
        on_device = device.upload(np.asarray(values, order=order))
        for part in (np.s_[:], np.s_[:, :1], np.s_[::3, ::-2]):
            if device.name == "cuda":
                found = checksum.sum_on_gpu(on_device[part], 2**33)
            else:
                found = checksum.sum_on_host(on_device[part], 2**33, Threads(3))
            assert found == naive_sum(values[part], 2**33)


def test_the_values_that_checkpoints_store_stay_the_same(comm):
    values = (np.arange(60, dtype=np.float32).reshape(20, 3) - 7) / 4
    block = EncodedBlock(0, values, values[:, 0], values[:, 1] + 9, values.T[:2], np.array([0, 8]))
    found = checksum.checksum_rows(EncodedRows([block], 20, True), Threads(1), comm)
    assert found == checksum.DataChecksum(20, 13275041009941610496, 58170204698987430, 9801638388855734272)


@pytest.mark.parametrize("stored", [np.array, np.asfortranarray, CsrMatrix.from_dense])
@pytest.mark.parametrize("has_sparse_bins", [False, True])
def test_binning_finds_the_checksum_of_a_pass_of_its_own(comm, device, stored, has_sparse_bins):
    margins = np.stack([LABEL, -WEIGHT])
    blocks = [
        EncodedBlock(
            begin, stored(VALUES[begin:end]), *(one[..., begin:end] for one in (LABEL, WEIGHT, margins))
        )
        for begin, end in [(0, 1700), (2000, 5000)]
    ]
    rows = EncodedRows(blocks, len(VALUES), True, margin_columns=2)
    expected = checksum.checksum_rows(rows, Threads(1), comm)

    columns = build_bin_columns(Schema(tuple(Feature(str(index)) for index in range(11)), True), [[0.0]] * 11)
    sparse_layout = SparseLayout(device.upload(columns.feature), device.upload(columns.first_bin_columns))
    layout = sparse_layout if has_sparse_bins else device.dense_layouts(len(columns))[0]
    shapes = PageSplitter(rows, EntryCounter(device.upload, 1 << 20)).pages(layout, np.inf, 1024)
    assert len(shapes) > len(blocks)
    bins = PagedBins(PagePlacement(layout, shapes, [StorageTier.DEVICE] * len(shapes)), device, None)
    builder = checksum.ChecksumBuilder(rows, Threads(1), comm)
    bin_pages(rows, columns.tables(device.upload), bins, device, 50_000, builder)
    assert builder.finish() == expected


def test_every_nan_and_both_zeros_are_alike_and_the_rows_stay_writable(comm):
    values = np.where(np.isnan(VALUES), np.int32(-1).view(np.float32), VALUES + np.float32(0))
    assert checksum_of(comm, values) == checksum_of(comm)
    assert values.flags.writeable


def test_the_smallest_change_shows_in_its_own_part(comm):
    before = checksum_of(comm)
    for part, name, array in (
        ("features", "values", VALUES),
        ("labels", "label", LABEL),
        ("weights", "weight", WEIGHT),
    ):
        nudged, swapped = array.copy(), array.copy()
        nudged.flat[-1] = np.nextafter(nudged.flat[-1], np.float32(9))
        swapped[[3, 4]] = swapped[[4, 3]]
        for other in (nudged, swapped, -array, array[..., ::-1]):
            after = vars(checksum_of(comm, **{name: other}))
            assert [key for key, value in vars(before).items() if after[key] != value] == [part]
