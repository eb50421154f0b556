"""Counts a tree's collectives, their bytes, and the times that the host waits for the device."""

import shutil
from collections import Counter
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest

import gpuboost as gb
from benchmarks.traffic import Collective, collectives_of_tree
from gpuboost.collective import Communicator, SingleRank, communicator
from gpuboost.engine.tree.reduce_scatter import plan_feature_shards
from gpuboost.kernels.devices import open_backend
from tests.clusters import start_cluster
from tests.collective.test_host import gang, on_each
from tests.kernels import naive

ROWS, DEPTH, NARROW, WIDE = 1800, 4, 12, 700
KINDS = {"reduce_in_place": "all-reduce", "reduce_scatter": "reduce-scatter", "gather_in_place": "all-gather"}
NEEDS_WORKERS = pytest.mark.skipif(not shutil.which("dask-cuda-worker"), reason="needs dask-cuda")


class Counting:
    """Stands between the engine and a real communicator."""

    def __init__(self, comm):
        self._comm, self.collectives, self.others = comm, [], Counter()

    def __getattr__(self, name):
        found = getattr(self._comm, name)
        if not callable(found) or name == "raise_if_aborted":
            return found

        def counted(*arguments):
            if name in KINDS:
                self.collectives.append(Collective(KINDS[name], arguments[0].nbytes))
            else:
                self.others[name] += 1
            return found(*arguments)

        return counted


def sample(features):
    return (*naive.random_features(ROWS, features, seed=5, categories=300), naive.random_gradients(ROWS, 6))


def grow_counting(comm, device_name, features, **options):
    """Return the tree's nodes and conditions, its collectives, and how often the host waited or spoke."""
    (values, bin_columns, gradients), counting = sample(features), Counting(comm)
    own = slice(comm.rank, None, comm.size)
    with open_backend(device_name, counting, threads=1) as device:
        device.is_async = True  # The CPU then takes a GPU's steps.
        options |= {"comm": counting, "max_depth": DEPTH}
        fixture = naive.TreeFixture(device, values[own], bin_columns, gradients[own], **options)
        units = device.upload(fixture.units)
        # A GPU captures the second call, which would fail at any wait.
        grow = device.capture(lambda: fixture.grower.grow(0, [fixture.gradients], units, [fixture.margins]))
        grow()
        counting.collectives, counting.others = [], Counter()
        with patch.object(device, "download", wraps=device.download) as download:
            grow()
        counts = list(counting.collectives), download.call_count + counting.others.total()
        fixture.grower.keep()
        tree = fixture.grower.collect()[0]
    return (tree.nodes.tobytes(), tree.conditions.tobytes()), *counts


def on_host_ranks(ranks, *arguments, **options):
    with gang(ranks) as transports:
        return on_each(transports, lambda one: grow_counting(Communicator(one), "cpu", *arguments, **options))


def on_one_rank(features, **options):
    return grow_counting(Communicator(SingleRank()), "cpu", features, **options)[0]


def expected(features, ranks):
    return on_one_rank(features), collectives_of_tree(sample(features)[1], DEPTH, ROWS, ranks), 0


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("features", [NARROW, WIDE])
def test_a_tree_makes_the_known_collectives_and_never_waits(features, ranks):
    assert on_host_ranks(ranks, features) == [expected(features, ranks)] * ranks


def test_counting_rows_adds_no_collective_and_no_wait(device_name):
    plain, counted = (
        grow_counting(Communicator(SingleRank()), device_name, NARROW, min_child_samples=rows)
        for rows in (0, 150)
    )
    assert counted[0] != plain[0]
    assert counted[1:] == plain[1:]


@pytest.mark.gpu
@NEEDS_WORKERS
def test_the_same_holds_in_a_graph_with_nccl():
    with start_cluster(0) as cluster, cluster.client() as client:
        cluster.add_dask_cuda_workers(2)
        with gb.reserve(client, n_gpus=2) as gpus:
            for features in (NARROW, WIDE):
                found = gpus.run(partial(grow_counting, device_name="cuda", features=features))
                assert found == [expected(features, 2)] * 2


def test_narrow_data_sends_each_bin_of_each_built_child_once_a_level():
    bin_columns = sample(NARROW)[1]
    column_bins = [
        2 + min(len(bin_columns.schema.features[f].categories) - first, 254)
        for f, first in zip(bin_columns.feature, bin_columns.first_category, strict=True)
        if first >= 0
    ]
    bins = sum(column_bins) + np.isfinite(bin_columns.cuts).sum() + 2 * (bin_columns.first_category < 0).sum()
    assert on_host_ranks(2, NARROW)[0][1] == [("all-reduce", built * bins * 16) for built in (1, 1, 2, 4)]


def test_wide_data_sends_little_over_half_of_an_all_reduces_bytes():
    bin_columns = sample(WIDE)[1]
    sent = sum(
        size * (2 if kind == "all-reduce" else 1)
        for kind, size in collectives_of_tree(bin_columns, 8, 10**6, 8)
    )
    assert 0.5 < sent / (2 * 128 * bin_columns.total_bins * 16) < 0.55


@pytest.mark.parametrize(
    "options",
    [
        {"colsample_bytree": 0.1},
        {"colsample_bynode": 0.02},
        {"max_leaves": 5},
        {"pool_bytes": 1 << 22},
        {"min_child_samples": 150},
    ],
)
def test_shards_and_the_all_reduce_that_stands_in_give_the_tree_of_one_rank(options):
    found = on_host_ranks(3, WIDE, **options)
    assert [tree for tree, _, _ in found] == [on_one_rank(WIDE, **options)] * 3
    assert any(kind == "reduce-scatter" for kind, _ in found[0][1]) == (
        not options.keys() & {"pool_bytes", "max_leaves"}
    )


def test_the_hosts_reduce_scatter_goes_piece_by_piece(monkeypatch):
    monkeypatch.setattr(communicator, "_HOST_CHUNK_BYTES", 3 * 8 * 4)
    parts = np.arange(3 * 3 * 5 * 2).reshape(3, 3, 5, 2)

    def scatter(transport):
        total = np.empty((5, 2), np.int64)
        Communicator(transport).reduce_scatter(parts[transport.rank], total)
        return total.tolist(), transport.call_counter.calls

    with gang(3) as transports:
        assert on_each(transports, scatter) == [(total, 3) for total in parts.sum(axis=0).tolist()]


def test_there_are_no_shards_if_one_would_be_empty():
    bin_columns = sample(WIDE)[1]
    assert plan_feature_shards(bin_columns, DEPTH, ROWS, 16)
    assert not plan_feature_shards(bin_columns, DEPTH, ROWS, WIDE + 1)


def test_train_takes_shards_on_wide_data_and_gives_the_same_model():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(600, 400)).astype(np.float32)
    data = values, values[:, ::50].sum(axis=1)
    options = {"params": {"device": "cpu", "max_depth": 3}, "num_boost_round": 2}
    with start_cluster(0, plain=2) as cluster, cluster.client() as client:
        client.run(note_scatters)
        assert (
            gb.train(client, data, n_workers=2, **options).fingerprint
            == gb.train(None, data, **options).fingerprint
        )
        assert list(client.run(lambda: Communicator.scatters).values()) == [4, 4]


def note_scatters():
    Communicator.scatters, scatter = 0, Communicator.reduce_scatter

    def noting(*arguments):
        Communicator.scatters += 1
        scatter(*arguments)

    Communicator.reduce_scatter = noting
