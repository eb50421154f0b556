"""Cuts are quantiles of the rows, whichever ranks and devices hold them."""

import tracemalloc
from collections import Counter

import numpy as np
import pytest
import scipy.sparse

from gpuboost.data.adapters import sparse
from gpuboost.data.binning import distinct
from gpuboost.data.binning.cuts import find_cuts
from gpuboost.data.binning.sample import Strata
from gpuboost.data.ingest.blocks import EncodedBlock, EncodedRows
from gpuboost.data.ingest.checksum import checksum_rows
from gpuboost.data.schema import Feature, Schema
from gpuboost.errors import DataError
from gpuboost.kernels.cpu.backend import CpuBackend
from gpuboost.runtime.cpu.threads import Threads
from tests.data.ranks import on_ranks


def rows_of(stored, weight=None, spans=None):
    is_sparse = isinstance(stored, sparse.CsrMatrix)
    total = stored.rows if is_sparse else len(stored)
    blocks = [
        EncodedBlock(
            begin,
            stored.slice(begin, end) if is_sparse else stored[begin:end],
            np.zeros(end - begin, np.float32),
            None if weight is None else weight[begin:end],
        )
        for begin, end in ([(0, total)] if spans is None else spans)
    ]
    return EncodedRows(blocks, total, weight is not None)


def schema_of(width):
    return Schema(tuple(Feature(str(index)) for index in range(width)), True)


def cuts_of(device, comm, values, weight=None, max_bin=256, spans=None):
    values = np.float32(values).reshape(len(values), -1)
    return find_cuts(rows_of(values, weight, spans), schema_of(values.shape[1]), max_bin, device, comm)


def as_sparse(values, place=np.asarray):
    """Some of the missing values are stored."""
    rows, columns = np.nonzero(~np.isnan(values) | (np.arange(len(values)) % 50 == 0)[:, None])
    matrix = scipy.sparse.csr_array((values[rows, columns], (rows, columns)), values.shape)
    return sparse.CsrMatrix(place(matrix.indptr), place(matrix.indices), place(matrix.data), values.shape[1])


def varied_rows(weighted, rows=100_000):
    rng = np.random.default_rng(0)
    columns = [
        np.sort(rng.normal(size=rows)),
        rng.zipf(1.5, rows),
        np.arange(rows) // 300,
        np.arange(rows) // 500,
        np.where(rng.random(rows) < 0.02, rng.normal(size=rows), np.nan),
        np.where(np.arange(rows) < 300, np.arange(rows), np.nan),
        rng.choice([-np.inf, -0.0, 0.0, 1e-42, 7, np.nan], rows),
        np.where(rng.random(rows) < 0.5, rng.integers(-2, 3, rows), rng.normal(size=rows)),
        np.full(rows, np.nan),
    ]
    weight = np.float32(rng.exponential(size=rows) * (np.arange(rows) > 400)) if weighted else None
    return np.float32(np.stack(columns, axis=1)), weight


def outcome(rows, width, device, comm, *budgets):
    cuts = find_cuts(rows, schema_of(width), 256, device, comm, *budgets)
    return [one.tolist() for one in cuts], checksum_rows(rows, Threads(2), comm)


def bin_sizes(values, cuts, weight=None):
    return np.bincount(np.searchsorted(cuts, np.float32(values), side="right"), weight)


@pytest.mark.parametrize(("max_bin", "bins"), [(2, 2), (16, 16), (255, 255), (256, 255), (1024, 1017)])
def test_continuous_values_fall_into_equal_bins(device, comm, max_bin, bins):
    values = np.random.default_rng(0).lognormal(size=50_000) - 2
    sizes = bin_sizes(values, *cuts_of(device, comm, values, max_bin=max_bin))
    assert len(sizes) == bins
    assert sizes.max() - sizes.min() <= 2


def test_periodic_rows_are_sampled_fairly(device, comm):
    values = np.arange(2**20) % 4096
    sizes = bin_sizes(values, *cuts_of(device, comm, values))
    assert len(sizes) == 255
    assert sizes.max() < 1.35 * sizes.mean()


def test_weights_count_as_repeated_rows(device, comm):
    values = np.random.default_rng(0).random(40_000)
    weight = np.float32(np.where(values > 0.9, 50, values > 0.2))
    (cuts,) = cuts_of(device, comm, values, weight, max_bin=32)
    sizes = bin_sizes(values, cuts, weight)
    assert sizes.max() < 1.05 * sizes.min()


