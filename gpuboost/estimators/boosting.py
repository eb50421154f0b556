"""The gradient boosting classifier and regressor, with the interface of XGBoost's estimators."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np

from gpuboost.data import Dataset
from gpuboost.data.roles import require_aligned
from gpuboost.engine.boosting.learner import BoostingLearner
from gpuboost.engine.boosting.lightgbm_names import objective_name
from gpuboost.engine.boosting.params import parse_params
from gpuboost.engine.early_stopping import monitored_metric
from gpuboost.errors import DataError
from gpuboost.estimators.base import ModelEstimator, ModelRegressor, restoring_on_failure
from gpuboost.estimators.classifier import MarginClassifier
from gpuboost.estimators.inputs import as_numpy, is_dask_or_gpu, plain_seed
from gpuboost.estimators.keywords import BoostingKeywords
from gpuboost.model import Model
from gpuboost.model.io.files import model_data_of, with_missing
from gpuboost.model.model_data import History
from gpuboost.objectives import OBJECTIVES
from gpuboost.objectives.objectives import Task
from gpuboost.training.callbacks import Callback
from gpuboost.training.inputs import require_label_not_a_feature
from gpuboost.training.train import check_validation_fraction, train
from gpuboost.validation import boolean, integer

EvalSet = Sequence[tuple[Any, Any]] | None
ForEvalSet = Sequence[Any] | None

_LIGHTGBM_IMPORTANCES = {"split": "weight"}
_LIGHTGBM_SUBSAMPLE_FOR_BIN = 200_000  # Its default.


@dataclass(kw_only=True, eq=False, repr=False)
class BaseBoosting(ModelEstimator, BoostingKeywords):
    """The base of the gradient boosting estimators."""

    n_estimators: int | None = 100
    validation_fraction: float | None = None
    early_stopping_rounds: int | None = None
    maximize: bool | None = None
    callbacks: Sequence[Callback] | None = None
    importance_type: str | None = None
    missing: float | None = np.nan
    enable_categorical: bool | None = None  # Accepted, but categories are always enabled.
    feature_types: Any = None
    subsample_for_bin: int | None = None  # Accepted with LightGBM's default, which `get_params` passes on.
    _default_objective: ClassVar[str | None] = None  # With None, the classes decide.

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        sample_weight: Any = None,
        base_margin: Any = None,
        eval_set: EvalSet = None,
        sample_weight_eval_set: ForEvalSet = None,
        base_margin_eval_set: ForEvalSet = None,
        init_model: Any = None,
        xgb_model: Any = None,
        feature_weights: Any = None,
        verbose: bool | int | None = True,
    ) -> Self:
        """Train the boosted trees.

        Parameters
        ----------
        X : frame, 2-D array, sparse matrix or Dask collection
            The training rows. A frame may hold strings, categories and dates. Dask input stays on the
            cluster.
        y : array, series or frame
            The labels. Several columns are several targets, or for the classifier several labels of 0 and 1.
        sample_weight : array or series, optional
            A weight for each row.
        base_margin : array, series or frame, optional
            The margins that boosting starts from, for each row and output.
        eval_set : list of (X, y), optional
            Data to evaluate after each round. Early stopping watches the last pair, unless
            `validation_fraction` is set.
        sample_weight_eval_set, base_margin_eval_set : list, optional
            The weights and base margins of `eval_set`, with an item or None for each pair.
        init_model, xgb_model : optional
            A model to add the rounds to: a `Model`, a path, or XGBoost's booster or estimator. They are two
            names for one argument.
        feature_weights : array or dict, optional
            In place of the constructor's.
        verbose : bool, default True
            Whether to show progress, when there is a client or rows to evaluate.

        Returns
        -------
        self
            The fitted estimator.
        """
        roles = {
            "weight": (sample_weight, sample_weight_eval_set),
            "base_margin": (base_margin, base_margin_eval_set),
        }
        init_model = resolve_aliases(init_model=init_model, xgb_model=xgb_model)
        return self._fit((X, y), eval_set, roles, init_model, feature_weights, verbose)

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each feature's importance by `importance_type`, or else by gain.

        The values add up to 1, unless no tree has a split.
        """
        model, kind = self._model, self.importance_type or "gain"
        return importance_shares(model, _LIGHTGBM_IMPORTANCES.get(kind, kind), model.feature_names)

    @property
    def best_iteration(self) -> int:
        """The best round, counted from 0. It exists only after early stopping."""
        if self._model.best_iteration is None:
            raise AttributeError("There is a best iteration only after early stopping.")
        return self._model.best_iteration

    @property
    def best_score(self) -> float:
        """The watched metric's value at `best_iteration`. It exists only after early stopping."""
        best = self.best_iteration
        if (imported := model_data_of(self.model_).best_score) is not None:
            return imported
        if not self._model.history:
            raise AttributeError("The model's file does not hold the score of its best iteration.")
        return monitored_metric(self._model.history)[1][best]

    def evals_result(self) -> History:
        """Return the evaluation results of each round.

        Returns
        -------
        dict
            `result[name][metric]` lists a value for each round. The pairs of `eval_set` are named
            `validation_0`, `validation_1` and so on, and the rows of `validation_fraction` `validation`.
        """
        return self._model.history

    evals_result_ = property(evals_result)

    @restoring_on_failure
    def _fit(
        self,
        pair: tuple[Any, Any],
        eval_set: EvalSet,
        roles: Mapping[str, tuple[Any, ForEvalSet]],
        init_model: Any,
        feature_weights: Any,
        verbose: bool | int | None,
    ) -> Self:
        """Train on `pair`. `roles` maps fields of `Dataset` to their values for it and for `eval_set`."""
        if self.early_stopping_rounds and not eval_set:
            require_validation_rows(self.validation_fraction)
        train_roles = {name: of_train for name, (of_train, _) in roles.items()}
        data, evals = self._dataset(*pair, reset=True, **train_roles), {}
        for index, (rows, eval_roles) in enumerate(evaluation_sets(eval_set, roles)):
            given = zip((*rows, *eval_roles.values()), (*pair, *train_roles.values()), strict=True)
            is_training_data = all(of_eval is of_train for of_eval, of_train in given)
            evals[f"validation_{index}"] = (
                data if is_training_data else self._dataset(*rows, reset=False, **eval_roles)
            )
        params = self._params()
        params["feature_weights"] = resolve_aliases(
            **{"the constructor's feature_weights": self.feature_weights, "fit's": feature_weights}
        )
        if init_model is None:
            self._require_several_classes(data.label)
            params["objective"] = self._default_objective if self.objective is None else params["objective"]
        placement = self._placement(data)
        is_evaluated = bool(evals or self.validation_fraction)
        is_quiet = not verbose or (isinstance(self.verbose, Integral) and self.verbose < 0)
        model = train(
            data=data,
            params=params,
            num_boost_round=100 if self.n_estimators is None else self.n_estimators,
            evals=evals,
            validation_fraction=self.validation_fraction,
            early_stopping_rounds=self.early_stopping_rounds or None,
            maximize=self.maximize,
            callbacks=self.callbacks,
            init_model=init_model,
            # A search would otherwise show a bar for each of its small fits.
            progress=None if not is_quiet and (is_evaluated or placement["client"] is not None) else False,
            **placement,
        )
        self._set_model(model, data.label)
        return self

    def _learner(self) -> BoostingLearner:
        if self.callbacks:
            raise DataError("This search cannot call callbacks. Leave them out, or use scikit-learn's own.")
        params, patience = self._params(), self.early_stopping_rounds or None
        params["objective"] = self._default_objective if self.objective is None else params["objective"]
        rounds = integer(0)("n_estimators", 100 if self.n_estimators is None else self.n_estimators)
        patience = patience and integer(1)("early_stopping_rounds", patience)
        maximize = None if self.maximize is None else boolean("maximize", self.maximize)
        return BoostingLearner(
            parse_params(params, rounds),
            rounds,
            early_stopping_rounds=patience,
            maximize=maximize,
            validation_fraction=check_validation_fraction(self.validation_fraction),
        )

    def _params(self) -> dict[str, Any]:
        if self.feature_types is not None:
            raise DataError("feature_types is not supported. Pass a frame, with text or categories as such.")
        if self.subsample_for_bin not in (None, _LIGHTGBM_SUBSAMPLE_FOR_BIN):
            raise DataError("subsample_for_bin cannot be changed: gpuboost chooses its sample. Leave it out.")
        params = {field.name: getattr(self, field.name) for field in fields(BoostingKeywords)}
        return params | {"random_state": plain_seed(self.random_state), "missing": self.missing}

    @property
    def _model(self) -> Model:
        """The fitted model, with the estimator's current `missing`.

        A model from a file or an old pickle may not know that value, and `set_params` may change it.
        """
        model = super()._model
        model_data = with_missing(model_data_of(model), self.missing)
        return model if model_data is model_data_of(model) else Model(model_data, model.report)


