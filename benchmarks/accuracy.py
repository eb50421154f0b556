"""Compares test losses on real data with those of CatBoost's defaults, and prints a Markdown table.

    python -m benchmarks.accuracy [--no-tune] [DATASET ...]

A loss is the log loss or the RMSE, in percent above CatBoost's in default_losses.json. Test rows are only
predicted, and each call is told only the objective. It exits with 1 if a target is missed.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable

import numpy as np
from sklearn.metrics import log_loss, root_mean_squared_error

import gpuboost as gb
from benchmarks.real_data import Split, folder, read_split

MULTICLASS = ("letter", "satellite")
MAX_MEANS = {"Defaults": 9.0, "Stopped early": 5.0, "`tune`": -2.0}  # In percent.
MAX_TUNED, MAX_TUNE_SECONDS = 3.0, 90


def with_defaults(data: Split, objective: str) -> gb.Model:
    return gb.train(None, (data.X, data.y), params={"objective": objective}, progress=False)


def stopped_early(data: Split, objective: str) -> gb.Model:
    return gb.train(
        None,
        (data.X, data.y),
        params={"objective": objective, "eta": 0.15 if objective == "multi:softprob" else 0.05},
        num_boost_round=3000,
        validation_fraction=0.2,
        early_stopping_rounds=50,
        progress=False,
    )


def tuned(data: Split, objective: str) -> gb.Model:
    return gb.tune(None, (data.X, data.y), params={"objective": objective}, progress=False)


def objective_of(name: str, label: np.ndarray) -> str:
    if name in MULTICLASS:
        return "multi:softprob"
    return "binary:logistic" if set(label) == {0, 1} else "reg:squarederror"


def loss_of(predictions: np.ndarray, truth: np.ndarray, objective: str) -> float:
    predictions = predictions.astype(np.float64)
    if objective == "reg:squarederror":
        return root_mean_squared_error(truth, predictions)
    return log_loss(
        truth, predictions / predictions.sum(1, keepdims=True) if predictions.ndim > 1 else predictions
    )


def constant_loss(data: Split, objective: str) -> float:
    is_multiclass = objective == "multi:softprob"
    constant = np.bincount(data.y.astype(int)) / len(data.y) if is_multiclass else data.y.mean()
    return loss_of(np.array([constant] * len(data.test_y)), data.test_y, objective)


def compile_kernels(recipes: dict[str, Callable[[Split, str], gb.Model]]) -> None:
    """Run each recipe and objective on a few rows, so that compiling is no part of the times."""
    data = read_split("maize")
    few = data._replace(X=data.X[::20], y=data.y[::20])
    thirds = np.argsort(np.argsort(few.y)) * 3 // len(few.y)
    for objective, label in {
        "reg:squarederror": few.y,
        "binary:logistic": thirds > 0,
        "multi:softprob": thirds,
    }.items():
        for recipe in recipes.values():
            recipe(few._replace(y=label), objective)


def main() -> None:
    catboost = {
        name: of["catboost"]
        for name, of in json.loads((folder() / "default_losses.json").read_text()).items()
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("datasets", nargs="*", default=list(catboost))
    parser.add_argument("--no-tune", action="store_true")
    options, missed = parser.parse_args(), []
    recipes = {"Defaults": with_defaults, "Stopped early": stopped_early}
    if not options.no_tune:
        recipes["`tune`"] = tuned
    compile_kernels(recipes)

    print(f"| Dataset | CatBoost's loss | {' | '.join(recipes)} | Last one's seconds | Its trees |")
    print("|---|" + "--:|" * (len(recipes) + 3))
    ratios, total_seconds = [], 0.0
    for name in options.datasets:
        data = read_split(name)
        objective, losses = objective_of(name, data.y), []
        for recipe in recipes.values():
            start = time.perf_counter()
            model = recipe(data, objective)
            seconds = time.perf_counter() - start
            predictions = model.predict(data.test_X)
            losses.append(loss_of(predictions, data.test_y, objective))
        ratios.append(np.array(losses) / catboost[name])
        total_seconds += seconds
        trees = model.num_boosted_rounds * predictions[0].size
        print(
            f"| {name} | {catboost[name]:.4g} | {in_percent(ratios[-1])} | {seconds:.1f} | {trees:,} |",
            flush=True,
        )
        if losses[0] > constant_loss(data, objective):
            missed.append(f"defaults against a constant on {name}")
        if not options.no_tune and ratios[-1][-1] > 1 + MAX_TUNED / 100:
            missed.append(f"tune on {name}")
    means = np.exp(np.log(ratios).mean(axis=0))
    print(f"| Geometric mean; total | | {in_percent(means)} | {total_seconds:.1f} | |")
    missed += [name for name, mean in zip(recipes, means, strict=True) if mean > 1 + MAX_MEANS[name] / 100]
    if (
        not options.no_tune
        and model.report
        and model.report.device == "cuda"
        and total_seconds > MAX_TUNE_SECONDS
    ):
        missed.append("tune's time")
    if missed:
        sys.exit(f"Missed: {', '.join(missed)}.")


def in_percent(ratios: np.ndarray) -> str:
    return " | ".join(f"{100 * (ratio - 1):+.1f}" for ratio in ratios)


if __name__ == "__main__":
    main()
