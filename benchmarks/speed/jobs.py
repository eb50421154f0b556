"""Whole jobs as people run them, beside XGBoost: from the caller's data to a model."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from benchmarks.shapes import REPEATS, now
from benchmarks.speed.reporting import apart, beside, failed, is_as_good, print_header, print_row

MIN_MEAN, MIN_WORST = 11, 6  # Times as fast as XGBoost, on a GPU.
GROUP_ROWS, LEVELS, ONE_HOT_FEATURES = 100, (3, 10, 50, 200, 1000, 5000, 30_000), 30


class Rows(NamedTuple):
    """A training set or an evaluation set."""

    values: Any
    label: Any
    query: Any = None


def dense(job: "Job", rows: int, rng: Any, xp: Any) -> Rows:
    """Normal features. Each output has slopes of its own, an interaction, a wave and noise."""
    values = rng.standard_normal((rows, job.features), dtype=xp.float32)
    slopes = xp.asarray(np.random.default_rng(0).standard_normal((16, job.outputs), np.float32)) / 4
    shared = values[:, 0] * values[:, 1] + xp.sin(2 * values[:, 2])
    signal = values[:, :16] @ slopes + shared[:, None] + rng.standard_normal((rows, job.outputs), xp.float32)
    return _labelled(values, signal, job.params["objective"], xp)


def with_categories(job: "Job", rows: int, rng: Any, xp: Any) -> Rows:
    """A pandas frame whose last features are categories, each with an effect of its own."""
    import pandas as pd

    frame = pd.DataFrame(rng.standard_normal((rows, job.features - len(LEVELS)), np.float32)).add_prefix("f")
    signal = (frame.f0 * frame.f1 + frame.f2).to_numpy() + rng.standard_normal(rows, np.float32)
    for count in LEVELS:
        codes = rng.integers(count, size=rows)
        signal += np.random.default_rng(count).normal(scale=0.4, size=count)[codes]
        frame[f"c{count}"] = pd.Categorical.from_codes(codes, range(count))
    return _labelled(frame, signal[:, None], job.params["objective"], np)


def one_hot(job: "Job", rows: int, rng: Any, xp: Any) -> Rows:
    """A CSR matrix of one-hot features, in each of which a few categories are common."""
    from scipy.sparse import csr_matrix

    levels = job.features // ONE_HOT_FEATURES
    codes = (levels * rng.random((rows, ONE_HOT_FEATURES)) ** 2).astype(np.int32)
    columns = (codes + np.arange(0, job.features, levels, np.int32)).ravel()
    starts = np.arange(0, len(columns) + 1, ONE_HOT_FEATURES)
    values = csr_matrix((np.ones(len(columns), np.float32), columns, starts), (rows, job.features))
    signal = values @ np.random.default_rng(0).normal(scale=0.3, size=job.features) + rng.normal(size=rows)
    return _labelled(values, signal[:, None], job.params["objective"], np)


def _labelled(values: Any, signal: Any, objective: str, xp: Any) -> Rows:
    first = signal[:, 0]
    if objective == "rank:ndcg":
        return Rows(values, first.clip(0, 4).astype(xp.int32), xp.arange(len(first)) // GROUP_ROWS)
    if objective == "multi:softprob":
        return Rows(values, signal.argmax(axis=1))
    label = first > 0 if objective == "binary:logistic" else first if signal.shape[1] == 1 else signal
    return Rows(values, label.astype(xp.float32))


@dataclass(frozen=True)
class Job:
    """One call of `train`. Its evaluation set has a fifth as many rows."""

    rows: int
    features: int
    rounds: int
    params: dict[str, Any]
    make: Callable[..., Rows] = dense
    outputs: int = 1
    is_on_host: bool = False  # Else its data starts on the device that trains.
    watches: bool = True  # Whether the evaluation set is scored after each round, or only afterwards.
    xgboost_params: dict[str, Any] = field(default_factory=dict)


def _params(objective: str, max_depth: int, **more: Any) -> dict[str, Any]:
    return {"objective": objective, "max_depth": max_depth, "eta": 0.1, "max_bin": 256, **more}


_BINARY, _SQUARED = "binary:logistic", "reg:squarederror"
_SAMPLED = {"subsample": 0.8, "colsample_bytree": 0.8}
_CONSTRAINED = {"monotone_constraints": (0, 0, 0, 1), "colsample_bynode": 0.5}
_BY_GRADIENT = {"sampling_method": "gradient_based", "subsample": 0.3}
VECTOR_LEAVES = {"multi_strategy": "multi_output_tree"}
JOBS = {
    "categories": Job(
        5_000_000, 37, 200, _params(_BINARY, 8, eval_metric="auc", **_SAMPLED), with_categories, 1, True
    ),
    "auc": Job(5_000_000, 40, 200, _params(_BINARY, 7, eval_metric="auc")),
    "host": Job(10_000_000, 60, 100, _params(_SQUARED, 6), is_on_host=True, watches=False),
    "small": Job(20_000, 50, 1000, _params(_SQUARED, 6), is_on_host=True),
    "classes": Job(500_000, 80, 15, _params("multi:softprob", 6, num_class=100), outputs=100),
    "targets": Job(300_000, 100, 20, _params(_SQUARED, 6), outputs=64, xgboost_params=VECTOR_LEAVES),
    "ranking": Job(2_000_000, 136, 60, _params("rank:ndcg", 8, eval_metric="ndcg@10")),
    "sparse": Job(3_000_000, 4500, 60, _params(_BINARY, 8), one_hot, is_on_host=True),
    "quantiles": Job(3_000_000, 40, 40, _params("reg:quantileerror", 7, quantile_alpha=[0.1, 0.5, 0.9])),
    "fine": Job(5_000_000, 50, 60, _params(_SQUARED, 8, max_bin=1024)),
    "lossguide": Job(2_000_000, 50, 30, _params(_SQUARED, 0, grow_policy="lossguide", max_leaves=1023)),
    "deep": Job(2_000_000, 50, 15, _params(_SQUARED, 16)),
    "constrained": Job(5_000_000, 40, 100, _params(_SQUARED, 8, **_CONSTRAINED, **_BY_GRADIENT)),
}


class Run(NamedTuple):
    """Where the jobs run, on what part of their rows, and on how many draws of the data."""

    device: str
    scale: float
    seeds: int


class Result(NamedTuple):
    """One system's median seconds on one job, and its held-out loss on each draw."""

    seconds: float
    losses: list[float]


