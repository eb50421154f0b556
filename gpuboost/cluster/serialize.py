"""Serialization of the objects that client and ranks exchange.

A `Payload` is a list of frames: a pickle, then its large buffers. The scheduler forwards it without
unpickling it, and the buffers are not copied. In messages it is the field `payload`.
"""

import pickle
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import cloudpickle
from distributed.protocol import to_serialize
from tblib import pickling_support

from gpuboost.errors import GPUBoostError

Payload: TypeAlias = Sequence[Any]

_INLINE_BYTES = 64 * 1024


@dataclass(frozen=True)
class CallOnUnpack:
    """Unpacks as the result of `function()`, which runs before the modules of later values are imported."""

    function: Callable[[], object]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, ()


def pack(value: object) -> Payload:
    """Serialize a value with cloudpickle, keeping large buffers out of band."""
    frames: list[memoryview] = []

    def keep_inline(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes <= _INLINE_BYTES:
            return True
        frames.append(buffer.raw())
        return False

    head = cloudpickle.dumps(value, protocol=5, buffer_callback=keep_inline)
    return [head if len(head) <= _INLINE_BYTES else to_serialize(head), *map(to_serialize, frames)]


def unpack(payload: Payload) -> Any:
    """Deserialize what `pack` returned."""
    return pickle.loads(payload[0], buffers=payload[1:])


def copy_payload(payload: Payload) -> Payload:
    """Copy a payload's frames. Within one process, Dask hands over the sender's own buffers."""
    return [bytearray(frame) for frame in payload]


def summarize_error(error: BaseException) -> str:
    """Return the error's `repr`, truncated, or its type's name if `repr` fails."""
    try:
        return f"{error!r:.1000}"
    except Exception:
        return type(error).__name__


def pack_error(error: BaseException) -> Payload:
    """Serialize a rank's exception with its traceback, or as a string if it cannot be pickled."""
    if not isinstance(error, Exception):  # A rank's SystemExit must not end the caller's process.
        error = GPUBoostError(f"The rank raised {summarize_error(error)}.").with_traceback(
            error.__traceback__
        )
    try:
        pickling_support.install(error)  # Its traceback and its causes travel with it.
        return pack(error)
    except Exception:
        return pack(GPUBoostError("The rank raised:\n" + "".join(traceback.format_exception(error))))


def unpack_error(payload: Payload, summary: str) -> BaseException:
    """Deserialize a rank's exception, or make one from `summary` if that fails."""
    try:
        return unpack(payload)
    except Exception:  # Its class exists only on the worker.
        return GPUBoostError(f"The rank raised {summary}.")


def picklable_error(error: Exception) -> Exception:
    """Return the error with a picklable traceback, or a `GPUBoostError` with its text if it cannot be
    pickled.
    """
    try:
        pickling_support.install(error)
        pickle.loads(cloudpickle.dumps(error))
    except Exception:
        return GPUBoostError("".join(traceback.format_exception(error)))
    return error
