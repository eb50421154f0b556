"""Finding a worker's GPU. Runs on the worker, and asks only NVML, which creates no CUDA context."""

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from scheduler_plugins.nvml import list_gpus, mig_instances, open_nvml
from scheduler_plugins.policy import Gpu


@dataclass(frozen=True)
class Reading:
    """A GPU at one moment. A field is None where NVML does not say."""

    index: int | None = None  # As nvidia-smi counts.
    utilisation: float | None = None  # The part of the time in which a kernel ran.
    memory_used: int | None = None


def visible_gpu() -> Gpu:
    """The device that CUDA calls 0 in this process; an empty `Gpu` if there is none."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    with open_nvml() as nvml:
        if nvml is not None and (handle := _find(nvml, first)) is not None:
            uuid = nvml.nvmlDeviceGetUUID(handle)
            return Gpu(uuid, nvml.nvmlDeviceGetName(handle), _memory(nvml, handle), nvlink_peers(uuid))
    return Gpu()


def read_gpu(uuid: str) -> Reading:
    index = utilisation = memory_used = None
    with open_nvml() as nvml:
        if nvml is not None and (handle := _find(nvml, uuid)) is not None:
            if not uuid.startswith("MIG-"):  # NVML has neither for an instance.
                with suppress(nvml.NVMLError):
                    index = int(nvml.nvmlDeviceGetIndex(handle))
                    utilisation = nvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
            memory_used = int(nvml.nvmlDeviceGetMemoryInfo(handle).used)
    return Reading(index, utilisation, memory_used)


def host_has_gpu() -> bool:
    with open_nvml() as nvml:
        return nvml is not None and nvml.nvmlDeviceGetCount() > 0
    return False


def nvlink_peers(uuid: str) -> frozenset[str]:
    """The GPUs that this one reaches over NVLink, directly or through NVSwitch, of those NVML shows."""
    peers = set()
    with open_nvml() as nvml:
        if nvml is not None:
            # MIG turns peer access off.
            whole = {key: gpu for key, gpu in list_gpus(nvml).handles.items() if not mig_instances(nvml, gpu)}
            own = whole.pop(uuid, None)
            for other, gpu in () if own is None else whole.items():
                with suppress(nvml.NVMLError):
                    status = nvml.nvmlDeviceGetP2PStatus(own, gpu, nvml.NVML_P2P_CAPS_INDEX_NVLINK)
                    if status == nvml.NVML_P2P_STATUS_OK:
                        peers.add(other)
    return frozenset(peers)


def _find(nvml: Any, entry: str) -> Any:
    if entry.isdecimal():
        handle = nvml.nvmlDeviceGetHandleByIndex(int(entry))
        # Of a partitioned GPU, CUDA sees the first instance.
        return next(iter(mig_instances(nvml, handle).values()), handle)
    if entry.startswith("MIG-GPU-"):
        return _find_instance(nvml, entry)
    if not entry.startswith(("GPU-", "MIG-")):
        return None
    # CUDA takes any unique prefix of a UUID, which NVML's own look-up does not.
    handles = list_gpus(nvml).handles
    if entry.startswith("MIG-"):
        handles = {uuid: one for gpu in handles.values() for uuid, one in mig_instances(nvml, gpu).items()}
    found = [handle for uuid, handle in handles.items() if uuid.startswith(entry)]
    return found[0] if len(found) == 1 else None


def _find_instance(nvml: Any, entry: str) -> Any:
    """Look up the older spelling, `MIG-<GPU UUID>/<GPU instance>/<compute instance>`."""
    uuid, *ids = entry.removeprefix("MIG-").split("/")
    parent = _find(nvml, uuid)
    for handle in () if parent is None else mig_instances(nvml, parent).values():
        its_ids = nvml.nvmlDeviceGetGpuInstanceId(handle), nvml.nvmlDeviceGetComputeInstanceId(handle)
        if list(map(str, its_ids)) == ids:
            return handle
    return None


def _memory(nvml: Any, handle: Any) -> int | None:
    try:
        return int(nvml.nvmlDeviceGetMemoryInfo(handle).total)
    except nvml.NVMLError:  # A GPU that shares the host's memory reports none.
        return None
