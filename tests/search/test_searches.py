"""Our searches against scikit-learn's, which copies each fold and fits our estimators on it."""

import pickle
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from scipy.stats import uniform
from sklearn import config_context, model_selection
from sklearn.base import clone
from sklearn.exceptions import FitFailedWarning
from sklearn.linear_model import Ridge
from sklearn.metrics import make_scorer, r2_score
from sklearn.model_selection import GroupKFold, ShuffleSplit, TimeSeriesSplit

import gpuboost as gb
from tests.search.samples import (
    AMOUNT,
    GRADE,
    IS_HIGH,
    QUERY,
    ROWS,
    WEIGHT,
    X,
    fingerprint,
    logged,
    scores_of,
)

SMALL = {"n_estimators": 4, "max_depth": 3, "device": "cpu"}
GRID = {"max_depth": [1, 3], "n_estimators": [2, 5]}


def assert_like_scikit_learns(estimator, grid, X, y, fit=None, **options):
    ours, theirs = (
        home.GridSearchCV(estimator, grid, **{"cv": 2, **options}).fit(X, y, **fit or {})
        for home in (gb, model_selection)
    )
    assert list(ours.cv_results_) == list(theirs.cv_results_)
    found = scores_of(ours)
    for name, due in scores_of(theirs).items():
        assert found[name] == pytest.approx(due, rel=1e-9), name
    assert (ours.best_params_, ours.best_index_) == (theirs.best_params_, theirs.best_index_)
    assert ours.best_estimator_.model_.fingerprint == theirs.best_estimator_.model_.fingerprint
    assert vars(ours.best_estimator_).keys() == vars(theirs.best_estimator_).keys()
    return ours


def test_several_scorers_on_text_classes_in_a_frame(device_name):
    frame, label = pd.DataFrame(X).add_prefix("x").astype({"x4": str}), np.array(["lo", "mid", "hi"])[GRADE]
    estimator = gb.BoostingClassifier(**SMALL | {"device": device_name})
    scoring = ["accuracy", "neg_log_loss", "roc_auc_ovr"]
    options = {"scoring": scoring, "refit": "neg_log_loss", "return_train_score": True}
    search = assert_like_scikit_learns(estimator, GRID, frame, label, **options)
    restored = pickle.loads(pickle.dumps(search))
    assert list(restored.predict(frame)) == list(search.best_estimator_.predict(frame))
    assert list(restored.feature_names_in_) == list(frame)
    assert restored.score(frame, label) < 0


@pytest.mark.parametrize("splitter", [TimeSeriesSplit(2, gap=30, max_train_size=400), GroupKFold(2)])
@pytest.mark.filterwarnings("ignore:The groups parameter")
def test_splitters_and_weights(splitter):
    fit = {"groups": QUERY, "sample_weight": WEIGHT}
    assert_like_scikit_learns(gb.BoostingRegressor(**SMALL), GRID, X, AMOUNT, fit, cv=splitter)


def test_a_function_that_scores_gets_the_model_and_the_features():
    def scores(estimator, X, y):
        return {"trees": fingerprint(estimator, X, y), "top": estimator.predict_proba(X)[y == 1, 1].mean()}

    splitter = ShuffleSplit(2, train_size=0.6, test_size=0.2, random_state=0)
    splits = [(np.sort(train), np.sort(test)) for train, test in splitter.split(X)]
    grid = {"n_estimators": [2, 5], "rate_drop": [0, 0.5], "learning_rate": [lambda n: 0.5 / (n + 1)]}
    assert_like_scikit_learns(
        gb.BoostingClassifier(**SMALL), grid, X, IS_HIGH, cv=splits, scoring=scores, refit="top"
    )


