"""Lazy numba compilation: numba is not imported until a kernel is first used.

The scheduler unpickles the tasks that hold a model, and so imports the modules that hold its kernels.
"""

import hashlib
import os
import re
import threading
from collections.abc import Callable
from functools import cache, update_wrapper
from typing import Any

# Paths are strings here, since `pathlib` would take most of the time.
_ROOT = __file__.rpartition("gpuboost")[0]
_IMPORT = re.compile(rb"^ *(?:from|import) (gpuboost[\w.]*)(?: import (\([^)]*\)|.*))?", re.MULTILINE)

_dispatcher_lock = threading.Lock()


class Jitted:
    """A proxy for numba's dispatcher that creates it on first use, also by another kernel."""

    def __init__(self, function: Callable[..., Any], *, cached: bool, **options: Any) -> None:
        update_wrapper(self, function)
        self._function, self._options = function, options
        self._dispatcher: Any = None
        # Now, not at the first call: by then an upgrade may have replaced the files.
        file = function.__globals__.get("__file__", "")
        self._sources = digest_with_imports(file) if cached and _is_file(file) else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self._dispatcher or self._create_dispatcher())(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        """Forward what numba asks for: `_numba_type_`, and to inline, `targetoptions` and `py_func`."""
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._dispatcher or self._create_dispatcher(), name)

    def _create_dispatcher(self) -> Any:
        import numba

        from gpuboost.runtime.cpu.numba_cache import KernelCache

        with _dispatcher_lock:
            if self._dispatcher is None:
                dispatcher = numba.njit(self._function, error_model="numpy", **self._options)
                if self._sources:
                    dispatcher._cache = KernelCache(self._function, self._sources)
                self._dispatcher = dispatcher
        return self._dispatcher


@cache
def digest_with_imports(file: str) -> str:
    """Return a hash of a source file and of every gpuboost file that it imports, directly or not."""
    found = [file]
    for each in found:
        found += [imported for imported in _read(each)[1] if imported not in found]
    return hashlib.sha256(b"".join(_read(each)[0] for each in found)).hexdigest()


@cache
def _read(file: str) -> tuple[bytes, list[str]]:
    """Return a file's hash, and the gpuboost files that it imports."""
    with open(file, "rb") as opened:
        source, files = opened.read(), []
    for module, names in _IMPORT.findall(source):
        path = os.path.join(_ROOT, *module.decode().split("."))
        files.append(_file_of(path))
        if files[-1].endswith("__init__.py"):
            files += [_file_of(os.path.join(path, name.decode())) for name in re.findall(rb"\w+", names)]
    return hashlib.sha256(source).digest(), list(dict.fromkeys(filter(_is_file, files)))


def _file_of(module: str) -> str:
    return f"{module}.py" if _is_file(f"{module}.py") else os.path.join(module, "__init__.py")


_is_file = cache(os.path.isfile)
