"""Keeps the metrics of each round, and says when they have stopped improving."""

from gpuboost.model.contents import History


class Watch:
    """Like XGBoost, it goes by the last metric of the last evaluation set."""

    def __init__(self, patience: int | None) -> None:
        self.history: History = {}
        self.best_round: int | None = None
        self._patience = patience

    def should_stop_after(self, metrics: dict[str, dict[str, float]]) -> bool:
        watched: list[float] = []
        for name, values in metrics.items():
            for metric, value in values.items():
                watched = self.history.setdefault(name, {}).setdefault(metric, [])
                watched.append(value)
        if self._patience is None:
            return False
        if self.best_round is None or watched[-1] < watched[self.best_round]:
            self.best_round = len(watched) - 1
        return len(watched) - 1 - self.best_round >= self._patience
