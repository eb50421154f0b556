"""Compilation of CUDA source with NVRTC, and the GPUs and CUDA releases that it supports.

Compiling needs no GPU, and the machine code is cached on disk. CuPy's own compiler is not used because it
always flushes subnormal floats to zero, which the CPU does not. A compute capability of 9.0 is written 90.
"""

import hashlib
import re
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

from gpuboost.errors import GPUBoostError
from gpuboost.runtime.cpu.threads import available_cores
from gpuboost.runtime.kernel_cache import cache_folder, write_cache_file

# Volta. The kernels use its warp intrinsics, such as `__match_any_sync`.
MIN_CAPABILITY = 70
# Turing. CUDA 13's compiler has dropped everything older.
_MIN_FOR_CUDA_13 = 75

INSTALL_CUDA = (
    'in a checkout of gpuboost, run `pip install ".[cuda13]"`, '
    'or ".[cuda12]" for a driver before 580 or a Volta GPU such as the V100'
)


# Without fused multiply-add, a GPU rounds exactly as a CPU does.
_OPTIONS = ("--std=c++17", "--fmad=false", "--generate-line-info", "--device-as-default-execution-space")
_INCLUDE = re.compile(r'^#include "([^"]*/)?([^"/]+)"', re.MULTILINE)
_compiling: dict[Path, threading.Lock] = {}  # By cubin, so that a thread waits for one that is under way.


def why_too_old(capability: int) -> str | None:
    """Return the reason why a GPU of this compute capability is not supported, or None if it is."""
    if capability >= MIN_CAPABILITY:
        return None
    return (
        f"the GPU has compute capability {capability / 10:.1f}, "
        f"and gpuboost needs {MIN_CAPABILITY / 10:.1f} (Volta) or later"
    )


def cuda_release_for(driver_major: int, capabilities: Iterable[int]) -> int:
    """Return the major CUDA release, and so the extra, that suits both the driver and these GPUs."""
    has_volta = any(MIN_CAPABILITY <= capability < _MIN_FOR_CUDA_13 for capability in capabilities)
    return 12 if has_volta or driver_major < 13 else 13


@cache
def why_not_compilable(architecture: int) -> str | None:
    """Return the reason why kernels cannot be compiled for this compute capability, or None."""
    from cuda.bindings import nvrtc

    if reason := why_too_old(architecture):
        return reason
    try:
        supported, (major, minor) = _checked(nvrtc.nvrtcGetSupportedArchs()), nvrtc.nvrtcVersion()[1:]
    except RuntimeError as error:  # The bindings load the library at their first call.
        return f"NVRTC cannot be loaded ({error}; {INSTALL_CUDA})"
    if architecture in supported:
        return None
    fix = (
        'install gpuboost\'s extra "cuda12" in place of "cuda13"'
        if architecture < min(supported)
        else "upgrade it"
    )
    return f"NVRTC {major}.{minor} cannot compile for compute capability {architecture / 10:.1f}: {fix}"


def compile_source(name: str, source: str, headers: Mapping[str, str], architecture: int) -> bytes:
    """Return the cubin for a compute capability such as 90."""
    from cuda.bindings import nvrtc

    if reason := why_not_compilable(architecture):
        raise GPUBoostError(f"The GPU cannot be used, as {reason}.")
    options = [option.encode() for option in (*_OPTIONS, f"--gpu-architecture=sm_{architecture}")]
    # NVRTC knows a header by its name alone.
    text, *texts = (_INCLUDE.sub(r'#include "\2"', one).encode() for one in (source, *headers.values()))
    names = [key.encode() for key in headers]
    program = _checked(nvrtc.nvrtcCreateProgram(text, name.encode(), len(names), texts, names))
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise GPUBoostError(f"{name} did not compile for sm_{architecture}:\n{log[:-1].decode()}")
        cubin = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_cubin(name: str, source: str, headers: Mapping[str, str], architecture: int) -> Path:
    """Return the path of the cubin in the kernel cache, and compile it first if it is not there."""
    from cuda.bindings import nvrtc

    identity = repr((source, sorted(headers.items()), architecture, _OPTIONS, nvrtc.nvrtcVersion()[1:]))
    if (folder := cache_folder()) is None:
        raise GPUBoostError("No folder can be written for compiled kernels. Set XDG_CACHE_HOME to one.")
    path = folder / f"{Path(name).stem}-{hashlib.sha256(identity.encode()).hexdigest()[:24]}.cubin"
    with _compiling.setdefault(path, threading.Lock()):
        if not path.exists():
            write_cache_file(path, compile_source(name, source, headers, architecture))
    return path


def cached_cubin_of(file: Path, architecture: int) -> Path:
    """Do the same for a file and the headers that it includes."""
    return cached_cubin(file.name, file.read_text(), headers_of(file), architecture)


@cache
def compile_ahead(files: tuple[Path, ...], architecture: int) -> None:
    """Start to compile files side by side, and return at once. An error is left for the first launch.

    The interpreter waits for them before it exits, since NVRTC must not be torn down while it runs.
    """
    pool = ThreadPoolExecutor(available_cores(), thread_name_prefix="gpuboost-compile")
    for file in files:
        pool.submit(cached_cubin_of, file, architecture)
    pool.shutdown(wait=False)


def headers_of(path: Path) -> dict[str, str]:
    """Return the text of every header that a file includes, directly or not, by the header's name."""
    return headers_in(path.read_text(), path.parent)


def headers_in(source: str, beside: Path = Path()) -> dict[str, str]:
    """Return the headers that a source text includes. Relative paths start from the folder `beside`."""
    found: dict[str, str] = {}
    for folder, name in _INCLUDE.findall(source):
        header = beside / folder / name
        found |= {name: header.read_text()} | headers_of(header)
    return found


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise GPUBoostError(f"NVRTC failed: {result[0]!r}")
    return result[-1]
