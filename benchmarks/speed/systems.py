"""Trains each system in this process, in its fastest setting."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import logit

from benchmarks.shapes import now


@dataclass(frozen=True)
class Trained:
    """A trained model, with the times that it took and a function that predicts its margins."""

    binning_seconds: float
    round_seconds: float
    model: Any
    margins: Callable[[Any], Any]


def train_gpuboost(values: Any, label: Any, params: dict[str, Any], rounds: int) -> Trained:
    """All of the call that is not growing trees counts as binning."""
    import gpuboost as gb

    device = params["device"]
    start = now(device)
    model = gb.train(None, (values, label), params=params, num_boost_round=rounds, progress=False)
    total, training = now(device) - start, model.report.seconds["training"]
    return Trained(
        total - training, training / rounds, model, lambda rows: model.predict(rows, "margin", device=device)
    )


def train_xgboost(values: Any, label: Any, params: dict[str, Any], rounds: int) -> Trained:
    import xgboost as xgb

    device, options = params["device"], {"max_bin": params["max_bin"], "nthread": params.get("nthread")}
    as_input = _as_codes if device == "cuda" else lambda rows: rows
    if device == "cuda":
        xgb.set_config(use_cuda_async_pool=True)  # Its fastest allocator.
        options["feature_types"] = [
            "c" if one == "category" else "q" for one in getattr(values, "dtypes", ())
        ] or None
    start = now(device)
    binned = xgb.QuantileDMatrix(as_input(values), label, enable_categorical=True, **options)
    middle = now(device)
    model = xgb.train(params, binned, rounds)
    return Trained(
        middle - start,
        (now(device) - middle) / rounds,
        model,
        lambda rows: model.inplace_predict(as_input(rows), predict_type="margin"),
    )


def _as_codes(values: Any) -> Any:
    """Given a frame, XGBoost would bin it on the CPU, and move the bins to the GPU in its first round."""
    import cupy

    if not hasattr(values, "dtypes"):
        return values
    columns = [c.cat.codes.where(c.notna()) if c.dtype == "category" else c for _, c in values.items()]
    return cupy.stack([cupy.asarray(column.to_numpy("float32")) for column in columns], axis=1)


def train_falcata(values: Any, label: Any, params: dict[str, Any], rounds: int) -> Trained:
    """Its first round also sets it up, and is not counted against it."""
    import falcata

    own = {
        "objective": "binary" if params["objective"] == "binary:logistic" else "regression",
        "max_depth": params["max_depth"],
        "num_leaves": 2 ** params["max_depth"],
        "learning_rate": params["eta"],
        "feature_fraction": params.get("colsample_bytree", 1),
        "lambda_l2": 1,
        "device_type": "cuda",
        "cuda_precision": "fp32",
        "quant_mode": "stochastic",
        "verbose": -1,
    }
    start = now()
    model = falcata.Booster(own, falcata.Dataset(values, label=label.get(), params=own).construct())
    model.update()
    middle = now()
    for _ in range(rounds - 1):
        model.update()
    return Trained(
        middle - start,
        (now() - middle) / (rounds - 1),
        model,
        lambda rows: model.predict(rows.get(), raw_score=True),
    )


def train_bonsai(values: Any, label: Any, params: dict[str, Any], rounds: int) -> Trained:
    """The time of a one-round call is subtracted, so that its setup is not counted against it."""
    import bonsai

    own = {
        "dispatch.grower_name": "cuda_depthwise",
        "dispatch.objective_name": "logloss" if params["objective"] == "binary:logistic" else "mse",
        "booster.learning_rate": params["eta"],
        "tree.max_depth": params["max_depth"],
        "tree.max_leaves": 2 ** params["max_depth"],
        "tree.min_data_in_leaf": 1,
        "tree.lambda_l2": 1,
    }
    start = now()
    binned = bonsai.Dataset(values, label, max_bin=params["max_bin"] - 1, device="cuda")
    times = [now()]
    for count in (1, rounds):
        model = bonsai.train(own | {"booster.n_iters": count}, binned)
        times.append(now())

    def margins(rows: Any) -> Any:
        found = np.asarray(model.predict(rows.get()), np.float64)
        return logit(found) if params["objective"] == "binary:logistic" else found

    one, all_rounds = np.diff(times)
    return Trained(times[0] - start, (all_rounds - one) / (rounds - 1), model, margins)


SYSTEMS = {
    "xgboost": train_xgboost,
    "falcata": train_falcata,
    "bonsai": train_bonsai,
    "gpuboost": train_gpuboost,
}
