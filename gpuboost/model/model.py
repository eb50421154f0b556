"""The public `Model` class, and `load`.

Users' pickles name `gpuboost.model.model.Model`, so the class must stay in this module.
"""

import os
from dataclasses import asdict, fields, replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuboost.data import Dataset
from gpuboost.errors import DataError, GPUBoostError
from gpuboost.extras import import_extra
from gpuboost.model import inspection, plotting
from gpuboost.model.inspection import to_html
from gpuboost.model.io.files import from_bytes, model_data_of, to_ubjson, write_model
from gpuboost.model.io.xgboost_writer import with_stored_settings
from gpuboost.model.model_data import History, ModelData
from gpuboost.model.predict.files import as_rows, predict_splits, read_features_of
from gpuboost.model.predict.inputs import encode
from gpuboost.model.predict.predictor import Predictor, class_array
from gpuboost.model.report import Report
from gpuboost.model.tuning_result import TuningResult
from gpuboost.runtime.cpu.threads import available_cores

if TYPE_CHECKING:
    import pandas as pd


class Model:
    """A trained model: gradient-boosted trees or a random forest.

    `train`, `train_forest`, `tune` and `load` return one; do not construct it yourself. Predicting needs
    neither a cluster nor a GPU. It has one output, or one for each class, target, quantile or expectile.

    A model can be pickled. The pickle holds the model's file and its `report`, so later releases open it too.
    """

    def __init__(
        self, model_data: ModelData, report: Report | None = None, tuning: TuningResult | None = None
    ) -> None:
        self._model_data = with_stored_settings(model_data)
        self._report, self._tuning = report, tuning

    @property
    def classes(self) -> np.ndarray | None:
        """A classifier's labels, in the order of its probabilities, or None for any other model.

        A binary model predicts the probability of the second label.
        """
        return None if self._model_data.classes is None else class_array(self._model_data.classes)

    @property
    def feature_names(self) -> list[str]:
        """The features' names, in order. After training on an array they are `f0`, `f1` and so on."""
        return self._model_data.schema.names

    @property
    def history(self) -> History:
        """The evaluation results: `history[eval_name][metric]` lists a value for every round that was run."""
        return self._model_data.history

    @property
    def best_iteration(self) -> int | None:
        """The best round under early stopping, counted from 0, or None without early stopping.

        A model that gpuboost trained ends at that round. One that XGBoost trained keeps its later rounds, but
        by default predicts without them.
        """
        return self._model_data.best_iteration

    @property
    def num_boosted_rounds(self) -> int:
        """The number of boosting rounds in the model. A forest counts as one round."""
        return self._model_data.ensemble.rounds

    @property
    def fingerprint(self) -> str:
        """A hash of all that decides a margin. Models with equal fingerprints have the same trees."""
        return self._model_data.ensemble.fingerprint

    @property
    def report(self) -> Report | None:
        """Where and how the model was trained, or None if it was loaded from a file.

        It has the attributes `workers`, `rows_per_worker`, `bytes_moved`, `device`, `seconds` (by phase),
        `restarts` and `pages`.
        """
        return self._report

    @property
    def leaderboard(self) -> "pd.DataFrame | None":
        """The settings that `tune` tried, or None for any other model and for one loaded from a file.

        The first row is the blend, and the settings follow from the best to the worst. The columns are the
        metric's value out of fold, the `weight` in the blend, the mean `rounds` of a fold, the `seconds` of
        all folds, and the `params` that differ from the caller's.
        """
        import pandas as pd

        return pd.DataFrame(self._tuning.leaderboard).set_index("name") if self._tuning else None

    @property
    def oof_predictions(self) -> np.ndarray | None:
        """For each row that `tune` was given, the blend's value from the folds that did not learn from it.

        It has a column for each output if there are several, and NaN in rows that no fold tested. It is None
        where `leaderboard` is.
        """
        return self._tuning.oof_predictions if self._tuning else None

    def predict(
        self,
        X: Any,
        output: str = "value",
        iteration_range: tuple[int, int] | None = None,
        *,
        base_margin: Any = None,
        device: str | None = None,
        strict_shape: bool = False,
    ) -> Any:
        """Predict for new rows.

        Parameters
        ----------
        X : frame, 2-D array, sparse matrix, Dask collection, dict, list of dicts, path, table or Dataset
            The rows. A frame's columns are matched by name, and its other columns are ignored. An array's are
            matched by position, so it cannot stand for categorical or date features. A dict is one row, or
            holds a list for each column. A category that training did not see counts as missing. Paths,
            tables and PyArrow datasets are those that `train` takes, and are read in this process. A
            `Dataset` adds its filters, storage options, encoding and base margin.
        output : {"value", "class", "margin", "leaf", "contributions", "interactions"}, default "value"
            What to return. For a model with one output, the axis `outputs` is left out.

            - "value": what XGBoost's `Booster.predict` gives, of shape `[rows, outputs]`. For a classifier
              that is the second class's probability, or one for each class. With `multi:softmax` it is the
              position of the likeliest class.
            - "class": the likeliest class as it was written in the labels, of shape `[rows]`, or `[rows,
              outputs]` with several binary labels.
            - "margin": the sum of the trees before the link function, of shape `[rows, outputs]`.
            - "leaf": the node that the row ends in, numbered as in `trees_to_dataframe`, as int32 of shape
              `[rows, trees]`.
            - "contributions": exact TreeSHAP values in the order of `feature_names`, and then the bias, of
              shape `[rows, outputs, features + 1]`. They add up to the margin. What a statistic of
              categories contributes goes to its feature, or half to each of a pair.
            - "interactions": SHAP interaction values, of shape `[rows, outputs, features + 1, features + 1]`.
              Along either of the last axes they add up to the contributions.
        iteration_range : tuple of (int, int), optional
            The first round to use and the one after the last, where an end of 0 stands for the model's end.
            By default, all rounds up to the best one.
        base_margin : array, float, str or list of str, optional
            Margins that replace the model's `base_score`: a value for each row and output, one number for
            all, or the names of columns of `X`. If training took its base margin from columns, those are the
            default. If training was given values, this is required, and 0 gives the trees' part alone.
        device : {"cpu", "cuda"}, optional
            Where to compute; by default, where the rows are. It does not change the result or its type.
        strict_shape : bool, default False
            Whether to keep the axis `outputs` whatever the model, as XGBoost's keyword does. Leaves then have
            the shape `[rows, rounds, outputs, parallel trees]`, where vector leaves count as one output.

        Returns
        -------
        numpy.ndarray, cupy.ndarray or Dask collection
            A CuPy array for rows on a GPU (but NumPy for classes that are strings), a lazy collection of the
            same kind for a Dask collection, and otherwise a NumPy array.

        Raises
        ------
        DataError
            If the rows do not match the model's features, or an argument is invalid.
        GPUBoostError
            If `device` is "cuda" and no GPU can be used.
        """
        predictor = replace(predictor_of(self, output, iteration_range, device), strict_shape=strict_shape)
        if base_margin is None and isinstance(X, Dataset):
            base_margin = X.base_margin
        X, base_margin = as_rows(X, predictor.schema), predictor.base_margin_for(base_margin)
        if _is_lazy(X):
            from gpuboost.model.predict.dask import predict_lazily

            return predict_lazily(X, predictor, base_margin)
        if _is_lazy(base_margin):
            raise DataError("base_margin is a Dask collection, and the rows are not. Compute it first.")
        if isinstance(X, Dataset):
            return predict_splits(predictor, X, base_margin, available_cores())
        return predictor(X, available_cores(), base_margin)

    def encode(self, X: Any) -> Any:
        """Convert rows to the form that the trees see, from which XGBoost can predict with the saved file.

        Strings become categories and dates become numbers. New categories and the model's `missing` become
        NaN. If the file holds statistics of categories as further features, their columns follow the inputs.

        Parameters
        ----------
        X : frame, 2-D array, sparse matrix, Dask collection, path, table or Dataset
            The rows, as for `predict`.

        Returns
        -------
        pandas.DataFrame, array, sparse matrix or Dask collection
            A pandas frame for any frame or table, a float32 array for an array, a CSR matrix for a sparse
            matrix or LIBSVM files, and a lazy collection for a Dask collection.
        """
        schema, extra = self._model_data.schema, self._model_data.stored_form.extra_columns
        if isinstance(X := as_rows(X, schema), Dataset):
            X = read_features_of(X, schema)
        if _is_lazy(X):
            from gpuboost.model.predict.dask import encode_lazily

            return encode_lazily(X, schema, extra)
        return encode(X, schema, extra)

    def importance(self, kind: str = "gain") -> dict[str, float]:
        """Return the features' importances, as XGBoost's `Booster.get_score` does.

        Parameters
        ----------
        kind : {"gain", "cover", "weight", "total_gain", "total_cover"}, default "gain"
            "weight" counts a feature's splits. "gain" and "cover" are means over those splits, and
            "total_gain" and "total_cover" are sums.

        Returns
        -------
        dict of str to float
            The score of each feature that has a split, by name. A split on a statistic of categories counts
            for its feature, or half for each of a pair.
        """
        return inspection.importance(self._model_data, kind)

    def trees_to_dataframe(self) -> "pd.DataFrame":
        """Return a table of the nodes of all trees.

        Returns
        -------
        pandas.DataFrame
            A row for each node, with XGBoost's columns. A leaf's value is under `Gain`. `Category` lists the
            categories that go to `Yes` by value, where XGBoost lists their codes. A split on a statistic of
            categories has a `Feature` such as "city: mean", and no `Missing`. A vector leaf has a row for
            each `Target`, and the splits above it have no `Target`.
        """
        return inspection.trees_to_dataframe(self._model_data)

    def plot_history(self, metric: str | None = None, *, ax: Any = None) -> Any:
        """Draw the learning curve of each evaluation set. This needs matplotlib.

        Parameters
        ----------
        metric : str, optional
            The metric to draw; by default, the last one in `history`.
        ax : matplotlib.axes.Axes, optional
            The axes to draw on; by default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        return plotting.plot_history(self._model_data, metric, ax)

    def plot_importance(self, kind: str = "gain", *, max_features: int = 20, ax: Any = None) -> Any:
        """Draw the most important features as bars. This needs matplotlib.

        Parameters
        ----------
        kind : str, default "gain"
            The kind of importance, as for `importance`.
        max_features : int, default 20
            How many features to draw at most.
        ax : matplotlib.axes.Axes, optional
            The axes to draw on; by default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        return plotting.plot_importance(self._model_data, kind, max_features, ax)

    def plot_tree(self, tree: int = 0, *, max_depth: int = 4, ax: Any = None) -> Any:
        """Draw the top of one tree. This needs matplotlib.

        A vector leaf shows the two outputs that it changes most.

        Parameters
        ----------
        tree : int, default 0
            The tree's number, as in `trees_to_dataframe`.
        max_depth : int, default 4
            The depth below which branches are cut off.
        ax : matplotlib.axes.Axes, optional
            The axes to draw on; by default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        return plotting.plot_tree(self._model_data, tree, max_depth, ax)

    def save(self, path: str | os.PathLike[str], *, xgboost_recodes: bool = True) -> None:
        """Write the model in XGBoost's format, atomically. XGBoost can open the file and train it further.

        Parameters
        ----------
        path : str or os.PathLike
            A path or an fsspec URL. It must end in `.json` for JSON, or in `.ubj` for the binary format.
        xgboost_recodes : bool, default True
            Whether to store the names of categories where XGBoost reads them, so that it matches a frame's
            categories by name. Treelite refuses such a file. With False, give XGBoost or Treelite the codes
            that `encode` returns.

        Raises
        ------
        DataError
            If the path has another suffix, or cannot be written.
        """
        write_model(self._model_data, path, xgboost_recodes)

    def get_booster(self) -> Any:
        """Return a copy of the model as XGBoost's `Booster`, for tools that take one. This needs xgboost.

        Returns
        -------
        xgboost.Booster
            The same trees. It predicts the same from the rows that `encode` returns.

        Raises
        ------
        GPUBoostError
            If the model has vector leaves and categorical splits, and XGBoost is older than 3.3.
        """
        xgboost = import_extra("xgboost", "get_booster")
        trees = self._model_data.stored_form.ensemble.trees
        is_old = [int(part) for part in xgboost.__version__.split(".")[:2]] < [3, 3]
        if is_old and trees.has_vector_leaves and len(trees.categories):
            raise GPUBoostError(
                f"XGBoost {xgboost.__version__} loses categorical splits when it copies or saves a model "
                "with vector leaves. Upgrade to XGBoost 3.3 or later."
            )
        return xgboost.Booster(model_file=bytearray(to_ubjson(self._model_data)))

    def explainer(self, device: str | None = None) -> Any:
        """Return a `shap.TreeExplainer` for the model, which takes rows in memory as `predict` does.

        It needs the `shap` extra.

        Parameters
        ----------
        device : {"cpu", "cuda"}, optional
            Where to compute; by default, where the rows are.

        Returns
        -------
        shap.TreeExplainer
            It explains the margin. Calling it gives an `Explanation`, which all of shap's plots take.
        """
        import_extra("shap", "explainer")
        from gpuboost.model.explainer import Explainer

        return Explainer(predictor_of(self, "contributions", device=device))

    def to_onnx(self) -> Any:
        """Convert the model to ONNX. This needs the `onnx` extra.

        Returns
        -------
        onnx.ModelProto
            A graph with an input for each feature, or a single input `X` if training had an array. Its
            outputs "value", "margin" and, for a classifier, "class" are those of `predict`.
        """
        import_extra("onnx", "to_onnx")
        from gpuboost.model.io.onnx_writer import to_onnx

        return to_onnx(self._model_data)

    def __getstate__(self) -> dict[str, Any]:
        """Return plain values and the model's versioned file, which later releases can unpickle."""
        return {
            "ubj": to_ubjson(self._model_data, xgboost_recodes=False, restates=False),
            "report": self._report and asdict(self._report),
            "tuning": self._tuning and vars(self._tuning),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._model_data = from_bytes(state["ubj"], "the pickled model")
        known, report = {each.name for each in fields(Report)}, state["report"]
        self._report = report and Report(**{name: report[name] for name in report.keys() & known})
        self._tuning = TuningResult(**state["tuning"]) if state.get("tuning") else None

    def _repr_html_(self) -> str:
        return to_html(self._model_data, self._report)

    def __repr__(self) -> str:
        ensemble, features = self._model_data.ensemble, len(self._model_data.schema.features)
        return f"<gpuboost.Model: {ensemble.objective_name}, {ensemble.rounds} rounds, {features} features>"


def load(path: Any) -> Model:
    """Load a model that gpuboost or XGBoost has trained. No code from the file is run.

    Parameters
    ----------
    path : str, os.PathLike, xgboost.Booster or fitted XGBoost estimator
        The path or fsspec URL of a `.json` or `.ubj` model file, or XGBoost's model itself.

    Returns
    -------
    Model
        The model, without a `report`. One of XGBoost's has no `history`, and its classes are numbered from 0.

    Raises
    ------
    DataError
        If the file is damaged, has a newer format, or holds something that gpuboost lacks, such as a linear
        booster.
    """
    return Model(model_data_of(path))


def predictor_of(
    model: Model, output: str, iteration_range: tuple[int, int] | None = None, device: str | None = None
) -> Predictor:
    """Return the predictor for a model and these arguments of `Model.predict`."""
    model_data = model._model_data
    iteration_range = (0, model_data.default_rounds) if iteration_range is None else iteration_range
    return Predictor(
        model_data=model_data,
        output=output,
        rounds=_rounds(iteration_range, model.num_boosted_rounds),
        device=device,
    )


def _rounds(iteration_range: Any, available: int) -> range:
    match iteration_range:
        # As in XGBoost, an end of 0 stands for the last round.
        case (Integral() as first, Integral() as end) if (
            0 <= int(first) <= (int(end) or available) <= available
        ):
            return range(int(first), int(end) or available)
    raise DataError(
        f"iteration_range must be a pair of rounds from 0 to {available}; got {iteration_range!r}."
    )


def _is_lazy(source: object) -> bool:
    return hasattr(type(source), "__dask_graph__")
