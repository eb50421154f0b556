"""Checks the arguments of `tune` that do not depend on the data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from gpuboost.engine.boosting.learner import BoostingLearner
from gpuboost.engine.boosting.params import given_names, parse_params
from gpuboost.errors import DataError
from gpuboost.search.splits import count_folds
from gpuboost.tuning.portfolio import MAX_ROUNDS
from gpuboost.validation import boolean, duration, integer

_DEFAULT_FOLDS, _DEFAULT_EFFORT, _MAX_EFFORT = 5, 4, 100


@dataclass(frozen=True, kw_only=True)
class TuneOptions:
    """What a caller has asked of `tune`, with the defaults filled in."""

    learner: BoostingLearner  # With the caller's parameters, and one metric.
    fixed_names: frozenset[str]  # The parameters that the caller gave.
    folds: Any  # A count, a splitter, or pairs of row numbers.
    effort: int
    seconds: float  # Infinite without a time budget.
    max_trees: float  # Infinite without a limit.

    @property
    def fits(self) -> int:
        """About how many fits it takes."""
        return self.effort * count_folds(self.folds, _DEFAULT_FOLDS)

    @property
    def stopping_learner(self) -> BoostingLearner:
        """The learner with early stopping, as in the fits on folds."""
        return replace(self.learner, early_stopping_rounds=1)


def parse_options(
    *,
    params: Mapping[str, Any] | None = None,
    metric: Any = None,
    maximize: Any = None,
    folds: Any = None,
    effort: Any = None,
    time_budget: Any = None,
    max_trees: Any = None,
) -> TuneOptions:
    """Validate those arguments of `tune`."""
    if isinstance(params, Mapping) and any(
        hasattr(params.get(name), "__len__") for name in ("eta", "learning_rate", "shrinkage_rate")
    ):
        raise DataError(
            "tune chooses the number of rounds, so eta must be a number, or a function of the round."
        )
    parsed, names = parse_params(params, MAX_ROUNDS), frozenset(given_names(params))
    metrics = parsed.eval_metric if metric is None else parse_params({"eval_metric": metric}).eval_metric
    if parsed.disable_default_eval_metric and not metrics:
        raise DataError("tune needs a metric to go by. Pass `metric=`.")
    may_pair = parsed.uses_category_statistics and not parsed.interaction_constraints
    learner = BoostingLearner(
        replace(parsed, eval_metric=metrics[-1:]),
        MAX_ROUNDS,
        maximize=None if maximize is None else boolean("maximize", maximize),
        bins_likely_pairs=may_pair and "category_pairs" not in names,
    )
    folds = _DEFAULT_FOLDS if folds is None else folds
    if effort is None:
        effort = _DEFAULT_EFFORT if time_budget is None else _MAX_EFFORT
    return TuneOptions(
        learner=learner,
        fixed_names=names,
        folds=integer(2)("folds", folds) if isinstance(folds, Integral) else folds,
        effort=integer(1, _MAX_EFFORT)("effort", effort),
        seconds=math.inf if time_budget is None else duration("time_budget", time_budget),
        max_trees=math.inf if max_trees is None else integer(1)("max_trees", max_trees),
    )
