"""The cost model agrees with one GPU's times and with the engine's traffic, and chooses sensibly."""

import math
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.traffic import collectives_of_tree, sent_bytes
from gpuboost.collective.link import Link
from gpuboost.data.binning.bin_columns import build_bin_columns
from gpuboost.data.schema import Feature, Schema
from gpuboost.engine.boosting.params import BoostingParams
from gpuboost.engine.cost_model import CPU, GPU, HOST_NETWORK, NETWORK, NVLINK, CostModel, Workload
from gpuboost.engine.forest.params import ForestParams
from gpuboost.engine.params import CommonParams

DEPTH_8 = BoostingParams(max_depth=8)
FRAUD, HIGGS = Workload.of(DEPTH_8, 285_000, 30), Workload.of(DEPTH_8, 11_000_000, 28)
EPSILON, AIRLINE = Workload.of(DEPTH_8, 400_000, 2000), Workload.of(DEPTH_8, 115_000_000, 13)


@pytest.mark.parametrize(
    ("workload", "milliseconds"),
    [
        (FRAUD, 0.28),
        (HIGGS, 1.73),
        (EPSILON, 3.29),
        (AIRLINE, 12.35),
        (replace(HIGGS, depth=12), 3.55),
        (replace(HIGGS, depth=0, leaves=255), 6.36),
        (Workload.of(DEPTH_8, 581_000, 54, outputs=7), 1.75),
        (Workload.of(ForestParams(max_depth=16), 515_000, 90), 13.8),
    ],
)
def test_the_constants_give_the_h100s_times_that_they_were_fitted_to(workload, milliseconds):
    assert CostModel(workload, GPU, NVLINK).round_seconds(1) * 1e3 == pytest.approx(milliseconds, rel=0.25)


@pytest.mark.parametrize("features", [40, 1000])
@pytest.mark.parametrize("workers", [2, 8])
@pytest.mark.parametrize(
    "options", [{}, {"objective": "reg:squarederror"}, {"colsample_bytree": 0.5, "colsample_bylevel": 0.2}]
)
def test_the_traffic_is_the_engines(features, workers, options):
    params, schema = (
        replace(DEPTH_8, **options),
        Schema(tuple(map(Feature, map(str, range(features)))), False),
    )
    columns = build_bin_columns(schema, [np.arange(254, dtype=np.float32)] * features)
    model = CostModel(Workload.of(params, 5_000_000, features), GPU, Link(latency=0, bytes_per_second=1))
    counted = sent_bytes(collectives_of_tree(columns, params, 5_000_000, workers), workers)
    assert model.exchange_seconds(workers) == pytest.approx(counted, rel=0.01)


@pytest.mark.parametrize(
    ("workload", "link", "chosen"),
    [(FRAUD, NVLINK, 1), (HIGGS, NETWORK, 1), (EPSILON, NETWORK, 1), (AIRLINE, NVLINK, 8)],
)
def test_more_gpus_are_chosen_only_where_they_pay(workload, link, chosen):
    assert CostModel(workload, GPU, link).choose(1000, 1, 8) == chosen


def test_the_choice_stays_in_its_range_and_short_of_workers_that_add_little():
    assert CostModel(FRAUD, GPU, NETWORK).choose(1000, 3, 8) == 3
    model = CostModel(AIRLINE, GPU, NVLINK)
    fastest = min(range(1, 257), key=model.round_seconds)
    assert 8 < model.choose(10**6, 1, 256) < fastest


def test_a_job_grows_only_if_its_remaining_rounds_repay_loading():
    model = CostModel(AIRLINE, GPU, NVLINK)
    assert [model.choose_growth(rounds, 2, 4) for rounds in (0, 50, 5000)] == [2, 2, 4]


def test_a_replicated_forest_sends_its_rows_once_and_no_histograms():
    together, apart = (
        CostModel(Workload.of(ForestParams(replicate=replicate), 10**6, 50), GPU, NETWORK)
        for replicate in (False, True)
    )
    assert apart.round_seconds(4) == apart.round_seconds(1) / 4 < together.round_seconds(4)
    assert apart.load_seconds(4) > together.load_seconds(4)
    assert apart.exchange_seconds(4) == 0 < together.exchange_seconds(4)


def test_only_the_trees_of_separate_outputs_overlap_and_only_on_one_gpu():
    def levels(workers=1, device=GPU, outputs=8, **options):
        workload = Workload.of(replace(DEPTH_8, **options), 100_000, 50, outputs)
        return CostModel(workload, device, NVLINK).work(workers).levels

    assert levels() == 1
    assert levels(workers=2) == levels(device=CPU) == 8
    assert levels(outputs=1, num_parallel_tree=8) == levels(multi_strategy="multi_output_tree") == 8


def test_cpu_workers_wait_for_the_slowest_even_on_a_perfect_link():
    skewed, even = (
        CostModel(HIGGS, device, Link(0, math.inf)).round_seconds for device in (CPU, replace(CPU, skew=0))
    )
    assert skewed(1) == even(1)
    assert 1 < skewed(2) / even(2) < skewed(8) / even(8)


def test_threads_speed_up_only_a_cpu_worker():
    one, many = (CostModel(HIGGS, CPU.with_threads(n), HOST_NETWORK).round_seconds(1) for n in (1, 16))
    assert 8 < one / many < 16
    assert GPU.with_threads(16) == GPU


@pytest.mark.parametrize(
    "params",
    [
        BoostingParams(max_depth=0, colsample_bylevel=0.5),
        BoostingParams(max_depth=2**31 - 1, max_leaves=1, colsample_bytree=1e-9, subsample=1e-9),
        ForestParams(max_samples=1, max_leaf_nodes=2),
        CommonParams(),
    ],
)
@pytest.mark.parametrize("rows", [0, 1, 10**11])
def test_extreme_jobs_get_finite_times(params, rows):
    for device in (CPU, GPU):
        model = CostModel(Workload.of(params, rows, 3, density=0.01), device, NETWORK)
        assert all(0 < model.job_seconds(workers, 10) < math.inf for workers in (1, 2, 1000))
