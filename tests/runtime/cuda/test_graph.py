"""A step is captured as soon as it can be, and runs exactly once for each call."""

import uuid

import numpy as np
import pytest

from gpuboost.runtime.cuda.launch import Kernel, borrowed_stream

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("is_loaded", "warms_up", "due"),
    [(True, False, [True]), (True, True, [False, True]), (False, False, [True, False, True])],
    ids=["at once", "after a warm-up", "after compiling"],
)
def test_a_step_is_captured_once_its_kernels_are_loaded(is_loaded, warms_up, due):
    import cupy

    from gpuboost.runtime.cuda.graph import CapturedStep

    source = 'extern "C" __global__ void count(long long* total) { ++*total; }'
    known, new = Kernel("count", source), Kernel("count", f"{source} // {uuid.uuid4()}")
    was_capturing = []

    def step():
        was_capturing.append(stream.is_capturing())
        known(1, 1, total)
        new(1, 1, total)

    with borrowed_stream(non_blocking=True) as stream:
        total = cupy.zeros(1, np.int64)
        for kernel in (known, new) if is_loaded else (known,):
            kernel(1, 1, cupy.zeros(1, np.int64))
        replay = CapturedStep(step, warms_up)
        for _ in range(4):
            replay()
        assert total.get().tolist() == [8]
    assert was_capturing == due
