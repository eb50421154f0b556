"""Several fits at once on one worker: how many to run, and the threads that run them."""

import queue
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from gpuboost.engine.binned_dataset import BinnedDataset
from gpuboost.engine.job import TrainingRank
from gpuboost.engine.memory.estimates import MemoryEstimate
from gpuboost.kernels.devices import open_backend
from gpuboost.runtime.budget import device_budget
from gpuboost.runtime.cuda.fraction import fraction_allocator

# A tree's chain of small kernels leaves most of a GPU idle, and its histograms leave none. So a further fit
# pays while the fits before it have fewer binned values than this.
_VALUES_THAT_FILL_A_GPU = 1 << 29
_MAX_FITS_ON_A_GPU = 2  # Their threads share one interpreter, so more gain little or lose.
# With this few binned values even the histograms leave most of a GPU idle, so more fits pay.
_SMALL_VALUES, _MAX_SMALL_FITS_ON_A_GPU = 1 << 24, 5
_ENOUGH_HISTOGRAM_BYTES = 1 << 31
_POLL_SECONDS = 0.5  # A wait without a timeout would not hear Ctrl-C everywhere.

Send = Callable[[Any], object]


def max_fits_at_once(
    dataset: BinnedDataset, needs: MemoryEstimate, spare_bytes: int, rank: TrainingRank
) -> int:
    """Return how many fits can run at once."""
    # A group has one communicator, external memory is read in one order, and a GPU fraction has one stream.
    if rank.comm.size > 1 or not dataset.plan.trees.is_resident or fraction_allocator():
        return 1
    histograms = max(
        min(needs.trees.max_histogram_bytes, _ENOUGH_HISTOGRAM_BYTES), needs.trees.min_histogram_bytes
    )
    bytes_per_fit = dataset.row_bytes(needs) + dataset.own_bins_bytes + needs.trees.tree_bytes + histograms
    by_memory = max(1, spare_bytes * 9 // (bytes_per_fit * 10))
    return min(by_memory, rank.threads) if rank.device == "cpu" else by_memory


def useful_fits_at_once(dataset: BinnedDataset, rank: TrainingRank) -> int:
    """Return how many fits at once keep the device busiest."""
    if rank.device == "cpu":  # Separate fits keep cores busier than one fit's threads do.
        return rank.threads
    values = dataset.binned[0].total_rows * len(dataset.bin_columns)
    if values <= _SMALL_VALUES:
        return _MAX_SMALL_FITS_ON_A_GPU
    return min(1 + _VALUES_THAT_FILL_A_GPU // values, _MAX_FITS_ON_A_GPU)


def run_in_threads(
    count: int, work: Callable[[Send], None], rank: TrainingRank, gpu_bytes: int | None
) -> None:
    """Call `work` in `count` threads, each with a stream of its own and at most `gpu_bytes` on a GPU.

    What they send passes through the calling thread. The first error aborts the rank's communicator, which
    ends the other threads.
    """
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()  # None says that a thread has ended.
    free_slots = threading.Semaphore(count)  # Bounds what waits to be sent, which may be whole forests.
    errors: list[BaseException] = []
    comm, gpu = rank.comm, _current_gpu() if rank.device == "cuda" else None

    def enqueue(message: Any) -> None:
        while not free_slots.acquire(timeout=_POLL_SECONDS):
            comm.raise_if_aborted()
        messages.put(message)

    def forward(message: Any) -> None:
        rank.send(message)
        free_slots.release()

    def run_thread() -> None:
        try:
            with ExitStack() as stack:
                if gpu is not None:
                    gpu.use()
                    stack.enter_context(device_budget(gpu_bytes))
                # One stream for all of a thread's fits, since memory is pooled by stream.
                stack.enter_context(open_backend(rank.device, comm, 1))
                work(enqueue)
        except BaseException as error:
            errors.append(error)
            comm.abort("another fit's thread has failed")
        finally:
            messages.put(None)

    threads = [threading.Thread(target=run_thread, name="gpuboost-fit", daemon=True) for _ in range(count)]
    try:
        for thread in threads:
            thread.start()
        _drain(messages, count, forward)
    except BaseException:
        comm.abort("the caller has stopped")
        raise
    finally:
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
    if errors:
        raise errors[0]


def _drain(messages: queue.SimpleQueue[Any], threads: int, send: Send) -> None:
    while threads:
        try:
            message = messages.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            continue
        if message is None:
            threads -= 1
        else:
            send(message)


def _current_gpu() -> Any:
    import cupy

    return cupy.cuda.Device()
