"""Evaluates out-of-fold margins in the calling process, with the metrics that the workers use."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from gpuboost.collective import Communicator, SingleRank
from gpuboost.data.binning.pages import BinnedMatrix, Page
from gpuboost.engine.boosting.evaluation import make_evaluators
from gpuboost.engine.boosting.interfaces import DatasetContext
from gpuboost.engine.boosting.margins import CachedPage, PredictionCache
from gpuboost.engine.folds import Fold
from gpuboost.kernels.backend import Backend
from gpuboost.kernels.devices import open_backend
from gpuboost.objectives.metrics import higher_is_better
from gpuboost.runtime.cpu.threads import available_cores
from gpuboost.search.out_of_fold import OutOfFoldRows
from gpuboost.search.worker import DataSummary


class OutOfFoldScorer(OutOfFoldRows):
    """Scores margins of the tested rows."""

    def __init__(
        self,
        data: DataSummary,
        folds: Sequence[Fold],
        maximize: bool | None,
        backend: Backend,
        comm: Communicator,
    ) -> None:
        super().__init__(folds, data.rows)
        task = replace(data.task, metrics=data.task.metrics[-1:])  # The one that early stopping watches.
        self.metric = task.metrics[0].name
        self.sign = -1 if (higher_is_better(self.metric) if maximize is None else maximize) else 1
        page, rows = self._page(data), len(self.tested)
        self._margins = np.empty((task.outputs, rows), np.float32)
        scratch = np.empty((task.objective.link.scratch_rows, rows), np.float32)
        without_bins = BinnedMatrix([page], rows, None)  # type: ignore[arg-type]
        cache = PredictionCache(without_bins, [CachedPage(page, self._margins, scratch)])
        self._evaluator = make_evaluators(DatasetContext(cache, task, backend, comm))[self.metric]

    def score(self, margins: np.ndarray) -> float:
        """Return the metric's value."""
        self._margins[:] = margins
        self._evaluator.measure()
        self._evaluator.keep()
        return self._evaluator.collect(1)[0]

    def cost(self, margins: np.ndarray) -> float:
        """Return the score as something to minimize, with infinity for NaN."""
        return float(np.nan_to_num(self.sign * self.score(margins), nan=np.inf, posinf=np.inf))

    def _page(self, data: DataSummary) -> Page:
        groups = None
        if data.query_starts is not None:
            groups = np.unique(self.tested.searchsorted(np.append(data.query_starts, data.rows)))
        weight = None if data.weight is None else data.weight[self.tested]
        labels = np.ascontiguousarray(data.labels[:, self.tested])
        return Page(labels, weight, np.zeros((1, 2), np.int64), None, groups)


@contextmanager
def open_scorer(data: DataSummary, folds: Sequence[Fold], maximize: bool | None) -> Iterator[OutOfFoldScorer]:
    """Yield a scorer that runs on this process's cores."""
    comm = Communicator(SingleRank())
    with open_backend("cpu", comm, available_cores()) as backend:
        yield OutOfFoldScorer(data, folds, maximize, backend, comm)
