from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from gpuboost.collective import Communicator
from gpuboost.collective.host import HostTransport
from gpuboost.data import cuts as cuts_module
from gpuboost.data import sample
from gpuboost.data.blocks import Block, Rows
from gpuboost.data.cuts import find_cuts
from gpuboost.data.sample import Stretches
from gpuboost.data.schema import Feature, Schema
from gpuboost.engine.cpu.device import CpuDevice


def cuts_of(device, comm, values, weight=None, max_bin=256, spans=None):
    values = np.float32(values).reshape(len(values), -1)
    blocks = [
        Block(begin, values[begin:end], np.zeros(end - begin), None if weight is None else weight[begin:end])
        for begin, end in ([(0, len(values))] if spans is None else spans)
    ]
    schema = Schema(tuple(Feature(str(index)) for index in range(values.shape[1])), True)
    return find_cuts(Rows(blocks, len(values), weight is not None), schema, max_bin, device, comm)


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


@pytest.mark.parametrize("different", [12, 400, 10**6])
def test_rows_of_weight_zero_supply_no_cuts(device, comm, different, monkeypatch):
    monkeypatch.setattr(cuts_module, "_SLAB_CELLS", 64)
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
def test_cuts_are_the_same_however_the_ranks_share_the_rows(comm, weighted, monkeypatch):
    monkeypatch.setattr(cuts_module, "WORDS_PER_SORT", 3 << 16)
    monkeypatch.setattr(sample, "WORDS_PER_SORT", 50_000)
    rng, rows = np.random.default_rng(0), 100_000
    sparse = np.where(rng.random(rows) < 0.02, rng.normal(size=rows), np.nan)
    columns = [
        np.sort(rng.normal(size=rows)),
        rng.zipf(1.5, rows),
        np.arange(rows) // 300,
        np.arange(rows) // 500,
    ]
    values = np.stack([*columns, sparse, np.where(np.arange(rows) < 300, np.arange(rows), np.nan)], axis=1)
    weight = np.float32(rng.exponential(size=rows) * (np.arange(rows) > 400)) if weighted else None
    shares = [[(0, 10), (60_000, rows)], [], [(10, 60_000)]]
    transports = [HostTransport(rank, 3, "secret") for rank in range(3)]
    addresses = [transport.listen("tcp://127.0.0.1") for transport in transports]

    def on_rank(transport, spans):
        with closing(transport):
            transport.connect(addresses)
            gang = Communicator(transport)
            found = cuts_of(CpuDevice(gang, 1), gang, values, weight, spans=spans)
            gang.barrier()
            return [cuts.tolist() for cuts in found]

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(on_rank, transports, shares))
    assert found == [[cuts.tolist() for cuts in cuts_of(CpuDevice(comm, 1), comm, values, weight)]] * 3


@pytest.mark.parametrize(("total", "count"), [(7, 7), (10, 7), (1000, 64), (2**40, 50)])
def test_the_sample_is_the_same_wherever_the_rows_are_cut(total, count):
    stretches = Stretches(total, count)
    whole = stretches.picks_between(0, total, np)
    assert len(np.unique(whole)) == count
    for cut in np.unique(np.concatenate([whole, whole + 1, np.arange(count) * total // count])).tolist():
        parts = [stretches.picks_between(0, cut, np), stretches.picks_between(cut, total, np)]
        np.testing.assert_array_equal(np.concatenate(parts), whole)