@dataclass(kw_only=True, eq=False, repr=False)
class BoostingRegressor(ModelRegressor, BaseBoosting):
    """Gradient-boosted trees for regression, with one target or several.

    It takes the parameters of `XGBRegressor`, all as keywords, and also `min_child_samples`,
    `category_statistics`, `category_smoothing`, `category_pairs` and those of `LGBMRegressor`. Those that are
    not listed here, such as `max_depth` and `learning_rate`, become the `params` of `train`, and None leaves
    their default. `feature_types` and `booster="gblinear"` are refused.

    Parameters
    ----------
    client : distributed.Client or Reservation, optional
        Where to train. Without it, data in memory is trained on in this process, and Dask input with the
        enclosing reservation or else the current client. Clones share it, and a pickle leaves it behind.
    n_gpus, n_workers, elastic : optional
        How many GPUs or workers to reserve, and whether that may change, as in `train`.
    request : dict, optional
        Further keywords of `reserve`, such as `{"team": "vision", "timeout": "5m"}`.
    n_estimators : int, default 100
        The number of boosting rounds.
    objective : str or callable, optional
        The loss to minimize; by default "reg:squarederror".
    validation_fraction : float, optional
        Hold out about this fraction of the rows that `fit` is given, as a last evaluation set.
    early_stopping_rounds, maximize, callbacks : optional
        As in `train`. Early stopping needs `validation_fraction` or an `eval_set`, and ends the model at its
        best round.
    importance_type : str, optional
        The kind of `Model.importance` behind `feature_importances_`; by default "gain". LightGBM's "split"
        is "weight".
    missing : float, default NaN
        A number that stands for a missing value. The model and its file remember it.
    memory_limit : int or str, optional
        The most memory that a rank may take on its device: bytes, or a string such as "8GB".

    Attributes
    ----------
    model_ : Model
        The trained model, for contributions and plots.
    n_features_in_ : int
        The number of features.
    feature_names_in_ : numpy.ndarray
        The features' names, if `X` was a frame whose column names are strings.
    """

    _default_objective = "reg:squarederror"

    def _dataset(self, X: Any, y: Any, *, reset: bool, **roles: Any) -> Dataset:
        data = super()._dataset(X, y, reset=reset, **roles)
        return for_regression(data, self.objective)


