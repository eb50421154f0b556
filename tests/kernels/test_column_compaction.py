"""A compact page of a tree's columns gives the trees that the whole page does."""

import numpy as np
import pytest

import gpuboost as gb
from gpuboost.data.binning.bin_columns import build_bin_columns
from gpuboost.data.schema import Feature, FeatureKind, Schema
from gpuboost.kernels.cuda import column_compaction, histogram
from gpuboost.kernels.cuda.column_compaction import ColumnMerger, ColumnPacker, cheapest_kind
from gpuboost.kernels.cuda.feature_groups import dense_layouts
from gpuboost.kernels.layouts import ColumnUse, DenseBins
from tests.kernels import naive
from tests.samples import numeric_rows


@pytest.fixture
def any_size_pays(monkeypatch):
    monkeypatch.setattr(column_compaction, "_MIN_SAVED_ADDITIONS", 0)


def features_of_few_values(rows, features, max_bins):
    """Some have fewer bins than the others, and every second has gaps."""
    rng = np.random.default_rng(features)
    values = rng.normal(size=(rows, features)).astype(np.float32)
    values[:, ::2][rng.random(values[:, ::2].shape) < 0.2] = np.nan
    cuts = [
        np.linspace(-1, 1, max(max_bins - 2 - index % 3, 0), dtype=np.float32) for index in range(features)
    ]
    schema = Schema(tuple(Feature(str(index)) for index in range(features)), True)
    return values, naive.BinColumnsWithSchema(**vars(build_bin_columns(schema, cuts)), schema=schema)


ways_to_sum = pytest.mark.parametrize(
    "options",
    [
        {},
        {"units": (2.0**-28, 2.0**-28)},
        {"units": (2.0**-28, 2.0**-28), "replaces": True},
        {"units": (2.0**-40, 2.0**-40), "is_wide": True},
        {"max_depth": 14, "subsample": 0.9, "min_child_samples": 3},
    ],
    ids=["plain", "carries", "carries without clearing", "wide sums", "deep"],
)


def grown_on_both_devices(comm, monkeypatch, values, bin_columns, options):
    """Checks that they give one tree, and returns the GPU's packing."""
    options = {"max_depth": 6, "spare_bytes": 1 << 30} | options
    if options.pop("replaces", False):
        monkeypatch.setattr(histogram, "MIN_BYTES_TO_REPLACE", 0)
    gradients, found = naive.random_gradients(len(values), 2).clip(-3, 3), []
    for fixture in naive.fixtures_on_both_devices(comm, values, bin_columns, gradients, **options):
        tree = fixture.grow()
        sums = [tree.nodes[field].tolist() for field in ("gradient", "hessian")]
        found.append([sums, tree.conditions.tolist(), fixture.device.download(fixture.margins).tolist()])
    assert found[0] == found[1]
    assert len(tree.nodes) > 15
    return fixture.builder.column_compactor.page.packing


@pytest.mark.gpu
@pytest.mark.usefixtures("any_size_pays")
@ways_to_sum
@pytest.mark.parametrize(
    ("features", "max_bins", "fraction", "per_byte"),
    [
        (300, None, 0.2, 1),
        (60, None, 0.2, 1),
        (301, 17, 0.3, 1),
        (600, 16, 0.4, 2),
        (601, 6, 0.1, 3),
        (200, 3, 1, 5),
        (99, 2, 1, 8),
    ],
)
def test_a_compact_page_gives_the_cpus_tree(
    comm, monkeypatch, features, max_bins, fraction, per_byte, options
):
    values, bin_columns = (
        features_of_few_values(4001, features, max_bins)
        if max_bins
        else naive.random_features(4001, features, 1)
    )
    options = {"colsample_bytree": fraction} | options
    assert grown_on_both_devices(comm, monkeypatch, values, bin_columns, options).per_byte == per_byte


def features_of_many_values(rows, features):
    """Most take four columns, and the others one, three or nine. One is categorical, and takes two."""
    values, bin_columns = naive.random_features(rows, features, 1, categories=0)
    values[:, 1] = np.random.default_rng(1).integers(0, 300, rows)
    described = list(bin_columns.schema.features)
    described[1] = Feature("1", FeatureKind.CATEGORY, tuple(range(300)))
    counts = [1016, 0, 2100, 600, 5, *[1000] * (features - 5)]
    cuts = [np.linspace(-2, 2, count, dtype=np.float32) for count in counts]
    schema = Schema(tuple(described), True)
    return values, naive.BinColumnsWithSchema(**vars(build_bin_columns(schema, cuts)), schema=schema)


