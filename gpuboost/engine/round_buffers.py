"""Buffers on the device with a row for each round of a batch.

The device counts the rows, so the copies can be part of a round's CUDA graph. Then a round takes one call
from the host, which matters where rounds are short or several fits share the interpreter.
"""

import numpy as np

from gpuboost.kernels.backend import Backend
from gpuboost.runtime.arrays import Array

# A boosting trainer may run ahead of the rounds that it has yielded, but not past a multiple of this many
# unless its caller has promised to run to the end.
STRETCH_ROUNDS = 32

_WORDS_PER_COUNTER, _MAX_COUNTERS = 512, 256


class _RoundBuffer:
    """Rows that each have the shape of `current`, which is contiguous and a multiple of 8 bytes long."""

    def __init__(self, current: Array, rounds: int, backend: Backend) -> None:
        self._backend = backend
        self._rows = backend.xp.empty((rounds, *current.shape), current.dtype)
        self._current_words = current.reshape(1, -1).view(np.int64)
        self._row_words = self._rows.reshape(rounds, -1).view(np.int64)
        counters = min(self._current_words.size // _WORDS_PER_COUNTER + 1, _MAX_COUNTERS)
        self._counters = backend.zeros((counters,), np.int64)


class RoundQueue(_RoundBuffer):
    """Gives an array a new value in each round."""

    def load(self, values: np.ndarray) -> None:
        """Set the values for the next rounds."""
        self._backend.write(values, self._rows[: len(values)])
        self._counters.fill(0)

    def advance(self) -> None:
        """Copy the next value into the array. This can be captured."""
        self._backend.copy_in_turn(self._row_words, self._current_words, self._counters)


class RoundLog(_RoundBuffer):
    """Keeps the value that an array has after each round."""

    def append(self) -> None:
        """Copy the array's value. This can be captured."""
        self._backend.copy_in_turn(self._current_words, self._row_words, self._counters)

    def take(self, rounds: int) -> Array:
        """Return the values of the `rounds` since the last call. They are valid until the next `append`."""
        assert rounds <= len(self._rows)
        self._counters.fill(0)
        return self._rows[:rounds]
