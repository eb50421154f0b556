"""A trial: one fit of a search, on one fold, observed after some of its rounds."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.binning.pages import BinnedMatrix
from gpuboost.engine.context import TrainContext
from gpuboost.engine.folds import Fold, RowMask, runs_of
from gpuboost.engine.learner import Learner, Trainer
from gpuboost.engine.round_buffers import STRETCH_ROUNDS
from gpuboost.engine.tree_batches import GrownRounds, TreeBatch, history_of
from gpuboost.kernels.backend import Backend
from gpuboost.runtime.arrays import Array


@dataclass(frozen=True, eq=False, kw_only=True)
class Trial:
    """A request for one fit."""

    id: int
    learner: Learner
    fold: Fold | None  # None for all rows.
    stops: tuple[int, ...]  # Rising numbers of rounds, after each of which it takes a snapshot.
    margins: tuple[str, ...] = ()  # The fold's masks whose rows' margins are wanted in each snapshot.
    wants_trees: bool = False
    may_continue: bool = False  # Whether its rounds are kept for a later trial with its id.
    # If set, it has one stop, and grows in stretches of rounds until then, until this time runs out, or until
    # early stopping says so. With early stopping, it goes back to the end of the best stretch.
    max_seconds: float | None = None


@dataclass(frozen=True)
class TrialSnapshot:
    """A trial's state at one of its stops. Only the first rank of a worker group has the margins."""

    seconds: float  # Since the trial began.
    margins: dict[str, np.ndarray]  # float32 [outputs, rows], in the data's order.


@dataclass(frozen=True)
class TrialResult:
    """What a trial has grown."""

    trial: int
    rounds: TreeBatch  # With the header and the history, and the trees if they were wanted.
    snapshots: list[TrialSnapshot]


@dataclass(frozen=True)
class TrialFailure:
    """The error that has ended a trial."""

    trial: int
    error: Exception


def run_trial(trial: Trial, context: TrainContext, setup_lock: AbstractContextManager[object]) -> TrialResult:
    """Grow a trial's rounds, and hold `setup_lock` while each trainer is made.

    The rounds are kept with the dataset. After an interruption, only a trial with `max_seconds` starts anew.
    """
    start, done = time.perf_counter(), context.dataset.trial_rounds.setdefault(trial.id, [])
    del done[min(context.comm.allgather(len(done))) :]

    def new_trainer() -> Trainer:
        with setup_lock:
            return trial.learner.trainer(context)

    if trial.max_seconds is None:
        trainer, snapshots = _grow_to_stops(trial, new_trainer, context, done, start)
    else:
        trainer, snapshots = _grow_in_stretches(trial, new_trainer(), context, done, start)

    grown = [one for one in done if one.rounds.stop <= trial.stops[-1]]
    trees = trainer.export(grown if trial.wants_trees else [])
    if trial.fold is None:  # A fold's scores show how it fared; this is the model that a search returns.
        trainer.finish()
    rounds = range(grown[-1].rounds.stop if grown else 0)
    return TrialResult(trial.id, TreeBatch(rounds, trees, history_of(grown), trainer.header), snapshots)


def _grow_to_stops(
    trial: Trial,
    new_trainer: Callable[[], Trainer],
    context: TrainContext,
    done: list[GrownRounds],
    start: float,
) -> tuple[Trainer, list[TrialSnapshot]]:
    stops_early = bool(trial.learner.early_stopping_rounds)
    ends = _best_ends(trial, new_trainer(), done) if stops_early else trial.stops
    trainer, snapshots = new_trainer(), []
    for begin, end in pairwise([0, *ends]):
        # With early stopping the rounds exist already, and are replayed only for their margins.
        if trial.margins or not stops_early:
            deque(_advance(trainer, range(begin, end), done), maxlen=0)
        snapshots.append(_snapshot(trial, trainer.margins() if trial.margins else [], context, start))
    return trainer, snapshots


