"""Errors point to the cure, and not to what merely looks like it."""

import numpy as np
import pytest

import gpuboost as gb
from gpuboost.engine.boosting.params import parse_params
from gpuboost.engine.forest.params import parse_forest_params
from gpuboost.validation import BOOSTING_EQUIVALENTS, FOREST_EQUIVALENTS

X = np.arange(40.0).reshape(20, 2)


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("l2_leaf_reg", "use reg_lambda"),
        ("lamda_l1", "Did you mean 'lambda_l1'"),
        ("cat_smooth", "use category_smoothing"),
        ("is_unbalance", "use class_weight='balanced'"),
        ("max_dept", "Did you mean 'max_depth'"),
        ("colour", "The parameters are"),
    ],
)
def test_an_unknown_parameter_gets_the_one_of_the_same_meaning(name, hint):
    with pytest.raises(gb.DataError, match=hint):
        gb.train(None, (X, X[:, 0]), params={name: 1})


def test_no_counterpart_is_listed_for_a_name_that_is_known():
    for parse, table in ((parse_params, BOOSTING_EQUIVALENTS), (parse_forest_params, FOREST_EQUIVALENTS)):
        for name in table:
            with pytest.raises(gb.DataError, match=f"For {name}, use"):
                parse({name: 1})


@pytest.mark.parametrize("objective", ["binary:logistic", "binary:hinge", "multi:softprob"])
def test_a_class_that_only_an_evaluation_set_has_is_named(objective):
    label = np.arange(20) % 2
    with pytest.raises(gb.DataError, match=r"'test'.*holds 2, which is not a class of the training rows"):
        gb.train(None, (X, label), params={"objective": objective}, evals={"test": (X, 2 * label)})
