"""Wherever its pages are kept, a job gives the same model."""

import math
import mmap
import os
import re
import resource
import signal
import threading
import tracemalloc
from collections import Counter
from contextlib import closing
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pandas as pd
import psutil
import pytest
from scipy import sparse

import gpuboost as gb
from gpuboost.data.binning import external_memory
from gpuboost.data.binning.external_memory import PageSplitter
from gpuboost.data.ingest.blocks import BlockShape, EncodedBlock, EncodedRows
from gpuboost.engine.boosting.trainer import BoostingTrainer
from gpuboost.engine.memory.estimates import RowMemory, TreeMemory
from gpuboost.engine.memory.layouts import LayoutOption, LayoutOptions
from gpuboost.engine.memory.plan import DatasetFootprint, MemoryPlanner
from gpuboost.engine.tree import compaction
from gpuboost.kernels.cpu.backend import CpuBackend
from gpuboost.kernels.layouts import DenseLayout
from gpuboost.runtime import scratch
from gpuboost.runtime.arrays import format_bytes
from gpuboost.runtime.budget import MemoryBudget, ProcessLimits
from gpuboost.runtime.cpu.mapped_arrays import MappedArrays
from gpuboost.training.inputs import as_dataset, open_source
from tests.clusters import eventually
from tests.fitting import boosting_job, fit_on_ranks
from tests.samples import FEATURES, mixed_frame, numeric_rows
from tests.training.interruptions import at_round, raising

ROWS = 40_000


def wide_frame(rows, seed):
    frame = mixed_frame(rows, seed)
    noise = np.random.default_rng(seed).integers(0, 9, (rows, 120)).astype(np.float32)
    return frame.join(pd.DataFrame(noise).add_prefix("n"))


def dataset(rows, seed, label="price"):
    features = [*FEATURES, *(f"n{index}" for index in range(120))]
    return gb.Dataset(wide_frame(rows, seed), label=label, weight="weight", features=features)


