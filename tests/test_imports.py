"""Imports point one way, and large libraries are loaded only when they are needed."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# Each may import only those before it. `gpuboost` itself is the public names, which it imports on first use.
LAYERS = [
    "scheduler_plugins",
    "gpuboost.errors",
    "gpuboost.extras",
    "gpuboost.lazy",
    "gpuboost.validation",
    "gpuboost.runtime",
    "gpuboost.collective",
    "gpuboost.kernels",
    "gpuboost.objectives",
    "gpuboost.data",
    "gpuboost.model",
    "gpuboost.engine",
    "gpuboost.cluster",
    "gpuboost.training",
    "gpuboost.search",
    "gpuboost.tuning",
    "gpuboost.estimators",
    "gpuboost",
    "gpuboost.submission",
    "gpuboost.doctor",
    "gpuboost.cli",
    "gpuboost.__main__",
]
DASK = ["dask", "distributed"]
# What a package or a module must not import, although the order of the layers would allow it.
FORBIDDEN = {
    "scheduler_plugins": ["numpy"],
    "scheduler_plugins.policy": DASK,
    "gpuboost.kernels": DASK,
    "gpuboost.engine": DASK,
    "gpuboost.engine.boosting": ["gpuboost.engine.forest"],
    "gpuboost.cluster": ["gpuboost.kernels", "gpuboost.objectives", "gpuboost.model", "gpuboost.engine"],
    "gpuboost.search.worker": [*DASK, "gpuboost.cluster", "gpuboost.training"],
    "gpuboost.search.trial": [*DASK, "gpuboost.cluster", "gpuboost.training"],
}
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in ("gpuboost", "scheduler_plugins")
    for path in (ROOT / package).rglob("*.py")
}

HEAVY = {
    "cuda",
    "cupy",
    "dask",
    "deltalake",
    "distributed",
    "nccl",
    "numba",
    "numpy",
    "onnx",
    "pandas",
    "pyiceberg",
    "pynvml",
    "rich",
    "shap",
    "sklearn",
    "xgboost",
}
HELP = """
from gpuboost.cli import main
for words in ([], *([name] for name in main.commands)):
    main([*words, "--help"], standalone_mode=False)
"""
CPU_BACKEND = ["numba", "llvmlite", "gpuboost.kernels.cpu.backend"]
CLIENT_SIDE = [
    "gpuboost.cluster.client",
    "gpuboost.model.model",
    "gpuboost.training.checkpoint",
    "gpuboost.training.executor",
    "scheduler_plugins.plugin",
]
BOOSTING_RANK = "import gpuboost.training.on_worker, gpuboost.engine.fit, gpuboost.engine.boosting.learner"
EVERYTHING_WITHOUT_CUDA = """
from ctypes import CDLL, byref, c_int
from gpuboost import *
assert CDLL("libcuda.so.1").cuDeviceGetCount(byref(c_int())) == 3  # CUDA_ERROR_NOT_INITIALIZED
"""


def is_within(module, package):
    return module == package or module.startswith(f"{package}.")


def imports_in(node, in_functions=True):
    """The modules that a syntax tree imports when it runs, so without those for type checking."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:
            submodule = f"{node.module}.{alias.name}"
            yield submodule if submodule in SOURCES else node.module
    elif isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return
    elif in_functions or not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        for child in ast.iter_child_nodes(node):
            yield from imports_in(child, in_functions)


def layer_of(module):
    return LAYERS.index(".".join(module.split(".")[: 2 if module.startswith("gpuboost") else 1]))


@pytest.fixture(scope="module")
def syntax_trees():
    return {module: ast.parse(path.read_text()) for module, path in SOURCES.items()}


def test_no_module_imports_a_higher_layer(syntax_trees):
    upward = [
        (module, imported)
        for module, tree in syntax_trees.items()
        for imported in imports_in(tree)
        if imported in SOURCES and layer_of(imported) > layer_of(module)
    ]
    assert not upward


@pytest.mark.parametrize("package", FORBIDDEN)
def test_a_package_keeps_out_what_it_must_not_know(syntax_trees, package):
    imports = {
        (module, one)
        for module in SOURCES
        if is_within(module, package)
        for one in imports_in(syntax_trees[module])
    }
    assert imports
    assert not [pair for pair in imports if any(is_within(pair[1], other) for other in FORBIDDEN[package])]


def test_modules_import_each_other_in_no_cycle(syntax_trees):
    graph = {
        module: {*imports_in(tree, in_functions=False)} & SOURCES.keys()
        for module, tree in syntax_trees.items()
    }
    assert set(TopologicalSorter(graph).static_order()) == set(SOURCES)  # Which raises on a cycle.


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


def loaded_within(loaded, packages):
    return sorted(module for module in loaded if any(is_within(module, package) for package in packages))


def test_the_client_of_train_loads_no_backend_and_no_forest():
    loaded = loaded_by("from gpuboost import train")
    assert "gpuboost.training.driver" in loaded
    assert not loaded_within(
        loaded, [*CPU_BACKEND, "gpuboost.kernels.cuda", "gpuboost.engine.forest.learner"]
    )


def test_a_worker_loads_no_engine_until_it_has_a_job():
    loaded = loaded_by("import gpuboost.cluster.worker.agent")
    assert not loaded_within(loaded, [*CLIENT_SIDE, "gpuboost.data", "gpuboost.engine"])


def test_a_rank_loads_nothing_of_the_client_and_no_backend_until_it_has_a_device():
    loaded = loaded_by(BOOSTING_RANK)
    assert not loaded_within(loaded, [*CLIENT_SIDE, *CPU_BACKEND, "gpuboost.engine.forest.learner"])


@pytest.mark.gpu
def test_no_public_name_starts_cuda():
    assert "gpuboost.training" in loaded_by(EVERYTHING_WITHOUT_CUDA)
