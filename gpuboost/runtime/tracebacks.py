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
    """At the end of a job, clear the local variables of the finished calls in which it imported a module.

    Some libraries, such as Optuna, keep the error of an optional import for good, and with it every call that
    was under way. A job whose objective imports one would otherwise never free its data. Calls outside the
    block have not finished, so they cannot be cleared.
    """
    modules = len(sys.modules)
    try:
        yield
    finally:
        if len(sys.modules) != modules:
            for frame in _frames_kept_by_imports():
                frame.clear()
            return_unused_memory()


def _frames_kept_by_imports() -> set[FrameType]:
    # The collector lists a frame only once its call has finished, so no job that is running loses anything.
    finished = {one for one in gc.get_objects() if type(one) is FrameType}
    kept: set[FrameType] = set()
    for module in (frame for frame in finished if frame.f_code.co_name == "<module>"):
        callers = [frame for frame, _ in traceback.walk_stack(module)]
        if any(str(frame.f_globals.get("__name__")).startswith("gpuboost.") for frame in callers):
            kept.update(callers)
    return kept & finished