def _grow_in_stretches(
    trial: Trial, trainer: Trainer, context: TrainContext, done: list[GrownRounds], start: float
) -> tuple[Trainer, list[TrialSnapshot]]:
    """Grow `STRETCH_ROUNDS` rounds at a time, and keep the rounds and margins up to the best such stretch.

    Within a stretch a GPU may run ahead, so only at its end do the margins match the rounds so far.
    """
    assert trial.max_seconds is not None
    by_round, by_stretch = trial.learner.early_stopping({}), trial.learner.early_stopping({})
    rounds = trial.stops[-1]
    best_margins = [
        context.backend.row_array(one.shape, np.float32) for one in trainer.margins() if trial.margins
    ]
    grown, best_end = [], 0
    for one in trainer.grow(range(rounds), meanwhile=lambda: None):
        grown.append(one)
        by_round.add(one.metrics)
        if len(grown) % STRETCH_ROUNDS and len(grown) < rounds:
            continue
        by_stretch.add(one.metrics)
        if by_stretch.best_round in (None, (len(grown) - 1) // STRETCH_ROUNDS):
            best_end = len(grown)
            for best, margins in zip(best_margins, trainer.margins(), strict=False):
                best[:] = margins
        is_late = time.perf_counter() - start > trial.max_seconds
        if by_round.should_stop or any(context.comm.allgather(is_late)):
            break
    done[:] = grown[:best_end]
    return trainer, [_snapshot(trial, best_margins, context, start)]


def _snapshot(trial: Trial, pages: Sequence[Array], context: TrainContext, start: float) -> TrialSnapshot:
    data, backend, comm = context.dataset.scored_training_rows, context.backend, context.comm
    margins = {
        name: gather_rows(pages, data, getattr(trial.fold, name), backend, comm) for name in trial.margins
    }
    return TrialSnapshot(time.perf_counter() - start, margins)


def _advance(trainer: Trainer, numbers: range, done: list[GrownRounds]) -> Iterator[GrownRounds]:
    """Replay those of the rounds that are `done`, and grow the others."""
    if known := [one for one in done if one.rounds.start in numbers]:
        trainer.replay(known)
        yield from known
    if rest := range(known[-1].rounds.stop if known else numbers.start, numbers.stop):
        for grown in trainer.grow(rest, meanwhile=lambda: None):
            done.append(grown)
            yield grown


def _best_ends(trial: Trial, trainer: Trainer, done: list[GrownRounds]) -> list[int]:
    """Find where early stopping ends the model of each stop.

    It takes a trainer of its own, whose margins have gone past those ends by the time they are known.
    """
    early_stopping, ends = trial.learner.early_stopping({}), [0]
    for grown in _advance(trainer, range(trial.stops[-1]), done):
        early_stopping.add(grown.metrics)
        ends.append(len(ends) if early_stopping.best_round is None else early_stopping.best_round + 1)
        if early_stopping.should_stop:
            break
    del done[len(ends) - 1 :]
    return [ends[min(stop, len(done))] for stop in trial.stops]


def gather_rows(
    pages: Sequence[Array], data: BinnedMatrix, mask: RowMask | None, backend: Backend, comm: Communicator
) -> np.ndarray:
    """Gather each page's `[outputs, rows]` on the first rank: all ranks' chosen rows, in the data's order."""
    runs = []
    for values, page in zip(map(backend.download, pages), data.pages, strict=True):
        for run, begin, end in zip(np.split(values, page.runs[1:, 0], axis=1), *runs_of(page), strict=True):
            runs.append((begin, run.compress(mask.between(begin, end), axis=1) if mask else run))
    runs = [run for of_rank in comm.exchange([runs, *[[]] * (comm.size - 1)]) for run in of_rank]
    runs.sort(key=lambda run: run[0])
    return np.concatenate([values for _, values in runs], axis=1) if runs else np.empty((0, 0))
