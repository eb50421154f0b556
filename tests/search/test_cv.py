import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GroupKFold, TimeSeriesSplit

import gpuboost as gb
from gpuboost.engine.task import LearningTask
from gpuboost.search.splits import even_folds
from gpuboost.search.worker import DataSummary
from tests.search.samples import AMOUNT, GRADE, IS_HIGH, QUERY, ROWS, X

PARAMS = {"max_depth": 3, "device": "cpu"}


def test_it_gives_xgboosts_table_from_xgboosts_folds():
    xgb = pytest.importorskip("xgboost")
    params = {**PARAMS, "objective": "binary:logistic"}
    options = {"num_boost_round": 6, "nfold": 4, "seed": 3, "metrics": ["logloss", "auc"]}
    due = xgb.cv(params, xgb.DMatrix(X, IS_HIGH), **options)
    pd.testing.assert_frame_equal(gb.cv(None, (X, IS_HIGH), params=params, **options), due, atol=2e-3)


@pytest.mark.parametrize("more", [{}, {"rate_drop": 0.2}], ids=["plain", "dart"])
def test_early_stopping_ends_at_the_best_mean_without_changing_any_round(more, device_name):
    options = {"params": {"max_depth": 4, "eta": 0.5, "device": device_name, **more}, "num_boost_round": 40}
    whole = gb.cv(None, (X, AMOUNT), **options)
    stopped = gb.cv(None, (X, AMOUNT), early_stopping_rounds=3, **options)
    means = whole["test-rmse-mean"]
    best = next(n for n in range(40) if means[: n + 4].idxmin() == n)
    assert 3 < best < 30
    assert stopped.equals(whole[: best + 1])


def test_early_stopping_does_not_wait_for_any_fold_to_run_all_rounds():
    calls = []

    def counted(label, margin):
        calls.append(None)
        return margin - label, np.ones_like(margin)

    params = {**PARAMS, "objective": counted}
    found = gb.cv(
        None, (X, AMOUNT), params=params, num_boost_round=10_000, early_stopping_rounds=5, fits_at_once=1
    )
    assert 3 * (len(found) + 5) <= len(calls) <= 3 * 1.25 * (len(found) + 6)


def test_a_splitter_a_file_and_named_columns_work(tmp_path):
    pd.DataFrame(X).add_prefix("x").assign(grade=np.array(list("abc"))[GRADE]).to_parquet(
        tmp_path / "a.parquet"
    )
    splitter, options = TimeSeriesSplit(2, gap=20), {"params": PARAMS, "num_boost_round": 3}
    found = gb.cv(None, tmp_path / "a.parquet", label="grade", folds=splitter, **options)
    options["params"] = PARAMS | {"num_class": 3}
    assert found.equals(gb.cv(None, (X, GRADE), folds=splitter.split(X), **options))


@pytest.mark.parametrize(
    ("label", "params", "patience"),
    [
        (AMOUNT, {"eta": 0.9}, 2),
        (AMOUNT, {"eta": 0.9, "rate_drop": 0.2}, 2),
        (IS_HIGH, {"objective": "binary:logistic"}, None),
        (GRADE, {"objective": "multi:softprob"}, None),
    ],
    ids=["stopped", "dart", "binary", "classes"],
)
def test_predictions_are_those_of_each_folds_model_at_the_last_round(label, params, patience, device_name):
    folds, params = list(TimeSeriesSplit(2).split(X)), {"max_depth": 3, "device": device_name, **params}
    options = {"params": params, "folds": folds, "early_stopping_rounds": patience}
    options["num_boost_round"] = 40 if patience else 3
    table, found = gb.cv(None, (X, label), return_predictions=True, **options)
    assert table.equals(gb.cv(None, (X, label), **options))
    assert len(table) < 30
    assert np.isnan(found[folds[0][0]]).all()
    for train, test in folds:
        model = gb.train(None, (X[train], label[train]), params=params, num_boost_round=len(table))
        np.testing.assert_allclose(found[test], model.predict(X[test]), atol=1e-5, strict=True)


def test_predictions_have_the_tables_score_with_groups_and_many_categories():
    frame = pd.DataFrame({"x": X[:, 0], "kind": [f"k{a}-{b}" for a, b in X[:, 1:3]], "user": QUERY})
    options = {"params": PARAMS, "num_boost_round": 5, "groups": "user", "return_predictions": True}
    table, found = gb.cv(None, frame.assign(y=AMOUNT), label="y", metrics="mae", **options)
    assert np.abs(found - AMOUNT).mean() == pytest.approx(table["test-mae-mean"].iloc[-1], rel=1e-5)


