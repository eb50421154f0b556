"""The checks that run code: small kernels on each worker, and an all-reduce among them.

On a cluster they run under reservations that wait for nobody, and make nobody wait for long.
"""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from distributed import Client

from gpuboost.cluster import Reservation, reserve_for_job
from gpuboost.cluster.client.admin import ask_scheduler
from gpuboost.collective import Communicator, SingleRank
from gpuboost.collective.nccl import NcclCommunicator
from gpuboost.doctor.findings import (
    Finding,
    WorkerReport,
    any_failed,
    describe_error,
    failed,
    ok,
    skipped,
    warning,
)
from gpuboost.doctor.timeouts import call_all_with_timeout, call_with_timeout
from gpuboost.errors import GPUBoostError, ReservationError
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cuda.compiler import INSTALL_CUDA
from gpuboost.runtime.cuda.launch import Kernel, why_no_gpu
from scheduler_plugins.policy import Gpu
from scheduler_plugins.validation import MAX_PRIORITY

# Enough to import CuPy from a cold network disk.
SMOKE_TEST_SECONDS = 120
# How long to wait for released workers to become free.
_CLEARING_SECONDS = 10

_COUNT = 256
_SQUARES = (
    'extern "C" __global__ void squares(long long* out) { out[threadIdx.x] = threadIdx.x * threadIdx.x; }'
)
_REINSTALL_CUDA = f"If CUDA's libraries are missing: {INSTALL_CUDA}."

# About what a deep level's histograms weigh.
LARGE_BYTES = 16 * 2**20
_SMALL_REPEATS, _LARGE_REPEATS = 21, 5


_ALLREDUCE = "all-reduce"
# Each run takes a thread and a connection.
_AT_ONCE = 128
_NCCL_FIX = (
    "Start the workers with NCCL_DEBUG=WARN and read their logs. Between hosts, set NCCL_SOCKET_IFNAME to an "
    "interface that joins them, and open all TCP ports on it. In a container, pass `--shm-size 1g`."
)
_HOST_FIX = (
    "Let the workers reach each other on all TCP ports, at the addresses that they give the scheduler."
)


@dataclass(frozen=True)
class AllreduceTiming:
    """The median seconds of an all-reduce."""

    of_one_number: float
    of_large: float


def try_kernels(on_gpu: bool) -> list[Finding]:
    """Compile and run a CPU kernel in this process; with `on_gpu`, also a CUDA kernel and NCCL."""
    findings = [_try_cpu_kernel()]  # A GPU worker reads and predicts with these too.
    if on_gpu:
        findings.append(_try_gpu_kernel())
        if not any_failed(findings[-1:]):
            findings.append(_try_nccl())
    return findings


