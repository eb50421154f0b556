"""Imports the optional libraries, and says what to install if one is absent."""

from importlib import import_module
from types import ModuleType


def import_extra(library: str, purpose: str, extra: str | None = None) -> ModuleType:
    """Import a library that `purpose` needs. It comes with the `extra`, by default that of the same name."""
    try:
        return import_module(library)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {library}, which cannot be imported ({error}). "
            f'In a checkout of gpuboost, run `pip install ".[{extra or library}]"`.'
        ) from error
