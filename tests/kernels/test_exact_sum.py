import math

import numpy as np
import pytest

from gpuboost.kernels import exact_sum


def limbs_of(device, values, absolute=False):
    limbs = device.zeros((len(values), values.shape[2], exact_sum.LIMBS), np.int64)
    device.add_exactly(device.upload(values), limbs, absolute)
    return limbs


def unit_for(device, values):
    units = device.zeros((1, 1), np.float64)
    device.choose_units(limbs_of(device, np.float32(values).reshape(1, -1, 1), True), len(values), units)
    return device.download(units)[0, 0]


def scaled_and_negated(factor, value):
    return value * factor, -value


@pytest.mark.parametrize("rows", [0, 1, 1025, 3_000_001])
def test_pairs_are_written_and_their_magnitudes_summed_in_one_call(device, rows):
    rng = np.random.default_rng(0)
    values = (rng.normal(size=rows) * 10.0 ** rng.integers(-44, 30, rows)).astype(np.float32)
    pairs, limbs = device.zeros((rows, 2), np.float32), device.zeros((1, 2, exact_sum.LIMBS), np.int64)
    device.apply_and_add_magnitudes(scaled_and_negated, (3.0, device.upload(values)), pairs, limbs)
    expected = np.stack(scaled_and_negated(3.0, values), axis=1)
    np.testing.assert_array_equal(device.download(pairs), expected, strict=True)
    sums = [exact_sum.to_float(half) for half in device.download(limbs)[0]]
    assert sums == [math.fsum(half) for half in np.abs(expected.T, dtype=np.float64)]


def test_choosing_units_resets_the_sums_for_the_next_round(device):
    limbs = limbs_of(device, np.ones((3, 5, 2), np.float32))
    device.choose_units(limbs, 5, device.zeros((3, 2), np.float64))
    assert not device.download(limbs).any()


@pytest.mark.parametrize("absolute", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 700_001, 1), (3, 50_003, 2)])
def test_sums_have_no_rounding_error(device, shape, absolute):
    rng = np.random.default_rng(0)
    values = (rng.normal(size=shape) * 10.0 ** rng.integers(-44, 30, shape)).astype(np.float32)
    limbs = device.download(limbs_of(device, values, absolute))
    for batch, column in np.ndindex(shape[0], shape[2]):
        terms = values[batch, :, column].astype(np.float64)
        assert exact_sum.to_float(limbs[batch, column]) == math.fsum(np.abs(terms) if absolute else terms)


def test_infinities_of_both_signs_do_not_cancel(device):
    values = np.float32([1, np.inf, -np.inf]).reshape(1, -1, 1)
    assert exact_sum.to_float(device.download(limbs_of(device, values))[0, 0]) == math.inf


@pytest.mark.parametrize("scale", [1e-20, 0.25, 1.0, 3e7, 1e30])
def test_a_typical_value_gets_about_nineteen_bits(device, scale):
    values = np.random.default_rng(0).normal(size=5000) * scale
    unit = unit_for(device, values)
    assert math.log2(unit).is_integer()
    assert 2**18 <= np.abs(values).mean() / unit < 2**19


def test_one_outlier_fits_and_leaves_the_rest_their_precision(device):
    unit = unit_for(device, [1.0] * 99_999 + [1e6])
    assert 1e6 / unit <= 2**30
    assert 1 / unit >= 2**10


def test_all_zeros_get_a_usable_unit_and_an_overflow_gets_none(device):
    assert 0 < unit_for(device, [0.0, 0.0]) < math.inf
    assert math.isnan(unit_for(device, [1.0, np.nan]))
