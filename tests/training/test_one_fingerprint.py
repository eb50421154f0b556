"""Whatever the data and the parameters, no worker, partition or device shows in the model."""

import os
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest

import gpuboost as gb
from gpuboost import objectives
from gpuboost.training.inputs import open_source
from tests.fitting import boosting_job, fit_on_ranks
from tests.samples import FEATURES, mixed_frame

ROUNDS = 4
DRAWS = int(os.environ.get("GPUBOOST_TEST_DRAWS", 3))  # For each objective.
# The label's columns, a further metric, and what else the objective needs.
OBJECTIVES = {
    "reg:squarederror": (["price", "positive"], "mae", {}),
    "reg:squaredlogerror": ("positive", "mape", {}),
    "reg:logistic": ("sold", "aucpr", {}),
    "reg:pseudohubererror": ("price", "rmse", {"huber_slope": 3}),
    "reg:absoluteerror": ("price", "rmse", {}),
    "reg:quantileerror": ("price", "quantile", {"quantile_alpha": [0.2, 0.7]}),
    "reg:expectileerror": ("price", "expectile", {"expectile_alpha": [0.3, 0.6]}),
    "reg:gamma": ("positive", "gamma-nloglik", {}),
    "reg:tweedie": ("count", "rmsle", {}),
    "count:poisson": ("count", "poisson-nloglik", {}),
    "binary:logistic": ("sold", "auc", {"scale_pos_weight": 2}),
    "binary:logitraw": ("sold", "auc", {}),
    "binary:hinge": ("sold", "error", {}),
    "multi:softprob": ("grade", "auc", {}),
    "multi:softmax": ("grade", "merror", {}),
    "survival:cox": ("time", "cox-nloglik", {}),
    "survival:aft": (["positive", "upper"], "aft-nloglik", {}),
    "rank:ndcg": ("count", "ndcg@3", {}),
    "rank:map": ("sold", "map", {}),
    "rank:pairwise": ("count", "auc", {"lambdarank_pair_method": "mean"}),
}
TREE_PARAMS = {
    "seed": [1, 2**40],
    "eta": [0.1, [0.5, 0.1, 0.3, 0.2]],
    "max_depth": [0, 1, 3, 14],
    "max_leaves": [2, 9],
    "grow_policy": ["lossguide"],
    "max_bin": [4, 700],
    "subsample": [0.3, 0.8],
    "sampling_method": ["gradient_based"],
    "colsample_bytree": [0.6],
    "colsample_bylevel": [0.6],
    "colsample_bynode": [0.6],
    "max_delta_step": [0.4],
    "alpha": [0.3],
    "gamma": [0.2],
    "min_child_weight": [0, 5],
    "monotone_constraints": [{"size": 1, "gappy": -1}],
    "interaction_constraints": [[["size", "shop"], ["gappy", "floor", "city"]]],
    "max_cat_to_onehot": [9, 500],
    "max_cat_threshold": [2, 400],
    "num_parallel_tree": [2],
    "rate_drop": [0.5],
    "min_child_samples": [2, 15],
}


class Case(NamedTuple):
    data: gb.Dataset
    params: dict
    rng: np.random.Generator


def draw_case(objective, draw):
    seed = [draw, *objective.encode()]
    rng = np.random.default_rng(seed)
    frame = mixed_frame(rng.integers(60, 900), seed)
    positive, is_censored = np.exp(frame["price"] / 5), rng.random(len(frame)) < 0.3
    frame = frame.assign(
        positive=positive,
        count=np.minimum(rng.poisson(positive), 9),
        time=np.ceil(positive * 8) * np.where(is_censored, -1, 1),
        upper=np.where(is_censored, np.inf, positive),
        query=np.cumsum(rng.random(len(frame)) < 0.1),
        margin=rng.normal(0, 0.1, len(frame)),
    )
    label, metric, needed = OBJECTIVES[objective]
    roles = {"weight": "weight"} if rng.random() < 0.5 else {}
    if objective.startswith("rank"):
        frame["weight"], roles["group"] = frame.groupby("query")["weight"].transform("first"), "query"
    if rng.random() < 0.5 and isinstance(label, str) and label != "grade" and not needed:
        roles["base_margin"] = "margin"
    drawn = {
        name: values[rng.integers(len(values))] for name, values in TREE_PARAMS.items() if rng.random() < 0.35
    }
    params = {"objective": objective, "eval_metric": metric, **needed, **drawn}
    return Case(gb.Dataset(frame, label=label, features=FEATURES, **roles), params, rng)


def in_one_piece(case, device):
    params = case.params | {"device": device}
    model = gb.train(None, case.data, params=params, num_boost_round=ROUNDS, evals={"own": case.data})
    return model.fingerprint, repr(model.history)


def spread_over(ranks, case):
    """Partitions of any size, some empty, each on any rank."""
    frame = case.data.source
    cuts = np.sort(case.rng.integers(0, len(frame) + 1, case.rng.integers(1, 7)))
    parts = [
        (index, (frame[begin:end],)) for index, (begin, end) in enumerate(pairwise([0, *cuts, len(frame)]))
    ]
    holders, roles = case.rng.integers(0, ranks, len(parts)), open_source(case.data, len(parts)).roles
    job = boosting_job(case.params, ROUNDS, [roles], evals={"own": 0})

    def inputs_of(rank):
        return [[part for part, holder in zip(parts, holders, strict=True) if holder == rank]]

    model = fit_on_ranks(job, ranks, inputs_of, threads=1).model
    return model.fingerprint, repr(model.history)


def test_every_objective_is_drawn():
    assert set(OBJECTIVES) == set(objectives.OBJECTIVES)


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("draw", range(DRAWS))
def test_on_any_workers_and_partitions(objective, draw):
    case = draw_case(objective, draw)
    assert in_one_piece(case, "cpu") == spread_over(2, case) == spread_over([1, 3, 4][draw % 3], case)


@pytest.mark.gpu
@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("draw", range(3 * DRAWS))
def test_on_either_device(objective, draw):
    case = draw_case(objective, draw)
    assert in_one_piece(case, "cuda") == spread_over(2, case)
