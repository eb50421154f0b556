"""Counts a tree's collectives, their bytes, and the times that the host waits for the device."""

import shutil
from collections import Counter
from functools import cache, partial
from itertools import product
from unittest.mock import patch

import numpy as np
import pytest

import gpuboost as gb
from benchmarks.traffic import Collective, collectives_of_tree, sent_bytes
from gpuboost.collective import Communicator, SingleRank, host
from gpuboost.collective.link import measure_link
from gpuboost.engine.boosting.params import BoostingParams
from gpuboost.engine.tree import exchange, message_plan
from gpuboost.engine.tree.bin_format import WIDEST_FORMAT
from gpuboost.engine.tree.exchange import HistogramExchange
from gpuboost.kernels.cpu.messages import CpuMessageKernels
from gpuboost.kernels.devices import open_backend
from gpuboost.kernels.structs import NODE
from tests.clusters import start_cluster
from tests.collective.test_host import gang, on_each
from tests.kernels import naive

ROWS, DEPTH, NARROW, WIDE = 1800, 4, 12, 700
KINDS = {"reduce_in_place": "all-reduce", "reduce_scatter": "reduce-scatter", "gather_in_place": "all-gather"}
SQUARED_ERROR, SAMPLED = (
    {"objective": "reg:squarederror"},
    {"colsample_bytree": 0.8, "colsample_bylevel": 0.3},
)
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


@cache
def sample(features):
    values, bin_columns = naive.random_features(ROWS, features, seed=5, categories=300)
    return values, bin_columns, naive.random_gradients(ROWS, 6)


def grow_counting(comm, device_name, features, is_async=True, **options):
    """Return the tree's nodes and conditions, its collectives, and how often the host waited or spoke."""
    (values, bin_columns, gradients), counting = sample(features), Counting(comm)
    if options.get("objective") == "reg:squarederror":
        gradients = gradients * np.float32([1, 0]) + np.float32([0, 1])
    own = slice(comm.rank, None, comm.size)
    with open_backend(device_name, counting, threads=1) as device:
        device.is_async = is_async  # If so, the CPU takes a GPU's steps.
        options = {"comm": counting, "max_depth": DEPTH} | options
        fixture = naive.TreeFixture(device, values[own], bin_columns, gradients[own], **options)
        units = device.upload(fixture.units)
        # A GPU captures the second call, which would fail at any wait.
        grow = device.capture(lambda: fixture.grower.grow(0, [fixture.gradients], units, [fixture.margins]))
        grow()
        counting.collectives, counting.others = [], Counter()
        with (
            patch.object(device, "download", wraps=device.download) as download,
            patch.object(device, "start_download", wraps=device.start_download) as start_download,
        ):
            grow()
        counts = (
            list(counting.collectives),
            download.call_count + start_download.call_count + counting.others.total(),
        )
        fixture.grower.keep()
        tree = next(fixture.grower.collect(1))
    tree.nodes["parent_slot"] = 0  # It depends on the memory that histograms have.
    return (tree.nodes.tobytes(), tree.conditions.tobytes()), *counts


def on_host_ranks(ranks, *arguments, **options):
    with gang(ranks) as transports:
        return on_each(transports, lambda one: grow_counting(Communicator(one), "cpu", *arguments, **options))


def on_one_rank(features, **options):
    return grow_counting(Communicator(SingleRank()), "cpu", features, **options)[0]


def expected(features, ranks, options):
    params = BoostingParams(max_depth=DEPTH, **options)
    return on_one_rank(features, **options), collectives_of_tree(sample(features)[1], params, ROWS, ranks), 0


@pytest.mark.parametrize(("ranks", "options"), [(2, {}), (3, SQUARED_ERROR), (3, SAMPLED)])
@pytest.mark.parametrize("features", [NARROW, WIDE])
def test_a_tree_makes_the_known_collectives_and_never_waits(features, ranks, options):
    assert on_host_ranks(ranks, features, **options) == [expected(features, ranks, options)] * ranks


def test_one_rank_packs_nothing(monkeypatch):
    for name in ("list_sent_bins", "pack_histograms", "unpack_histograms", "pick_best_splits"):
        monkeypatch.delattr(CpuMessageKernels, name)
    nodes, _ = on_one_rank(WIDE, **SAMPLED)
    assert len(nodes) > 3 * NODE.itemsize


def test_counting_rows_adds_no_collective_and_no_wait(device_name):
    plain, counted = (
        grow_counting(Communicator(SingleRank()), device_name, NARROW, min_child_samples=rows)
        for rows in (0, 150)
    )
    assert counted[0] != plain[0]
    assert counted[1:] == plain[1:]


