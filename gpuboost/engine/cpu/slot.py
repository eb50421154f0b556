"""A buffer that a page is read into, by another thread, while kernels work on the one before."""

from concurrent.futures import Executor, Future

import numpy as np

from gpuboost.runtime.scratch import Stored


class Slot:
    def __init__(self, size: int, reader: Executor) -> None:
        self.data, self._reader = np.empty(size, np.uint8), reader
        self._loading: Future[np.ndarray]

    def load(self, source: np.ndarray | Stored) -> None:
        assert isinstance(source, Stored)  # The host is the device, so no page is kept on it apart.
        self._loading = self._reader.submit(source.read_into, self.data)

    def await_load(self) -> None:
        self._loading.result()

    def on_host(self, size: int) -> np.ndarray:
        return self.data[:size]

    def kept_on_host(self, size: int) -> np.ndarray:
        return self.on_host(size).copy()
