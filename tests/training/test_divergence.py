"""A job whose training loss has run away raises, and no other does."""

import numpy as np
import pytest

import gpuboost as gb
from gpuboost.engine import tree_batches
from tests.objectives.cases import CASES, ROWS, SIGNAL, VALUES, train, train_on_ranks

RAN_AWAY = "training loss ran away"
NOISE = np.random.default_rng(0).normal(size=ROWS)


def log_cosh(y_true, margin):
    slope = np.tanh(margin - y_true)
    return slope, 1 - slope**2


@pytest.mark.parametrize("name", ["squared", "huber", "absolute", "gamma", "softmax", "normal time"])
def test_steps_that_are_far_too_long_raise(name, device_name):
    with pytest.raises(gb.TrainingError, match=RAN_AWAY):
        train(CASES[name].rows(), CASES[name].params | {"eta": 10}, 8, device=device_name)


@pytest.mark.parametrize(
    ("objective", "rounds"),
    [(log_cosh, 3), (lambda y_true, margin: (y_true - margin, 1), 12)],
    ids=["little curvature", "wrong sign"],
)
def test_a_custom_objective_that_runs_away_raises(objective, rounds, device_name):
    with pytest.raises(gb.TrainingError, match="signs of the objective's derivatives"):
        train((VALUES, 5 + 3 * SIGNAL), {"objective": objective, "max_depth": 6}, rounds, device=device_name)


def test_a_custom_objective_whose_hessians_vanish_raises():
    with pytest.raises(gb.TrainingError, match="No tree could learn anything"):
        train((VALUES, 50 + 5 * SIGNAL), {"objective": log_cosh})


def test_all_ranks_raise_together():
    with pytest.raises(gb.TrainingError, match=RAN_AWAY):
        train_on_ranks(CASES["squared"].rows(), {"eta": 3}, [2, 0, 2], rounds=6)


def test_neither_a_checkpoint_nor_early_stopping_nor_a_search_hides_it(tmp_path):
    rows, params = (VALUES, SIGNAL), {"eta": 3}
    for _ in range(2):
        with pytest.raises(gb.TrainingError, match=RAN_AWAY):
            gb.train(None, rows, params=params, num_boost_round=10, checkpoint=tmp_path / "job")
    with pytest.raises(gb.TrainingError, match=RAN_AWAY):
        gb.train(None, rows, params=params, evals={"own": rows}, early_stopping_rounds=3)
    with pytest.raises(gb.TrainingError, match=RAN_AWAY):
        gb.GridSearchCV(gb.BoostingRegressor(n_estimators=10), {"learning_rate": [3]}, cv=2).fit(*rows)


@pytest.mark.parametrize("seconds", [0, 1e6], ids=["stopped at once", "grown to the end"])
def test_a_job_that_a_callback_stopped_warns(seconds, monkeypatch):
    monkeypatch.setattr(tree_batches, "_SECONDS_BETWEEN_BATCHES", seconds)
    with pytest.warns(UserWarning, match=RAN_AWAY):
        model = gb.train(None, (VALUES, SIGNAL), params={"eta": 3}, callbacks=[lambda round, _: round == 6])
    assert model.num_boosted_rounds == 7


@pytest.mark.parametrize(
    "params",
    [
        {"eta": 1, "subsample": 0.5},
        {"eta": 1.9},
        {"rate_drop": 0.5},
        {"objective": "binary:logistic", "scale_pos_weight": 1000},
        {"objective": "reg:quantileerror", "quantile_alpha": [0.01, 0.5]},
    ],
    ids=str,
)
def test_fitting_noise_is_not_running_away(params):
    label = NOISE > 0 if "objective" in params else NOISE
    assert train((VALUES, label), params, 40).num_boosted_rounds == 40


def test_an_initial_model_that_misfits_the_new_rows_is_not_blamed_on_the_new_trees():
    first = train((VALUES, 100 * SIGNAL), {}, 10)
    rows = (VALUES, 100 * SIGNAL.mean() + SIGNAL)
    assert (
        gb.train(None, rows, params={"eta": 0.01}, num_boost_round=2, init_model=first).num_boosted_rounds
        == 12
    )
    with pytest.raises(gb.TrainingError, match=RAN_AWAY):
        gb.train(None, rows, params={"eta": 3}, num_boost_round=5, init_model=first)


def test_a_likelihood_whose_gradients_grow_as_it_tightens_has_not_run_away():
    def normal(y_true, margin):
        residual, precision = margin[:, 0] - y_true, np.exp(-2 * margin[:, 1])
        gradient = np.c_[residual * precision, 1 - residual**2 * precision]
        return gradient, np.c_[precision, np.full_like(precision, 2)]

    label = VALUES[:, 0] / 5 + 0.01 * NOISE
    model = train((VALUES, label), {"objective": normal, "num_target": 2, "eval_metric": lambda *_: 0.0}, 60)
    assert np.exp(model.predict(VALUES)[:, 1]).mean() < 0.02
