"""A job's finished rounds, kept in the caller's process so that they outlive any attempt."""

from dataclasses import replace

from gpuboost.engine.deltas import Delta, join
from gpuboost.engine.fit import Job, Resumption
from gpuboost.engine.stopping import Metrics, Watch
from gpuboost.errors import TrainingError
from gpuboost.model import Model
from gpuboost.model.contents import Contents


class Journal:
    """One thread adds; any may read."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._deltas: tuple[Delta, ...] = ()

    @property
    def rounds(self) -> int:
        deltas = self._deltas
        return deltas[-1].rounds.stop if deltas else 0

    @property
    def last_metrics(self) -> Metrics:
        history = self._deltas[-1].history if self._deltas else {}
        return {name: {metric: v[-1] for metric, v in metrics.items()} for name, metrics in history.items()}

    def add(self, delta: Delta) -> None:
        if delta.rounds.start != self.rounds:
            raise TrainingError(f"Round {delta.rounds.start} arrived in place of round {self.rounds}.")
        if not self.rounds:
            self._deltas = (delta,)  # Even if empty, for its basis.
        elif delta.rounds:
            self._deltas += (delta,)

    def whole(self) -> Delta:
        """Every round, also those after the best."""
        return join(self._deltas)

    def remaining_job(self) -> Job:
        """What the next attempt has to do."""
        if not self.rounds:
            return self._job
        whole = self.whole()
        assert whole.basis is not None
        is_over = self.rounds >= self._job.rounds or Watch(self._job.patience, whole.history).should_stop
        return replace(self._job, resumption=Resumption(whole.basis, None if is_over else whole))

    def model_so_far(self) -> Model | None:
        return Model(self.contents()) if self.rounds else None

    def contents(self) -> Contents:
        whole = self.whole()
        assert whole.basis is not None
        best = Watch(self._job.patience, whole.history).best_round
        ensemble = (whole if best is None else whole.until(best + 1)).ensemble
        return replace(whole.basis.blank, ensemble=ensemble, history=whole.history, best_iteration=best)
