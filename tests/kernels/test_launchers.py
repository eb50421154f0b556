"""Checks without a GPU that the CUDA launchers name kernels that exist."""

import re
from pathlib import Path

import pytest

from gpuboost import kernels

FOLDER = Path(kernels.__file__).parent / "cuda"
LAUNCHED = [
    pair
    for module in sorted(FOLDER.glob("*.py"))
    for pair in re.findall(r'Kernel\(\s*"(\w+)", _HERE / "([\w.]+)"', module.read_text())
]
# The backend puts these names together when it launches them.
PARTITIONING = [
    (name, file)
    for name in ("partition_rows", "add_leaves")
    for file in ("partition.cu", "partition_column_major.cu", "sparse.cu")
]


def source_with_includes(file):
    source = (FOLDER / file).read_text()
    return source + "".join(map(source_with_includes, re.findall(r'#include "(.+)"', source)))


def test_every_launcher_is_found():
    assert len(LAUNCHED) == sum(module.read_text().count(' Kernel("') for module in FOLDER.glob("*.py"))


@pytest.mark.parametrize(("name", "file"), LAUNCHED + PARTITIONING)
def test_a_launched_kernel_is_in_its_file(name, file):
    pattern = rf'extern "C" __global__ void (__launch_bounds__\(.*\)\s+)?{name}\('
    assert re.search(pattern, source_with_includes(file))
