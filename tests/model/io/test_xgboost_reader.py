"""Models that XGBoost trained."""

import json

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb

import gpuboost as gb
from gpuboost.model.inspection import IMPORTANCES
from gpuboost.model.io.files import model_data_of
from tests.samples import numeric_rows

pytestmark = pytest.mark.filterwarnings("ignore:.*booster=dart.* is deprecated")

IS_3_2 = xgb.__version__.startswith("3.2.")
VALUES, LABEL = numeric_rows(600, 4)
CLASSES = np.digitize(LABEL, [-0.5, 0.5])
TARGETS = np.stack([LABEL, -LABEL * LABEL], axis=1)


def boosted(params, rows=VALUES, label=LABEL, rounds=4, **options):
    data = xgb.DMatrix(rows, label, enable_categorical=True, **options)
    return xgb.train({"max_depth": 4, "nthread": 1} | params, data, rounds)


def with_categories():
    rng = np.random.default_rng(0)
    towns = ["Wells", "Bath", "York", "Ely", "Derby", "Leeds"]
    town, shop = rng.integers(-1, len(towns), 600), rng.integers(0, 40, 600)
    shop_type = np.int32 if IS_3_2 else np.uint16  # UBJSON has no such type, and XGBoost 3.2 fails on it.
    frame = pd.DataFrame(
        {
            "size": VALUES[:, 0],
            "town": pd.Categorical.from_codes(town, towns),
            "shop": pd.Categorical.from_codes(shop, (np.arange(40, 0, -1) * 1500).astype(shop_type)),
        }
    )
    return frame, LABEL + town % 2 + shop % 3


def assert_same(model, booster, rows, **options):
    data = xgb.DMatrix(rows, enable_categorical=True, **options)
    for output, flag in (("value", {}), ("margin", {"output_margin": True})):
        np.testing.assert_allclose(model.predict(rows, output), booster.predict(data, **flag), atol=1e-5)
    np.testing.assert_array_equal(model.predict(rows, "leaf"), booster.predict(data, pred_leaf=True))
    theirs = booster.predict(data, pred_contribs=True)
    np.testing.assert_allclose(model.predict(rows, "contributions"), theirs, atol=2e-5)
    for kind in IMPORTANCES:
        assert model.importance(kind) == pytest.approx(booster.get_score(importance_type=kind), rel=1e-5)
    some = booster.predict(data, iteration_range=(1, 3))
    np.testing.assert_allclose(model.predict(rows, iteration_range=(1, 3)), some, atol=1e-5)


def assert_same_there_and_back(booster, rows, folder, **options):
    for suffix in ("json", "ubj"):
        booster.save_model(folder / f"theirs.{suffix}")
        model = gb.load(folder / f"theirs.{suffix}")
        assert_same(model, booster, rows, **options)
        assert model.fingerprint == gb.load(booster).fingerprint
        model.save(folder / f"ours.{suffix}")
        again = xgb.Booster(model_file=folder / f"ours.{suffix}")
        assert_same(model, again, model.encode(rows), **options)
        assert gb.load(again).fingerprint == model.fingerprint


@pytest.mark.parametrize(
    ("params", "label"),
    [
        pytest.param({}, LABEL, id="plain"),
        pytest.param({"booster": "dart", "rate_drop": 0.5, "one_drop": 1}, LABEL, id="dart"),
        pytest.param({"tree_method": "exact", "gamma": 4}, LABEL, id="pruned"),
        pytest.param({"num_parallel_tree": 2, "subsample": 0.5}, TARGETS, id="forests of targets"),
        pytest.param({"objective": "binary:logistic"}, TARGETS > -0.1, id="labels"),
        pytest.param(
            {"objective": "multi:softprob", "num_class": 3, "num_parallel_tree": 2, "subsample": 0.5},
            CLASSES,
            id="forests of classes",
        ),
    ],
)
def test_it_predicts_the_same_here_and_when_saved_again(params, label, tmp_path):
    assert_same_there_and_back(boosted(params, label=label), VALUES, tmp_path)


def test_categories_keep_their_names_in_any_order(tmp_path):
    frame, label = with_categories()
    booster = boosted({}, frame, label)
    assert {"town", "shop"} <= booster.get_score().keys()
    assert_same_there_and_back(booster, frame, tmp_path)
    plain = frame.astype({"town": object, "shop": int})
    np.testing.assert_array_equal(gb.load(booster).predict(plain), gb.load(booster).predict(frame))


def test_categories_without_names_are_taken_as_codes(tmp_path):
    frame, label = with_categories()
    codes = np.stack([frame["size"], frame["shop"].cat.codes], axis=1)
    booster = boosted({}, codes, label, feature_types=["q", "c"])
    codes[:5, 1] = [np.nan, 41, 5000, -1, 3e9]
    assert_same_there_and_back(booster, codes, tmp_path, feature_types=["q", "c"])
    with pytest.raises(gb.DataError, match="stored no names for the categories of 'f1'"):
        gb.load(booster).predict(frame[["size", "shop"]])