TRAINING, TEST = dataset(ROWS, 0), dataset(ROWS // 4, 1)


class Outcome(NamedTuple):
    model: tuple
    pages: Counter


def train(params, ranks=1, device="cpu", limits=None, data=(TRAINING, TEST), rounds=2):
    sources = [open_source(as_dataset(one, None), ranks) for one in data]
    inputs = [list(source.partitions.local()) for source in sources]
    roles, evals = tuple(source.roles for source in sources), {"test": len(data) - 1}
    job = boosting_job({"max_depth": 4, **params}, rounds, roles, evals=evals)
    fitted = fit_on_ranks(
        job,
        ranks,
        lambda rank: [one[rank::ranks] for one in inputs],
        device,
        limits=limits or ProcessLimits(),
    )
    return Outcome(fitted.fingerprint_and_history, fitted.pages)


PARAMS = [
    {"colsample_bytree": 0.5, "max_depth": 6},
    {"subsample": 0.05, "colsample_bynode": 0.5},
    {"subsample": 0.7, "sampling_method": "gradient_based", "one_drop": True},
    {"grow_policy": "lossguide", "max_leaves": 12, "max_depth": 0},
    {"min_child_samples": 200, "subsample": 0.05},
]


@pytest.mark.slow
@pytest.mark.parametrize("params", PARAMS, ids=lambda params: "-".join(params))
def test_one_model_for_three_budgets_on_one_and_three_ranks(params):
    expected = train(params)
    assert set(expected.pages) == {"device"}
    for ranks, budget in [(1, 6e6), (1, 1.5e6), (3, 2e6), (3, 1e6)]:
        paged = train({**params, "memory_limit": budget}, ranks)
        assert paged.model == expected.model
        assert paged.pages["disk"] > 0
        assert paged.pages["device"] < budget * ranks


@pytest.mark.gpu
@pytest.mark.parametrize("params", PARAMS, ids=lambda params: "-".join(params))
@pytest.mark.parametrize(
    ("limits", "tiers"),
    [
        (ProcessLimits(), {"host"}),
        (ProcessLimits(max_resident_bytes=1), {"disk"}),
        (ProcessLimits(max_resident_bytes=70_000_000), {"host", "disk"}),
    ],
)
def test_one_model_on_host_pages_and_on_disk_pages(params, limits, tiers):
    expected = train(params)
    for budget in (7e6, 5e6, 4e6):
        paged = train({**params, "memory_limit": budget}, device="cuda", limits=limits)
        assert paged.model == expected.model
        assert set(paged.pages) - {"device"} == tiers


def sparse_rows(rows, seed):
    rng = np.random.default_rng(seed)
    values = sparse.random_array((rows, 300), density=0.06, dtype=np.float32, rng=rng).tocsr()
    values.data[::2] = np.round(values.data[::2])
    dense = np.full(values.shape, np.nan, np.float32)
    dense[values.tocoo().coords] = values.data
    label = np.nansum(dense[:, :40], axis=1) + np.isnan(dense[:, 7])
    return (values, label), (dense, label)


@pytest.mark.parametrize(
    "params", [{"subsample": 0.3, "max_bin": 16}, {"max_bin": 300}], ids=["sampled", "fine"]
)
def test_sparse_rows_give_the_model_of_dense_ones_with_nan(device_name, params):
    stored, dense = zip(sparse_rows(ROWS, 0), sparse_rows(999, 1), strict=True)
    expected = train(params, data=dense)
    resident, paged = (train({**params, "memory_limit": m}, 1, device_name, data=stored) for m in (None, 4e6))
    assert resident.model == paged.model == train(params, 3, data=stored).model == expected.model
    assert resident.pages["device"] == sum(4 * values.nnz + 8 * len(values.indptr) for values, _ in stored)
    assert paged.pages["device"] < resident.pages["device"]


@pytest.fixture
def passes(monkeypatch):
    """How often each page on disk was waited for."""
    counts, read_into = Counter(), scratch.ScratchBuffer.read_into

    def counting(stored, buffer):
        counts[id(stored)] += 1
        return read_into(stored, buffer)

    def count_from_now(bins, usual=external_memory.PagedBins.__iter__):
        monkeypatch.setattr(scratch.ScratchBuffer, "read_into", counting)
        return usual(bins)

    monkeypatch.setattr(external_memory.PagedBins, "__iter__", count_from_now)
    return counts


@pytest.mark.parametrize(
    ("params", "for_a_tree"), [({}, 4 + 1), ({"subsample": 0.05}, 2), ({"min_child_samples": 9}, 2 * 4 + 1)]
)
def test_a_page_is_read_once_a_level_or_with_few_sampled_rows_twice_a_tree(passes, params, for_a_tree):
    train(
        {**params, "memory_limit": 6e6, "max_bin": 16, "category_statistics": False},
        data=[TRAINING],
        rounds=3,
    )
    assert len(passes) > 5
    assert min(passes.values()) == 3 * for_a_tree
    assert max(passes.values()) <= 3 * for_a_tree + 1  # The first few are loaded ahead.


@pytest.mark.parametrize(("spare", "for_a_tree"), [(compaction._SPARE_ENTRIES, 2), (0.3, 1 + 4 + 1)])
def test_sampled_sparse_rows_are_gathered_if_their_entries_fit(
    device_name, passes, monkeypatch, spare, for_a_tree
):
    monkeypatch.setattr(compaction, "_SPARE_ENTRIES", spare)
    params, data = {"subsample": 0.05, "max_bin": 4}, [sparse_rows(ROWS, 0)[0]]
    limits = ProcessLimits(max_resident_bytes=1) if device_name == "cuda" else None
    paged = train({**params, "memory_limit": 4e6}, 1, device_name, limits, data, rounds=3)
    assert min(passes.values()) == 3 * for_a_tree
    assert paged.model == train(params, data=data, rounds=3).model


@pytest.mark.parametrize(
    "params",
    [
        {"max_depth": 7},
        {"objective": "reg:quantileerror", "quantile_alpha": [0.1, 0.9], "subsample": 0.2},
        {"objective": "multi:softprob", "eval_metric": ["auc", "mlogloss"], "rate_drop": 0.5},
    ],
    ids=lambda params: next(iter(params.values())),
)
def test_the_cpu_engine_keeps_within_its_budget(params):
    values, label = numeric_rows(60_000, 100)
    rows, budget = (values, np.digitize(label, [0, 1])), 16e6 if "rate_drop" in params else 8e6
    params = {**params, "memory_limit": budget, "max_bin": 64}
    train(params, data=[rows], rounds=1)  # Compiling takes memory too.
    tracemalloc.start()
    try:
        pages, peak = train(params, data=[rows], rounds=1).pages, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert pages["disk"] > 0
    assert peak < budget


def ranked(sizes):
    values, label = numeric_rows(sum(sizes), 200)
    return gb.Dataset(values, label=(label > 0).astype(int), group=sizes)


@pytest.mark.parametrize(
    ("ranks", "params", "make"),
    [
        (1, {}, lambda: numeric_rows(9000, 30)),
        (1, {"objective": "rank:pairwise"}, lambda: ranked([3000, *[10] * 50])),
        (3, {"objective": "rank:pairwise"}, lambda: ranked([*[10] * 250, 1000])),
    ],
    ids=["plain", "a group above a page", "one rank needs most"],
)
def test_the_cpu_engine_runs_with_just_the_memory_that_it_asked_for(ranks, params, make):
    params, data = {**params, "max_bin": 16, "max_depth": 2}, [make()]
    with pytest.raises(gb.TrainingError, match=r"50\.0 kB is available") as refusal:
        train({**params, "memory_limit": "50kB"}, ranks, data=data, rounds=1)
    asked = re.search(r"needs (\S+ \S+)", str(refusal.value))[1]
    paged, expected = (
        train({**params, "memory_limit": m}, ranks, data=data, rounds=1) for m in (asked, None)
    )
    assert paged.model == expected.model


def test_the_memory_that_a_job_needs_is_rounded_up():
    assert [format_bytes(size, math.ceil) for size in (1_000_001, 1_100_000)] == ["1.1 MB"] * 2


@pytest.mark.parametrize(("budget", "is_mapped"), [(440e6, False), (330e6, True)])
def test_rows_are_mapped_from_disk_only_if_they_leave_too_little_for_pages(comm, budget, is_mapped):
    count, nothing = 10**7, lambda: None
    rows = EncodedRows(
        [EncodedBlock(0, nothing, nothing, None, shape=BlockShape(count, np, None))], count, False
    )
    layouts = LayoutOptions.only(LayoutOption(DenseLayout(100, 100, False), PageSplitter(rows)))
    data = DatasetFootprint(rows=rows, row_memory=RowMemory(28 * count, 0, 8), layouts=layouts, buffers=3)
    memory = MemoryBudget(0, lambda: int(budget), SimpleNamespace(free_bytes=lambda: 10**10))
    planner = MemoryPlanner([data], TreeMemory(10**4, 26 * 10**6, 10**6, 2000), CpuBackend, memory)
    assert bool(planner.plan(1.0, comm).mapped_bytes) == is_mapped


def test_what_cannot_fit_is_refused_with_a_size_that_does(device_name):
    with pytest.raises(
        gb.TrainingError, match=r"needs [\d.]+ [kM]B .* 50,000 rows, and .* kB is available"
    ) as refusal:
        train({"memory_limit": "300kB"}, device=device_name)
    assert "raise memory_limit" in str(refusal.value)
    number, unit = str(refusal.value).split("needs ")[1].split()[:2]
    assert (
        train({"memory_limit": f"{1.1 * float(number) + 0.1}{unit}"}, device=device_name).model
        == train({}).model
    )


def open_scratch_files(folder):
    targets = (os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd"))
    return [target for target in targets if target.startswith(str(folder))]


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
@pytest.mark.parametrize("harm", ["flipped bit", "cut short"])
def test_a_damaged_page_is_an_error_and_leaves_no_file_open(device_name, tmp_path, monkeypatch, harm):
    def damage():
        assert open_scratch_files(tmp_path)
        for stored in written:
            descriptor = stored._file.opened.fileno()
            if harm == "cut short":
                os.ftruncate(descriptor, 0)
            else:
                os.pwrite(descriptor, bytes([os.pread(descriptor, 1, stored._offset)[0] ^ 1]), stored._offset)

    written, write = [], scratch.Scratch.write
    monkeypatch.setattr(scratch.Scratch, "write", lambda *args: written.append(write(*args)) or written[-1])
    monkeypatch.setattr(BoostingTrainer, "_checked", at_round(0, damage))
    with pytest.raises(gb.TrainingError, match=f"page in the scratch folder {tmp_path} is damaged"):
        train(
            {"memory_limit": 4e6},
            device=device_name,
            limits=ProcessLimits(1 if device_name == "cuda" else None, str(tmp_path)),
            rounds=70,  # A GPU may have grown 64 when it yields the first.
        )
    assert not open_scratch_files(tmp_path)


@pytest.mark.parametrize("fails", [False, True])
def test_scratch_files_and_threads_end_with_the_job(tmp_path, monkeypatch, fails):
    before = psutil.Process().num_fds()
    monkeypatch.setattr(BoostingTrainer, "_checked", at_round(1 if fails else 9, raising(KeyError("stop"))))
    try:
        train({"memory_limit": 1.5e6}, limits=ProcessLimits(folder=str(tmp_path)))
    except KeyError:
        assert fails
    assert not list(tmp_path.iterdir())
    assert not [
        thread
        for thread in threading.enumerate()
        if thread.name.startswith(("gpuboost-pages", "gpuboost-rows"))
    ]
    assert fails or psutil.Process().num_fds() <= before


def test_a_full_disk_is_an_error(tmp_path):
    rlimit, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, rlimit[1]))
    try:
        with pytest.raises(gb.TrainingError, match=f"scratch folder {tmp_path} is full"):
            train(
                {"memory_limit": 5e6},
                limits=ProcessLimits(folder=str(tmp_path)),
                data=[numeric_rows(ROWS, 130)],
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, rlimit)
        signal.signal(signal.SIGXFSZ, handler)


