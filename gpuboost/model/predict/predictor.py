"""The predictor, which takes one frame or array from the caller's input to the requested output."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from itertools import product
from typing import Any

import numpy as np

from gpuboost.data import diagnostics
from gpuboost.data.adapters.frames import row_count
from gpuboost.data.adapters.sparse import CsrMatrix
from gpuboost.data.categories import UnseenCategories
from gpuboost.data.ingest.labels import Classes
from gpuboost.data.schema import Schema
from gpuboost.errors import DataError, GPUBoostError
from gpuboost.model.ensemble import Ensemble
from gpuboost.model.model_data import ModelData
from gpuboost.model.predict import batches
from gpuboost.model.predict.batches import Encoded, library_of, moved_to, shape_of, slice_batch
from gpuboost.model.predict.inputs import (
    input_batches,
    is_gpu_input,
    margin_columns,
    read_base_margin,
    read_features,
    sliceable,
)
from gpuboost.runtime.arrays import Array, namespace_of, to_host
from gpuboost.runtime.cpu.threads import Threads
from gpuboost.runtime.cuda.launch import why_no_gpu
from gpuboost.validation import boolean, one_of

OUTPUTS = ("value", "class", "margin", "leaf", "contributions", "interactions")
_FEATURE_AXES = {"contributions": 1, "interactions": 2}  # Each has the features, and then the bias.


@dataclass(frozen=True, eq=False)
class Predictor:
    """A model together with the options of one `predict` call. Dask tasks share one for all partitions."""

    model_data: ModelData
    output: str
    rounds: range
    device: str | None = None  # None for wherever the rows are.
    strict_shape: bool = False  # Whether axes of length 1 stay.

    def __post_init__(self) -> None:
        boolean("strict_shape", self.strict_shape)
        one_of(*OUTPUTS)("output", self.output)
        if self.device is not None:
            one_of("cpu", "cuda")("device", self.device)
        if self.output == "class" and self.model_data.classes is None:
            name = self.model_data.ensemble.objective_name
            raise DataError(f'output="class" needs a classifier, and this model is {name}.')

    @property
    def schema(self) -> Schema:
        return self.model_data.schema

    @property
    def row_shape(self) -> tuple[int, ...]:
        """The shape of one row's result."""
        ensemble = self.model_data.ensemble
        if self.output == "leaf":
            by_round = (len(self.rounds), ensemble.tree_groups, ensemble.parallel_trees)
            return by_round if self.strict_shape else (math.prod(by_round),)
        count = 1 if self._picks_one_class else ensemble.outputs
        outputs = (count,) if count > 1 or self.strict_shape else ()
        return (*outputs, *[len(self.schema.features) + 1] * self._feature_axes)

    @property
    def dtype(self) -> np.dtype:
        if self.output == "class":
            return self._labels.dtype
        return np.dtype(np.int32 if self.output == "leaf" else np.float32)

    @property
    def row_bytes(self) -> int:
        """The size of one row's result."""
        return math.prod(self.row_shape) * self.dtype.itemsize

    @property
    def columns(self) -> Classes | None:
        """A label for each number in a row's result; `None` if there is just the one."""
        ensemble, outputs = self.model_data.ensemble, self.model_data.output_labels
        if self.output == "leaf":
            return tuple(ensemble.trees_of(self.rounds))
        if not self._feature_axes:
            return None if not self.row_shape else (0,) if self._picks_one_class else outputs
        bias = "bias"
        while bias in self.schema.names:
            bias += "_"
        axes = [outputs] if len(outputs) > 1 else []
        axes += [(*self.schema.names, bias)] * self._feature_axes
        return tuple(":".join(map(str, labels)) for labels in product(*axes))

    def base_margin_for(self, given: Any) -> Any:
        """Return the base margin that was `given`, or else the columns that training took it from."""
        names = self.schema.base_margin
        if given is not None or names is None or self.output == "leaf":
            return given
        if not names:
            raise DataError(
                "This model was trained with a base margin, so its predictions need one too. Pass "
                "`base_margin=` with a value for each row, or 0 for the trees' part alone."
            )
        return list(names)

    def __call__(
        self,
        source: Any,
        threads: int,
        base_margin: Any = None,
        warn: Callable[[str], None] = diagnostics.warn,
    ) -> Array:
        """Predict for rows in memory. The result is on the device that the rows came from."""
        unseen = UnseenCategories()
        results = self.predict(source, threads, base_margin, unseen)
        for message in unseen.warnings():
            warn(message)
        return results

    def predict(self, source: Any, threads: int, base_margin: Any, unseen: UnseenCategories) -> Array:
        """Do the same, but add the categories that training did not see to `unseen`."""
        if self.device == "cuda" and (reason := why_no_gpu()):
            raise GPUBoostError(f"Cannot predict on a GPU here: {reason}.")
        non_features = margin_columns(base_margin)
        source = sliceable(source, self.schema, non_features)
        rows = row_count(source)
        start = read_base_margin(base_margin, source, rows, self.model_data.ensemble.outputs)
        max_bytes = (
            batches.gpu_batch_bytes()
            if self.device == "cuda" or is_gpu_input(source)
            else batches.HOST_BATCH_BYTES
        )

        def parts() -> Iterator[Array]:
            for first, batch in input_batches(source, len(self.schema.features), max_bytes):
                batch_start = None if start is None else start[:, first:]
                yield from self._parts(
                    read_features(batch, self.model_data, non_features, unseen),
                    threads,
                    batch_start,
                    max_bytes,
                )

        return batches.concatenate_batches(parts(), rows)

    def _parts(self, values: Encoded, threads: int, start: Array | None, max_bytes: int) -> Iterator[Array]:
        """Predict for one batch in smaller ones, since a row's work may take far more memory than the row."""
        input_xp, is_sparse = library_of(values), isinstance(values, CsrMatrix)
        xp = input_xp if self.device is None else import_module("cupy" if self.device == "cuda" else "numpy")
        row_bytes = self._working_bytes
        if is_sparse:
            row_bytes += 16
        elif xp is np or xp is not input_xp:  # The features are copied.
            row_bytes += 4 * len(self.schema.features)
        for begin, end in batches.batch_bounds(shape_of(values)[0], max_bytes, row_bytes):
            batch_start = None if start is None else moved_to(xp, start[:, begin:end])
            results = self.from_encoded(moved_to(xp, slice_batch(values, begin, end)), threads, batch_start)
            yield results if results.dtype == object else moved_to(input_xp, results)

    @property
    def _working_bytes(self) -> int:
        """Roughly the memory that predicting takes for each row."""
        ensemble = self._ensemble
        if self.output == "leaf":
            work = self.row_bytes
        elif self.output == "contributions":
            work = self.row_bytes + (12 + 4 * ensemble.outputs) * len(ensemble.narrowed[0])
        elif self.output == "interactions":
            work = 2 * self.row_bytes + 4 * ensemble.outputs * (len(ensemble.narrowed[0]) + 4) ** 2
        else:
            work = 12 * ensemble.outputs + 4 * ensemble.objective.link.scratch_rows + 16
        return work + ensemble.derived.row_bytes

    @property
    def _ensemble(self) -> Ensemble:
        """Contributions depend on which splits share a feature, so they take the form that XGBoost sees."""
        return self.model_data.stored_form.ensemble if self._feature_axes else self.model_data.ensemble

    @property
    def _feature_axes(self) -> int:
        return _FEATURE_AXES.get(self.output, 0)

    def from_encoded(self, values: Encoded, threads: int, base_margin: Array | None = None) -> Array:
        """Predict for rows that are already encoded, on the device where they are."""
        ensemble, pool = self._ensemble, Threads(threads)
        if self.output == "leaf":
            results = ensemble.leaves(values, self.rounds, pool)
        elif self._feature_axes:
            from gpuboost.model.predict.interactions import interactions
            from gpuboost.model.predict.shap import contributions

            explain = contributions if self.output == "contributions" else interactions
            results = explain(ensemble, values, self.rounds, pool, base_margin)
        else:
            results = self._from_margins(ensemble.margins(values, self.rounds, pool, base_margin), pool).T
        return namespace_of(results).ascontiguousarray(results).reshape(shape_of(values)[0], *self.row_shape)

    def from_margins(self, margins: np.ndarray) -> np.ndarray:
        """Predict from known margins, float32 `[outputs, rows]`, which are overwritten."""
        return np.ascontiguousarray(self._from_margins(margins, Threads(1)).T).reshape(-1, *self.row_shape)

    def _from_margins(self, margins: Array, threads: Threads) -> Array:
        if self.output == "class":
            threshold = 0.5 if self.model_data.sums_probabilities else 0
            numbers = (
                margins.argmax(axis=0) if self._picks_one_class else (margins > threshold).astype(np.int64)
            )
            if self.dtype == object:  # A GPU cannot hold text.
                return self._labels[to_host(numbers)]
            return namespace_of(margins).asarray(self._labels)[numbers]
        if self._picks_one_class:
            return margins.argmax(axis=0).astype(np.float32)
        return margins if self.output == "margin" else self.model_data.ensemble.predictions(margins, threads)

    @property
    def _picks_one_class(self) -> bool:
        objective = self.model_data.ensemble.objective
        wants_class = self.output == "class" or (self.output == "value" and objective.predicts_class)
        return wants_class and self.model_data.has_output_by_class

    @property
    def _labels(self) -> np.ndarray:
        return class_array(self.model_data.classes or ())


def class_array(classes: Classes) -> np.ndarray:
    """Return class labels as an array, with strings as objects."""
    return np.array(classes, dtype=object if isinstance(classes[0], str) else None)
