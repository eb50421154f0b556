"""Runs a user's custom objective and custom metrics."""

import threading
import warnings
from contextlib import suppress
from typing import Any

import numpy as np

from gpuboost.data.binning.pages import Page
from gpuboost.engine.boosting.interfaces import DatasetContext
from gpuboost.engine.boosting.margins import CachedPage, total_weight
from gpuboost.engine.ranking.groups import has_weights
from gpuboost.errors import DataError
from gpuboost.kernels import exact_sum
from gpuboost.objectives.custom import CustomFunction
from gpuboost.objectives.weighting import times_weight
from gpuboost.runtime.arrays import Array, is_on_gpu, to_host

# Warning filters belong to the process, and ranks that share one must restore them in turn.
_PROBE_LOCK = threading.Lock()


class _FunctionCaller:
    """Calls a custom function with the device's arrays, or with host copies once it has failed on a GPU's."""

    def __init__(self, function: CustomFunction) -> None:
        self._function, self._tries_gpu = function, True

    def __call__(self, labels: Array, scores: Array, weights: Array | None) -> Any:
        if self._tries_gpu and is_on_gpu(scores):
            with suppress(Exception):  # An error that the GPU did not cause will recur on the host.
                return self._function(labels, scores, weights)
            self._tries_gpu = False
        return self._function(to_host(labels), to_host(scores), None if weights is None else to_host(weights))


class CustomGradients:
    """A `GradientComputer` that calls a custom objective on each page, and validates its result."""

    is_capturable = False

    def __init__(self, context: DatasetContext, function: CustomFunction) -> None:
        self._context, self._function, self._call = context, function, _FunctionCaller(function)

    def compute(self, pairs: list[Array], round_key: Array) -> None:
        for cached, page_pairs in zip(self._context.cache.pages, pairs, strict=True):
            page, result = cached.page, self._call(cached.page.labels, cached.margins, cached.page.weight)
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise self._error(f"must return (grad, hess); got a {type(result).__name__}.")
            for half, name in enumerate(("grad", "hess")):
                page_pairs[:, :, half] = self._by_output(result[half], name, cached.margins.shape)
            if page.weight is not None:
                self._context.backend.xp.copyto(page_pairs, 0, where=~page.has_weight[:, None])
            self._require_valid(page_pairs, page)
            if page.weight is not None and not self._function.takes_weights:
                for column in (column for pair in page_pairs for column in pair.T):
                    self._context.backend.apply(np.multiply, (column, page.weight), (column,))

    def _by_output(self, returned: Any, name: str, shape: tuple[int, int]) -> Array:
        values, (outputs, rows) = _as_float32(self._context.backend.xp, returned), shape
        if values.ndim == 0 and name == "hess":
            return values
        if values.shape not in ((rows, outputs), (rows * outputs,)):
            expected = (rows, outputs) if outputs > 1 else (rows,)
            raise self._error(
                f"returned a {name} of shape {values.shape}. It must have the margin's, {expected}."
            )
        return values.reshape(rows, outputs).T

    def _require_valid(self, pairs: Array, page: Page) -> None:
        is_finite, is_negative = self._context.backend.xp.isfinite(pairs), pairs[:, :, 1] < 0
        if not is_finite.all():
            row = _first_row(~is_finite.all(axis=(0, 2)), page)
            raise self._error(f"returned NaN, or a number beyond float32, for row {row:,}.")
        if is_negative.any():
            row = _first_row(is_negative.any(axis=0), page)
            raise self._error(f"returned a negative hess for row {row:,}. Bound it: np.maximum(hess, 1e-6).")

    def _error(self, complaint: str) -> DataError:
        return DataError(f"The objective {self._function.name} {complaint}")


