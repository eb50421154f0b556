"""Arrays that may live on the host (NumPy) or on a GPU (CuPy)."""

from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

# CuPy is optional and untyped, so no narrower type covers both.
Array: TypeAlias = Any


def is_on_gpu(array: object) -> bool:
    return hasattr(array, "__cuda_array_interface__")


def namespace_of(array: Array) -> ModuleType:
    if not is_on_gpu(array):
        return np
    import cupy

    return cupy


def to_host(array: Array) -> np.ndarray:
    return namespace_of(array).asnumpy(array) if is_on_gpu(array) else np.asarray(array)