def compare(names: list[str], run: Run) -> list[str]:
    """Print the table, and return the targets that were missed."""
    theirs, ours = (apart(measure_all, system, names, run) for system in ("xgboost", "gpuboost"))
    losses = "Held-out loss: XGBoost", "gpuboost", "% more"
    print_header("Job", "Rows x features", "XGBoost, seconds", "gpuboost", "Times as fast", *losses)
    missed, speedups = [], {}
    for name, other, own in zip(names, theirs, ours, strict=True):
        size = f"{_rows_of(JOBS[name], run):,} x {JOBS[name].features:,}"
        their_loss, our_loss = np.mean(other.losses), np.mean(own.losses)
        more = 100 * (np.divide(own.losses, other.losses) - 1)
        error = f" ± {more.std(ddof=1) / run.seeds**0.5:.2f}" if run.seeds > 1 else ""
        figures = f"{their_loss:.4f}", f"{our_loss:.4f}", f"{more.mean():+.2f}{error}"
        print_row(name, size, *beside(other.seconds, own.seconds), *figures)
        speedups[name] = other.seconds / own.seconds
        missed += failed(name, {"loss": is_as_good(our_loss, their_loss)})
    if (run.device, run.scale, set(names)) == ("cuda", 1, set(JOBS)):
        mean = statistics.geometric_mean(speedups.values())
        worst = min(speedup for name, speedup in speedups.items() if name != "targets")
        print(f"\nGeometric mean of the whole jobs: {mean:.1f} times as fast as XGBoost.")
        missed += failed("whole jobs", {"geometric mean": mean >= MIN_MEAN, "worst": worst >= MIN_WORST})
    return missed


def measure_all(system: str, names: list[str], run: Run) -> list[Result]:
    return [measure(system, JOBS[name], run) for name in names]


def _rows_of(job: Job, run: Run) -> int:
    return int(job.rows * run.scale)


def draw(job: Job, run: Run, seed: int) -> tuple[Rows, Rows]:
    """Return the job's training set and its evaluation set."""
    xp = import_module("numpy" if job.is_on_host or run.device == "cpu" else "cupy")
    rng, rows = xp.random.default_rng(1 + seed), _rows_of(job, run)
    return job.make(job, rows, rng, xp), job.make(job, rows // 5, rng, xp)


def measure(system: str, job: Job, run: Run) -> Result:
    train, params, times, losses = _SYSTEMS[system], job.params | {"device": run.device}, [], []
    for seed in range(run.seeds):
        data = draw(job, run, seed)
        train(job, params, *data, 2)  # Loads the kernels.
        for _ in range(-(-REPEATS // run.seeds)):
            start = now(run.device)
            scores = train(job, params, *data, job.rounds)
            times.append(now(run.device) - start)
        is_gain = params.get("eval_metric", "").startswith(("auc", "ndcg"))
        losses.append(1 - scores()[-1] if is_gain else scores()[-1])
    return Result(statistics.median(times), losses)


def train_gpuboost(job: Job, params: dict[str, Any], rows: Rows, test: Rows, rounds: int) -> Any:
    import gpuboost as gb

    training, held_out = (gb.Dataset(one.values, label=one.label, group=one.query) for one in (rows, test))
    evals = {"test": held_out} if job.watches else None
    model = gb.train(None, training, params=params, num_boost_round=rounds, evals=evals, progress=False)
    return lambda: _scores(model.history) if job.watches else [_rmse(model.predict(test.values), test)]


def _train_xgboost(job: Job, params: dict[str, Any], rows: Rows, test: Rows, rounds: int) -> Any:
    import xgboost as xgb

    if params["device"] == "cuda":
        xgb.set_config(use_cuda_async_pool=True)  # Its fastest allocator.

    def binned(of: Rows, like: Any = None) -> Any:
        options = {"max_bin": params["max_bin"], "enable_categorical": True, "ref": like}
        return xgb.QuantileDMatrix(of.values, of.label, qid=of.query, **options)

    training, history = binned(rows), {}
    evals = [(binned(test, training), "test")] if job.watches else []
    options = {"evals": evals, "evals_result": history, "verbose_eval": False}
    model = xgb.train(params | job.xgboost_params, training, rounds, **options)
    return lambda: _scores(history) if job.watches else [_rmse(model.inplace_predict(test.values), test)]


def _scores(history: dict[str, dict[str, list[float]]]) -> list[float]:
    (values,) = history["test"].values()
    return values


def _rmse(predictions: np.ndarray, test: Rows) -> float:
    return float(np.sqrt(np.mean((predictions - test.label) ** 2, dtype=np.float64)))


# Each trains, and returns a function that gives the held-out scores, of which the last is the model's.
_SYSTEMS = {"xgboost": _train_xgboost, "gpuboost": train_gpuboost}
