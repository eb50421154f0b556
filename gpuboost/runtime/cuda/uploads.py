"""The copies of a model's arrays that stay on a GPU from one prediction to the next."""

import threading
from typing import TypeVar
from weakref import WeakSet

import numpy as np

from gpuboost.runtime.arrays import Array, to_gpu

_MAX_KEPT_BYTES = 1 << 28  # For each array. A larger one, as of a deep forest, is uploaded for each batch.

Record = TypeVar("Record", bound=tuple)

_caches: WeakSet["UploadCache"] = WeakSet()
_caches_lock = threading.Lock()


class UploadCache:
    """Uploads each array once. It serves only the latest stream, in whose order its memory is reused."""

    def __init__(self) -> None:
        # A copy is found by its array's id, and is kept beside that array so that no other takes the id.
        self._by_stream: dict[tuple[int, int], dict[int, tuple[np.ndarray, Array]]] = {}
        with _caches_lock:
            _caches.add(self)

    def clear(self) -> None:
        """Drop the copies. A prediction that is under way keeps those that it has."""
        self._by_stream = {}

    def array(self, array: np.ndarray) -> Array:
        """Return a contiguous copy on the current GPU. The array must never change."""
        import cupy

        stream = cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream().ptr
        copies = self._by_stream.get(stream, {})
        self._by_stream = {stream: copies}
        found = copies.get(id(array)) or (array, to_gpu(np.ascontiguousarray(array)))
        if array.nbytes <= _MAX_KEPT_BYTES:
            copies[id(array)] = found
        return found[1]

    def record(self, record: Record) -> Record:
        """Return a named tuple with its arrays on the current GPU."""
        return type(record)(*(self.array(one) if isinstance(one, np.ndarray) else one for one in record))


def clear_upload_caches() -> None:
    """Drop all models' copies, since a small one can keep a large free block of a pool from other streams."""
    with _caches_lock:
        for cache in _caches:
            cache.clear()
