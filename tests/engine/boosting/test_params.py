import json
import re
from ast import literal_eval
from pathlib import Path

import numpy as np
import pytest

import gpuboost as gb
from gpuboost.engine.boosting import params
from gpuboost.engine.boosting.params import BoostingParams, parse_params
from gpuboost.engine.forest.params import parse_forest_params

DOCS = Path(__file__).parents[3] / "docs"
MANUAL = (DOCS / "reference" / "parameters.md").read_text()


def test_xgboosts_aliases_mean_the_same():
    given = {"learning_rate": 0.1, "lambda": 2, "alpha": 3, "min_split_loss": np.float32(4), "device": "gpu"}
    assert parse_params(given) == BoostingParams(eta=0.1, reg_lambda=2, reg_alpha=3, gamma=4, device="cuda")


def test_a_float_without_a_fraction_counts_as_an_integer():
    assert repr(parse_params({"max_depth": 4.0})) == repr(BoostingParams(max_depth=4))


@pytest.mark.parametrize(
    ("keyword", "message"),
    [("colour", r"no keyword 'colour'\.$"), ("timout", "Did you mean 'timeout'")],
)
def test_an_unknown_keyword_is_named(keyword, message):
    with pytest.raises(TypeError, match=message):
        gb.train(None, ([[1]], [1]), **{keyword: 1})


def test_settings_that_describe_what_we_do_are_accepted():
    assert (
        parse_params({"tree_method": "hist", "subsample": 1.0, "missing": float("nan"), "max_depth": None})
        == BoostingParams()
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_dept": 3}, "Did you mean 'max_depth'"),
        ({"max_depth": -2}, "from 0 to"),
        ({"max_depth": 2.5}, "must be an integer"),
        ({"eta": float("nan")}, "finite"),
        ({"lambda": -1}, "lambda must be a finite number of at least 0"),
        ({"eta": 0.1, "learning_rate": 0.2}, "two names"),
        ({"subsample": 0}, "above 0 and at most 1"),
        ({"booster": "gblinear"}, "booster='gblinear' is not supported"),
        ({"tree_method": "exact"}, "set it to 'hist'"),
        ({"eta": [0.1, 0.2]}, "lists 2 steps for 3 rounds"),
        ({"eta": lambda number: 1 - number}, "eta must be a finite number of at least 0"),
        ({"monotone_constraints": [2]}, "must give -1, 0 or 1"),
        ({"monotone_constraints": "(1,"}, "must give -1, 0 or 1"),
        ({"interaction_constraints": ["a", "b"]}, "must be lists of names"),
        ({"one_drop": "no"}, "True or False"),
        ({"objective": "rank:ndgc"}, "rank:ndcg"),
        ({"eval_metric": ["rmse", "rsme"]}, "got 'rsme'"),
        ({"n_estimators": 10}, "num_boost_round="),
        ({"early_stopping_rounds": 10}, "Pass `early_stopping_rounds=` to train"),
        ({"colour": 1}, "The parameters are objective, "),
        ([("eta", 1)], "must be a dict"),
    ],
)
def test_a_bad_parameter_is_refused_with_its_cause(given, message):
    with pytest.raises(gb.DataError, match=message):
        parse_params(given, rounds=3)


def rows_under(*headings):
    """The cells of the manual's tables, each as the list of what is quoted in it."""
    text = "".join(MANUAL.split(f"\n## {heading}\n")[1].split("\n## ")[0] for heading in headings)
    lines = [line for line in text.splitlines() if line.startswith("| `")]
    return [[re.findall(r"`([^`]+)`", cell) for cell in line.split("|")[1:]] for line in lines]


def test_the_manual_gives_every_parameter_with_its_aliases_and_default():
    rows = rows_under("Trees", "Sampling", "DART", "Refreshing", "Where it runs")
    elsewhere = set(
        re.findall(r"^\| `(\w+)`", (DOCS / "reference" / "objectives.md").read_text(), re.MULTILINE)
    )
    named = {name for names, *_ in rows for name in names}
    assert named == {*params._CHECKS, *params._ALIASES} - elsewhere - {"objective", "eval_metric"}
    for (name, *aliases), default, *_ in rows:
        assert all(params._ALIASES[alias] == name for alias in aliases)
        assert [literal_eval(text) for text in default] == [getattr(BoostingParams(), name)][: len(default)]


def test_the_manual_says_what_is_only_accepted():
    rows = rows_under("Restricted parameters")
    listed = {names[0]: [text.replace('"', "'") for text in values] for names, values, *_ in rows}
    assert listed == {name: list(map(repr, values)) for name, values in params._FIXED.items()}
    idle = re.findall(r"`(\w+)`", MANUAL.split("## Accepted, with no effect")[1].split("##")[0])
    assert idle == list(params._WITHOUT_EFFECT)


@pytest.mark.parametrize("booster", ["gbtree", "dart"])
def test_every_parameter_that_xgboost_reports_is_known(booster):
    xgboost = pytest.importorskip("xgboost")
    trained = xgboost.train({"booster": booster}, xgboost.DMatrix([[0], [1]], [0, 1]), 1)
    settings = re.findall(r'_param":\s*(\{[^{}]*\})', trained.save_config())
    theirs = {name for found in settings for name in json.loads(found)}
    of_its_state = {"num_feature", "num_trees", "updater_seq", "rng_state"}
    assert len(theirs) > 40
    assert theirs - of_its_state <= {
        *params._CHECKS,
        *params._ALIASES,
        *params._FIXED,
        *params._WITHOUT_EFFECT,
    }


def test_a_forest_takes_the_common_parameters_under_scikit_learns_names():
    given = {"random_state": 7, "n_jobs": 2, "max_bin": 16, "device": "gpu", "memory_limit": "1kB"}
    for parsed in (parse_forest_params(given), parse_params(given)):
        common = parsed.seed, parsed.nthread, parsed.max_bin, parsed.device, parsed.memory_limit
        assert common == (7, 2, 16, "cuda", 1000)
    with pytest.raises(gb.DataError, match="random_state must be"):
        parse_forest_params({"random_state": 0.5})
