"""Opening NVML and listing what it shows. NVML creates no CUDA context."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple


class Listing(NamedTuple):
    handles: dict[str, Any]  # By UUID.
    errors: set[int]  # NVML's codes for the GPUs that did not answer.


@contextmanager
def open_nvml() -> Iterator[Any]:
    """NVML, or None without it. An NVML error ends the block quietly: it means that nothing is known."""
    try:
        import pynvml

        # Never shut down: Dask's own monitor shares the library.
        pynvml.nvmlInit()
    except Exception:
        yield None
    else:
        with suppress(pynvml.NVMLError):
            yield pynvml


def list_gpus(nvml: Any) -> Listing:
    """One by one, since NVML's look-up by UUID may fail when any GPU of the host is lost."""
    listing = Listing({}, set())
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            listing.handles[nvml.nvmlDeviceGetUUID(handle)] = handle
        except nvml.NVMLError as error:  # Also where a container is denied some of its host's GPUs.
            listing.errors.add(error.value)
    return listing


def mig_instances(nvml: Any, gpu: Any) -> dict[str, Any]:
    """Their handles by UUID."""
    slots, instances = 0, {}
    with suppress(nvml.NVMLError):  # Most GPUs have no MIG.
        if nvml.nvmlDeviceGetMigMode(gpu)[0]:
            slots = nvml.nvmlDeviceGetMaxMigDeviceCount(gpu)
    for slot in range(slots):
        with suppress(nvml.NVMLError):  # The slot is empty.
            handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(gpu, slot)
            instances[nvml.nvmlDeviceGetUUID(handle)] = handle
    return instances