def test_huge_weights_leave_the_other_rows_a_part_of_the_cuts(device, comm):
    values = np.random.default_rng(0).random(40_000)
    (cuts,) = cuts_of(device, comm, values, np.float32(np.where(values > 0.9, 1e9, 1)))
    assert 40 < (cuts < 0.9).sum() < 80


@pytest.mark.parametrize("different", [12, 400, 10**6])
def test_rows_of_weight_zero_supply_no_cuts(device, comm, different, monkeypatch):
    monkeypatch.setattr(distinct, "_CHUNK_CELLS", 64)
    rng = np.random.default_rng(0)
    values = rng.integers(0, different, 3000)
    kept = values % 2 == 0
    order = np.argsort(~kept[:1000], kind="stable")  # A block with no such row, and one with only such.
    values[:1000], kept[:1000] = values[order], kept[order]
    spans = [(0, 300), (300, 700), (700, 1000), (1000, 3000)]
    (cuts,) = cuts_of(device, comm, values, np.float32(np.where(kept, 1, -0.0)), spans=spans)
    np.testing.assert_array_equal(cuts, *cuts_of(device, comm, values[kept]))


def test_a_value_seen_once_in_a_million_rows_gets_its_bin(device, comm):
    values = np.arange(10**6) % 3
    values[777_777] = 9
    assert cuts_of(device, comm, values)[0].tolist() == [1, 2, 9]


@pytest.mark.parametrize("hidden_by", ["absence", "weight"])
@pytest.mark.parametrize("count", [300, 20_000])
def test_a_feature_that_few_rows_show_still_gets_equal_bins(device, comm, count, hidden_by):
    rng = np.random.default_rng(0)
    values, shown = rng.normal(size=2_000_000), rng.permutation(2_000_000) < count
    if hidden_by == "absence":
        (cuts,) = cuts_of(device, comm, np.where(shown, values, np.nan))
    else:
        (cuts,) = cuts_of(device, comm, values, np.float32(shown))
    sizes = bin_sizes(values[shown], cuts)
    assert len(sizes) == 255
    assert sizes.max() < 1.8 * sizes.mean()


def test_a_frequent_value_gets_one_bin_and_leaves_the_others(device, comm):
    rng = np.random.default_rng(0)
    values = np.where(rng.random(60_000) < 0.9, 0, rng.normal(size=60_000))
    sizes = np.sort(bin_sizes(values, *cuts_of(device, comm, values)))
    assert len(sizes) >= 250
    assert sizes[-1] == (values == 0).sum()
    assert sizes[-2] < 30


def test_cuts_are_finite_whatever_the_values(device, comm):
    rng = np.random.default_rng(0)
    special = rng.choice([-np.inf, np.inf, np.nan, -0.0, 0.0, 1e-42], 5000)
    mixed = np.where(rng.random(5000) < 0.5, special, rng.normal(size=5000))
    few, many, missing, constant = cuts_of(
        device, comm, np.stack([special, mixed, special * np.nan, np.ones(5000)], axis=1)
    )
    assert few.tolist() == [0, np.finfo(np.float32).max]
    assert len(many) > 200
    assert np.isfinite(many).all()
    assert (np.diff(many.astype(float)) > 0).all()
    assert len(missing) == len(constant) == 0


@pytest.mark.parametrize("weighted", [False, True])
def test_cuts_and_checksum_are_the_same_whatever_the_ranks_hold_and_may_use(comm, weighted, monkeypatch):
    monkeypatch.setattr(sparse, "_CHUNK_SIZE", 9000)
    values, weight = varied_rows(weighted)
    shares = [
        rows_of(as_sparse(values), weight, [(0, 10), (60_000, len(values))]),
        rows_of(values, weight, []),
        rows_of(values, weight, [(10, 60_000)]),
    ]

    def on_rank(gang):
        budgets = [(1 << 30, 1 << 30), (1 << 22, 1), (30_000, 1)][gang.rank]
        found = outcome(shares[gang.rank], values.shape[1], CpuBackend(gang, 1), gang, *budgets)
        gang.barrier()
        return found

    expected = outcome(rows_of(values, weight), values.shape[1], CpuBackend(comm, 1), comm)
    assert on_ranks(3, on_rank) == [expected] * 3


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("max_bytes", [200_000, 1 << 30])
def test_cuts_and_checksum_are_the_same_for_any_kind_of_block_on_any_device(
    device, comm, weighted, max_bytes
):
    values, weight = varied_rows(weighted)
    width, spans = values.shape[1], [(0, 30_001), (30_001, len(values))]
    expected = outcome(rows_of(values, weight), width, CpuBackend(comm, 1), comm)
    for place in (np.asarray, device.upload):
        for stored in (place(values), as_sparse(values, place)):
            rows = rows_of(stored, place(weight) if weighted else None, spans)
            assert outcome(rows, width, device, comm, max_bytes) == expected


