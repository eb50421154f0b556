"""Finding a worker's GPU. Runs on the worker, and asks only NVML, which creates no CUDA context."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from scheduler_plugins.policy import Gpu


def visible_gpu() -> Gpu:
    """The device that CUDA calls 0 in this process; an empty `Gpu` if there is none."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    with _nvml() as nvml:
        if nvml is not None and (handle := _find(nvml, first)) is not None:
            return Gpu(nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle), _memory(nvml, handle))
    return Gpu()


def host_has_gpu() -> bool:
    with _nvml() as nvml:
        return nvml is not None and nvml.nvmlDeviceGetCount() > 0
    return False


@contextmanager
def _nvml() -> Iterator[Any]:
    """NVML, or None without it. An NVML error ends the block quietly: it means that there is no device."""
    try:
        import pynvml

        # Never shut down: Dask's own monitor shares the library.
        pynvml.nvmlInit()
    except Exception:
        yield None
    else:
        with suppress(pynvml.NVMLError):
            yield pynvml


def _find(nvml: Any, entry: str) -> Any:
    if entry.isdecimal():
        handle = nvml.nvmlDeviceGetHandleByIndex(int(entry))
        return next(_instances(nvml, handle), handle)  # Of a partitioned GPU, CUDA sees the first instance.
    if entry.startswith("MIG-GPU-"):
        return _find_instance(nvml, entry)
    if not entry.startswith(("GPU-", "MIG-")):
        return None
    # CUDA takes any unique prefix of a UUID, which NVML's own look-up does not.
    handles = _gpus(nvml)
    if entry.startswith("MIG-"):
        handles = [instance for gpu in handles for instance in _instances(nvml, gpu)]
    found = [handle for handle in handles if nvml.nvmlDeviceGetUUID(handle).startswith(entry)]
    return found[0] if len(found) == 1 else None


def _find_instance(nvml: Any, entry: str) -> Any:
    """Look up the older spelling, `MIG-<GPU UUID>/<GPU instance>/<compute instance>`."""
    uuid, *ids = entry.removeprefix("MIG-").split("/")
    parent = _find(nvml, uuid)
    for handle in () if parent is None else _instances(nvml, parent):
        its_ids = nvml.nvmlDeviceGetGpuInstanceId(handle), nvml.nvmlDeviceGetComputeInstanceId(handle)
        if list(map(str, its_ids)) == ids:
            return handle
    return None


def _gpus(nvml: Any) -> list[Any]:
    handles = []
    for index in range(nvml.nvmlDeviceGetCount()):
        with suppress(nvml.NVMLError):  # A container may be denied some of its host's GPUs.
            handles.append(nvml.nvmlDeviceGetHandleByIndex(index))
    return handles


def _instances(nvml: Any, gpu: Any) -> Iterator[Any]:
    slots = 0
    with suppress(nvml.NVMLError):  # Most GPUs have no MIG.
        if nvml.nvmlDeviceGetMigMode(gpu)[0]:
            slots = nvml.nvmlDeviceGetMaxMigDeviceCount(gpu)
    for slot in range(slots):
        with suppress(nvml.NVMLError):  # The slot is empty.
            yield nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, slot)


def _memory(nvml: Any, handle: Any) -> int | None:
    try:
        return int(nvml.nvmlDeviceGetMemoryInfo(handle).total)
    except nvml.NVMLError:  # A GPU that shares the host's memory reports none.
        return None
