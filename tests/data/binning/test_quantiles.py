"""The steps of the quantile search give on each device what plain array operations do."""

import numpy as np
import pytest

from gpuboost.data.binning import quantiles
from gpuboost.data.sort_keys import order_key

ANY_BITS = np.random.default_rng(0).integers(0, 2**32, (3001, 7), np.uint32).view(np.float32)
ANY_BITS[0] = [np.inf, -np.inf, -0.0, 1e-40, -1e-40, -np.nan, 1.2e-38]


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("features", [range(7), [2, 3], [0, 6]])
@pytest.mark.parametrize("count", [0, 1000])
def test_cells_are_taken_bit_for_bit(device, order, features, count):
    rows, features = np.arange(count) * 3, np.array(features)
    values = device.upload(np.asarray(ANY_BITS, order=order))[1:]
    cells = device.download(quantiles.take_cells(values, device.upload(rows), features))
    np.testing.assert_array_equal(cells.view(np.int32), ANY_BITS[1:].view(np.int32)[rows][:, features])


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_word_holds_its_feature_key_and_weight(device, order, is_weighted):
    weights = np.arange(len(ANY_BITS))[:, None] * 349 * is_weighted
    values = device.upload(np.asarray(ANY_BITS, order=order))
    words = quantiles.pack_words(values, device.upload(weights) if is_weighted else None, device)
    expected = (np.arange(7) << 52) + (order_key(ANY_BITS).astype(np.int64) + 2**31 << 20) + weights
    np.testing.assert_array_equal(device.download(words), expected.ravel())


@pytest.mark.parametrize("size", [0, 1, 5000])
@pytest.mark.parametrize("order", ["C", "F"])
def test_searching_and_looking_up_agree_with_numpy(device, size, order):
    rng = np.random.default_rng(0)
    ordered = np.sort(rng.integers(0, 900, size)) << 50
    queries = np.asarray(rng.integers(-1, 902, (30, 254)) << 50, order=order)
    positions = quantiles._count_below(device.upload(ordered), device.upload(queries))
    np.testing.assert_array_equal(device.download(positions), ordered.searchsorted(queries))
    table = np.append(ordered, -1)
    found = quantiles._look_up(device.upload(table), positions)
    np.testing.assert_array_equal(device.download(found), table[ordered.searchsorted(queries)])
