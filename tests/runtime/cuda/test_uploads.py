"""The cache of a model's arrays on a GPU, with a stand-in for the GPU."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

from gpuboost.runtime.budget import ProcessLimits, open_budget
from gpuboost.runtime.cuda import uploads
from gpuboost.runtime.cuda.allocator import RmmPool


@pytest.fixture
def stream(monkeypatch):
    current = SimpleNamespace(ptr=0)
    cuda = SimpleNamespace(runtime=SimpleNamespace(getDevice=lambda: 0), get_current_stream=lambda: current)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(uploads, "to_gpu", np.copy)
    monkeypatch.setattr(RmmPool, "current", lambda: None)
    return current


def test_a_copy_serves_its_stream_until_a_job_needs_the_gpus_memory(stream):
    cache, array = uploads.UploadCache(), np.arange(5)
    first = cache.array(array)
    assert cache.array(array) is first
    stream.ptr = 1
    second = cache.array(array)
    assert second is not first
    with open_budget("cpu", None, ProcessLimits()):
        assert cache.array(array) is second
    with open_budget("cuda", None, ProcessLimits()):
        assert cache.array(array) is not second


def test_a_large_array_is_not_kept(stream, monkeypatch):
    monkeypatch.setattr(uploads, "_MAX_KEPT_BYTES", 39)
    cache, array = uploads.UploadCache(), np.arange(5)
    assert cache.array(array) is not cache.array(array)