def summary_of(label, classes=None, query_starts=None):
    task = LearningTask(objective=None, classes=classes, metrics=())
    labels = np.float32(label)[None]
    return DataSummary(
        labels=labels,
        weight=None,
        query_starts=query_starts,
        checksums=None,
        schema=None,
        task=task,
        binned_pairs=(),
    )


@pytest.mark.parametrize("form", ["values", "column", "file", "dask"])
def test_groups_stay_in_one_fold_and_their_column_is_no_feature(form, tmp_path):
    frame = pd.DataFrame(X).add_prefix("x").assign(y=AMOUNT)
    users = np.array([f"u{number % 7}" for number in range(ROWS)])
    splitter, options = GroupKFold(3), {"label": "y", "params": PARAMS, "num_boost_round": 3}
    due = gb.cv(None, frame, folds=splitter.split(X, groups=pd.factorize(users)[0]), **options)
    named = frame.assign(user=users)
    named.to_csv(tmp_path / "rows.csv", index=False)
    data = {"values": frame, "column": named, "file": tmp_path / "rows.csv", "dask": dd.from_pandas(named, 3)}
    found = gb.cv(None, data[form], folds=splitter, groups=users if form == "values" else "user", **options)
    pd.testing.assert_frame_equal(found, due)


def test_a_column_of_groups_is_read_from_the_filtered_rows_of_several_files(tmp_path):
    frame = pd.DataFrame(X).add_prefix("x").assign(y=AMOUNT, user=QUERY)
    paths = [tmp_path / "a.parquet", tmp_path / "b.parquet"]
    for path, part in zip(paths, (frame[:400], frame[400:]), strict=True):
        part.to_parquet(path, index=False)
    options = {"label": "y", "params": PARAMS, "num_boost_round": 2, "groups": "user"}
    found = gb.cv(None, gb.Dataset(paths, filters=[("x0", ">", 2)]), **options)
    assert found.equals(gb.cv(None, frame[frame["x0"] > 2], **options))


def test_folds_that_would_part_a_group_are_refused():
    groups = np.arange(ROWS) % 7
    for fold in even_folds(summary_of(AMOUNT), 3, False, True, 0, groups):
        assert not set(groups[fold.train.positions()]) & set(groups[fold.test.positions()])
    with pytest.raises(gb.DataError, match="group among both its training and its test rows"):
        gb.cv(None, (X, AMOUNT), folds=TimeSeriesSplit(2), groups=groups)
    with pytest.raises(gb.DataError, match="rows but groups has 7"):
        gb.cv(None, (X, AMOUNT), groups=groups[:7])


def test_folds_are_even_by_class_and_keep_queries_whole():
    by_class = even_folds(summary_of(GRADE, classes=(0, 1, 2)), 4, True, True, 0)
    counts = np.array([np.bincount(GRADE[fold.test.positions()]) for fold in by_class])
    assert (np.ptp(counts, axis=0) <= 1).all()
    by_query = even_folds(summary_of(AMOUNT, query_starts=np.arange(0, ROWS, 12)), 4, False, True, 0)
    for folds in (by_class, by_query):
        assert sorted(np.concatenate([fold.test.positions() for fold in folds])) == list(range(ROWS))
        assert all(fold.train.rows + fold.test.rows == ROWS for fold in folds)
    assert not any(
        set(QUERY[fold.train.positions()]) & set(QUERY[fold.test.positions()]) for fold in by_query
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"nfold": 1}, gb.DataError, "nfold must be"),
        ({"nfold": 901}, gb.DataError, "the data has 900 rows"),
        ({"stratified": True}, gb.DataError, "needs a label of classes"),
        ({"folds": 5}, gb.DataError, "A count is `nfold=`"),
        ({"folds": []}, gb.DataError, "no folds"),
        ({"folds": [([0, 0], [1])]}, gb.DataError, "training rows of fold 0 name a row twice"),
        ({"folds": [([0], [900])]}, gb.DataError, "test rows of fold 0 must be numbers of rows"),
        ({"folds": [([0], [])]}, gb.DataError, "are none"),
        ({"metrics": "merror"}, gb.DataError, "merror does not fit"),
        ({"fits_at_once": 0}, gb.DataError, "fits_at_once must be"),
        ({"keep_data": True}, gb.ReservationError, "with the Reservation"),
        ({"nfolds": 2}, TypeError, "Did you mean 'nfold'"),
    ],
)
def test_bad_arguments_are_explained(options, error, message):
    with pytest.raises(error, match=message):
        gb.cv(None, (X, AMOUNT), params=PARAMS, num_boost_round=2, **options)
