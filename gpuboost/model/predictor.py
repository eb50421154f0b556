"""One request for predictions, applied to one frame or array at a time."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuboost.checks import one_of
from gpuboost.data.labels import Classes
from gpuboost.data.schema import Schema
from gpuboost.data.sparse import is_sparse
from gpuboost.errors import DataError
from gpuboost.losses.objectives import Task
from gpuboost.model.contents import Contents
from gpuboost.model.inputs import margin_columns, moved_to, read_base_margin, read_features
from gpuboost.runtime.arrays import Array, is_on_gpu, namespace_of, to_host
from gpuboost.runtime.threads import Threads

OUTPUTS = ("value", "class", "margin", "leaf", "contributions")
_DENSE_CELLS = 1 << 25  # Of a sparse matrix at once: the whole might not fit in memory.


@dataclass(frozen=True, eq=False)
class Predictor:
    contents: Contents
    output: str
    rounds: range
    device: str | None = None  # None for wherever the rows are.

    def __post_init__(self) -> None:
        one_of(*OUTPUTS)("output", self.output)
        if self.device is not None:
            one_of("cpu", "cuda")("device", self.device)
        if self.output == "class" and self.contents.classes is None:
            name = self.contents.ensemble.objective_name
            raise DataError(f'output="class" needs a classifier, and this model is {name}.')

    @property
    def schema(self) -> Schema:
        return self.contents.schema

    @property
    def row_shape(self) -> tuple[int, ...]:
        """Of one row's result."""
        ensemble = self.contents.ensemble
        if self.output == "leaf":
            return (len(ensemble.trees_of(self.rounds)),)
        outputs = (ensemble.outputs,) if ensemble.outputs > 1 and not self._picks_one_class else ()
        return (*outputs, len(self.schema.features) + 1) if self.output == "contributions" else outputs

    @property
    def dtype(self) -> np.dtype:
        if self.output == "class":
            return self._labels.dtype
        return np.dtype(np.int32 if self.output == "leaf" else np.float32)

    @property
    def columns(self) -> Classes | None:
        """A label for each number in a row's result; `None` if there is just the one."""
        ensemble, outputs = self.contents.ensemble, self.contents.output_labels
        if self.output == "leaf":
            return tuple(ensemble.trees_of(self.rounds))
        if self.output != "contributions":
            return outputs if self.row_shape else None
        bias = "bias"
        while bias in self.schema.names:
            bias += "_"
        names = (*self.schema.names, bias)
        return names if len(outputs) == 1 else tuple(f"{each}:{name}" for each in outputs for name in names)

    def __call__(self, source: Any, threads: int, base_margin: Any = None) -> Array:
        """The result is on the device that the rows came from."""
        if is_sparse(source) and source.ndim == 2:
            return self._in_slabs(source.tocsr(), threads, base_margin)
        values = read_features(source, self.contents, margin_columns(base_margin))
        start = read_base_margin(base_margin, source, len(values), self.contents.ensemble.outputs)
        return self._on_device(values, threads, start)

    def _in_slabs(self, matrix: Any, threads: int, base_margin: Any) -> Array:
        rows, width = matrix.shape
        start = read_base_margin(base_margin, matrix, rows, self.contents.ensemble.outputs)
        step, parts = _DENSE_CELLS // max(width, 1) + 1, []
        for begin in range(0, max(rows, 1), step):
            own_start = None if start is None else start[:, begin : begin + step]
            parts.append(self._on_device(self.schema.read(matrix[begin : begin + step]), threads, own_start))
        return namespace_of(parts[0]).concatenate(parts)

    def _on_device(self, values: Array, threads: int, start: Array | None) -> Array:
        moved = moved_to(self.device, values)
        if start is not None and not is_on_gpu(moved):
            start = to_host(start)
        results = self.from_encoded(moved, threads, start)
        if not is_on_gpu(values):
            return to_host(results)
        return results if results.dtype == object else namespace_of(values).asarray(results)

    def from_encoded(self, values: Array, threads: int, base_margin: Array | None = None) -> Array:
        ensemble, pool = self.contents.ensemble, Threads(threads)
        if self.output == "leaf":
            return ensemble.leaves(values, self.rounds, pool)
        if self.output == "contributions":
            from gpuboost.model.shap import contributions

            results = contributions(ensemble, values, self.rounds, pool, base_margin)
        else:
            results = self._from_margins(ensemble.margins(values, self.rounds, pool, base_margin), pool).T
        return namespace_of(results).ascontiguousarray(results).reshape(len(values), *self.row_shape)

    def _from_margins(self, margins: Array, threads: Threads) -> Array:
        if self.output == "class":
            numbers = margins.argmax(axis=0) if self._picks_one_class else (margins > 0).astype(np.int64)
            if self.dtype == object:  # A GPU cannot hold text.
                return self._labels[to_host(numbers)]
            return namespace_of(margins).asarray(self._labels)[numbers]
        if self._picks_one_class:
            return margins.argmax(axis=0).astype(np.float32)
        return margins if self.output == "margin" else self.contents.ensemble.predictions(margins, threads)

    @property
    def _picks_one_class(self) -> bool:
        objective = self.contents.ensemble.objective
        wants_class = self.output == "class" or (self.output == "value" and objective.predicts_class)
        return wants_class and objective.task == Task.MULTICLASS

    @property
    def _labels(self) -> np.ndarray:
        return class_array(self.contents.classes or ())


def class_array(classes: Classes) -> np.ndarray:
    return np.array(classes, dtype=object if isinstance(classes[0], str) else None)
