"""Creates the backend for a device name, "cpu" or "cuda".

Each backend is imported when it is first used: one needs CuPy, and the other numba, which is slow to import.
"""

from contextlib import AbstractContextManager, closing
from importlib import import_module

from gpuboost.collective import Communicator
from gpuboost.errors import TrainingError
from gpuboost.kernels.backend import Backend
from gpuboost.runtime.cuda.launch import why_no_gpu


def prepare_device(name: str) -> None:
    """Import the device's backend, if it can be used here. For a GPU, start to compile the usual kernels."""
    if name == "cpu":
        import_module("gpuboost.kernels.cpu.backend")  # Before a job measures the memory that it has left.
    elif not why_no_gpu():
        from gpuboost.kernels.cuda.backend import compile_usual_files

        compile_usual_files()


def require_device(name: str) -> None:
    """Prepare the device, or raise `TrainingError` if this process cannot train on it."""
    if name == "cuda" and (obstacle := why_no_gpu()):
        raise TrainingError(
            f'Cannot train on a GPU here: {obstacle}. For the CPU engine, set device="cpu" in params.'
        )
    prepare_device(name)


def open_backend(name: str, comm: Communicator, threads: int) -> AbstractContextManager[Backend]:
    """Return a context manager that yields a backend. On a GPU, this thread gets its own stream."""
    if name == "cpu":
        return closing(new_backend(name, comm, threads))
    from gpuboost.kernels.cuda.backend import open_cuda

    return open_cuda(comm, threads)


def new_backend(name: str, comm: Communicator, threads: int) -> Backend:
    """Create a backend that the caller must close. Use it within `open_backend`, on that one's stream."""
    if name == "cpu":
        from gpuboost.kernels.cpu.backend import CpuBackend

        return CpuBackend(comm, threads)
    from gpuboost.kernels.cuda.backend import CudaBackend

    return CudaBackend(comm, threads)
