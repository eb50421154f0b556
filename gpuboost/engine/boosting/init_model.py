"""Continued training: the parameters and the history that a job inherits from its `init_model`."""

import math
from collections.abc import Mapping, Set
from dataclasses import fields, replace
from typing import Any

import numpy as np

from gpuboost.engine.boosting.constraints import check_interaction_constraints, check_monotone_constraints
from gpuboost.engine.boosting.params import BoostingParams, given_names
from gpuboost.engine.tree_batches import slice_trees
from gpuboost.errors import DataError
from gpuboost.model.ensemble import Ensemble
from gpuboost.model.io.files import model_data_of
from gpuboost.model.model_data import History, ModelData
from gpuboost.model.trees import LEAF
from gpuboost.objectives import ObjectiveParams, objective_for
from gpuboost.objectives.objectives import Task
from gpuboost.objectives.xgboost_config import to_config


def inherit(initial: ModelData, params: BoostingParams, given: Mapping[str, Any]) -> BoostingParams:
    """Return `params` with what `initial` was trained with. `given` is what `params` was parsed from."""
    if initial.sums_probabilities:
        raise DataError("init_model is a forest of classes. Boosting cannot add to its probabilities.")
    ensemble, classes = initial.ensemble, initial.classes or ()
    named = given_names(given)
    is_multiclass = ensemble.objective.task == Task.MULTICLASS
    fixed: dict[str, Any] = {"num_parallel_tree": ensemble.parallel_trees}
    if ensemble.outputs > 1:
        is_vector = ensemble.trees.has_vector_leaves
        fixed["multi_strategy"] = "multi_output_tree" if is_vector else "one_output_per_tree"
    if not callable(params.objective):
        fixed["objective"] = ensemble.objective_name
    if is_multiclass:
        fixed["num_class"] = len(classes)
    for name, value in fixed.items():
        if name in named and getattr(params, name) != value:
            raise _conflict(name, value, getattr(params, name))
    if is_multiclass and classes != tuple(range(len(classes))) and not callable(params.objective):
        fixed["num_class"] = None  # Only numbered classes may be counted without being in the data.
    own = {
        field.name: getattr(params.loss, field.name)
        for field in fields(ObjectiveParams)
        if field.name in named
    }
    if initial.custom_objective and "objective" not in named:
        raise DataError(
            f"init_model was trained with the function {initial.custom_objective}, which it does not hold. "
            f"Pass that as the objective again, or name {ensemble.objective_name} to go on with that instead."
        )
    fixed |= _inherited_constraints(initial, named)
    if initial.schema.missing is not None:
        if params.missing not in (None, initial.schema.missing):
            raise _conflict("missing", initial.schema.missing, params.missing)
        fixed["missing"] = initial.schema.missing
    for name, value in own.items():
        if _changes_objective(ensemble, name, value):
            raise _conflict(name, getattr(ensemble.settings, name), value)
    # `RefreshLearner` refuses vector leaves, so their eta need not be checked.
    is_refreshed = params.process_type == "update" and not ensemble.trees.has_vector_leaves
    if is_refreshed and params.refresh_leaf and "eta" not in named:
        _require_default_eta(ensemble, params)
    return replace(params, loss=replace(ensemble.settings, **own), **fixed)


def initial_model(given: Any) -> ModelData:
    """Return the model to add rounds to, without any that its own predictions leave out."""
    contents = model_data_of(given)
    ensemble = contents.ensemble
    trees = slice_trees(ensemble.trees, 0, contents.default_rounds * ensemble.trees_per_round)
    return replace(contents, ensemble=replace(ensemble, trees=trees))


def _estimate_eta(ensemble: Ensemble, reg_lambda: float) -> float | None:
    """Estimate the `eta` that a model was trained with, which it does not record. None if it has no splits.

    Leaves are scaled by `eta` and gains are not. So the gain that is recomputed from two sibling leaves is
    the stored one times the square of `eta`.
    """
    trees = ensemble.trees
    splits, children = trees.splits_and_children()
    has_two_leaves = ((trees.left[children] == LEAF) & (trees.cover[children] > 0)).all(axis=0)
    is_usable = has_two_leaves & (trees.gain[splits] > 0)
    if not is_usable.any():
        return None
    splits, leaves = splits[is_usable], children[:, is_usable]
    values, hessians = trees.value[leaves], trees.cover[leaves].astype(float) + reg_lambda
    gradients = values * hessians
    parent_scores = gradients.sum(axis=0) ** 2 / (hessians.sum(axis=0) - reg_lambda)
    gains = (values * gradients).sum(axis=0) - parent_scores
    return math.sqrt(max(np.median(gains / trees.gain[splits]), 0)) * ensemble.parallel_trees


def _require_default_eta(ensemble: Ensemble, params: BoostingParams) -> None:
    """Refuse to refresh at the default `eta` a model that was trained with another."""
    eta = _estimate_eta(ensemble, 1.0 if params.reg_lambda is None else params.reg_lambda)
    if eta is not None and not math.isclose(eta, params.eta_at(0), rel_tol=0.2):
        raise DataError(
            f"init_model's leaves look like those of eta={eta:.1g}, and refreshing would use the default "
            f"{params.eta_at(0)}. Pass the eta of its training, which for a forest is 1 with lambda=0."
        )


def _inherited_constraints(initial: ModelData, named: Set[str]) -> dict[str, Any]:
    checks = {
        "monotone_constraints": check_monotone_constraints,
        "interaction_constraints": check_interaction_constraints,
    }
    return {
        name: checks[name](name, value) for name, value in initial.constraints.items() if name not in named
    }


def continued_history(initial: ModelData, own: History) -> History:
    """Return a history over all of the model's rounds. What the initial model did not measure is NaN."""
    rounds = initial.ensemble.rounds

    def earlier(name: str, metric: str) -> list[float]:
        values = initial.history.get(name, {}).get(metric, [])[:rounds]
        return values + [math.nan] * (rounds - len(values))

    return {
        name: {metric: earlier(name, metric) + values for metric, values in metrics.items()}
        for name, metrics in own.items()
    }


def _changes_objective(ensemble: Ensemble, name: str, value: Any) -> bool:
    """Compare as a model file would: it holds only the objective's own settings, and those in float32."""
    changed = objective_for(ensemble.objective_name, replace(ensemble.settings, **{name: value}))
    if to_config(changed, ensemble.outputs) == to_config(ensemble.objective, ensemble.outputs):
        return False
    before = getattr(ensemble.settings, name)
    if isinstance(before, float | tuple):
        return not np.array_equal(np.array(before, np.float32), np.array(value, np.float32))
    return True


def _conflict(name: str, before: Any, now: Any) -> DataError:
    return DataError(
        f"{name} is {now!r}, but init_model was trained with {before!r}. Leave it out of params."
    )
