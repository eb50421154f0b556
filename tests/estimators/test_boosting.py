"""The boosting estimators, against XGBoost's and against `train`."""

import inspect
import subprocess
import sys
from dataclasses import fields

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csc_array
from scipy.special import expit
from sklearn.base import clone
from sklearn.metrics import ndcg_score

import gpuboost as gb
from gpuboost.engine.boosting.params import parse_params
from gpuboost.objectives import ObjectiveParams
from tests.estimators.samples import FRAME, QUERIES, SMALL, TABLE
from tests.samples import numeric_rows

X, Y = numeric_rows(900, 4)
THREE = np.digitize(Y, [-0.5, 0.5])


def train(data, rounds=10, **params):
    return gb.train(None, data, n_workers=1, params=params, num_boost_round=rounds)


def test_the_parameters_that_xgboost_lacks_reach_train():
    params = {
        "class_weight": {2: 3.0},
        "min_child_samples": 60,
        "category_statistics": True,
        "category_smoothing": 2.0,
        "category_pairs": [[0, 1]],
    }
    classifier = gb.BoostingClassifier(n_estimators=10, **params)
    assert classifier._learner().params == parse_params(params)
    fitted = classifier.set_params(category_pairs=None).fit(X, THREE).model_
    due = train((X, THREE), objective="multi:softprob", **params | {"category_pairs": None})
    assert fitted.fingerprint == due.fingerprint


@pytest.mark.parametrize(("kind", "y"), [("Classifier", Y > 0), ("Classifier", THREE), ("Regressor", Y)])
def test_only_the_class_name_changes_from_xgboost(kind, y):
    xgboost = pytest.importorskip("xgboost")
    rows = X.round(1)  # So that both find the same cuts.
    theirs = getattr(xgboost, f"XGB{kind}")(
        n_estimators=3, max_depth=2, learning_rate=0.5, base_score=0.5, n_jobs=1
    )
    ours = getattr(gb, f"Boosting{kind}")(**theirs.get_params(), n_workers=1)
    for one in (ours, theirs):
        one.fit(rows, y, eval_set=[(rows, y)], verbose=False)
    for method in ("predict", "predict_proba")[: 1 + (kind == "Classifier")]:
        np.testing.assert_allclose(getattr(ours, method)(rows), getattr(theirs, method)(rows), atol=1e-4)
    np.testing.assert_allclose(ours.feature_importances_, theirs.feature_importances_, atol=1e-4)
    np.testing.assert_array_equal(ours.apply(rows), theirs.apply(rows))
    for metric, values in theirs.evals_result()["validation_0"].items():
        assert ours.evals_result()["validation_0"][metric] == pytest.approx(values, rel=1e-4)


def test_every_objectives_parameter_is_an_estimators_too():
    assert {field.name for field in fields(ObjectiveParams)} <= set(
        inspect.signature(gb.BoostingRegressor).parameters
    )
    params = {"objective": "reg:quantileerror", "quantile_alpha": [0.2, 0.8], "eta": 0.5}
    assert (
        gb.BoostingRegressor(**SMALL, **params).fit(X, Y).model_.fingerprint
        == train((X, Y), **params).fingerprint
    )


@pytest.mark.parametrize("classes", [["b", "a", "é"], [7, -1, 30], [2.0, 5.0], [False, True]])
def test_any_classes_come_back_as_they_were(classes):
    y = np.array(classes)[THREE % len(classes)]
    fitted = gb.BoostingClassifier(**SMALL).fit(X, y)
    assert repr(fitted.classes_.tolist()) == repr(sorted(classes))
    assert (fitted.predict(X) == fitted.classes_[fitted.predict_proba(X).argmax(axis=1)]).all()
    assert fitted.score(X, y) > 0.8


def test_objectives_whose_values_are_no_probabilities_still_give_them():
    found, plain = (
        gb.BoostingClassifier(**SMALL, objective=name).fit(X, THREE) for name in ("multi:softmax", None)
    )
    np.testing.assert_allclose(found.predict_proba(X), plain.predict_proba(X), atol=1e-6)
    raw = gb.BoostingClassifier(**SMALL, objective="binary:logitraw").fit(X, Y > 0)
    np.testing.assert_allclose(raw.predict_proba(X)[:, 1], expit(raw.decision_function(X)), atol=1e-6)


