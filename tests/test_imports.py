"""What is loaded only when it is needed."""

import subprocess
import sys

import pytest

HEAVY = {
    "cuda",
    "cupy",
    "dask",
    "distributed",
    "nccl",
    "numba",
    "numpy",
    "pandas",
    "pynvml",
    "rich",
    "sklearn",
}
HELP = """
from gpuboost.cli import main
for words in ([], *([name] for name in main.commands)):
    main([*words, "--help"], standalone_mode=False)
"""
EVERYTHING_WITHOUT_CUDA = """
from ctypes import CDLL, byref, c_int
from gpuboost import *
assert CDLL("libcuda.so.1").cuDeviceGetCount(byref(c_int())) == 3  # CUDA_ERROR_NOT_INITIALIZED
"""


def loaded_by(program):
    report = "\nimport sys; print(*sys.modules)"
    return set(
        subprocess.check_output([sys.executable, "-c", program + report], text=True).splitlines()[-1].split()
    )


@pytest.mark.parametrize("program", ["import gpuboost", HELP], ids=["import", "help"])
def test_importing_and_asking_for_help_load_no_large_library(program):
    loaded = loaded_by(program)
    assert "gpuboost" in loaded
    assert not loaded & HEAVY


@pytest.mark.gpu
def test_no_public_name_starts_cuda():
    assert "gpuboost.training" in loaded_by(EVERYTHING_WITHOUT_CUDA)
