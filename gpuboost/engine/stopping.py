"""Keeps the metrics of each round, and says when they have stopped improving."""

from typing import TypeAlias, TypeVar

from gpuboost.model.contents import History

T = TypeVar("T")
Metrics: TypeAlias = dict[str, dict[str, float]]  # One round's, by evaluation set and name.


def extend_history(history: History, metrics: Metrics) -> None:
    for name, values in metrics.items():
        for metric, value in values.items():
            history.setdefault(name, {}).setdefault(metric, []).append(value)


class Watch:
    """Like XGBoost, it goes by the last metric of the last evaluation set."""

    def __init__(self, patience: int | None, earlier: History) -> None:
        self.best_round: int | None = None
        self._patience = patience
        self._rounds, self._best = 0, 0.0
        if patience is not None and earlier:
            for value in _last(_last(earlier)):
                self._see(value)

    @property
    def should_stop(self) -> bool:
        if self._patience is None or self.best_round is None:
            return False
        return self._rounds - 1 - self.best_round >= self._patience

    def add(self, metrics: Metrics) -> None:
        if self._patience is not None:
            self._see(_last(_last(metrics)))

    def _see(self, value: float) -> None:
        if self.best_round is None or value < self._best:
            self.best_round, self._best = self._rounds, value
        self._rounds += 1


def _last(by_name: dict[str, T]) -> T:
    return next(reversed(by_name.values()))