@pytest.mark.gpu
@NEEDS_WORKERS
def test_the_same_holds_in_a_graph_with_nccl_whose_link_can_be_measured():
    with start_cluster(0) as cluster, cluster.client() as client:
        cluster.add_dask_cuda_workers(2)
        with gb.reserve(client, n_gpus=2) as gpus:
            for features, options in product((NARROW, WIDE), ({}, SQUARED_ERROR, SAMPLED)):
                found = gpus.run(partial(grow_counting, device_name="cuda", features=features, **options))
                assert found == [expected(features, 2, options)] * 2
            trees = [on_one_rank(features, **options) for features, options in OVERLAPPED[:3]]
            assert gpus.run(grow_overlapped) == [trees] * 2
            (link,) = set(gpus.run(measure_gpu_link))
    assert 0 < link.latency < 1
    assert link.bytes_per_second > 1e6


def measure_gpu_link(comm):
    import cupy

    return measure_link(comm, cupy)


def test_narrow_data_sends_each_bin_of_each_built_child_once_a_level():
    bin_columns = sample(NARROW)[1]
    column_bins = [
        2 + min(len(bin_columns.schema.features[f].categories) - first, 254)
        for f, first in zip(bin_columns.feature, bin_columns.first_category, strict=True)
        if first >= 0
    ]
    bins = sum(column_bins) + np.isfinite(bin_columns.cuts).sum() + 2 * (bin_columns.first_category < 0).sum()
    assert on_host_ranks(2, NARROW)[0][1] == [("all-reduce", built * bins * 8) for built in (1, 1, 2, 4)]


def test_wide_data_sends_little_over_half_of_an_all_reduces_bytes():
    bin_columns = sample(WIDE)[1]
    collectives = collectives_of_tree(bin_columns, BoostingParams(max_depth=8), 10**6, 8, WIDEST_FORMAT)
    all_reduce = Collective("all-reduce", 128 * bin_columns.total_bins * 16)
    assert 0.5 < sent_bytes(collectives, 8) / sent_bytes([all_reduce], 8) < 0.55


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("features", "options"),
    [
        (NARROW, {"colsample_bytree": 0.2, "key": 1}),
        (NARROW, {**SAMPLED, "sparse": True, "interaction_constraints": [[0, 2, 5], [1, 3, 4, 6, 8]]}),
        (NARROW, {**SQUARED_ERROR, "min_child_samples": 150}),
        (NARROW, {"colsample_bylevel": 0.3, "max_depth": 0}),
        (NARROW, {**SAMPLED, "max_depth": 7, "pool_bytes": 1 << 19}),
        (NARROW, {**SAMPLED, "pool_bytes": 1 << 16}),
        (NARROW, {"is_wide": True, "units": (2.0**-48, 2.0**-48)}),
        (WIDE, {"colsample_bytree": 0.1}),
        (WIDE, {**SAMPLED, "colsample_bynode": 0.1}),
        (WIDE, {"max_leaves": 5, "max_depth": 0}),
        (WIDE, {**SAMPLED, "pool_bytes": 1 << 23}),
        (WIDE, {"min_child_samples": 150}),
    ],
)
def test_several_ranks_grow_the_tree_of_one(features, options, is_async):
    found = on_host_ranks(3, features, is_async, **options)
    assert [tree for tree, _, _ in found] == [on_one_rank(features, is_async=is_async, **options)] * 3
    assert any(kind == "reduce-scatter" for kind, _ in found[0][1]) == (features == WIDE)


def test_a_large_level_is_sent_in_parts(monkeypatch):
    three_nodes = 3 * 8 * sample(NARROW)[1].total_bins
    monkeypatch.setattr(message_plan, "_MAX_MESSAGE_BYTES", {"cpu": three_nodes, "cuda": three_nodes})
    found = on_host_ranks(2, NARROW)
    assert found == [expected(NARROW, 2, {})] * 2
    assert len(found[0][1]) == DEPTH + 1


def overlapping_always():
    return patch.multiple(exchange, _MIN_OVERLAPPED_BYTES=0, _MIN_OVERLAPPED_ADDITIONS=0)


OVERLAPPED = [
    (WIDE, {}),
    (WIDE, {"max_depth": 7, "min_child_samples": 150}),  # Its last stages have no nodes.
    (NARROW, {**SAMPLED, "sparse": True}),
    (NARROW, {"max_depth": 0, "min_child_weight": 20}),
    (NARROW, {"max_depth": 7, "pool_bytes": 1 << 19}),
]


