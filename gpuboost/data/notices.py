"""Warnings about data that was read, but perhaps not as its owner meant."""

import inspect
import warnings


def warn(message: str) -> None:
    """Blame the user's own line, so that Python shows the warning once for each of their calls."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "gpuboost":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)