def test_threads_find_the_few_values_of_sparse_rows_that_one_does(comm, monkeypatch):
    monkeypatch.setattr(sparse, "_CHUNK_SIZE", 9000)
    monkeypatch.setattr("gpuboost.runtime.cpu.threads._STEPS_PER_THREAD", 100)
    values, weight = varied_rows(weighted=True)

    def found(stored, threads):
        rows, wanted = rows_of(stored, weight), np.ones(values.shape[1], bool)
        few = distinct.few_distinct_values(rows, wanted, 255, CpuBackend(comm, 1), comm, 1 << 30, threads)
        return {feature: one.tolist() for feature, one in few.items()}

    expected = found(values, Threads(1))
    assert len(expected[3]) == 200
    assert found(as_sparse(values), Threads(1)) == found(as_sparse(values), Threads(4)) == expected


def test_thousands_of_features_each_get_their_own_cuts(device, comm):
    values = np.float32(np.random.default_rng(0).permutation(40)[:, None] + np.arange(4100))
    for stored in (values, as_sparse(values)):
        cuts = find_cuts(rows_of(stored), schema_of(4100), 4, device, comm)
        np.testing.assert_array_equal(cuts, np.arange(4100)[:, None] + [10, 20, 30])


def test_blocks_are_read_no_more_often_for_many_features_than_for_few(comm):
    class Counting:
        def __init__(self, block):
            self.block, self.reads = block, Counter()

        def __getattr__(self, name):
            self.reads[name] += 1
            return getattr(self.block, name)

    for width in (2, 300):
        rng = np.random.default_rng(0)
        (block,) = rows_of(rng.random((4000, width), np.float32), rng.random(4000, np.float32)).blocks
        block = Counting(block)
        find_cuts(EncodedRows([block], 4000, True), schema_of(width), 256, CpuBackend(comm, 1), comm, 1 << 20)
        assert (block.reads["values"], block.reads["weight"]) == (2, 3)


def test_the_memory_for_wide_sparse_rows_follows_their_entries(comm):
    rng, rows, width = np.random.default_rng(0), 100_000, 65_535
    positions = np.int32(width ** rng.random(rows)) - 1
    matrix = sparse.CsrMatrix(np.arange(rows + 1), positions, rng.random(rows, np.float32), width)
    outcome(rows_of(matrix.slice(0, 9000)), width, CpuBackend(comm, 1), comm)  # Compiles.
    tracemalloc.start()
    try:
        cuts, _ = outcome(rows_of(matrix), width, CpuBackend(comm, 1), comm)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 60e6
    assert len(cuts[0]) == 254
    assert cuts[900] == np.sort(matrix.data[positions == 900])[1:].tolist() != []


@pytest.mark.parametrize(("total", "count"), [(7, 7), (10, 7), (1000, 64), (2**40, 50)])
def test_the_sample_is_the_same_wherever_the_rows_are_cut(total, count):
    strata = Strata(total, count)
    whole = strata.picks_between(0, total, np)
    assert len(np.unique(whole)) == count
    for cut in np.unique(np.concatenate([whole, whole + 1, np.arange(count) * total // count])).tolist():
        parts = [strata.picks_between(0, cut, np), strata.picks_between(cut, total, np)]
        np.testing.assert_array_equal(np.concatenate(parts), whole)


@pytest.mark.gpu
def test_a_gpu_picks_the_rows_that_the_host_does():
    import cupy

    for total, count in [(10, 7), (285_000, 65_536), (2**40, 5000)]:
        on_gpu, on_host = (Strata(total, count).picks_between(3, total - 2, xp) for xp in (cupy, np))
        np.testing.assert_array_equal(on_gpu.get(), on_host)


@pytest.mark.parametrize("index", [-1, 3])
def test_a_sparse_index_outside_the_shape_is_refused(index):
    matrix = scipy.sparse.csr_array(np.eye(3))
    matrix.indices[1] = index
    with pytest.raises(DataError, match="3 columns, but its indices run from"):
        sparse.read_sparse(matrix)