def test_two_classes_have_one_margin_whatever_the_objective():
    fitted = gb.BoostingClassifier(**SMALL, objective="multi:softprob", num_class=2).fit(X, Y > 0)
    np.testing.assert_allclose(expit(fitted.decision_function(X)), fitted.predict_proba(X)[:, 1], atol=1e-6)


def test_a_saved_model_loads_into_a_new_estimator(tmp_path):
    fitted, loaded = gb.BoostingClassifier(**SMALL).fit(TABLE, FRAME["grade"]), gb.BoostingClassifier()
    fitted.save_model(tmp_path / "model.json")
    loaded.load_model(tmp_path / "model.json")
    for name in ("classes_", "feature_names_in_", "n_features_in_", "feature_importances_"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(fitted, name))
    np.testing.assert_array_equal(loaded.predict(TABLE), fitted.predict(TABLE))


def test_a_regressor_takes_bools_for_numbers():
    custom = gb.BoostingRegressor(**SMALL, objective=lambda y, margin: (margin - y, 1.0)).fit(X, Y > 0)
    assert custom.score(X, Y > 0) > 0.8
    fitted = gb.BoostingRegressor(**SMALL).fit(X, Y > 0)
    assert fitted.model_.fingerprint == train((X, 1.0 * (Y > 0))).fingerprint


def test_a_failed_fit_leaves_the_earlier_one():
    fitted = gb.BoostingRegressor(**SMALL).fit(X, Y)
    with pytest.raises(gb.DataError, match="rows"):
        fitted.fit(TABLE, Y[:-1])
    assert (fitted.n_features_in_, hasattr(fitted, "feature_names_in_")) == (4, False)
    np.testing.assert_array_equal(fitted.predict(X), train((X, Y)).predict(X))


@pytest.mark.parametrize(
    ("kind", "objective", "queries"),
    [
        (gb.BoostingRegressor, "reg:squarederror", None),
        (gb.BoostingClassifier, "multi:softprob", None),
        (gb.BoostingRanker, "rank:ndcg", np.arange(len(X)) // 10),
    ],
)
def test_validation_fraction_stops_early_without_an_eval_set(kind, objective, queries):
    stopping = {"validation_fraction": 0.3, "early_stopping_rounds": 2}
    fitted = kind(**stopping).fit(X, THREE, **({} if queries is None else {"qid": queries}))
    due = gb.train(
        None, gb.Dataset(X, label=THREE, group=queries), params={"objective": objective}, **stopping
    )
    assert fitted.model_.fingerprint == due.fingerprint
    assert fitted.best_iteration < 90
    (scores,) = fitted.evals_result()["validation"].values()
    assert fitted.best_score == scores[fitted.best_iteration]


def test_a_search_holds_validation_rows_out_of_each_folds_training_rows():
    rows = X.round().clip(-2, 2)  # So that a fold's rows have the cuts of all rows.
    estimator = gb.BoostingRegressor(n_estimators=60, early_stopping_rounds=2, learning_rate=0.6)
    folds = [(np.arange(600), np.arange(600, 900))]
    search = gb.GridSearchCV(estimator, {"validation_fraction": [0.2, 0.4]}, cv=folds).fit(rows, Y)
    for params, score in zip(
        search.cv_results_["params"], search.cv_results_["mean_test_score"], strict=True
    ):
        alone = clone(estimator).set_params(**params).fit(rows[:600], Y[:600])
        assert 0 < alone.best_iteration < 50
        assert score == pytest.approx(alone.score(rows[600:], Y[600:]))
    best = search.best_estimator_
    assert best.model_.fingerprint == clone(best).fit(rows, Y).model_.fingerprint


def test_early_stopping_weights_margins_and_callbacks_reach_train():
    heard, weight, start = [], FRAME["weight"], FRAME["size"]
    training, held = slice(600), slice(600, None)
    options = {
        "early_stopping_rounds": 2,
        "callbacks": [lambda number, _: heard.append(number)],
        "n_workers": 1,
    }
    fitted = gb.BoostingRegressor(**options).fit(
        TABLE[training],
        FRAME["price"][training],
        sample_weight=weight[training],
        base_margin=start[training],
        eval_set=[(TABLE[held], FRAME["price"][held])],
        sample_weight_eval_set=[weight[held]],
        base_margin_eval_set=[start[held]],
    )
    assert heard == list(range(fitted.best_iteration + 3))
    data, test = (
        gb.Dataset(TABLE[s], label=FRAME["price"][s], weight=weight[s], base_margin=start[s])
        for s in (training, held)
    )
    model = gb.train(None, data, evals={"validation_0": test}, **options)
    assert (fitted.model_.fingerprint, fitted.evals_result_) == (model.fingerprint, model.history)
    errors = fitted.predict(TABLE[held], base_margin=start[held]) - FRAME["price"][held]
    assert fitted.best_score == pytest.approx(np.average(errors**2, weights=weight[held]) ** 0.5, rel=1e-5)
    assert not hasattr(gb.BoostingRegressor(**SMALL).fit(X, Y), "best_iteration")


def test_a_fit_continues_from_an_estimator_even_itself():
    fitted = gb.BoostingClassifier(**SMALL).fit(X, THREE)
    assert (
        fitted.fit(X, THREE, xgb_model=fitted).model_.fingerprint
        == train((X, THREE), 20, num_class=3).fingerprint
    )


@pytest.mark.parametrize("batch", [np.int8(THREE > 0), THREE > 0, np.zeros(len(X), np.int64)])
def test_a_later_batch_need_not_show_all_classes(batch):
    first = gb.BoostingClassifier(**SMALL).fit(X, np.array([0, 1, 300])[THREE])
    later = gb.BoostingClassifier(**SMALL).fit(X, batch, init_model=first)
    assert later.classes_.tolist() == [0, 1, 300]
    assert (later.predict(X, iteration_range=(0, 10)) == first.predict(X)).all()
    model = gb.train(None, (X, batch), n_workers=1, num_boost_round=10, init_model=first)
    assert model.fingerprint == later.model_.fingerprint


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame, csc_array])
def test_another_value_may_stand_for_missing(convert):
    filled = convert(np.nan_to_num(X, nan=-999))
    fitted = gb.BoostingRegressor(**SMALL, missing=-999).fit(filled, Y)
    np.testing.assert_array_equal(fitted.predict(filled), train((X, Y)).predict(X))