def time_allreduce(comm: Communicator, on_gpu: bool) -> AllreduceTiming:
    """Check and time a small and a large all-reduce. Every rank calls this."""
    if on_gpu:
        import cupy

        make, finish = cupy.full, lambda: comm.wait_for(cupy.cuda.get_current_stream())
    else:
        make, finish = np.full, lambda: None
    small, large = (make(count, comm.rank + 1, np.int64) for count in (1, LARGE_BYTES // 8))
    return AllreduceTiming(
        _time(comm, small, _SMALL_REPEATS, finish), _time(comm, large, _LARGE_REPEATS, finish)
    )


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
        fix = "Install gpuboost again there, so that pip picks a numba and a NumPy that fit each other."
        return failed("CPU kernel", describe_error(error), fix)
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
        fix = f"See in nvidia-smi whether another process fills or owns the GPU. {_REINSTALL_CUDA}"
        return failed("GPU kernel", describe_error(error), fix)
    return ok("GPU kernel", f"Compiles for sm_{architecture} and runs, with {free / 2**30:.1f} GiB free.")


def _try_nccl() -> Finding:
    try:
        import cupy
        import nccl.core

        with closing(NcclCommunicator()) as link:
            out = cupy.arange(_COUNT) ** 2
            link.reduce_in_place(out, "sum", SingleRank())
            link.wait_for(cupy.cuda.get_current_stream())
            _check_squares(out.get())
        found = nccl.core.get_version()
    except Exception as error:
        fix = f"Start it with NCCL_DEBUG=WARN for details. {_REINSTALL_CUDA}"
        return warning("NCCL", f"Only jobs on one GPU can run: {describe_error(error)}", fix)
    library = found.libnccl.version if found.libnccl else "NCCL"
    return ok("NCCL", f"{library} (nccl4py {found.nccl4py}) starts with one rank.")


def _check_squares(out: np.ndarray) -> None:
    if not np.array_equal(out, np.arange(_COUNT) ** 2):
        raise GPUBoostError("It ran, and gave wrong numbers.")


def try_each_worker(client: Client, workers: Sequence[WorkerReport]) -> list[WorkerReport]:
    """Try each worker's kernels, and return those that were tried.

    It goes in rounds, since workers may share a GPU, and a team may hold only so many.
    """
    waiting, refusals = list(workers), {}
    while waiting:
        with ExitStack() as stack:
            held: dict[str, Reservation] = {}
            for worker in waiting:
                try:
                    if len(held) < _AT_ONCE:
                        held[worker.address] = stack.enter_context(_reserve(client, [worker]))
                except ReservationError as error:
                    refusals[worker] = error
            if not held:
                break
            _try_reserved([worker for worker in waiting if worker.address in held], held)
        _wait_until_free(client, {reservation.id for reservation in held.values()})
        waiting = [worker for worker in waiting if worker.address not in held]
    for worker in waiting:
        worker.findings.append(skipped("kernels", f"It could not be reserved at once: {refusals[worker]}"))
    return [worker for worker in workers if worker not in waiting]


def try_allreduce(
    client: Client, healthy: Sequence[WorkerReport], same_kind: Sequence[WorkerReport]
) -> Iterator[Finding]:
    """Time an all-reduce among the `healthy` ones of `same_kind`, which are all GPU or all CPU workers."""
    healthy = [worker for worker in healthy if not Gpu(worker.uuid).is_mig]  # NCCL cannot join those.
    if len({(worker.entry["host"], worker.uuid or worker.address) for worker in healthy}) < 2:
        yield skipped(_ALLREDUCE, _why_too_few(healthy, same_kind))
        return
    try:
        reservation = _reserve(client, healthy, min_workers=2)
    except ReservationError as error:
        yield skipped(_ALLREDUCE, f"Two could not be reserved at once: {error}")
        return
    with reservation:
        ranks = [worker for worker in healthy if worker.address in reservation.workers]
        timings = call_with_timeout(
            SMOKE_TEST_SECONDS, partial(reservation.run, time_allreduce, bool(healthy[0].gpu))
        )
    if isinstance(timings, Exception):
        yield failed(_ALLREDUCE, describe_error(timings), _NCCL_FIX if healthy[0].gpu else _HOST_FIX)
    else:
        yield _speed_finding(timings, ranks)
    if absent := [worker.address for worker in same_kind if worker not in ranks]:
        yield skipped(_ALLREDUCE, f"These took no part: {', '.join(absent)}")


def _reserve(client: Client, among: Sequence[WorkerReport], min_workers: int = 1) -> Reservation:
    count = (min_workers, len(among))
    on_gpu = bool(among[0].gpu)
    return reserve_for_job(
        client,
        n_gpus=count if on_gpu else None,
        n_workers=None if on_gpu else count,
        near=(),
        workers=[worker.address for worker in among],
        name="gpuboost doctor",
        priority=-MAX_PRIORITY,
        preemptible=True,
        time_limit=SMOKE_TEST_SECONDS,
        timeout=0,
        wait_for_workers=False,
        on_wait=None,
    )


def _wait_until_free(client: Client, released: set[str]) -> None:
    """Wait a while for workers that are slow to clear, since the next request would pass them over."""
    deadline = time.monotonic() + _CLEARING_SECONDS
    with suppress(ReservationError):  # The next request reports a scheduler that does not answer.
        while time.monotonic() < deadline:
            status, _ = ask_scheduler(client, "status")
            if released.isdisjoint(row["id"] for row in status["running"]):
                return
            time.sleep(0.1)


def _try_reserved(workers: Sequence[WorkerReport], held: dict[str, Reservation]) -> None:
    calls = {each.address: partial(held[each.address].run, _try_on_rank, bool(each.gpu)) for each in workers}
    answers = call_all_with_timeout(SMOKE_TEST_SECONDS, calls)
    for worker in workers:
        if isinstance(answer := answers[worker.address], Exception):
            worker.findings.append(failed("kernels", describe_error(answer), "Read its log, and restart it."))
        else:
            worker.findings += answer[0]


def _try_on_rank(comm: Communicator, on_gpu: bool) -> list[Finding]:
    return try_kernels(on_gpu)


def _why_too_few(healthy: Sequence[WorkerReport], same_kind: Sequence[WorkerReport]) -> str:
    if all(Gpu(worker.uuid).is_mig for worker in same_kind):
        return "NCCL cannot join MIG instances, so each serves jobs of one GPU only."
    if healthy and healthy[0].gpu:
        return (
            "Only one GPU is free and healthy. That shows nothing of the links between GPUs, or their speed."
        )
    count = "is 1" if healthy else "are 0"
    return f"It takes two free and healthy workers, and there {count} of {len(same_kind)}."


def _speed_finding(timings: Sequence[AllreduceTiming], ranks: Sequence[WorkerReport]) -> Finding:
    latency = max(timing.of_one_number for timing in timings)
    bandwidth = LARGE_BYTES / max(timing.of_large for timing in timings)
    hosts = len({worker.machine for worker in ranks})
    carrier = "NCCL" if ranks[0].gpu else "sockets"
    detail = (
        f"{len(ranks)} ranks on {hosts} {'hosts' if hosts > 1 else 'host'}, by {carrier}: "
        f"right sums, latency {latency * 1e3:.3f} ms, bandwidth {bandwidth / 1e9:.3f} GB/s."
    )
    if ranks[0].gpu and len({worker.uuid for worker in ranks}) < len(ranks):
        detail += " Ranks that share a GPU take turns on it, so these figures say nothing of real links."
    return ok(_ALLREDUCE, detail, ranks=len(ranks), latency_seconds=latency, bytes_per_second=bandwidth)