@pytest.mark.parametrize("params", [{}, {"tree_method": "exact", "gamma": 4}], ids=["categories", "pruned"])
def test_the_table_of_nodes_is_xgboosts(params):
    booster = boosted(params) if params else boosted(params, *with_categories())
    model = gb.load(booster)
    ours, theirs = model.trees_to_dataframe(), booster.trees_to_dataframe()
    categories = {feature.name: feature.categories for feature in model._model_data.schema.features}
    assert ours.pop("Category").tolist() == [
        [categories[name][int(code)] for code in codes] if isinstance(codes, list) else None
        for name, codes in zip(theirs["Feature"], theirs.pop("Category"), strict=True)
    ]
    ours = ours[theirs.columns]
    pd.testing.assert_frame_equal(ours, theirs.astype(ours.dtypes))


def test_a_base_margin_replaces_the_base_score():
    booster = boosted({"objective": "multi:softprob", "num_class": 3}, label=CLASSES)
    margins = np.random.default_rng(0).normal(size=(600, 3))
    data = xgb.DMatrix(VALUES, base_margin=margins)
    for output, flags in (("value", {}), ("contributions", {"pred_contribs": True})):
        ours = gb.load(booster).predict(VALUES, output, (0, 2), base_margin=margins)
        np.testing.assert_allclose(ours, booster.predict(data, iteration_range=(0, 2), **flags), atol=1e-5)


def test_names_that_xgboost_cut_short_are_refused():
    frame = pd.DataFrame({"town": pd.Categorical.from_codes(CLASSES, ["Cádiz", "Bonn", "Ulm"])})
    booster = boosted({}, frame)
    if IS_3_2:
        with pytest.raises(gb.DataError, match="cut short the names"):
            gb.load(booster)
    else:
        assert_same(gb.load(booster), booster, frame)


def test_the_layout_of_version_1_opens(tmp_path):
    booster = boosted({"objective": "multi:softprob", "num_class": 3, "base_score": 0.5}, label=CLASSES)
    document = json.loads(booster.save_raw("json")) | {"version": [1, 2, 0]}
    learner = document["learner"]
    trees = learner["gradient_booster"]["model"]
    learner["learner_model_param"] = {"base_score": "5E-1", "num_class": "3", "num_feature": "4"}
    del learner["feature_names"], learner["feature_types"], trees["cats"], trees["iteration_indptr"]
    del trees["gbtree_model_param"]["num_parallel_tree"]
    for tree in trees["trees"]:
        tree["default_left"] = list(map(bool, tree["default_left"]))
        tree["tree_param"]["size_leaf_vector"] = "0"
        for key in [key for key in tree if key.startswith(("categories", "split_type"))]:
            del tree[key]
    (tmp_path / "old.json").write_text(json.dumps(document))
    assert_same(gb.load(tmp_path / "old.json"), booster, VALUES)


def test_an_estimator_gives_all_its_rounds_and_its_best(tmp_path):
    estimator = xgb.XGBClassifier(n_estimators=30, early_stopping_rounds=2, n_jobs=1)
    estimator.fit(VALUES[:300], CLASSES[:300], eval_set=[(VALUES[300:], CLASSES[300:])], verbose=False)
    gb.load(estimator).save(tmp_path / "model.json")
    model = gb.load(tmp_path / "model.json")
    assert model.best_iteration == estimator.best_iteration == model.num_boosted_rounds - 3
    best = model.predict(VALUES, "class", (0, model.best_iteration + 1))
    np.testing.assert_array_equal(best, estimator.predict(VALUES))
    assert model_data_of(model) is model._model_data


def test_several_labels_give_a_class_each():
    estimator = xgb.XGBClassifier(n_estimators=3, n_jobs=1).fit(VALUES, TARGETS > -0.1)
    np.testing.assert_array_equal(gb.load(estimator).predict(VALUES, "class"), estimator.predict(VALUES))


def uneven():
    document = json.loads(boosted({}).save_raw("json"))
    document["learner"]["gradient_booster"]["model"]["iteration_indptr"] = [0, 1, 2, 4]
    return xgb.Booster(model_file=bytearray(json.dumps(document).encode()))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: xgb.train({"booster": "gblinear"}, xgb.DMatrix(VALUES, LABEL), 1), "booster is gblinear"),
        (uneven, "the same number of trees"),
        (xgb.XGBRegressor, "Fit it first"),
        (dict, "got a dict"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*gblinear")
def test_what_gpuboost_lacks_is_refused(make, message):
    with pytest.raises(gb.DataError, match=message):
        gb.load(make())