def test_a_random_state_object_gives_a_seed():
    fits = [
        gb.BoostingRegressor(**SMALL, subsample=0.5, random_state=np.random.RandomState(n)) for n in (0, 0, 1)
    ]
    first, same, other = (one.fit(X, Y).model_.fingerprint for one in fits)
    assert first == same != other


def test_a_ranker_takes_queries_in_three_ways_and_scores_them():
    rows, y, qid = QUERIES.drop(columns=["grade", "qid"]), QUERIES["grade"], QUERIES["qid"]
    expected = train(gb.Dataset(rows, label=y, group=qid), objective="rank:ndcg", ndcg_exp_gain=False)
    ranker = gb.BoostingRanker(**SMALL, ndcg_exp_gain=False, eval_metric="ndcg@5")
    for data, queries in ((rows, {"qid": qid}), (rows, {"group": [15] * 60}), (rows.assign(qid=qid), {})):
        ranker.fit(
            data, y, eval_set=[(data[:], y)], **queries, **{f"eval_{k}": [v] for k, v in queries.items()}
        )
        assert ranker.model_.fingerprint == expected.fingerprint
        assert list(ranker.feature_names_in_) == list(rows)
    assert ranker.score(rows, y, qid) == ranker.evals_result()["validation_0"]["ndcg@5"][-1]
    by_query = (values.reshape(60, 15) for values in (y.to_numpy(), ranker.predict(data)))
    assert ranker.score(data, y) == pytest.approx(ndcg_score(*by_query, k=5), abs=0.005)  # Ties differ.
    with pytest.warns(UserWarning, match="all rows count as one query"):
        ranker.fit(rows[:100], y[:100])
    with pytest.raises(gb.DataError, match="eval_set needs its queries"):
        ranker.fit(rows, y, qid=qid, eval_set=[(rows, y)])


