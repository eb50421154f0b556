"""NVML's answers on a host with two whole GPUs and a third that MIG has split."""

from types import SimpleNamespace

GiB = 2**30


class NVMLError(Exception):
    pass


def _device(uuid, memory, slots=None, ids=None):
    return SimpleNamespace(uuid=uuid, memory=memory, slots=slots, ids=ids)


_SLOTS = [None, _device("MIG-dddd", 10 * GiB, ids=(1, 0)), _device("MIG-eeee", 20 * GiB, ids=(2, 0))]
_GPUS = [_device("GPU-aaaa", 16 * GiB), _device("GPU-abbb", 80 * GiB), _device("GPU-cccc", 40 * GiB, _SLOTS)]


def _or_error(value):
    if value is None:
        raise NVMLError
    return value


def nvmlInit():
    pass


def nvmlDeviceGetCount():
    return len(_GPUS)


def nvmlDeviceGetHandleByIndex(index):
    return _or_error(dict(enumerate(_GPUS)).get(index))


def nvmlDeviceGetUUID(handle):
    return handle.uuid


def nvmlDeviceGetName(handle):
    return "Fake"


def nvmlDeviceGetMemoryInfo(handle):
    return SimpleNamespace(total=handle.memory)


def nvmlDeviceGetMigMode(handle):
    _or_error(handle.slots)
    return [1, 1]


def nvmlDeviceGetMaxMigDeviceCount(handle):
    return len(handle.slots)


def nvmlDeviceGetMigDeviceHandleByIndex(handle, slot):
    return _or_error(handle.slots[slot])


def nvmlDeviceGetGpuInstanceId(handle):
    return handle.ids[0]


def nvmlDeviceGetComputeInstanceId(handle):
    return handle.ids[1]
