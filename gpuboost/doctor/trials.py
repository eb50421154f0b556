"""The checks that run code: kernels in one process, and an all-reduce on every rank."""

import statistics
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuboost.collective import Communicator, SingleRank
from gpuboost.collective.nccl import NcclLink
from gpuboost.doctor.findings import Finding, any_failed, described, failed, ok, warning
from gpuboost.errors import GPUBoostError
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cuda import INSTALL_CUDA, Kernel, why_no_gpu

# Enough to import CuPy from a cold network disk.
TRIAL_SECONDS = 120

_COUNT = 256
_SQUARES = (
    'extern "C" __global__ void squares(long long* out) { out[threadIdx.x] = threadIdx.x * threadIdx.x; }'
)
_REINSTALL_CUDA = f"If CUDA's libraries are missing: {INSTALL_CUDA}."

# About what a deep level's histograms weigh.
LARGE_BYTES = 16 * 2**20
_SMALL_REPEATS, _LARGE_REPEATS = 21, 5


@dataclass(frozen=True)
class Timing:
    """The median seconds of an all-reduce."""

    of_one_number: float
    of_large: float


def try_kernels(on_gpu: bool) -> list[Finding]:
    findings = [_try_cpu_kernel()]  # A GPU worker reads and predicts with these too.
    if on_gpu:
        findings.append(_try_gpu_kernel())
        if not any_failed(findings[-1:]):
            findings.append(_try_nccl())
    return findings


def time_allreduce(comm: Communicator, on_gpu: bool) -> Timing:
    if on_gpu:
        import cupy

        make, finish = cupy.full, lambda: comm.wait_for(cupy.cuda.get_current_stream())
    else:
        make, finish = np.full, lambda: None
    small, large = (make(count, comm.rank + 1, np.int64) for count in (1, LARGE_BYTES // 8))
    return Timing(_time(comm, small, _SMALL_REPEATS, finish), _time(comm, large, _LARGE_REPEATS, finish))


def _time(comm: Communicator, array: Array, repeats: int, finish: Callable[[], Any]) -> float:
    comm.reduce_in_place(array)  # The first also connects.
    finish()
    if not (array == comm.size * (comm.size + 1) // 2).all():
        raise GPUBoostError(f"The sum of {array.nbytes:,} bytes came out wrong on rank {comm.rank}.")
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        comm.reduce_in_place(array)
        finish()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def _squares(out: np.ndarray) -> None:
    for index in range(len(out)):
        out[index] = index * index


def _try_cpu_kernel() -> Finding:
    try:
        import numba

        out = np.zeros(_COUNT, np.int64)
        numba.njit(_squares)(out)
        _check_squares(out)
    except Exception as error:
        cure = "Install gpuboost again there, so that pip picks a numba and a NumPy that fit each other."
        return failed("CPU kernel", described(error), cure)
    if numba.config.DISABLE_JIT:
        return failed("CPU kernel", "numba is turned off.", "Start it without NUMBA_DISABLE_JIT.")
    return ok("CPU kernel", "Compiles and runs.")


def _try_gpu_kernel() -> Finding:
    try:
        if obstacle := why_no_gpu():
            return failed("GPU kernel", f"{obstacle}.", f"Check CUDA_VISIBLE_DEVICES. {_REINSTALL_CUDA}")
        import cupy

        out = cupy.zeros(_COUNT, np.int64)
        Kernel("squares", _SQUARES)(1, _COUNT, out)
        # CuPy's own kernels need CUDA's headers too, which ours do not.
        _check_squares(cupy.sort(out[::-1] + 1).get() - 1)
        free, _ = cupy.cuda.runtime.memGetInfo()
        architecture = cupy.cuda.Device().compute_capability
    except Exception as error:
        cure = f"See in nvidia-smi whether another process fills or owns the GPU. {_REINSTALL_CUDA}"
        return failed("GPU kernel", described(error), cure)
    return ok("GPU kernel", f"Compiles for sm_{architecture} and runs, with {free / 2**30:.1f} GiB free.")


def _try_nccl() -> Finding:
    try:
        import cupy
        import nccl.core

        with closing(NcclLink()) as link:
            out = cupy.arange(_COUNT) ** 2
            link.reduce_in_place(out, "sum", SingleRank())
            link.wait_for(cupy.cuda.get_current_stream())
            _check_squares(out.get())
        found = nccl.core.get_version()
    except Exception as error:
        cure = f"Start it with NCCL_DEBUG=WARN for details. {_REINSTALL_CUDA}"
        return warning("NCCL", f"Only jobs on one GPU can run: {described(error)}", cure)
    library = found.libnccl.version if found.libnccl else "NCCL"
    return ok("NCCL", f"{library} (nccl4py {found.nccl4py}) starts with one rank.")


def _check_squares(out: np.ndarray) -> None:
    if not np.array_equal(out, np.arange(_COUNT) ** 2):
        raise GPUBoostError("It ran, and gave wrong numbers.")