def test_too_little_disk_is_refused_before_binning(monkeypatch):
    monkeypatch.setattr(scratch.Scratch, "free_bytes", lambda self: 1000)
    with pytest.raises(gb.TrainingError, match=r"need [\d.]+ MB in the scratch folder .* 1.0 kB free"):
        train({"memory_limit": 4e6})


def test_mapped_arrays_keep_their_values_but_not_their_memory(tmp_path):
    mapped, process = MappedArrays(scratch.Scratch(str(tmp_path)), 1 << 22), psutil.Process()
    before = process.memory_info().rss
    arrays = [mapped.empty((1 << 20,), np.int64) for _ in range(8)]
    for number, array in enumerate(arrays):
        array[:] = number
    eventually(lambda: process.memory_info().rss < before + (1 << 24))
    assert [array[-1] for array in arrays] == list(range(8))
    mapped.close()


@pytest.mark.skipif(not hasattr(mmap, "MADV_REMOVE"), reason="needs Linux")
def test_a_dropped_mapped_array_frees_its_disk_and_spares_its_neighbours(tmp_path):
    with closing(MappedArrays(scratch.Scratch(str(tmp_path)), 1 << 30)) as mapped:
        before, dropped, after = (mapped.empty((size,), np.uint8) for size in (99, 1 << 22, 99))
        before[:] = dropped[:] = after[:] = 7
        view = dropped[5000:]
        del dropped
        assert view.min() == 7
        del view
        assert os.fstat(mapped._file.fileno()).st_blocks * 512 < 1 << 21
        assert before.min() == after.min() == 7
