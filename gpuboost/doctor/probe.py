"""The probe that reports what a process has installed.

This file is sent as source code, so that it runs where gpuboost or Python is of another release, or gpuboost
is missing. It therefore imports nothing of gpuboost's at the top, and answers in plain data.
"""

import hashlib
import importlib.metadata
import os
import platform
import re
import runpy
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

_PACKAGES = re.compile(
    "dask|distributed|numpy|numba|pandas|pyarrow|gpuboost|dask-cuda|cuda-bindings|nccl4py"
    r"|cupy|cupy-cuda\d+x|nvidia-nccl-cu\d+"
)


def facts() -> dict[str, Any]:
    """Return this process's host name, and the versions of its Python, packages and NVIDIA driver."""
    return {
        "machine": socket.gethostname(),
        "python": platform.python_version(),
        "gpuboost": _gpuboost(),
        "packages": _packages(),
        "driver": _driver(),
    }


def _gpuboost() -> dict[str, str]:
    try:
        import gpuboost
        from scheduler_plugins import version

        folders = [Path(module.__file__ or "").parent for module in (gpuboost, version)]
        files = [path for folder in folders for path in sorted(folder.rglob("*"))]
        code = b"".join(path.read_bytes() for path in files if path.suffix in (".py", ".cu", ".cuh"))
        return {
            "running": version.__version__,
            "installed": runpy.run_path(version.__file__)["__version__"],
            "digest": hashlib.sha256(code).hexdigest(),
        }
    except Exception as error:
        return {"error": str(error)}


def _packages() -> dict[str, str]:
    """Read versions from metadata. Importing would take seconds, and CuPy might make a CUDA context."""
    found: dict[str, str] = {}
    for package in importlib.metadata.distributions():
        metadata = package.metadata
        if _PACKAGES.fullmatch(name := metadata.get_all("Name", [""])[0].lower().replace("_", "-")):
            found.setdefault(name, metadata["Version"])  # Earlier on the path wins.
    return found


def _driver() -> dict[str, Any] | None:
    try:
        import pynvml

        pynvml.nvmlInit()
        return {
            "version": pynvml.nvmlSystemGetDriverVersion(),
            "cuda": pynvml.nvmlSystemGetCudaDriverVersion(),  # 13020 is 13.2.
            "gpus": pynvml.nvmlDeviceGetCount(),
            "capabilities": _capabilities(pynvml),
        }
    except Exception as error:
        return {"error": str(error)} if os.path.exists("/dev/nvidiactl") else None


def _capabilities(nvml: Any) -> dict[str, int]:
    """Each GPU's compute capability, such as 90 for 9.0, by UUID."""
    found = {}
    for index in range(nvml.nvmlDeviceGetCount()):
        with suppress(nvml.NVMLError):  # A GPU that is lost has its own finding.
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
            found[nvml.nvmlDeviceGetUUID(handle)] = 10 * major + minor
    return found