@pytest.mark.parametrize(("features", "options"), OVERLAPPED)
def test_a_level_that_travels_while_it_is_built_gives_the_same_tree_from_the_same_bytes(features, options):
    (tree, at_once, waits), _ = on_host_ranks(2, features, **options)
    with overlapping_always():
        found, of_other = on_host_ranks(2, features, **options)
    assert found == of_other
    assert (found[0], sent_bytes(found[1], 2), found[2]) == (tree, sent_bytes(at_once, 2), waits)
    assert len(found[1]) > len(at_once)


def grow_overlapped(comm):
    with overlapping_always():
        # A graph cannot hold the growers that wait for the device.
        return [grow_counting(comm, "cuda", features, **options)[0] for features, options in OVERLAPPED[:3]]


def test_a_rank_whose_shard_is_empty_takes_part(monkeypatch):
    monkeypatch.setattr("gpuboost.engine.tree.inputs.plan_messages", message_plan.MessagePlan)
    found = on_host_ranks(3, NARROW, colsample_bytree=0.1)
    assert [tree for tree, _, _ in found] == [on_one_rank(NARROW, colsample_bytree=0.1)] * 3


def test_the_hosts_reduce_scatter_goes_piece_by_piece(monkeypatch):
    monkeypatch.setattr(host, "_CHUNK_BYTES", 8 * 4)
    parts = np.arange(3 * 3 * 5 * 2).reshape(3, 3, 5, 2)

    def scatter(transport):
        total = np.empty((5, 2), np.int64)
        Communicator(transport).reduce_scatter(parts[transport.rank], total)
        return total.tolist()

    with gang(3) as transports:
        assert on_each(transports, scatter) == parts.sum(axis=0).tolist()


@pytest.fixture(scope="module")
def client():
    with start_cluster(0, plain=2) as cluster, cluster.client() as connected:
        connected.run(note_collectives)
        yield connected


def note_collectives():
    """Make a worker list the collectives of its trees."""
    Communicator.noted, start = [], HistogramExchange.__init__

    def noting(own, *arguments):
        counting = Counting(arguments[-1])
        Communicator.noted = counting.collectives
        start(own, *arguments[:-1], counting)

    HistogramExchange.__init__ = noting


def bytes_a_tree(client, features, weight=None, rounds=4, **params):
    """Train on two workers, and return what one sent as a share of whole histograms of 16 bytes a bin."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(5000, features)).astype(np.float32)
    label = values[:, ::5].sum(axis=1)
    data = gb.Dataset(values, label=np.where(label > 1, 1, label), weight=weight and np.resize(weight, 5000))
    options = {"params": {"device": "cpu", "max_depth": DEPTH, **params}, "num_boost_round": rounds}
    model = gb.train(client, data, n_workers=2, **options)
    assert model.fingerprint == gb.train(None, data, **options).fingerprint
    collectives, of_other = client.run(lambda: [tuple(one) for one in Communicator.noted]).values()
    assert collectives == of_other
    is_sharded = any(kind == "reduce-scatter" for kind, _ in collectives)
    assert is_sharded == (features > 300)
    whole = Collective(
        "reduce-scatter" if is_sharded else "all-reduce", 2 ** (DEPTH - 1) * features * 256 * 16
    )
    return sent_bytes(collectives, 2) / rounds / sent_bytes([whole], 2)


@pytest.mark.parametrize("features", [80, 400])
def test_bytes_fall_with_the_sampled_columns_and_by_half_for_squared_error(client, features):
    full = bytes_a_tree(client, features)
    assert full == pytest.approx(0.5, rel=0.03)
    for share in (0.5, 0.25):
        assert bytes_a_tree(client, features, colsample_bytree=share) / full == pytest.approx(share, rel=0.05)
        # The last level sends its share. Those above also send what the levels below will subtract from.
        needed = np.average(1 - (1 - share) ** np.arange(DEPTH, 0, -1), weights=[1, 1, 2, 4])
        assert bytes_a_tree(client, features, colsample_bylevel=share) / full == pytest.approx(
            needed, rel=0.08
        )


def uneven_hessians(y_true, margin):
    return margin - y_true, np.where(margin > y_true, 1.7, 1.0)


@pytest.mark.parametrize(
    "options",
    [
        {"weight": [1, 0.3, 2]},
        {"weight": [32, 32, 31]},
        {"scale_pos_weight": 3.3},
        {"subsample": 0.5, "sampling_method": "gradient_based"},
        {"objective": uneven_hessians},
    ],
)
def test_hessians_that_are_not_counts_travel_whole(client, options):
    assert 0.53 < bytes_a_tree(client, NARROW, rounds=2, **options) < 0.7
