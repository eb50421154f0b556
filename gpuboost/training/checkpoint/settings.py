"""The settings that a checkpoint records, and how a later call's differ from them."""

import json
from dataclasses import fields, replace
from functools import partial
from typing import Any

from gpuboost.data.diagnostics import format_list
from gpuboost.engine.boosting.learner import BoostingLearner
from gpuboost.engine.boosting.params import BoostingParams
from gpuboost.engine.early_stopping import monitored_metric
from gpuboost.engine.forest.params import ForestParams
from gpuboost.engine.job import Job
from gpuboost.engine.params import CommonParams
from gpuboost.objectives import objective_for
from gpuboost.objectives.custom import CustomFunction
from gpuboost.objectives.metrics import higher_is_better
from gpuboost.training.checkpoint.format import Checkpoint
from gpuboost.training.checkpoint.function_hashes import hash_function

# The parameters, of any learner, that a checkpoint does not compare. `loss` is listed field by field, and the
# others change no tree, so a job may resume with other values.
_LEFT_OUT = ("loss", "device", "memory_limit", "nthread", "n_estimators", "oob_score", "replicate")


def settings_of(job: Job) -> dict[str, Any]:
    """Return all that decides the model or its history, as JSON gives it back."""
    learner = job.learner
    settings = _parameters(learner.params) | {
        "model_kind": learner.model_kind,
        "early_stopping_rounds": learner.early_stopping_rounds,
        "maximize": learner.maximize,
        "validation_fraction": getattr(learner, "validation_fraction", None),
        "evals": list(job.data.evals),
        "init_model": learner.init_model.ensemble.fingerprint if learner.init_model else None,
    }
    return json.loads(json.dumps(settings, default=_qualified_name))


def function_hashes(job: Job) -> dict[str, dict[str, str]]:
    """Return the hashes of each custom function among the parameters, by a name for messages."""
    params = job.learner.params
    metrics = {f"eval_metric {CustomFunction(one).name}": one for one in params.eval_metric if callable(one)}
    functions = {"the objective": params.objective, **metrics}
    return {name: hash_function(one) for name, one in functions.items() if callable(one)}


def adapted_to(saved: Checkpoint, job: Job) -> Job:
    """Return the job with plain categorical splits, if `saved` has those and the caller has not chosen."""
    params, stored = job.learner.params, _migrated(saved.settings)
    if not isinstance(params, BoostingParams) or params.category_statistics is not None:
        return job
    if stored.get("category_statistics") is not False:
        return job
    return replace(job, learner=replace(job.learner, params=replace(params, category_statistics=False)))


def differences(saved: Checkpoint, job: Job) -> list[str]:
    """Describe each setting that keeps `job` from resuming from `saved`."""
    learner, now, stored = job.learner, settings_of(job), _migrated(saved.settings)
    if stored["model_kind"] != learner.model_kind:
        return [f"it holds {stored['model_kind']}"]
    defaults = settings_of(replace(job, learner=type(learner)(type(learner.params)(), rounds=0)))
    before, found = defaults | stored, []  # A parameter that is newer than the file had its default.
    if "eta" in now:
        found += _eta_differences(before.pop("eta"), now["eta"], min(len(saved.batch.rounds), learner.rounds))
    implied = _implied(saved, job)
    for name, value in before.items():
        was, is_now = (implied.get(name) if one in (None, []) else one for one in (value, now.get(name)))
        if was != is_now:
            found.append(f"{name} was {value!r} and is {now.get(name)!r}")
    return found or _function_differences(saved, job)


def _migrated(settings: dict[str, Any]) -> dict[str, Any]:
    """Update the settings of older formats.

    Before format 3, boosting split all categories by sets. In format 1, a forest has boosting's parameters
    too, and nothing has a `model_kind`.
    """
    if "criterion" not in settings:
        return {"model_kind": BoostingLearner.model_kind, "category_statistics": False} | settings
    if "model_kind" in settings:
        return settings
    from gpuboost.engine.forest.learner import ForestLearner  # Late, so that boosting does without it.

    unused = _parameters(BoostingParams()).keys() - _parameters(ForestParams()).keys()
    kept = {name: value for name, value in settings.items() if name not in unused}
    return kept | {"model_kind": ForestLearner.model_kind}


def _parameters(params: CommonParams) -> dict[str, Any]:
    return {
        field.name: getattr(group, field.name)
        for group in (params, params.loss)
        for field in fields(group)
        if field.name not in _LEFT_OUT
    }


def _function_differences(saved: Checkpoint, job: Job) -> list[str]:
    found = []
    for called, now in function_hashes(job).items():
        changed = [
            path for path, digest in saved.functions.get(called, {}).items() if now.get(path) != digest
        ]
        if "" in changed:
            found.append(f"the code of {called} has changed, or the version of Python has")
        elif changed:
            found.append(f"{called} uses {format_list(changed, 3)}, which has changed")
    return found


def _implied(saved: Checkpoint, job: Job) -> dict[str, Any]:
    """Return what it meant to leave each setting out."""
    assert saved.batch.header is not None
    ensemble, history = saved.batch.header.empty_model.ensemble, saved.batch.history
    objective = objective_for(ensemble.objective_name, job.learner.params.loss)
    return {
        "objective": objective.name,
        "eval_metric": None if job.learner.params.disable_default_eval_metric else [objective.default_metric],
        "num_class": ensemble.outputs,
        "min_child_weight": 1.0,
        "reg_lambda": 1.0,
        "category_statistics": True,
        "maximize": bool(history) and higher_is_better(monitored_metric(history)[0]),
    }


def _eta_differences(before: float | list[float], now: float | list[float], rounds: int) -> list[str]:
    """Compare learning rates. Schedules need agree only in the rounds that are taken over."""
    is_scheduled = isinstance(before, list) or isinstance(now, list)
    schedules = (eta[:rounds] if isinstance(eta, list) else [eta] * rounds for eta in (before, now))
    for number, (was, is_now) in enumerate(zip(*schedules, strict=False)):
        if was != is_now:
            where = f" in round {number}" if is_scheduled else ""
            return [f"eta was {was!r} and is {is_now!r}{where}"]
    return []


def _qualified_name(function: Any) -> str:
    if isinstance(function, partial):
        return _qualified_name(function.func)
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}.{named.__qualname__}"