@dataclass(kw_only=True, eq=False, repr=False)
class BoostingClassifier(MarginClassifier, BaseBoosting):
    """Gradient-boosted trees for classification. Classes may be strings, booleans or integers.

    It takes the parameters of `XGBClassifier`, and those that `BoostingRegressor` lists. The default
    `objective` is "binary:logistic", or "multi:softprob" for more than two classes.

    Parameters
    ----------
    class_weight : dict or "balanced", optional
        A weight for each class, which multiplies `sample_weight`. "balanced" gives all classes the same total
        weight.

    Attributes
    ----------
    model_ : Model
        The trained model, for contributions and plots.
    classes_ : numpy.ndarray
        The class labels, in the order of the probabilities.
    n_classes_ : int
        The number of classes.
    """

    def _params(self) -> dict[str, Any]:
        return super()._params() | {"objective": classifier_objective(self.objective)}


def classifier_objective(objective: Any) -> Any:
    """Return the objective that a classifier trains with, or None if the classes decide."""
    objective = objective_name(objective)
    named = OBJECTIVES.get(objective) if isinstance(objective, str) else None
    if named and named.task not in (Task.BINARY, Task.MULTICLASS):
        raise DataError(f"A classifier cannot use {named.name}, which has no classes. Leave objective out.")
    # XGBClassifier's default, which gives way to multi:softprob if there are more classes.
    return None if objective == "binary:logistic" else objective


def for_regression(data: Dataset, objective: Any) -> Dataset:
    """Return the data with a label that `train` takes for numbers."""
    if callable(objective) and not is_dask_or_gpu(data.label):
        # Under a custom objective, `train` takes booleans and categories for classes.
        require_label_not_a_feature(data)
        require_aligned(data.source, data.label, "label")
        return replace(data, label=as_numpy(data.label).astype(np.float64))
    return data


def importance_shares(model: Model, kind: str, names: Iterable[str]) -> np.ndarray:
    """Return each named feature's share of the model's importance, or zeros if no tree has a split."""
    by_name = model.importance(kind)
    scores = np.array([by_name.get(name, 0) for name in names], np.float32)
    return scores / (scores.sum() or 1)


def require_validation_rows(validation_fraction: Any) -> None:
    """Refuse early stopping without an `eval_set`, unless rows are held out for it."""
    if validation_fraction is None:
        raise DataError(
            "early_stopping_rounds needs rows to watch. Pass `eval_set=` to `fit`, or set "
            "`validation_fraction`."
        )


def resolve_aliases(**spellings: Any) -> Any:
    """Return the value of an argument that has several names, of which at most one may be given."""
    given = [value for value in spellings.values() if value is not None]
    if len(given) > 1:
        raise DataError(f"{' and '.join(spellings)} are both given. Keep one.")
    return given[0] if given else None


def evaluation_sets(
    eval_set: EvalSet, roles: Mapping[str, tuple[Any, ForEvalSet]]
) -> list[tuple[tuple[Any, Any], dict[str, Any]]]:
    """Check `eval_set`, and return each of its pairs with its value for each of `roles`."""
    pairs = [] if eval_set is None else eval_set
    if not isinstance(pairs, Sequence) or not all(isinstance(p, tuple | list) and len(p) == 2 for p in pairs):
        raise DataError("eval_set must be a list of pairs, such as [(X_test, y_test)].")
    lists = {name: [None] * len(pairs) if given is None else given for name, (_, given) in roles.items()}
    for name, given in lists.items():
        if len(given) != len(pairs):
            raise DataError(
                f"eval_set has {len(pairs)} pairs, but the list of their {name}s has {len(given)} items. "
                "Give one for each pair, or None in its place."
            )
    return [(pair, {name: given[index] for name, given in lists.items()}) for index, pair in enumerate(pairs)]
