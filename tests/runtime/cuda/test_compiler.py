"""Every kernel compiles with NVRTC. No GPU is needed."""

import re
import threading
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import gpuboost as gb
from gpuboost.doctor import smoke_tests
from gpuboost.kernels.cpu import backend as cpu_device
from gpuboost.kernels.cuda.exact_sum import pairs_source
from gpuboost.runtime.cuda import compiler
from gpuboost.runtime.cuda.compiler import MIN_CAPABILITY
from gpuboost.runtime.elementwise import KERNEL_NAME, Operand, apply_on_cpu, cuda_source, describe
from tests.objectives.cases import CASES, train

pytest.importorskip("cuda.bindings.nvrtc", reason="needs the nvrtc extra")

SOURCES = sorted(Path(gb.__file__).parent.rglob("*.cu"))
ELF = b"\x7fELF"
# Volta with CUDA 12, and Turing with CUDA 13.
OLDEST = next(each for each in range(MIN_CAPABILITY, 90) if not compiler.why_not_compilable(each))


@pytest.mark.parametrize("architecture", [OLDEST, 90])
@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.name)
def test_kernel_files_compile(path, architecture):
    cubin = compiler.compile_source(path.name, path.read_text(), compiler.headers_of(path), architecture)
    assert cubin.startswith(ELF)


def test_each_struct_has_a_word_for_each_field_of_its_named_tuple():
    """Arguments are packed end to end, so one field too few would shift all later ones."""
    modules = [f"kernels.{kind}structs" for kind in ("", "forest_", "message_", "ranking_", "vector_")]
    modules += [
        "kernels.layouts",
        "kernels.cuda.feature_groups",
        "kernels.cuda.partition",
        "runtime.cuda.launch",
    ]
    modules += [f"model.predict.{name}" for name in ("dense_trees", "shap", "traverse")]
    members = (one for name in modules for one in vars(import_module(f"gpuboost.{name}")).items())
    fields = {name: len(record._fields) for name, record in members if hasattr(record, "_fields")}
    checked = set()
    for path in sorted(Path(gb.__file__).parent.rglob("*.cu*")):
        source = path.read_text().replace("#pragma once", "")
        if names := fields.keys() & set(re.findall(r"^struct (\w+)", source, re.MULTILINE)):
            checks = "".join(f"static_assert(sizeof({name}) == {8 * fields[name]});\n" for name in names)
            compiler.compile_source("sizes.cu", source + checks, compiler.headers_of(path), 90)
            checked |= names
    assert checked >= {
        "Level",
        "BinColumnTables",
        "ColumnPacking",
        "RowPartitioner",
        "PackedTrees",
        "StridedMatrix",
    }


def test_every_elementwise_function_that_training_applies_compiles(monkeypatch):
    sources = set()

    def noting(threads, function, inputs, outputs):
        sources.add(cuda_source(function, describe(inputs), describe(outputs)))
        apply_on_cpu(threads, function, inputs, outputs)

    monkeypatch.setattr(cpu_device, "apply_on_cpu", noting)
    for case in CASES.values():
        train(case.rows(), case.params, rounds=1)
        train(case.counted_rows(), case.params | {"min_child_samples": 2}, rounds=1)

    assert len(sources) > len(CASES)
    # As one file, since most of a small compilation is the compiler's start.
    renamed = (source.replace(KERNEL_NAME, f"elementwise_{index}") for index, source in enumerate(sources))
    assert compiler.compile_source("elementwise.cu", "\n".join(renamed), {}, 90).startswith(ELF)


def test_the_kernel_that_sums_gradients_as_it_writes_them_compiles():
    source = pairs_source(lambda x, y: (x * y, 1.0), (Operand("float32", 1), Operand("float32", None)))
    assert compiler.compile_source("pairs.cu", source, compiler.headers_in(source), OLDEST).startswith(ELF)


def test_the_doctors_kernel_compiles():
    assert compiler.compile_source("squares.cu", smoke_tests._SQUARES, {}, 90).startswith(ELF)


def test_a_gpu_that_the_kernels_or_the_compiler_do_not_support_is_named():
    with pytest.raises(gb.GPUBoostError, match=r"compute capability 6\.0, and gpuboost needs 7\.0"):
        compiler.compile_source("squares.cu", smoke_tests._SQUARES, {}, 60)
    assert OLDEST == MIN_CAPABILITY or '"cuda12"' in compiler.why_not_compilable(MIN_CAPABILITY)
    assert "upgrade it" in compiler.why_not_compilable(990)


def test_a_compile_error_shows_the_compilers_words():
    with pytest.raises(gb.GPUBoostError, match=r'broken\.cu\(1\).*"nonsense" is undefined'):
        compiler.compile_source("broken.cu", "__global__ void f() { nonsense(); }", {}, 90)


def test_a_cubin_is_compiled_once_and_again_when_a_header_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "cache_folder", lambda: tmp_path)
    source = '#include "a.cuh"\n__global__ void f(int* x) { *x = kValue; }'
    first = compiler.cached_cubin("f.cu", source, {"a.cuh": "constexpr int kValue = 1;"}, 90)
    written = first.stat().st_mtime_ns
    assert (
        compiler.cached_cubin("f.cu", source, {"a.cuh": "constexpr int kValue = 1;"}, 90).stat().st_mtime_ns
        == written
    )
    assert compiler.cached_cubin("f.cu", source, {"a.cuh": "constexpr int kValue = 2;"}, 90) != first


def test_files_that_are_compiled_ahead_are_not_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "cache_folder", lambda: tmp_path)
    compile_source, compiled = compiler.compile_source, []
    monkeypatch.setattr(
        compiler, "compile_source", lambda *given: compiled.append(given[0]) or compile_source(*given)
    )
    files = tuple(tmp_path / f"{name}.cu" for name in "abc")
    for file in files:
        file.write_text(f"__global__ void {file.stem}() {{}}")
    compiler.compile_ahead(files, 90)
    assert compiler.cached_cubin_of(files[0], 90).read_bytes().startswith(ELF)
    for thread in threading.enumerate():
        if thread.name.startswith("gpuboost-compile"):
            thread.join()
    assert sorted(compiled) == ["a.cu", "b.cu", "c.cu"]


@pytest.mark.parametrize("function", [np.exp, lambda x: x if x > 0 else -x])
def test_an_elementwise_function_that_could_differ_between_devices_is_refused(function):
    with pytest.raises(TypeError):
        cuda_source(function, [Operand("float32", 1)], [Operand("float32", 1)])
