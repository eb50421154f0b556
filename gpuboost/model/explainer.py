"""The explainer for the shap library. This module is imported only when one is asked for."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import shap

from gpuboost.data import Dataset
from gpuboost.data.adapters.columns import FeatureKind
from gpuboost.data.adapters.sparse import is_sparse
from gpuboost.data.schema import Feature
from gpuboost.errors import DataError
from gpuboost.model.predict.files import as_rows
from gpuboost.model.predict.inputs import margin_columns, sliceable
from gpuboost.model.predict.predictor import Predictor
from gpuboost.runtime.arrays import to_host
from gpuboost.runtime.cpu.threads import available_cores


class Explainer(shap.TreeExplainer):
    """A `TreeExplainer` whose values come from gpuboost, since shap's own code takes no text or dates.

    As in shap, the outputs of a model that has several are on the last axis.
    """

    feature_perturbation, model_output, data = "tree_path_dependent", "raw", None

    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self.feature_names = predictor, predictor.schema.names
        unknown = np.full((1, len(self.feature_names)), np.nan, np.float32)
        self.expected_value = predictor.from_encoded(unknown, 1)[0].T[-1]

    def __call__(self, X: Any, interactions: bool = False, *, base_margin: Any = None) -> shap.Explanation:
        """Return the rows' SHAP values, or their interaction values, with the features' values for plots."""
        rows = self._rows(X, base_margin)
        values, base_values = self._explain(rows, interactions, base_margin)
        schema = self._predictor.schema
        # Plots colour and place a point by `data`, which must be numbers, and label it by `display_data`.
        data = rows.toarray() if is_sparse(rows) else to_host(schema.read(rows))
        has_labels = any(feature.kind != FeatureKind.NUMBER for feature in schema.features)
        labels = np.stack(list(map(_labels, schema.features, data.T)), axis=1) if has_labels else None
        return shap.Explanation(values, base_values, data, labels, feature_names=self.feature_names)

    def shap_values(self, X: Any, *, check_additivity: bool = True, base_margin: Any = None) -> np.ndarray:
        """Return `[rows, features, outputs]`. They are exact, so `check_additivity` changes nothing."""
        return self._explain(self._rows(X, base_margin), False, base_margin)[0]

    def shap_interaction_values(self, X: Any, *, base_margin: Any = None) -> np.ndarray:
        """Return `[rows, features, features, outputs]`."""
        return self._explain(self._rows(X, base_margin), True, base_margin)[0]

    def _rows(self, X: Any, base_margin: Any) -> Any:
        if isinstance(X := as_rows(X, self._predictor.schema), Dataset) or hasattr(X, "__dask_graph__"):
            raise DataError(
                'An explainer takes rows in memory. For others, use `predict(X, "contributions")`.'
            )
        return sliceable(
            X, self._predictor.schema, margin_columns(self._predictor.base_margin_for(base_margin))
        )

    def _explain(self, rows: Any, interactions: bool, base_margin: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the features' values and the bias."""
        predictor = replace(self._predictor, output="interactions" if interactions else "contributions")
        found = to_host(predictor(rows, available_cores(), predictor.base_margin_for(base_margin)))
        if predictor.model_data.ensemble.outputs > 1:
            found = np.moveaxis(found, 1, -1)
        return (found[:, :-1, :-1], found[:, -1, -1]) if interactions else (found[:, :-1], found[:, -1])


def _labels(feature: Feature, values: np.ndarray) -> np.ndarray:
    """Return an encoded column as a person would read it. A category that is unknown shows as missing."""
    if feature.kind == FeatureKind.CATEGORY:
        names = np.array([*map(str, feature.categories), "missing"], object)
        return names[np.nan_to_num(values, nan=-1).astype(np.int64)]
    if feature.kind == FeatureKind.DATE:
        times = pd.to_datetime(values.astype(np.float64).round() + feature.origin, unit="s")
        return np.array(times.astype(str).fillna("missing"), object)
    return values.astype(object)
