import numpy as np
import pytest

from gpuboost.data.kernels import FREE_SLOT
from tests.engine import naive


def layouts(device, bins, lanes):
    """Each copy that the device keeps, as [rows, lanes]."""
    if device.name == "cpu":
        return [copy for copy in (bins.by_lane.T, bins.by_row) if copy is not None]
    found = [] if bins.columns.data is None else [device.download(bins.columns.data).T]
    return (
        found if bins.tiles.data is None else [*found, np.hstack(device.download(bins.tiles.data))[:, :lanes]]
    )


@pytest.mark.parametrize("for_histograms", [True, False])
@pytest.mark.parametrize(("features", "order"), [(1, "C"), (7, "F"), (13, "C"), (33, "F"), (70, "C")])
def test_bins_match_a_plain_count_of_cuts(device, features, order, for_histograms):
    values, lanes = naive.random_features(2501, features, seed=features, categories=300)
    values[:6, 0] = [np.inf, -np.inf, -0.0, lanes.cuts[0, 0], lanes.cuts[0, 253], np.nan]
    bins = device.new_bins(len(values), len(lanes), for_histograms)
    for begin, end in [(0, 1001), (1001, 2501)]:
        block = device.upload(np.array(values[begin:end], order=order))
        device.bin_rows(block, lanes.tables(device.upload), bins, begin)

    copies = layouts(device, bins, len(lanes))
    assert copies
    for copy in copies:
        np.testing.assert_array_equal(copy, naive.bins_of(values, lanes))


def test_distinct_values_are_exact_up_to_the_limit(device):
    rng = np.random.default_rng(0)
    sizes = [1, 2, 99, 100, 101, 5000] * 6
    values = np.stack([rng.permutation(20_000) % size for size in sizes], axis=1).astype(np.float32)
    values[::7, 0], values[::5, 0] = np.nan, -0.0
    slots, counts = device.upload(np.full((36, 256), FREE_SLOT, np.int32)), device.zeros((36,), np.int32)
    for block in np.array_split(values, 2):
        device.collect_distinct(device.upload(block), slots, counts, 100)

    for size, table, count in zip(sizes, device.download(slots), device.download(counts), strict=True):
        if size > 100:
            assert count > 100
        else:
            assert count == size
            assert sorted(table[table != FREE_SLOT].view(np.float32)) == list(range(size))
