"""The staging of large arrays, on a stand-in for CuPy whose copies wait for their stream."""

import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from gpuboost.runtime.cpu import threads
from gpuboost.runtime.cuda import transfers

VALUES = np.arange(7 * 101, dtype=np.float32).reshape(7, 101)


class Stream(list):
    def synchronize(self):
        while self:
            np.copyto(*self.pop(0))


class Event:
    def __init__(self, disable_timing):
        self.done = False

    def record(self):
        pass

    def synchronize(self):
        self.done = True


class OnGpu(np.ndarray):
    def set(self, source, stream):
        assert self.shape == source.shape
        stream.append((self, source))

    def get(self, out, blocking):
        out[...] = self


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    stream = Stream()
    cuda = SimpleNamespace(get_current_stream=lambda: stream, alloc_pinned_memory=bytearray, Event=Event)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(empty=OnGpu, cuda=cuda))
    monkeypatch.setitem(sys.modules, "cupyx", None)  # Importing it would keep the callers' data alive.
    for name, size in (("_MIN_BYTES", 64), ("_BUFFER_BYTES", 256), ("_MIN_COLUMN_BYTES", 32)):
        monkeypatch.setattr(transfers, name, size)
    monkeypatch.setattr(threads, "_STEPS_PER_THREAD", 1)


@pytest.mark.parametrize("values", [VALUES, VALUES[0], VALUES.T, VALUES.T[3:98], VALUES.T[:9, 1:6]])
def test_rows_and_columns_arrive_whole_and_in_their_order(values):
    assert transfers.is_worth_staging(values)
    on_gpu = transfers.staged_upload(values, 3)
    np.testing.assert_array_equal(on_gpu, values)
    assert on_gpu.flags["C" if values.flags.c_contiguous else "F"]


@pytest.mark.parametrize("values", [VALUES[:, ::2], VALUES[:, 1:], VALUES.T[::2], VALUES.T[:5]])
def test_scattered_values_are_not_staged(values):
    assert not transfers.is_worth_staging(values)


@pytest.mark.parametrize(("given", "used"), [(1, 1), (3, 3), (64, 8)])
def test_it_keeps_to_the_jobs_threads(given, used, monkeypatch):
    counts, run = [], threads.Threads.run
    monkeypatch.setattr(threads.Threads, "run", lambda *args: (counts.append(len(args[2])), run(*args)))
    back = transfers.staged_download(transfers.staged_upload(VALUES, given), given)
    np.testing.assert_array_equal(back, VALUES)
    assert max(counts) == used


def test_an_abandoned_downloads_buffer_lives_until_the_gpu_has_written_it(monkeypatch):
    monkeypatch.setattr(transfers, "_downloading", {})
    source = VALUES.view(OnGpu)
    transfers.start_download(source)
    ((event, buffer),) = ((key, weakref.ref(value)) for key, value in transfers._downloading.items())
    np.testing.assert_array_equal(transfers.start_download(source)(), VALUES)
    assert buffer() is not None
    event.synchronize()
    transfers.start_download(source)()
    assert buffer() is None
