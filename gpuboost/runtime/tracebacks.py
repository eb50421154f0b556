"""Frees the arrays that tracebacks would keep alive after a job, through the local variables of its calls."""

import gc
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from gpuboost.runtime.cuda.allocator import return_unused_memory


def clear_traceback_locals(error: BaseException) -> None:
    """Clear the local variables in the tracebacks of an error and its causes."""
    waiting: list[BaseException | None] = [error]
    seen = set()
    while waiting:
        if (one := waiting.pop()) is not None and id(one) not in seen:
            seen.add(id(one))
            traceback.clear_frames(one.__traceback__)
            waiting += [one.__cause__, one.__context__]
            waiting += one.exceptions if isinstance(one, BaseExceptionGroup) else ()


@contextmanager
def clearing_frames_kept_by_imports() -> Iterator[None]:
    """If the block imports a module and succeeds, clear the local variables of gpuboost's finished calls.

    Some libraries keep the error of an optional import for good, and with it every call that was under way.
    Optuna does, and `cupyx` imports Optuna. A job that imports either would otherwise never free its data.
    """
    modules = len(sys.modules)
    yield
    if len(sys.modules) == modules:
        return
    # The collector lists a frame only once its call has finished, so no job that is running loses anything.
    for frame in [one for one in gc.get_objects() if type(one) is FrameType]:
        if _is_within_gpuboost(frame):
            frame.clear()
    return_unused_memory()


def _is_within_gpuboost(frame: FrameType) -> bool:
    modules = (caller.f_globals.get("__name__") for caller, _ in traceback.walk_stack(frame))
    return any(str(name).startswith("gpuboost.") for name in modules)