def test_only_neighbouring_numeric_columns_of_a_feature_share_a_code():
    codes = [[column for column in code if column >= 0] for code in features_of_many_values(1, 5)[1].merged]
    assert codes == [[0, 1, 2, 3], [4], [5], [6, 7, 8, 9], [10, 11, 12, 13], [14], [15, 16, 17], [18]]


@pytest.mark.gpu
@pytest.mark.usefixtures("any_size_pays")
@ways_to_sum
@pytest.mark.parametrize(
    ("features", "more"), [(12, {}), (28, {"colsample_bytree": 0.9}), (44, {"pool_bytes": 1 << 20})]
)
def test_merged_columns_give_the_cpus_tree(comm, monkeypatch, features, more, options):
    import cupy

    if cupy.cuda.Device().attributes["MaxSharedMemoryPerBlockOptin"] < histogram.MERGED_SHARED_BYTES:
        pytest.skip("this GPU has too little shared memory to merge columns")
    values, bin_columns = features_of_many_values(4001, features)
    assert grown_on_both_devices(comm, monkeypatch, values, bin_columns, options | more).is_merged


@pytest.mark.gpu
@pytest.mark.usefixtures("any_size_pays")
@pytest.mark.parametrize("max_bin", [5, 256])
def test_each_round_of_a_graph_gathers_its_own_columns(monkeypatch, max_bin):
    gather, gathered = ColumnPacker.gather, []
    monkeypatch.setattr(ColumnPacker, "gather", lambda *given: gathered.append(gather(*given)))
    data, params = numeric_rows(3000, 200), {"colsample_bytree": 0.1, "max_bin": max_bin, "max_depth": 4}
    cpu, gpu = (
        gb.train(None, data, params=params | {"device": name}, num_boost_round=9) for name in ("cpu", "cuda")
    )
    assert len(gathered) <= 2  # Once to be captured, after at most one run that compiles.
    assert cpu.fingerprint == gpu.fingerprint


def cheapest_of_2000_columns(rows, use, max_bytes, shared_bytes=1 << 17):
    width = dense_layouts(2000)[0].group_width
    page = DenseBins(np.broadcast_to(np.uint8(0), (-(-2000 // width), rows, width)), None)
    tables = features_of_few_values(1, 2000, 3)[1].tables(np.asarray)
    return cheapest_kind(page, tables, use, max_bytes, shared_bytes)


@pytest.mark.parametrize(
    ("rows", "sampled", "max_bins", "max_bytes", "pays"),
    [
        (1_000_000, 200, 256, 3e9, True),
        (1_000_000, 200, 256, 2e9, False),  # The column-major copy alone takes that.
        (1_000_000, 1800, 256, 1e10, False),
        (1_000_000, 2000, 6, 1e10, True),
        (1_000_000, 2000, 17, 1e10, False),
        (1000, 200, 256, 1e10, False),
    ],
)
def test_columns_are_compacted_where_that_saves_time_and_fits(rows, sampled, max_bins, max_bytes, pays):
    use = ColumnUse(sampled, max_bins, passes=3, samples_by_tree=sampled < 2000, merged=np.empty((2000, 4)))
    assert cheapest_of_2000_columns(rows, use, max_bytes) == (ColumnPacker if pays else None)


@pytest.mark.parametrize(
    ("codes", "sampled", "max_bytes", "shared_bytes", "kind"),
    [
        (500, 2000, 4e9, 1 << 17, ColumnMerger),
        (500, 2000, 3e9, 1 << 17, None),
        (500, 2000, 4e9, 99 << 10, None),
        (500, 200, 4e9, 1 << 17, ColumnPacker),
        (1500, 2000, 1e10, 1 << 17, None),
    ],
)
def test_columns_are_merged_where_that_is_the_fastest_and_fits(codes, sampled, max_bytes, shared_bytes, kind):
    use = ColumnUse(sampled, 256, passes=3, samples_by_tree=sampled < 2000, merged=np.empty((codes, 4)))
    assert cheapest_of_2000_columns(1_000_000, use, max_bytes, shared_bytes) == kind
