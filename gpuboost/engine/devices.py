"""Opens a device by its name."""

from contextlib import AbstractContextManager, closing

from gpuboost.collective import Communicator
from gpuboost.engine.cpu.device import CpuDevice
from gpuboost.engine.device import Device
from gpuboost.errors import TrainingError
from gpuboost.runtime.cuda import why_no_gpu


def require_device(name: str) -> None:
    if name == "cuda" and (obstacle := why_no_gpu()):
        raise TrainingError(
            f'Cannot train on a GPU here: {obstacle}. For the CPU engine, set device="cpu" in params.'
        )


def open_device(name: str, comm: Communicator, threads: int) -> AbstractContextManager[Device]:
    """On a GPU, this thread gets a stream of its own."""
    if name == "cpu":
        return closing(CpuDevice(comm, threads))
    from gpuboost.engine.cuda.device import open_cuda

    return open_cuda(comm, threads)


def new_device(name: str, comm: Communicator, threads: int) -> Device:
    """For use inside `open_device`, on its stream, but with a lifetime of its own."""
    if name == "cpu":
        return CpuDevice(comm, threads)
    from gpuboost.engine.cuda.device import CudaDevice

    return CudaDevice(comm, threads)