class Halves:
    def split(self, X, y=None, *, groups=None):
        yield np.arange(ROWS // 2), np.arange(ROWS // 2, ROWS)

    def get_n_splits(self, *_, **__):
        return 1


def test_a_splitter_need_not_inherit_from_scikit_learns():
    assert_like_scikit_learns(gb.BoostingRegressor(**SMALL), {}, X, AMOUNT, cv=Halves())


def test_a_scorer_that_fails_leaves_the_other_scores():
    def only_on_test_rows(estimator, X, y):
        return 1 / (len(y) < 600)

    estimator, grid = gb.BoostingClassifier(**SMALL), {"max_depth": [1, 3]}
    lacks_a_class = [(np.arange(600), 600 + np.flatnonzero(GRADE[600:] < 2))]
    search = gb.GridSearchCV(estimator, grid, cv=lacks_a_class, scoring="accuracy", error_score=-7)
    due = list(search.fit(X, GRADE).cv_results_["mean_test_score"])
    with pytest.warns(FitFailedWarning, match="2 of 2"):
        search.set_params(scoring=["neg_log_loss", "accuracy"], refit="accuracy").fit(X, GRADE)
    assert list(search.cv_results_["mean_test_accuracy"]) == due
    assert list(search.cv_results_["mean_test_neg_log_loss"]) == [-7, -7]
    with pytest.raises(ValueError, match="All 2 fits failed"):
        search.set_params(scoring=["neg_log_loss"], refit=False).fit(X, GRADE)
    with pytest.warns(FitFailedWarning, match="ZeroDivisionError"):
        search.set_params(scoring=only_on_test_rows, return_train_score=True).fit(X, GRADE)
    assert [search.cv_results_[f"mean_{part}_score"][0] for part in ("test", "train")] == [1, -7]


def test_a_named_scorer_counts_the_base_margin_also_beside_a_function():
    def plain(estimator, X, y):
        return estimator.score(X, y)

    search = gb.GridSearchCV(gb.BoostingRegressor(**SMALL), {}, cv=2, refit=False)
    alone, beside = (
        search.set_params(scoring=scoring).fit(X, AMOUNT, base_margin=WEIGHT).cv_results_
        for scoring in (["r2"], {"r2": "r2", "plain": plain})
    )
    assert alone["mean_test_r2"] == beside["mean_test_r2"] != beside["mean_test_plain"]


def test_the_training_rows_in_eval_set_have_their_own_weights_and_never_leak():
    estimator = gb.BoostingRegressor(**SMALL)
    fit = {"sample_weight": WEIGHT, "eval_set": [(X, AMOUNT)], "verbose": False}
    found = gb.GridSearchCV(estimator, {}, cv=2).fit(X, AMOUNT, **fit).best_estimator_
    assert found.evals_result() == estimator.fit(X, AMOUNT, **fit).evals_result()
    search = gb.GridSearchCV(estimator, {"early_stopping_rounds": [1]}, cv=2)
    with pytest.raises(gb.DataError, match="would watch held-out rows"):
        search.fit(X, AMOUNT, **fit)
    search.fit(X, AMOUNT, **fit, sample_weight_eval_set=[WEIGHT])
    with pytest.raises(gb.DataError, match="needs its queries too"):
        gb.GridSearchCV(gb.BoostingRanker(**SMALL), {}).fit(X, GRADE, qid=QUERY, eval_set=[(X, GRADE)])


def test_a_scorer_gets_a_pandas_label_with_its_index():
    index = np.arange(ROWS)[::-1]
    scorer = make_scorer(lambda truth, found: -np.mean(WEIGHT[truth.index] * abs(truth - found)))
    assert_like_scikit_learns(gb.BoostingRegressor(**SMALL), {}, X, pd.Series(AMOUNT, index), scoring=scorer)


@pytest.mark.parametrize(("to_fit", "to_score"), [(True, True), (True, False), (False, True)])
def test_weights_never_go_against_metadata_routing(to_fit, to_score):
    with config_context(enable_metadata_routing=True):
        estimator = gb.BoostingRegressor(**SMALL).set_fit_request(sample_weight=to_fit)
        scorer = make_scorer(r2_score).set_score_request(sample_weight=to_score)
        if to_fit and to_score:
            assert_like_scikit_learns(estimator, {}, X, AMOUNT, {"sample_weight": WEIGHT}, scoring=scorer)
            return
        with pytest.raises(gb.DataError, match="has not requested it"):
            gb.GridSearchCV(estimator, {}, scoring=scorer).fit(X, AMOUNT, sample_weight=WEIGHT)


def test_early_stopping_scores_each_fit_at_its_best_round(device_name):
    estimator = gb.BoostingRegressor(early_stopping_rounds=2, learning_rate=0.9, device=device_name)
    fit = {"eval_set": [(X[700:], AMOUNT[700:])], "verbose": False}
    search = assert_like_scikit_learns(estimator, {"n_estimators": [1, 40]}, X[:700], AMOUNT[:700], fit)
    assert 0 < search.best_estimator_.best_iteration < 30


def test_each_candidate_learns_with_its_own_class_weights_and_is_scored_without_them():
    grid = {"class_weight": [None, {0: 5}, {2: 0.5}], "min_child_samples": [0, 40]}
    assert_like_scikit_learns(gb.BoostingClassifier(**SMALL), grid, X, GRADE, scoring="neg_log_loss")


def test_a_ranker_is_split_and_scored_by_its_queries():
    frame, ranker = pd.DataFrame(X).add_prefix("x").assign(qid=QUERY), gb.BoostingRanker(**SMALL)
    splits = list(GroupKFold(2).split(X, groups=QUERY))
    due = assert_like_scikit_learns(ranker, {"max_depth": [1, 3]}, frame, GRADE, cv=splits)
    found = gb.GridSearchCV(ranker, {"max_depth": [1, 3]}, cv=2).fit(X, GRADE, group=np.bincount(QUERY))
    assert scores_of(found) == scores_of(due)


@pytest.mark.parametrize("oob_score", [False, True])
def test_forests_share_trees_and_weigh_classes_by_the_training_rows(oob_score, device_name):
    """Without a bootstrap, a row's position does not matter."""
    params = {"max_depth": 4, "class_weight": "balanced", "random_state": 1, "device": device_name}
    estimator, grid = gb.RandomForestClassifier(bootstrap=False, **params), {"n_estimators": [2, 5]}
    if not oob_score:
        assert_like_scikit_learns(estimator, grid, X, GRADE, scoring="neg_brier_score")
        return
    estimator.set_params(bootstrap=True, oob_score=True, n_estimators=30)
    with pytest.warns(FitFailedWarning, match="max_samples is 5,000"):
        search = gb.GridSearchCV(estimator, {"max_samples": [5000, 300]}, cv=2).fit(X, GRADE)
    assert search.best_estimator_.oob_score_ == estimator.set_params(max_samples=300).fit(X, GRADE).oob_score_


def test_the_random_search_draws_scikit_learns_candidates():
    options = {"n_iter": 3, "random_state": 1, "cv": 2, "scoring": "neg_mean_absolute_error"}
    ours, theirs = (
        clone(
            home.RandomizedSearchCV(
                gb.BoostingRegressor(**SMALL), {"subsample": uniform(0.3, 0.6)}, **options
            )
        )
        for home in (gb, model_selection)
    )
    assert scores_of(ours.fit(X, AMOUNT)) == scores_of(theirs.fit(X, AMOUNT))
    assert ours.best_params_ == theirs.best_params_


def test_data_is_binned_once_for_each_max_bin_and_rounds_are_shared(log):
    calls = []

    def counted(label, margin):
        calls.append(len(label))
        return margin - label, np.ones_like(margin)

    estimator = gb.BoostingRegressor(**SMALL, objective=counted)
    search = gb.GridSearchCV(estimator, {"n_estimators": [2, 7, 4], "max_bin": [3, 256]}, cv=3).fit(X, AMOUNT)
    assert search.best_params_ == {"max_bin": 256, "n_estimators": 7}
    # The refit has two more, which check that its loss has not run away.
    assert calls == [600] * (2 * 3 * 7) + [ROWS] * (7 + 2)
    assert len(logged(log, "Binned")) == 2


def test_a_failed_candidate_gets_the_error_score_and_the_others_their_own():
    def broken(label, margin):
        raise ZeroDivisionError("in the objective")

    bad = [{"max_depth": [2.5]}, {"objective": ["reg:gamma", broken]}, {"eval_metric": ["merror"]}]
    estimator, grid = gb.BoostingRegressor(**SMALL), [*bad, {"max_depth": [2]}]
    with pytest.warns(FitFailedWarning, match="(?s)8 of 10 fits failed.*max_depth must be.*in the objective"):
        search = gb.GridSearchCV(estimator, grid, cv=2, error_score=-7).fit(X, AMOUNT)
    alone = gb.GridSearchCV(estimator, grid[-1], cv=2).fit(X, AMOUNT)
    assert list(search.cv_results_["mean_test_score"]) == [-7] * 4 + [alone.best_score_]
    with pytest.raises(ZeroDivisionError):
        gb.GridSearchCV(estimator, [{"objective": [broken]}, grid[-1]], error_score="raise").fit(X, AMOUNT)
    with pytest.raises(gb.DataError, match="for reg:gamma it must"):
        search.set_params(param_grid={"objective": ["reg:gamma"]}).fit(X, AMOUNT)
    assert search.best_score_ == alone.best_score_


@pytest.mark.parametrize(("resource", "amounts"), [("rounds", [5, 10, 20]), ("rows", [201, 401, 800])])
def test_halving_gives_the_best_of_each_step_more(resource, amounts):
    estimator, grid = (
        gb.BoostingRegressor(n_estimators=20, device="cpu"),
        {"max_depth": [1, 2, 3, 4], "eta": [0.01, 0.3]},
    )
    split = [(np.arange(800), np.arange(800, ROWS))]
    search = gb.GridSearchCV(estimator, grid, cv=split, halving=resource, factor=2).fit(X, AMOUNT)
    steps = [step for _, step in pd.DataFrame(search.cv_results_).groupby("iter")]
    assert [len(step) for step in steps] == [8, 4, 2]
    assert [step["n_resources"].iloc[0] for step in steps] == pytest.approx(amounts, abs=1)
    for before, after in pairwise(steps):
        assert list(before.nlargest(len(after), "mean_test_score").sort_index()["params"]) == list(
            after["params"]
        )
    assert search.best_index_ == steps[-1]["mean_test_score"].idxmax()
    winner = {name: [value] for name, value in search.best_params_.items()}
    assert search.best_score_ == gb.GridSearchCV(estimator, winner, cv=split).fit(X, AMOUNT).best_score_
    assert search.best_estimator_.model_.num_boosted_rounds == 20


@pytest.mark.parametrize(
    ("changes", "fit", "error", "message"),
    [
        ({"estimator": Ridge()}, {}, TypeError, "use scikit-learn's own search"),
        ({"param_grid": {"depth": [1]}}, {}, ValueError, "Invalid parameter 'depth'"),
        ({"param_grid": {"n_gpus": [1]}}, {}, gb.DataError, "holds for the whole search"),
        ({"param_grid": {"early_stopping_rounds": [1]}}, {}, gb.DataError, "Pass `eval_set=`"),
        ({"param_grid": {"callbacks": [[print]]}}, {}, gb.DataError, "cannot call callbacks"),
        ({"halving": True}, {}, gb.DataError, "one of rounds, rows"),
        ({"halving": "rows", "factor": 1}, {}, gb.DataError, "above 1"),
        ({"scoring": ["r2", "neg_mean_absolute_error"]}, {}, ValueError, "refit must be set"),
        ({"scoring": lambda *_: "good"}, {}, gb.DataError, "must return a number"),
        ({}, {"init_model": "a.json"}, gb.DataError, "cannot pass on `init_model=`"),
        ({}, {"weights": WEIGHT}, TypeError, "unexpected keyword argument 'weights'"),
        ({}, {"sample_weight": WEIGHT[1:]}, gb.DataError, "900 rows but the weight has 899"),
    ],
)
def test_bad_arguments_are_explained(changes, fit, error, message):
    with pytest.raises(error, match=message):
        gb.GridSearchCV(gb.BoostingRegressor(**SMALL), {}, cv=2).set_params(**changes).fit(X, AMOUNT, **fit)
