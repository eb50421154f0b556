"""The settings that `tune` tries, in order.

They were chosen by out-of-fold loss, one after the other, each for what it adds to a blend of those before
it. So any number of the first ones is a good portfolio. They depend on the data only through its size.
"""

import math
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Self

from gpuboost.engine.boosting.params import BoostingParams
from gpuboost.engine.random import hashed
from gpuboost.errors import DataError
from gpuboost.search.worker import DataSummary

_NAMES = ("max_depth", "subsample", "colsample_bynode", "min_child_weight", "reg_lambda")
_PORTFOLIO = (
    (6, 0.8, 0.5, 1.0, 1.0),
    (6, 0.65, 0.3, 0.01, 0.1),
    (10, 0.65, 0.35, 5.0, 5.0),
    (4, 0.8, 0.5, 1.0, 10.0),
    (8, 0.8, 0.15, 0.01, 0.1),
    (8, 0.8, 0.5, 1.0, 30.0),
    (3, 0.65, 0.3, 0.1, 1.0),
    (6, 0.8, 0.15, 1.0, 10.0),
)
# Settings past the portfolio's end are drawn from these.
_CHOICES = (
    (3, 4, 5, 6, 7, 8, 9, 10),
    (0.5, 0.65, 0.8, 1.0),
    (0.1, 0.2, 0.35, 0.5, 0.8),
    (0.01, 0.1, 1.0, 5.0, 20.0),
    (0.1, 1.0, 5.0, 20.0, 100.0),
)
_IN_UNITS_OF_WEIGHT = ("min_child_weight", "reg_lambda")

MAX_ROUNDS = 4096
# A round grows a tree for each output. So a fit is limited by its trees too, but never to under 512 rounds.
_ENOUGH_TREES, _ENOUGH_ROUNDS = 16_384, 512
_ETA, _MAX_ETA = 0.04, 0.3
_ROWS_FOR_LARGER_STEPS = 100_000  # More rows bear larger steps, and would need very many small ones.
_MIN_TOTAL_ETA = 20.0  # Where rounds are few, their steps must still add up to this.


@dataclass(frozen=True, kw_only=True)
class Portfolio:
    """Turns settings into the parameters for one dataset."""

    fixed: BoostingParams  # The caller's parameters.
    fixed_names: Set[str]  # Those of them that the caller gave.
    rows: int
    outputs: int
    mean_weight: float
    max_rounds: int

    @classmethod
    def for_data(
        cls, data: DataSummary, fixed: BoostingParams, fixed_names: Set[str], max_trees: float
    ) -> Self:
        """Return the portfolio for those rows, in which no model has more than `max_trees`."""
        if max_trees < (per_round := fixed.trees_per_round(data.task.outputs)):
            raise DataError(f"max_trees is {max_trees:,}, but one round has {per_round:,} trees. Raise it.")
        enough_rounds = max(_ENOUGH_TREES // data.task.outputs, _ENOUGH_ROUNDS)
        return cls(
            fixed=fixed,
            fixed_names=fixed_names,
            rows=data.rows,
            outputs=data.task.outputs,
            mean_weight=data.mean_weight,
            max_rounds=int(min(max_trees / per_round, MAX_ROUNDS, enough_rounds)),
        )

    def settings(self) -> Iterator[dict[str, Any]]:
        """Yield the settings without end, less what the caller has fixed."""
        for number in count():
            values = _PORTFOLIO[number] if number < len(_PORTFOLIO) else _drawn(self.fixed.seed, number)
            setting = {"eta": self._eta(), **dict(zip(_NAMES, values, strict=True))}
            for name in _IN_UNITS_OF_WEIGHT:
                setting[name] *= self.mean_weight
            yield {name: value for name, value in setting.items() if name not in self.fixed_names}

    def params(self, setting: Mapping[str, Any], *fit: int | str) -> BoostingParams:
        """Return the parameters of one fit. Each fit has its own seed, so that their errors average out."""
        return replace(self.fixed, **setting, seed=hashed(self.fixed.seed, *fit))

    def _eta(self) -> float:
        # A round grows a tree for each output, so many outputs take larger steps too.
        size = max(self.rows / _ROWS_FOR_LARGER_STEPS, 1) * min(max(self.outputs / 3, 1), 9)
        by_size = _ETA * math.sqrt(size)
        return round(min(max(by_size, _MIN_TOTAL_ETA / self.max_rounds), _MAX_ETA), 3)


def _drawn(seed: int, number: int) -> tuple[float, ...]:
    return tuple(
        choices[hashed(seed, "setting", number, name) % len(choices)]
        for name, choices in zip(_NAMES, _CHOICES, strict=True)
    )
