"""Compares three ways to split large categories, for each kind of objective, and prints a Markdown table.

    python -m benchmarks.categories

They are XGBoost's plain sets, LightGBM's smoothed sets, and category statistics. All grow 200 rounds at depth
6 with eta=0.1 and at least 20 rows in a leaf. The objective's usual loss scores the test rows. It needs
LightGBM, and no GPU.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import lightgbm
import numpy as np
import pandas as pd
from sklearn import metrics

import gpuboost as gb
from benchmarks.real_data import Split, read_split

ROUNDS, OURS = 200, {"eta": 0.1, "max_depth": 6, "min_data_in_leaf": 20}
THEIRS = OURS | {"num_leaves": 64, "lambda_l2": 1, "verbose": -1}


class Case(NamedTuple):
    """An objective on a dataset."""

    dataset: str
    ours: dict[str, Any]
    theirs: dict[str, Any]
    loss: Callable[..., float]
    label: Callable[[np.ndarray], np.ndarray] = np.asarray
    query: str | None = None  # The column that groups the rows.


def named(ours: str, theirs: str) -> tuple[dict[str, Any], dict[str, Any]]:
    return {"objective": ours}, {"objective": theirs}


def from_zero(ratings: np.ndarray) -> np.ndarray:
    return ratings - 1


def one_less_ndcg(truth: np.ndarray, scores: np.ndarray, queries: np.ndarray) -> float:
    rows = pd.DataFrame({"gain": 2**truth - 1, "score": scores}).groupby(queries)
    scored = [
        metrics.ndcg_score([one.gain], [one.score]) for _, one in rows if len(one) > 1 and one.gain.any()
    ]
    return 1 - float(np.mean(scored))


CASES = [
    Case("maize", *named("reg:squarederror", "l2"), metrics.root_mean_squared_error),
    Case("insteval", *named("reg:squarederror", "l2"), metrics.root_mean_squared_error),
    Case("amazon", *named("binary:logistic", "binary"), metrics.log_loss),
    Case(
        "insteval",
        {"objective": "multi:softprob"},
        {"objective": "multiclass", "num_class": 5},
        lambda truth, found: metrics.log_loss(truth, found / found.sum(1, keepdims=True)),
        from_zero,
    ),
    Case("insteval", *named("count:poisson", "poisson"), metrics.mean_poisson_deviance, from_zero),
    Case("wages", *named("reg:gamma", "gamma"), metrics.mean_gamma_deviance, np.exp),
    Case(
        "wages",
        *named("reg:tweedie", "tweedie"),
        lambda truth, found: metrics.mean_tweedie_deviance(truth, found, power=1.5),
        np.exp,
    ),
    Case("maize", *named("reg:absoluteerror", "l1"), metrics.mean_absolute_error),
    Case(
        "wages",
        {"objective": "reg:quantileerror", "quantile_alpha": 0.9},
        {"objective": "quantile", "alpha": 0.9},
        lambda truth, found: metrics.mean_pinball_loss(truth, found, alpha=0.9),
    ),
    Case("insteval", *named("rank:ndcg", "lambdarank"), one_less_ndcg, from_zero, query="s"),
]


def losses_of(case: Case, data: Split) -> list[float]:
    X, y, sizes, queries = data.X, case.label(data.y), None, []
    if case.query:
        order = np.argsort(X[case.query].cat.codes.to_numpy(), kind="stable")
        X, y, queries = X.iloc[order], y[order], [data.test_X[case.query].to_numpy()]
        sizes = np.unique_counts(X[case.query].cat.codes).counts

    def ours(**more: Any) -> Any:
        rows = gb.Dataset(X, label=y, group=sizes)
        return gb.train(None, rows, params=OURS | case.ours | more, num_boost_round=ROUNDS, progress=False)

    theirs = lightgbm.train(THEIRS | case.theirs, lightgbm.Dataset(X, y, group=sizes), ROUNDS)
    predictions = [model.predict(data.test_X) for model in (ours(category_statistics=False), theirs, ours())]
    return [case.loss(case.label(data.test_y), one.astype(np.float64), *queries) for one in predictions]


def main() -> None:
    print("| Objective | Dataset | Loss with statistics | Plain sets, % more | LightGBM, % more |")
    print("|---|---|--:|--:|--:|")
    for case in CASES:
        *others, statistics = losses_of(case, read_split(case.dataset))
        more = " | ".join(f"{100 * (loss / statistics - 1):+.1f}" for loss in others)
        print(f"| `{case.ours['objective']}` | {case.dataset} | {statistics:.4g} | {more} |", flush=True)


if __name__ == "__main__":
    main()
