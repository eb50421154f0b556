import numpy as np
import pytest

from tests.engine import naive


@pytest.mark.parametrize(
    ("rows", "features"), [(1, 1), (700, 3), (5000, 8), (9001, 13), (30_000, 37), (2000, 300)]
)
def test_the_roots_histogram_matches_plain_sums(device, rows, features):
    values, lanes = naive.random_features(rows, features, seed=1)
    bench = naive.Bench(device, values, lanes, naive.random_gradients(rows, 2), max_depth=1)
    bench.build(0)
    np.testing.assert_array_equal(bench.histograms()[0], naive.histogram(bench.bins, bench.pairs, lanes))


@pytest.mark.parametrize("sign", [1, -1, 0])
def test_sums_far_past_32_bits_stay_exact(device, sign):
    values, lanes = naive.random_features(20_000, 7, seed=3)
    gradients = np.random.default_rng(4).random((20_000, 2), np.float32)
    gradients[:, 0] = sign * gradients[:, 0] if sign else np.sign(gradients[:, 0] - 0.5)
    bench = naive.Bench(device, values, lanes, gradients, units=(2.0**-30, 2.0**-30), max_depth=1)
    bench.build(0)
    expected = naive.histogram(bench.bins, bench.pairs, lanes)
    assert np.abs(expected).max(axis=0).min() > 2**33
    np.testing.assert_array_equal(bench.histograms()[0], expected)


def test_a_tiny_hessian_still_counts(device):
    values, lanes = naive.random_features(10, 1, seed=0)
    bench = naive.Bench(device, values, lanes, np.full((10, 2), 1e-16, np.float32), max_depth=1)
    bench.build(0)
    assert bench.histograms()[0].sum(axis=0).tolist() == [0, 10]
