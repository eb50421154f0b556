"""Packs a kernel's arguments into the one buffer that the CUDA driver can take them in."""

import ctypes
import struct
from functools import cache
from numbers import Integral, Real
from typing import Any, NamedTuple

_MAX_BYTES = 4096  # CUDA's limit.
_END, _BUFFER_POINTER, _BUFFER_SIZE = range(3)  # The driver's `CU_LAUNCH_PARAM_` constants.


class _Layout(NamedTuple):
    """How to pack a sequence of fields, and which of them are arrays or `None`."""

    packing: struct.Struct
    arrays: list[int]
    nulls: list[int]


class ParameterBuffer:
    """A buffer of 8-byte words, which one thread refills for each launch.

    An array is passed as its address, `None` as a null pointer, an integer as `long long`, a float as
    `double`, and a named tuple of these as a struct with exactly the same fields.
    """

    def __init__(self) -> None:
        self._words, self._size = ctypes.create_string_buffer(_MAX_BYTES), ctypes.c_size_t()
        words, size = ctypes.addressof(self._words), ctypes.addressof(self._size)
        self._extra = (ctypes.c_void_p * 5)(_BUFFER_POINTER, words, _BUFFER_SIZE, size, _END)

    def pack(self, arguments: tuple[Any, ...]) -> int:
        """Fill the buffer, and return the `extra` argument of `cuLaunchKernel`."""
        fields: list[Any] = []
        for argument in arguments:
            fields += argument if isinstance(argument, tuple) else (argument,)
        packing, arrays, nulls = _layout_of(tuple(map(type, fields)))
        for index in arrays:
            fields[index] = fields[index].data.ptr
        for index in nulls:
            fields[index] = 0
        packing.pack_into(self._words, 0, *fields)
        self._size.value = packing.size
        return ctypes.addressof(self._extra)


@cache
def _layout_of(types: tuple[type, ...]) -> _Layout:
    codes = ["q" if issubclass(one, Integral) else "d" if issubclass(one, Real) else "Q" for one in types]
    nulls = [index for index, one in enumerate(types) if one is type(None)]
    arrays = [index for index, code in enumerate(codes) if code == "Q" and index not in nulls]
    return _Layout(struct.Struct("".join(codes)), arrays, nulls)