@pytest.mark.parametrize("kind", [int, str, "category"])
def test_a_ranker_takes_a_weight_for_each_query(kind):
    rows, y, weights = QUERIES.drop(columns="grade"), QUERIES["grade"], np.arange(60) % 4 + 1
    rows = rows.assign(qid=(2**60 - rows["qid"]).astype(kind))
    by_query, by_row = (
        gb.BoostingRanker(**SMALL).fit(rows, y, group_weight=one) for one in (weights, weights.repeat(15))
    )
    assert by_query.model_.fingerprint == by_row.model_.fingerprint


def test_a_ranker_takes_xgboosts_names_for_its_weights_and_no_others():
    rows, y, weights = QUERIES.drop(columns="grade"), QUERIES["grade"], np.arange(60) % 4 + 1

    def history(**options):
        return gb.BoostingRanker(n_estimators=2).fit(rows, y, eval_set=[(rows, y)], **options).evals_result()

    ours = history(group_weight=weights, eval_group_weight=[weights[::-1]])
    assert ours == history(sample_weight=weights, sample_weight_eval_set=[weights[::-1]])
    assert ours not in (history(group_weight=weights), history(eval_group_weight=[weights[::-1]]))
    with pytest.raises(gb.DataError, match="group_weight and sample_weight are both given"):
        history(group_weight=weights, sample_weight=weights)
    with pytest.raises(TypeError, match="unexpected keyword argument 'sample_weights'"):
        history(sample_weights=weights)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("kind", "method"), [("Regressor", "predict"), ("Classifier", "predict"), ("Classifier", "predict_proba")]
)
def test_without_validate_features_columns_need_not_keep_their_order_or_have_names(kind, method):
    frame = pd.DataFrame(X, columns=list("abcd"))
    predict = getattr(getattr(gb, f"Boosting{kind}")(n_estimators=2).fit(frame, THREE), method)
    with pytest.raises(ValueError, match="same order"):
        predict(frame.iloc[:, ::-1], validate_features=True)
    for other in (frame.iloc[:, ::-1], X):
        np.testing.assert_array_equal(predict(other, validate_features=False), predict(frame))
    for narrow in (frame.iloc[:, 1:], X[:, 1:]):
        with pytest.raises(gb.DataError):
            predict(narrow, validate_features=False)


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        ({}, {"eval_set": (X, THREE)}, "list of pairs"),
        ({}, {"eval_set": [(X, THREE)], "sample_weight_eval_set": [None, None]}, "weights has 2 items"),
        ({}, {"init_model": "a.json", "xgb_model": "b.json"}, "both given"),
        ({"objective": "reg:squarederror"}, {}, "has no classes"),
        ({"validation_fraction": 1}, {}, "validation_fraction must be above 0 and below 1"),
        ({"early_stopping_rounds": 2}, {}, "Pass `eval_set=`"),
        ({"feature_types": ["c"] * 4}, {}, "feature_types is not supported"),
        ({"memory_limit": "plenty"}, {}, "memory_limit must be a positive number of bytes"),
        ({"booster": "gblinear"}, {}, "not supported"),
        ({"eta": 0.1, "learning_rate": 0.2}, {}, "two names"),
    ],
)
def test_mistakes_are_refused(params, options, message):
    with pytest.raises(gb.DataError, match=message):
        gb.BoostingClassifier(**SMALL, **params).fit(X, THREE, **options)


@pytest.mark.gpu
def test_rows_on_a_gpu_stay_there():
    import cupy

    y = (Y > 0).astype(np.int32)
    fitted = gb.BoostingClassifier(n_estimators=10, n_gpus=1).fit(cupy.asarray(X), cupy.asarray(y))
    expected = gb.BoostingClassifier(**SMALL).fit(X, y)
    for method in ("predict", "predict_proba"):
        np.testing.assert_array_equal(
            getattr(fitted, method)(cupy.asarray(X)).get(), getattr(expected, method)(X)
        )


def test_scikit_learn_is_needed_by_the_estimators_alone():
    program = (
        "import sys; sys.modules['sklearn'] = None\n"  # As if it were not installed.
        "from gpuboost import *; print(train.__name__)\n"
        "from gpuboost import BoostingClassifier"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "train\n"
    assert "pip install scikit-learn" in done.stderr
