"""The gradient boosting ranker, with the interface of `XGBRanker`."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import dask
import narwhals as nw
import numpy as np

from gpuboost.data import Dataset
from gpuboost.data.adapters.frames import column_names, is_frame
from gpuboost.data.diagnostics import warn
from gpuboost.engine.early_stopping import monitored_metric
from gpuboost.errors import DataError
from gpuboost.estimators.boosting import BaseBoosting, EvalSet, ForEvalSet, resolve_aliases
from gpuboost.estimators.inputs import aligned_with, as_numpy
from gpuboost.model.io.files import model_data_of
from gpuboost.objectives.metrics import higher_is_better
from gpuboost.training.train import train

_QID = "qid"
_FOR_METRICS = (
    "eval_metric",
    "metric",
    "ndcg_exp_gain",
    "lambdarank_pair_method",
    "lambdarank_num_pair_per_sample",
)
# scikit-learn fits any estimator on a few rows and nothing else. More rows are hardly meant as one query.
_MAX_ROWS_WITHOUT_QID = 500


@dataclass(kw_only=True, eq=False, repr=False)
class BoostingRanker(BaseBoosting):
    """Gradient-boosted trees for learning to rank. The rows of a query must be adjacent.

    It takes the parameters of `XGBRanker`, and has the other parameters and the attributes that
    `BoostingRegressor` lists. The default `objective` is "rank:ndcg".
    """

    _default_objective = "rank:ndcg"

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        qid: Any = None,
        group: Any = None,
        group_weight: Any = None,
        base_margin: Any = None,
        eval_set: EvalSet = None,
        eval_qid: ForEvalSet = None,
        eval_group: ForEvalSet = None,
        eval_group_weight: ForEvalSet = None,
        base_margin_eval_set: ForEvalSet = None,
        init_model: Any = None,
        xgb_model: Any = None,
        feature_weights: Any = None,
        verbose: bool | int | None = True,
        **xgboost_names: Any,
    ) -> Self:
        """Train the boosted trees.

        The queries come from `qid`, from a column of `X` named `qid`, or from `group`. Without any of these,
        up to 500 rows count as one query, and more are refused.

        Parameters
        ----------
        X : frame, 2-D array, sparse matrix or Dask collection
            The training rows. A frame may hold strings, categories and dates. Dask input stays on the
            cluster.
        y : array or series
            Each row's relevance.
        qid : array or series, optional
            Each row's query.
        group : array, optional
            The number of rows in each query. It cannot be used with Dask input.
        group_weight : array or series, optional
            The queries' weights: the same on all rows of a query, or for rows in memory one for each query. A
            weight does not repeat a row, so it is no `sample_weight` in scikit-learn's sense.
        base_margin : array or series, optional
            The margins that boosting starts from.
        eval_set : list of (X, y), optional
            Data to evaluate after each round. Early stopping watches the last pair, unless
            `validation_fraction` is set.
        eval_qid, eval_group, eval_group_weight, base_margin_eval_set : list, optional
            The queries, weights and base margins of `eval_set`, with an item for each pair.
        init_model, xgb_model : optional
            A model to add the rounds to: a `Model`, a path, or XGBoost's booster or estimator. They are two
            names for one argument.
        feature_weights : array or dict, optional
            In place of the constructor's. A column `qid` has none.
        verbose : bool, default True
            Whether to show progress, when there is a client or rows to evaluate.
        **xgboost_names
            XGBoost's `sample_weight` and `sample_weight_eval_set`, which stand for `group_weight` and
            `eval_group_weight`.

        Returns
        -------
        self
            The fitted estimator.
        """
        queries, of_evals = (
            resolve_aliases(qid=qid, group=group),
            resolve_aliases(eval_qid=eval_qid, eval_group=eval_group),
        )
        if eval_set and queries is not None and of_evals is None:
            raise DataError("eval_set needs its queries too. Pass `eval_qid=` or `eval_group=`.")
        if dask.is_dask_collection(X) and group is not None:
            raise DataError(
                "With Dask input, give each row's query as `qid=`, in place of the sizes in `group=`."
            )
        roles = {
            "group": (queries, of_evals),
            "weight": _weights(group_weight, eval_group_weight, **xgboost_names),
            "base_margin": (base_margin, base_margin_eval_set),
        }
        init_model = resolve_aliases(init_model=init_model, xgb_model=xgb_model)
        return self._fit((X, y), eval_set, roles, init_model, feature_weights, verbose)

    def score(self, X: Any, y: Any, qid: Any = None, *, base_margin: Any = None) -> float:
        """Return the last `eval_metric`, or else the objective's default metric, over the queries.

        Parameters
        ----------
        X : frame, 2-D array, sparse matrix or Dask collection
            The rows.
        y : array or series
            Each row's relevance.
        qid : array or series, optional
            Each row's query, unless `X` has a column of that name.
        base_margin : array, float, str or list of str, optional
            As in `predict`.

        Returns
        -------
        float
            The metric, negated if lower values of it are better.
        """
        margins = self.predict(X, output_margin=True, base_margin=base_margin)
        margins, label, queries = map(as_numpy, (margins, y, _queries(X, qid)))
        # One round that adds nothing to these margins has the engine take its own metric.
        data = Dataset(np.zeros((len(label), 1)), label=label, group=queries, base_margin=margins)
        ensemble = model_data_of(self.model_).ensemble
        params = {name: value for name, value in self._params().items() if name in _FOR_METRICS}
        params |= {"objective": ensemble.objective_name, "eta": 0, "device": "cpu"}
        history = train(
            None, data, params=params, num_boost_round=1, evals={"X": data}, progress=False
        ).history
        metric, (value,) = monitored_metric(history)
        return value if (higher_is_better(metric) if self.maximize is None else self.maximize) else -value

    def _dataset(self, X: Any, y: Any, *, reset: bool, **roles: Any) -> Dataset:
        data = super()._dataset(X, y, reset=reset, **roles)
        return replace(data, group=aligned_with(data.source, _queries(X, data.group)))

    def _features(self, X: Any) -> Any:
        if _has_qid(X):
            X = X.drop(columns=_QID) if hasattr(X, "iloc") else nw.from_native(X).drop(_QID).to_native()
        return super()._features(X)


def _weights(
    of_train: Any,
    of_evals: ForEvalSet,
    /,
    sample_weight: Any = None,
    sample_weight_eval_set: ForEvalSet = None,
    **unknown: Any,
) -> tuple[Any, ForEvalSet]:
    if unknown:
        raise TypeError(f"BoostingRanker.fit() got an unexpected keyword argument {next(iter(unknown))!r}")
    return (
        resolve_aliases(group_weight=of_train, sample_weight=sample_weight),
        resolve_aliases(eval_group_weight=of_evals, sample_weight_eval_set=sample_weight_eval_set),
    )


def _has_qid(X: Any) -> bool:
    frame = getattr(X, "_meta", X)
    return is_frame(frame) and _QID in column_names(frame)


def _queries(X: Any, given: Any) -> Any:
    if _has_qid(X):
        return resolve_aliases(**{"qid": given, "a column named 'qid'": X[_QID]})
    if given is not None:
        return given
    rows = (
        math.inf if dask.is_dask_collection(X) else X.shape[0] if hasattr(X, "shape") else len(np.asarray(X))
    )
    if rows > _MAX_ROWS_WITHOUT_QID:
        raise DataError("Say which query each row belongs to, with `qid=` or a column named 'qid'.")
    warn("Without `qid=` or a column named 'qid', all rows count as one query.")
    return np.zeros(int(rows), np.int8)
