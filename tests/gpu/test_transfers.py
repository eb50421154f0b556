"""Large arrays pass through a pinned buffer, in parts."""

import numpy as np
import pytest

from gpuboost.engine.cuda.transfers import is_worth_staging
from gpuboost.engine.devices import open_device

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1 << 23,), bool), ((1 << 23,), np.float32), ((100_003, 171), np.float32), ((3, 1_500_001), np.int64)],
)
def test_they_arrive_whole_in_both_directions(shape, dtype, comm):
    rng = np.random.default_rng(0)
    values = rng.integers(0, 2 if dtype is bool else 1 << 20, shape).astype(dtype)
    values.flags.writeable = False
    assert is_worth_staging(values)
    with open_device("cuda", comm, threads=1) as device:
        on_gpu = device.upload(values)
        for arrived in (on_gpu.get(), device.download(on_gpu)):
            np.testing.assert_array_equal(arrived, values, strict=True)
        assert np.array_equal(device.download(device.upload(values.T)), values.T)
        assert np.array_equal(device.download(on_gpu[..., ::2]), values[..., ::2])
