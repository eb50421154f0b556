"""`class_weight` in boosting gives the model of the same weights by row."""

import numpy as np
import pytest
from sklearn.utils.class_weight import compute_class_weight

import gpuboost as gb
from gpuboost.data.ingest.class_weights import sum_by_class
from gpuboost.engine.boosting.learner import BoostingLearner
from gpuboost.engine.boosting.params import parse_params
from gpuboost.training.inputs import open_source
from tests.data.ranks import on_ranks
from tests.fitting import boosting_job, fit_on_ranks
from tests.samples import FEATURES, mixed_frame

FRAME = mixed_frame(600).assign(
    code=lambda rows: rows["grade"].map({"low": -3, "mid": 7, "top": 20}),
    count=lambda rows: np.ceil(rows["weight"]),
    chance=0.25,
)


def rows(label, weight=None, frame=FRAME):
    return gb.Dataset(frame, label=label, weight=weight, features=FEATURES)


def train(data, params, **options):
    return gb.train(None, data, params={"max_depth": 3, **params}, num_boost_round=3, **options)


@pytest.mark.parametrize("weight", [None, "weight"])
@pytest.mark.parametrize(
    ("label", "by_class", "params"),
    [
        ("sold", {True: 0.3}, {}),
        ("sold", {0: 3, np.int64(1): 2}, {}),
        ("grade", {"top": 0, "low": 1.7}, {}),
        ("code", {-3: 0.1, 7: 2, 20: 5, 99: 1}, {"objective": "multi:softprob"}),
    ],
)
def test_a_dict_gives_the_model_of_the_same_weights_by_row(label, by_class, params, weight, device_name):
    test, params = {"test": rows(label, weight, mixed_frame(90, 1).assign(code=7))}, {**params}
    params["device"] = device_name
    by_row = np.array([by_class.get(one, 1.0) for one in FRAME[label]]) * (FRAME[weight] if weight else 1)
    found = train(rows(label, weight), params | {"class_weight": by_class}, evals=test)
    due = train(rows(label, by_row), params, evals=test)
    assert (found.fingerprint, found.history) == (due.fingerprint, due.history)


@pytest.mark.parametrize("weight", [None, "count"])
def test_balanced_is_as_in_scikit_learn(weight):
    classes, weights = np.array(["low", "mid", "top"]), FRAME[weight].to_numpy() if weight else None
    due = compute_class_weight("balanced", classes=classes, y=FRAME["grade"], sample_weight=weights)
    found, by_dict = (
        train(rows("grade", weight), {"class_weight": given})
        for given in ("balanced", dict(zip(classes, due, strict=True)))
    )
    assert found.fingerprint == by_dict.fingerprint


def test_balanced_does_not_depend_on_the_ranks_even_if_one_lacks_a_class_or_all_rows():
    data, params = rows("grade", "weight", FRAME.sort_values("grade")), {"class_weight": "balanced"}
    source = open_source(data, 2)
    parts, job = list(source.partitions.local()), boosting_job({"max_depth": 3, **params}, 3, [source.roles])
    spread = fit_on_ranks(job, 3, lambda rank: [parts[rank : rank + 1]])
    assert spread.model.fingerprint == train(data, params).fingerprint


def test_totals_lose_no_light_row_beside_a_heavy_one():
    weights = np.array([2**30, *[1] * 9, 1e-45, -0.0], np.float32)
    batch = np.array([0] * 10 + [1, 2], np.float32), weights
    (totals,) = on_ranks(1, lambda comm: sum_by_class([batch], 3, comm))
    assert totals.tolist() == [2**30 + 9, 2.0**-149, 0]


@pytest.mark.parametrize(
    ("label", "params", "message"),
    [
        ("price", {"class_weight": "balanced"}, "needs classes, and reg:squarederror has none"),
        ("chance", {"class_weight": "balanced", "objective": "binary:logistic"}, "the label holds 0.25"),
        (["sold", "chance"], {"class_weight": {1: 2}, "objective": "binary:logistic"}, "one column"),
        ("grade", {"class_weight": {"lo": 2}}, "names 'lo', but the classes are 'low', 'mid', 'top'"),
        ("sold", {"class_weight": {True: -1}}, r"class_weight\[True\]"),
        ("sold", {"class_weight": {True: np.nan}}, r"class_weight\[True\]"),
        ("sold", {"class_weight": {True: 3e38}}, "beyond 3.4e38"),
        ("sold", {"class_weight": {True: 0, False: 0}}, "zero for every class"),
        ("sold", {"class_weight": "balanced_subsample"}, "if it is no dict"),
        ("sold", {"class_weight": [1, 2]}, "if it is no dict"),
    ],
)
def test_what_cannot_be_weighted_is_refused(label, params, message):
    with pytest.raises(gb.DataError, match=message):
        train(rows(label, "weight"), params)


def test_learners_share_bins_only_if_their_class_weights_are_equal():
    given = [None, "balanced", {True: 2}, {True: 3}]
    learners = [BoostingLearner(parse_params({"class_weight": one}), 1) for one in given]
    assert len({one.binning_key for one in learners}) == len(given)
    assert all(one.for_binning().binning_key == one.binning_key for one in learners)


def test_a_checkpoint_resumes_only_with_the_same_class_weights(tmp_path):
    params, path = {"max_depth": 3, "class_weight": {"low": 2}}, tmp_path / "checkpoint"
    gb.train(None, rows("grade"), params=params, num_boost_round=2, checkpoint=path)
    with pytest.raises(gb.DataError, match="class_weight was"):
        train(rows("grade"), {"class_weight": "balanced"}, checkpoint=path)
    assert (
        train(rows("grade"), params, checkpoint=path).fingerprint == train(rows("grade"), params).fingerprint
    )
