"""The staging of large arrays, on a stand-in for CuPy whose copies wait for their stream."""

import gc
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


class OnGpu(np.ndarray):
    def set(self, source, stream):
        assert self.shape == source.shape
        stream.append((self, source))

    def get(self, out, blocking):
        out[...] = self


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    stream = Stream()
    cuda = SimpleNamespace(get_current_stream=lambda: stream)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(empty=OnGpu, cuda=cuda))
    monkeypatch.setitem(sys.modules, "cupyx", SimpleNamespace(empty_pinned=np.empty))
    for name, size in (("_MIN_BYTES", 64), ("_BUFFER_BYTES", 256), ("_MIN_COLUMN_BYTES", 32)):
        monkeypatch.setattr(transfers, name, size)
    monkeypatch.setattr(threads, "_STEPS_PER_THREAD", 1)
    transfers._pinned_allocator.cache_clear()
    yield
    transfers._pinned_allocator.cache_clear()


def test_a_traceback_that_cupyx_keeps_of_its_import_holds_no_callers_data(monkeypatch, tmp_path):
    (tmp_path / "cupyx.py").write_text(
        "import sys\nfrom numpy import empty as empty_pinned\nkept = sys._getframe()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupyx")
    values = VALUES.copy()
    transfers.staged_upload(values, 1)
    reference = weakref.ref(values)
    del values
    gc.collect()
    assert sys.modules["cupyx"].kept.f_back
    assert reference() is None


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
