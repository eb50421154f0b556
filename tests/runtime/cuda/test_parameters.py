"""A kernel's arguments are packed as the driver reads them, which needs no GPU to check."""

import ctypes
import struct
from types import SimpleNamespace

import numpy as np

from gpuboost.runtime.cuda.parameters import ParameterBuffer


def packed_bytes(extra):
    pointer_key, words, size_key, size, end = (ctypes.c_size_t * 5).from_address(extra)
    assert (pointer_key, size_key, end) == (1, 2, 0)
    return ctypes.string_at(words, ctypes.c_size_t.from_address(size).value)


def test_every_argument_and_field_takes_one_word():
    array, buffer = SimpleNamespace(data=SimpleNamespace(ptr=2**63 + 8)), ParameterBuffer()
    extra = buffer.pack((array, -3, (None, 0.5, True, array), np.int32(7), np.float32(2)))
    assert packed_bytes(extra) == struct.pack("QqQdqQqd", 2**63 + 8, -3, 0, 0.5, 1, 2**63 + 8, 7, 2)
    assert packed_bytes(buffer.pack((1.0,))) == struct.pack("d", 1)