class CustomMetricEvaluator:
    """A `MetricEvaluator` for a custom metric.

    A function that returns each row's loss runs where the rows are. Any other is given all rows, on rank 0.
    """

    is_capturable = False

    def __init__(self, context: DatasetContext, function: CustomFunction) -> None:
        self._context, self._function, self._call = context, function, _FunctionCaller(function)
        self._weight = total_weight(context.cache.data, context.backend, context.comm)
        self._kept: list[float] = []
        self._value = 0.0
        self._all_rows = None if self._returns_row_losses() else _GatheredRows(context)
        if self._all_rows and has_weights(context) and not function.takes_weights:
            raise self._error("must take sample_weight, since the evaluation set has weights.")

    def measure(self) -> None:
        self._value = self._call_on_all_rows(self._all_rows) if self._all_rows else self._mean_loss()

    def keep(self) -> None:
        self._kept.append(self._value)

    def collect(self, rounds: int) -> list[float]:
        values, self._kept = self._kept, []
        return values

    def _returns_row_losses(self) -> bool:
        answers = []
        for cached in self._context.cache.pages[:1]:
            scores = self._scores(cached)
            try:
                with _PROBE_LOCK, warnings.catch_warnings(action="ignore"):
                    result = self._call(cached.page.labels, scores, None)
                answers.append(np.ndim(result) > 0 and len(result) == cached.page.rows)
            except DataError:
                raise
            except Exception:  # One rank's rows may not do for it: they could be of one class.
                continue
        of_all = [answer for of_rank in self._context.comm.allgather(answers) for answer in of_rank]
        return bool(of_all) and all(of_all)

    def _scores(self, cached: CachedPage) -> Array:
        """Return what XGBoost would pass: margins under a custom objective, and else predictions."""
        backend, task = self._context.backend, self._context.task
        if task.custom_objective:
            return cached.margins
        if task.objective.predicts_class:
            return cached.margins.argmax(axis=0).astype(np.float32)[None]
        values = backend.xp.empty_like(cached.margins)
        task.objective.link.predict(backend.apply, cached.margins, cached.scratch, values)
        return values

    def _mean_loss(self) -> float:
        backend, columns = self._context.backend, 0
        limbs = backend.zeros((1, 1, exact_sum.LIMBS), np.int64)
        for cached in self._context.cache.pages:
            page = cached.page
            losses = _as_float32(backend.xp, self._call(page.labels, self._scores(cached), None))
            if losses.shape[:1] != (page.rows,) or not losses.size:
                raise self._error(f"returned losses of shape {losses.shape} for {page.rows:,} rows.")
            if (
                is_nan := backend.xp.isnan(losses).reshape(page.rows, -1).any(axis=1) & page.has_weight
            ).any():
                raise self._error(f"returned NaN for row {_first_row(is_nan, page):,}.")
            columns, weighted = losses.size // page.rows, backend.xp.empty(page.rows, np.float32)
            for column in losses.reshape(page.rows, columns).T:
                backend.apply(times_weight, (column, page.weight_or_one), (weighted,))
                backend.add_exactly(weighted.reshape(1, -1, 1), limbs)
        sums, counts = zip(
            *self._context.comm.allgather((backend.download(limbs)[0, 0], columns)), strict=True
        )
        return exact_sum.to_float(np.sum(sums, axis=0)) / (self._weight * max(counts))

    def _call_on_all_rows(self, rows: "_GatheredRows") -> float:
        """Only one rank calls the function, so that all get the same value whatever it does."""
        comm, value = self._context.comm, None
        scores = rows.gather([self._scores(cached) for cached in self._context.cache.pages])
        if comm.rank == 0:
            result = self._function(rows.labels, scores, rows.weights)
            if isinstance(result, tuple) or np.ndim(result) or to_host(result).dtype.kind not in "biuf":
                got = f"shape {result.shape}" if hasattr(result, "shape") else f"a {type(result).__name__}"
                raise self._error(f"must return one number, or a loss for each row; got {got}.")
            value = float(result)
        return comm.broadcast(value)

    def _error(self, complaint: str) -> DataError:
        return DataError(f"eval_metric {self._function.name} {complaint}")


class _GatheredRows:
    """Gathers an evaluation set's rows that have any weight, in their order, on the host of rank 0."""

    def __init__(self, context: DatasetContext) -> None:
        self._comm, pages = context.comm, context.cache.data.pages
        self._order = np.argsort(self._concatenate([_positions(page) for page in pages]))
        self.weights = None
        if has_weights(context):
            weights = self.gather([page.weight for page in pages])
            self._order, self.weights = self._order[weights > 0], weights[weights > 0]
        self.labels = self.gather([page.labels for page in pages])

    def gather(self, by_page: list[Array]) -> np.ndarray:
        return self._concatenate(by_page)[..., self._order]

    def _concatenate(self, by_page: list[Array]) -> np.ndarray:
        sent = [[to_host(one) for one in by_page], *[[]] * (self._comm.size - 1)]
        parts = [one for of_rank in self._comm.exchange(sent) for one in of_rank]
        return np.concatenate(parts, axis=-1) if parts else np.empty(0)


def _as_float32(xp: Any, values: Any) -> Array:
    with np.errstate(over="ignore"):  # Callers find what overflowed.
        return xp.asarray(values if is_on_gpu(values) else np.asarray(values, np.float32), np.float32)


def _positions(page: Page) -> np.ndarray:
    """Return the positions of the page's rows among those of all ranks."""
    starts, firsts = page.runs.T
    return np.arange(page.rows) + np.repeat(firsts - starts, np.diff(starts, append=page.rows))


def _first_row(is_wrong: Array, page: Page) -> int:
    return int(_positions(page)[int(is_wrong.argmax())])
