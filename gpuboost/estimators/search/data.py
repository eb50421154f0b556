"""The data of a search: the datasets for the workers, and the columns that splitters and scorers need."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import dask
import numpy as np
from sklearn.base import clone
from sklearn.utils import _safe_indexing, check_consistent_length

from gpuboost.errors import DataError
from gpuboost.estimators.base import ModelEstimator
from gpuboost.estimators.boosting import evaluation_sets, resolve_aliases
from gpuboost.estimators.inputs import as_numpy, computed, is_dask_or_gpu
from gpuboost.model import Model
from gpuboost.training.inputs import Datasets, resolve_datasets

# For each field of `Dataset`: the arguments of `fit` that give it, and those that do for `eval_set`.
_ROLES = {
    "weight": (("sample_weight", "group_weight"), ("sample_weight_eval_set", "eval_group_weight")),
    "base_margin": (("base_margin",), ("base_margin_eval_set",)),
    "group": (("qid", "group"), ("eval_qid", "eval_group")),
}
_FROM_COLUMNS = ("n_features_in_", "feature_names_in_")


@dataclass(frozen=True)
class SearchRows:
    """The rows that a search divides into folds."""

    X: Any
    y: np.ndarray
    truth: Any  # `y` for scorers and splitters, which may read a pandas index.
    queries: np.ndarray | None  # Each row's, numbered from 0.

    def truth_of(self, rows: np.ndarray) -> Any:
        return getattr(self.truth, "iloc", self.truth)[rows]

    def features_of(self, rows: np.ndarray) -> Any:
        if is_dask_or_gpu(self.X):
            return getattr(self.X, "iloc", self.X)[rows]
        return _safe_indexing(self.X.tocsr() if hasattr(self.X, "tocsr") else self.X, rows)


@dataclass(frozen=True)
class SearchData(SearchRows):
    """The arguments of an estimator's `fit`, checked and ready for use."""

    datasets: Datasets
    sample_weight: np.ndarray | None  # For scorers.
    reader: ModelEstimator  # It has seen the columns.

    def fitted(self, estimator: ModelEstimator, model: Model) -> ModelEstimator:
        """Return a copy of `estimator` as `fit` would have left it, had it trained `model`."""
        made = copy.copy(estimator)
        made.__dict__.update(
            {name: value for name, value in vars(self.reader).items() if name in _FROM_COLUMNS}
        )
        made._set_model(model, self.datasets.all[0].label)
        return made


def read_search_data(
    estimator: ModelEstimator,
    X: Any,
    y: Any,
    given: Mapping[str, Any],
    needs_features: bool,
    watches_eval_set: bool,
) -> SearchData:
    """Read a search's data. Dask collections are computed now, as later the search may hold all workers."""
    reader, roles = clone(estimator), _roles(estimator, given)
    data = reader._dataset(X, y, reset=True, **{name: own for name, (own, _) in roles.items()})
    evals, pairs = {}, evaluation_sets(given.get("eval_set"), roles)
    if pairs and roles["group"][0] is not None and roles["group"][1] is None:
        raise DataError("eval_set needs its queries too. Pass `eval_qid=` or `eval_group=`.")
    for number, (pair, its) in enumerate(pairs):
        has_same_rows = pair[0] is X and pair[1] is y
        is_same = has_same_rows and all(its[name] is own for name, (own, _) in roles.items())
        if has_same_rows and not is_same and watches_eval_set and number == len(pairs) - 1:
            raise DataError(
                "Early stopping would watch held-out rows: the last pair of eval_set is X and y, with other "
                "weights, margins or queries. Give it those of the training data, or end with other rows."
            )
        evals[f"validation_{number}"] = data if is_same else reader._dataset(*pair, reset=False, **its)
    labels = as_numpy(data.label)
    reader._require_several_classes(labels)
    queries = None if data.group is None else _numbered(as_numpy(data.group), len(labels))
    weights = as_numpy(data.weight) if queries is None else None
    features = X.compute() if needs_features and dask.is_dask_collection(X) else X
    return SearchData(
        datasets=resolve_datasets(data, None, evals),
        X=features,
        y=labels,
        truth=_truth(y, labels),
        sample_weight=weights,
        queries=queries,
        reader=reader,
    )


def read_rows(X: Any, y: Any) -> SearchRows:
    """Read the rows for a pipeline, whose transformers run in this process."""
    if y is None:
        raise DataError("This search requires y to be passed, but the target y is None.")
    X, y = computed(X), computed(y)
    check_consistent_length(X, y)
    labels = as_numpy(y)
    return SearchRows(X=X, y=labels, truth=_truth(y, labels), queries=None)


def _truth(y: Any, labels: np.ndarray) -> Any:
    return y if hasattr(y, "iloc") and not is_dask_or_gpu(y) else labels


def _roles(estimator: ModelEstimator, given: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    taken = set(inspect.signature(estimator.fit).parameters)
    if "group_weight" in taken:  # A ranker takes XGBoost's names too.
        taken |= {"sample_weight", "sample_weight_eval_set"}
    usable = {"eval_set", "verbose", *(name for pair in _ROLES.values() for names in pair for name in names)}
    for name, value in given.items():
        if name not in taken:
            raise TypeError(f"{type(estimator).__name__}.fit() got an unexpected keyword argument {name!r}")
        if name not in usable and value is not None:
            raise DataError(f"This search cannot pass on `{name}=`. Use scikit-learn's own search for that.")
    return {
        role: (
            resolve_aliases(**{n: given.get(n) for n in own}),
            resolve_aliases(**{n: given.get(n) for n in of_evals}),
        )
        for role, (own, of_evals) in _ROLES.items()
    }


def _numbered(group: np.ndarray, rows: int) -> np.ndarray:
    """Number each row's query group. Fewer values than rows are the groups' sizes."""
    if len(group) < rows:
        return np.repeat(np.arange(len(group)), group.astype(np.int64))
    return np.cumulative_sum(group[1:] != group[:-1], include_initial=True)
