"""The static grower: its lanes, and its trees on their way to the host."""

from itertools import count

import numpy as np
import pytest
from scipy import sparse

import gpuboost as gb
from gpuboost.engine.boosting import trainer
from gpuboost.engine.boosting.trainer import BoostingTrainer
from gpuboost.engine.round_buffers import STRETCH_ROUNDS
from gpuboost.engine.tree import grower
from gpuboost.kernels.cpu.backend import CpuBackend
from tests.samples import FEATURES, mixed_frame, numeric_rows
from tests.training.interruptions import at_round


def test_trimming_the_unused_room_of_deep_trees_changes_nothing(device_name, monkeypatch):
    data = gb.Dataset(mixed_frame(2000), label="grade", features=FEATURES)
    params = {"max_depth": 8, "min_child_weight": 20, "category_statistics": False}
    due = gb.train(None, data, params=params | {"device": "cpu"}, num_boost_round=3)

    kept_nodes, trim = [], grower._TreeLayout.trimmed

    def trimmed(*arguments):
        layout, trees = trim(*arguments)
        kept_nodes.append(layout.nodes)
        return layout, trees

    monkeypatch.setattr(CpuBackend, "is_async", True)  # The CPU then takes a GPU's steps.
    monkeypatch.setattr(grower, "_MIN_TRIMMED_BYTES", 0)
    monkeypatch.setattr(grower._TreeLayout, "trimmed", trimmed)
    found = gb.train(None, data, params=params | {"device": device_name}, num_boost_round=3)
    assert found.fingerprint == due.fingerprint
    assert 0 < max(kept_nodes) < 2**7


@pytest.mark.parametrize(("stopping", "ahead"), [({}, 2), ({"early_stopping_rounds": 1000}, 1)])
def test_a_job_that_cannot_stop_early_yields_a_batch_while_the_next_one_runs(monkeypatch, stopping, ahead):
    data = gb.Dataset(mixed_frame(300), label="price", features=FEATURES)
    options = {"params": {"device": "cpu", "max_depth": 2}, "num_boost_round": 70, "evals": {"own": data}}
    due = gb.train(None, data, **options, **stopping)

    monkeypatch.setattr(CpuBackend, "is_async", True)
    keep, kept, kept_at_first_yield = grower.StaticGrower.keep, [], []
    monkeypatch.setattr(grower.StaticGrower, "keep", lambda own: kept.append(keep(own)))
    monkeypatch.setattr(
        BoostingTrainer, "_checked", at_round(0, lambda: kept_at_first_yield.append(len(kept)))
    )
    model = gb.train(None, data, **options, **stopping)
    assert kept_at_first_yield == [ahead * STRETCH_ROUNDS]
    assert (model.fingerprint, model.history) == (due.fingerprint, due.history)


def test_sparse_rounds_are_batched_by_their_entries(monkeypatch):
    rows = sparse.random_array((2000, 500), density=0.002, rng=0).tocsr()
    monkeypatch.setattr(CpuBackend, "is_async", True)
    monkeypatch.setattr(trainer, "_BATCH_ADDITIONS", rows.shape[0] * rows.shape[1])
    enqueue, batches = BoostingTrainer._enqueue, []
    monkeypatch.setattr(
        BoostingTrainer, "_enqueue", lambda *given: batches.append(given[1]) or enqueue(*given)
    )
    gb.train(None, (rows, rows.sum(axis=1)), params={"device": "cpu", "max_depth": 2}, num_boost_round=8)
    assert batches == [range(8)]


def test_an_error_keeps_the_batch_that_was_yet_to_be_yielded(monkeypatch):
    calls = count()

    def objective(label, margin):
        return margin - label + (np.nan if next(calls) > STRETCH_ROUNDS + 10 else 0), np.ones_like(margin)

    monkeypatch.setattr(CpuBackend, "is_async", True)
    params = {"device": "cpu", "max_depth": 2, "objective": objective}
    with pytest.raises(gb.GPUBoostError, match="objective") as failure:
        gb.train(None, numeric_rows(300, 3), params=params, num_boost_round=100)
    assert failure.value.model.num_boosted_rounds == STRETCH_ROUNDS


@pytest.mark.gpu
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"num_parallel_tree": 3, "subsample": 0.7, "colsample_bynode": 0.5},
        {"sampling_method": "gradient_based", "subsample": 0.5, "min_child_samples": 5},
        {"booster": "dart", "rate_drop": 0.3},
    ],
)
def test_trees_that_grow_at_the_same_time_give_the_cpus_model(monkeypatch, params):
    from gpuboost.kernels.cuda.backend import CudaBackend

    run, lanes = CudaBackend.run_concurrently, set()
    monkeypatch.setattr(
        CudaBackend, "run_concurrently", lambda own, steps: lanes.add(len(steps)) or run(own, steps)
    )
    values = np.random.default_rng(0).normal(size=(20_000, 11))
    data, params = (values, values.argmax(axis=1)), {"objective": "multi:softprob", "max_depth": 4, **params}
    options = {
        "num_boost_round": 6,
        "validation_fraction": 0.2,
        "evals": {"test": (values[:999], data[1][:999])},
    }
    cpu, gpu = (gb.train(None, data, params=params | {"device": name}, **options) for name in ("cpu", "cuda"))
    assert min(lanes) > 1
    assert (cpu.fingerprint, cpu.history) == (gpu.fingerprint, gpu.history)
