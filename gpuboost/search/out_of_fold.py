"""Joins the margins that folds give their test rows, and turns them into predictions."""

from collections.abc import Sequence

import numpy as np

from gpuboost.engine.folds import Fold
from gpuboost.model.ensemble import Ensemble
from gpuboost.runtime.cpu.threads import Threads, available_cores


class OutOfFoldRows:
    """The tested rows: those that are among some fold's test rows."""

    def __init__(self, folds: Sequence[Fold], rows: int) -> None:
        positions = [fold.test.positions() for fold in folds]
        times_tested = sum(np.bincount(one, minlength=rows) for one in positions)
        self.tested, self._rows = np.flatnonzero(times_tested), rows
        self._places = [self.tested.searchsorted(one) for one in positions]
        self._times_tested = np.asarray(times_tested)[self.tested].astype(np.float32)

    def join(self, by_fold: Sequence[np.ndarray]) -> np.ndarray:
        """Return float32 `[outputs, tested rows]` from the folds' margins. Overlaps are averaged."""
        joined = np.zeros((len(by_fold[0]), len(self.tested)), np.float32)
        for places, margins in zip(self._places, by_fold, strict=True):
            joined[:, places] += margins
        return joined / self._times_tested

    def predictions(self, joined: np.ndarray, ensemble: Ensemble) -> np.ndarray:
        """Return `[rows]` or `[rows, outputs]`, with NaN for untested rows. `joined` is overwritten."""
        predictions = np.full((self._rows, ensemble.outputs), np.nan, np.float32)
        predictions[self.tested] = ensemble.predictions(joined, Threads(available_cores())).T
        return predictions[:, 0] if ensemble.outputs == 1 else predictions
