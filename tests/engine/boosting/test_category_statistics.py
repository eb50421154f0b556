"""Large categories are split by out-of-fold statistics."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score, root_mean_squared_error

import gpuboost as gb
from gpuboost.data.binning import category_codes, external_memory
from gpuboost.data.roles import resolve_roles
from gpuboost.model.io.files import model_data_of
from tests.fitting import boosting_job, fit_on_ranks
from tests.samples import ID_FEATURES, frame_of_ids

ROWS, TEST = frame_of_ids(3000), frame_of_ids(3000, 1)
PAIRS = {"category_pairs": [["item", "colour"]]}


def dataset(rows=ROWS, label="amount", **roles):
    return gb.Dataset(rows, label=label, **{"features": ID_FEATURES, **roles})


def train(data=None, rounds=8, validation_fraction=None, evals=None, init_model=None, **params):
    return gb.train(
        None,
        data or dataset(),
        params={"max_depth": 4, "device": "cpu", **params},
        num_boost_round=rounds,
        validation_fraction=validation_fraction,
        evals=evals,
        init_model=init_model,
    )


def error_of(model, rows=TEST):
    return root_mean_squared_error(rows.amount, model.predict(rows))


def test_for_squared_error_the_statistics_are_the_smoothed_mean_label_and_the_count():
    data = model_data_of(train(dataset(weight="weight"), category_smoothing=3))
    shops, items = data.ensemble.derived.tables
    assert (shops.sources, items.sources, shops.statistics) == ((1,), (2,), ("mean", "count"))

    rows = ROWS[ROWS.weight > 0]
    shop = pd.Categorical(rows.shop, data.schema.features[1].categories).codes + 1
    residual = rows.amount - np.average(rows.amount, weights=rows.weight)
    total, weight = (np.bincount(shop, one, 301) for one in (residual * rows.weight, rows.weight))
    count = np.bincount(shop, minlength=301)
    means = np.where(count > 1, total / (weight + 3 * rows.weight.mean()), 0)
    np.testing.assert_allclose(shops.values[0], means, atol=1e-5)
    np.testing.assert_array_equal(shops.values[1], count)


def test_the_statistics_do_not_show_the_label_of_a_category_or_a_pair_with_one_row(device_name):
    rows = ROWS.assign(shop=ROWS.shop.mask(ROWS.index < 500, "person " + ROWS.index.astype(str)))
    model = train(dataset(rows), category_pairs=[["shop", "item"]], device=device_name)
    shops, _, pairs = model_data_of(model).ensemble.derived.tables
    for means, counts in (shops.values, pairs.values):
        assert (counts == 1).sum() >= 500
        assert not means[counts == 1].any()
        assert means[counts == 2].all()


@pytest.mark.parametrize(
    ("roles", "params"),
    [
        ({"weight": "weight"}, {**PAIRS, "subsample": 0.7, "colsample_bynode": 0.6}),
        ({"label": "grade"}, {"rate_drop": 0.3}),
        ({"label": "stars", "group": "query"}, {"objective": "rank:ndcg", **PAIRS}),
    ],
    ids=["weights", "classes", "ranking"],
)
def test_the_model_is_the_same_on_any_ranks_pages_and_device(roles, params, device_name, monkeypatch):
    data, test = dataset(**roles), dataset(TEST, **roles)
    due = train(data, validation_fraction=0.2, evals={"test": test}, **params)
    assert model_data_of(due).ensemble.derived.tables

    monkeypatch.setattr(external_memory, "PAGE_ROWS", 700)
    monkeypatch.setattr(category_codes, "ROW_BYTES", 1 << 22)  # So that a page is several chunks.
    job = boosting_job({"max_depth": 4, **params}, 8, [resolve_roles(data)[0]] * 2, evals={"test": 1})
    job = replace(job, learner=replace(job.learner, validation_fraction=0.2))
    cuts = [0, 410, 1500, 1510, 3000]

    def inputs_of(rank):
        own = range(rank, 4, 2) if rank < 2 else ()  # The last rank has no rows.
        return [[(at, (rows[cuts[at] : cuts[at + 1]],)) for at in own] for rows in (ROWS, TEST)]

    def all_inputs(rank):
        return [[(0, (rows,))] for rows in (ROWS, TEST)]

    ranks, inputs = (3, inputs_of) if device_name == "cpu" else (1, all_inputs)
    assert fit_on_ranks(job, ranks, inputs, device_name).fingerprint_and_history == (
        due.fingerprint,
        due.history,
    )


def test_pages_in_external_memory_get_their_statistics(device_name):
    rows = frame_of_ids(60_000).join(
        pd.DataFrame(np.eye(100, dtype=np.float32)[np.arange(60_000) % 100]).add_prefix("z")
    )
    data = dataset(rows, features=[*ID_FEATURES, *(f"z{number}" for number in range(100))])
    paged = train(data, 3, device=device_name, memory_limit="9MB")
    assert paged.report.pages["host"] + paged.report.pages["disk"]
    assert paged.fingerprint == train(data, 3).fingerprint


def test_they_predict_better_than_sets_and_pairs_better_still():
    plain, default, paired = (
        train(rounds=60, **more) for more in ({"category_statistics": False}, {}, PAIRS)
    )
    assert not model_data_of(plain).ensemble.derived.tables
    assert error_of(paired) < 0.97 * error_of(default)
    assert error_of(default) < error_of(plain)


@pytest.mark.parametrize("ids", [200, 3000, 10**9], ids=["frequent", "rare", "unique"])
def test_a_column_of_random_ids_gains_nothing_out_of_fold_and_costs_under_two_percent(ids):
    rows = frame_of_ids(24_000)
    rows["id"] = np.random.default_rng(5).integers(ids, size=len(rows)).astype(str)
    rows, test = rows[:12_000], rows[12_000:]
    with_ids, without = (dataset(rows, features=[*ID_FEATURES, *more]) for more in (["id"], []))
    assert error_of(train(with_ids, 100, max_depth=6), test) < 1.02 * error_of(
        train(without, 100, max_depth=6), test
    )

    alone = gb.cv(None, dataset(rows, features=["id"]), params={"max_depth": 3}, num_boost_round=10).iloc[-1]
    assert alone["test-rmse-mean"] == pytest.approx(rows.amount.std(), rel=0.01)


def coded(rows, levels, seed):
    random = np.random.default_rng(seed)
    codes, x, noise = random.integers(levels, size=rows), random.normal(size=rows), random.normal(size=rows)
    return pd.DataFrame({"id": pd.Categorical(codes), "x": x}), codes, noise


@pytest.mark.parametrize(
    ("rows", "levels", "effect", "max_ratio"),
    [
        (5000, 50, lambda codes, x: 3 * x * (-1) ** codes, 1.05),
        # The penalty that keeps sets from fitting noise also slows them here, as the manual says.
        (30_000, 600, lambda codes, x: 3 * x * (-1) ** codes, 1.15),
        (3000, 30, lambda codes, x: 10.0 * codes, 1.05),
        (50_000, 2000, lambda codes, x: 100.0 * (codes == 7), 1.05),
    ],
    ids=["interaction", "interaction in several columns", "far apart", "one outlier among thousands"],
)
def test_effects_that_plain_sets_find_are_found(rows, levels, effect, max_ratio, device_name):
    (X, codes, noise), (test, test_codes, test_noise) = (coded(rows, levels, seed) for seed in (0, 1))
    data, truth = (X, effect(codes, X.x) + noise), effect(test_codes, test.x) + test_noise
    found, on_cpu, plain = (
        gb.train(None, data, params={"device": "cpu", **more}, num_boost_round=30)
        for more in ({"device": device_name}, {}, {"category_statistics": False})
    )
    assert found.fingerprint == on_cpu.fingerprint
    error, plain_error = (root_mean_squared_error(truth, one.predict(test)) for one in (found, plain))
    assert error < 0.5 * truth.std()
    assert error < max_ratio * plain_error


@pytest.mark.parametrize("objective", ["binary:hinge", "reg:absoluteerror", "count:poisson", "survival:cox"])
def test_other_objectives_have_means_that_follow_the_effects(objective):
    X, codes, noise = coded(20_000, 1100, 0)
    score = codes % 2 + 0.3 * noise + 0.3
    label = score > 0.5 if objective == "binary:hinge" else np.exp(-score if "cox" in objective else score)
    model = gb.train(None, (X, label), params={"objective": objective, "max_depth": 2}, num_boost_round=2)
    means = model_data_of(model).ensemble.derived.tables[0].values[0, 1:]
    assert np.corrcoef(means, np.arange(1100) % 2)[0, 1] > 0.9


def test_max_cat_to_onehot_keeps_its_meaning_for_larger_features():
    ensemble = model_data_of(train(dataset(features=["item"]), max_cat_to_onehot=41)).ensemble
    assert not ensemble.derived.tables
    assert set(np.diff(ensemble.trees.category_starts)) == {0, 1}


def test_a_query_cannot_read_its_labels_from_the_gradients_of_its_other_rows():
    rows = ROWS.assign(who=ROWS["query"].astype(str))
    data = dataset(rows, "stars", features=["who"], group="query")
    assert not train(data, objective="rank:pairwise").importance()


@pytest.mark.parametrize("fits_at_once", [1, 2])
def test_held_out_labels_do_not_reach_a_folds_statistics(fits_at_once, device_name):
    params, first, second = (
        {"max_depth": 4, "device": device_name, **PAIRS},
        np.arange(2000),
        np.arange(2000, 3000),
    )

    def table(rows):
        folds = [(first, second), (first[::2], second)]
        return gb.cv(
            None, dataset(rows), params=params, folds=folds, num_boost_round=5, fits_at_once=fits_at_once
        )

    due, found = table(ROWS), table(ROWS.assign(amount=ROWS.amount.mask(ROWS.index >= 2000, -ROWS.amount)))
    assert found.filter(like="train").equals(due.filter(like="train"))
    assert (found["test-rmse-mean"] > due["test-rmse-mean"]).all()


def test_training_rows_are_scored_as_the_model_predicts_them(device_name):
    X, y, first = ROWS[ID_FEATURES], ROWS.amount, np.arange(2000)
    options = {"cv": [(first, np.arange(2000, 3000))], "return_train_score": True, "refit": False}
    scorings = {"margins": "r2", "trees": lambda fitted, X, y: r2_score(y, fitted.predict(X))}
    regressor = gb.BoostingRegressor(n_estimators=5, device=device_name)
    found = gb.GridSearchCV(regressor, {}, scoring=scorings, **options).fit(X, y).cv_results_
    assert found["mean_train_margins"] == pytest.approx(found["mean_train_trees"], rel=1e-6)
    table = gb.cv(None, (X, y), params={"device": device_name}, folds=options["cv"], num_boost_round=5)
    due = np.sqrt((1 - found["mean_train_trees"][0]) * y[first].var(ddof=0))
    assert table["train-rmse-mean"].iloc[-1] == pytest.approx(due, rel=1e-5)


def test_an_evaluation_set_is_scored_as_the_model_predicts_it(device_name):
    rows = TEST.assign(shop=TEST.shop.mask(TEST.index < 300, "new"))
    model = train(evals={"test": dataset(rows)}, device=device_name, **PAIRS)
    assert model.history["test"]["rmse"][-1] == pytest.approx(error_of(model, rows), rel=1e-6)


@pytest.mark.parametrize("more", [PAIRS, {"rate_drop": 0.3}], ids=["plain", "dart"])
def test_a_checkpoint_resumes_to_the_same_model(more, device_name, tmp_path):
    data = dataset()
    options = {
        "params": {"device": device_name, **more},
        "validation_fraction": 0.1,
        "evals": {"train": data},
    }
    due = gb.train(None, data, num_boost_round=8, **options)
    for rounds in (3, 8):
        found = gb.train(None, data, num_boost_round=rounds, checkpoint=tmp_path / "saved", **options)
    assert (found.fingerprint, found.history) == (due.fingerprint, due.history)


def test_going_on_from_a_saved_model_on_the_same_rows_gives_the_model_of_one_call(device_name, tmp_path):
    train(rounds=3, **PAIRS).save(tmp_path / "first.json")
    later = train(rounds=5, init_model=tmp_path / "first.json", device=device_name, **PAIRS)
    assert later.fingerprint == train(**PAIRS).fingerprint


def test_going_on_with_other_rows_and_new_categories_keeps_the_earlier_predictions():
    first, rows = train(**PAIRS), TEST.assign(shop=TEST.shop.mask(TEST.index < 300, "new"))
    later = train(dataset(rows), init_model=first)
    np.testing.assert_array_equal(later.predict(rows, iteration_range=(0, 8)), first.predict(rows))
    assert error_of(later, rows) < error_of(first, rows)


def test_going_on_with_the_earlier_rows_and_more_is_nearly_as_good_as_training_afresh():
    first = train(dataset(ROWS[:2200]), 30, eta=0.1)
    later, afresh = train(rounds=30, init_model=first, eta=0.1), train(rounds=60, eta=0.1)
    assert error_of(later) < min(error_of(first), 1.03 * error_of(afresh))


def test_xgboost_predicts_the_same_from_the_users_own_categories(tmp_path):
    xgb = pytest.importorskip("xgboost")
    model, rows = (
        train(dataset(label="grade")),
        ROWS[ID_FEATURES].astype(dict.fromkeys(ID_FEATURES[1:], "category")),
    )
    model.save(tmp_path / "model.ubj")
    found = xgb.Booster(model_file=tmp_path / "model.ubj").predict(xgb.DMatrix(rows, enable_categorical=True))
    np.testing.assert_allclose(found, model.predict(rows), atol=1e-6)


def test_more_categories_than_sets_can_take_are_learned():
    ids = np.random.default_rng(0).permutation(np.arange(440_000) // 4)
    rows = pd.DataFrame({"id": pd.Categorical(ids), "amount": np.float32(ids % 2)})
    model = pickle.loads(pickle.dumps(train(dataset(rows, features=["id"]), 20, max_depth=1)))
    assert error_of(model, rows) < 0.01
    with pytest.raises(gb.DataError, match="110,000 categories, and splitting by sets takes at most 100,000"):
        train(dataset(rows, features=["id"]), category_statistics=False)


def test_with_many_classes_the_most_frequent_get_a_mean():
    label = np.minimum(pd.factorize(ROWS.shop)[0] % 50, 39)  # The last class is by far the most frequent.
    model = train(
        dataset(ROWS.assign(kind=pd.Categorical(label)), "kind"), 1, max_depth=1, boost_from_average=True
    )
    names = model_data_of(model).ensemble.derived.tables[0].statistics
    assert (len(names), names[-2:]) == (33, ("mean 39", "count"))


def test_interaction_constraints_hold_for_statistics_and_pairs():
    model = train(rounds=20, interaction_constraints=[["x", "shop"], ["item", "colour"]], **PAIRS)
    swapped = ROWS.assign(item=TEST["item"], colour=TEST.colour)
    others = TEST.assign(item=ROWS["item"], colour=ROWS.colour)
    total = model.predict(ROWS) + model.predict(TEST)
    np.testing.assert_allclose(model.predict(swapped) + model.predict(others), total, atol=1e-4)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"category_pairs": [["x", "shop"]]}, "two different categorical features"),
        ({"category_pairs": [["shop"]]}, "two different categorical features"),
        ({"category_pairs": [["shop", "iten"]]}, "Did you mean 'item'"),
        ({**PAIRS, "interaction_constraints": [["x", "item"]]}, "interaction_constraints keeps apart"),
    ],
)
def test_pairs_that_cannot_be_formed_are_refused(params, message):
    with pytest.raises(gb.DataError, match=message):
        train(**params)
