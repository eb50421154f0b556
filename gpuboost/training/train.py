"""`train`: reserve, train, release."""

import inspect
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial
from numbers import Integral
from typing import Any

from distributed import Client

from gpuboost.checks import flag, whole_number
from gpuboost.cluster import (
    Attempt,
    Count,
    OnWait,
    RankContext,
    Reservation,
    awaitable,
    capacities_of,
    holds_gpus,
    persevere,
    reserve,
    reserve_for_job,
    run_job,
    share_of,
)
from gpuboost.collective import Communicator, SingleRank
from gpuboost.data import Dataset
from gpuboost.data.notices import warn
from gpuboost.data.partitions import naming_evaluation_set
from gpuboost.engine.boosting import DIVERGED
from gpuboost.engine.deltas import Delta
from gpuboost.engine.fit import fit
from gpuboost.engine.job import Fitted, Host, Job
from gpuboost.engine.params import parse_params
from gpuboost.errors import DataError, GPUBoostError, ReservationError, TrainingError
from gpuboost.model import Model
from gpuboost.model.report import Report
from gpuboost.model.storage import contents_of
from gpuboost.runtime.threads import available_cores
from gpuboost.training.callbacks import Callback, check_callbacks
from gpuboost.training.checkpoint import checkpointing
from gpuboost.training.devices import device_in_process, device_on_workers
from gpuboost.training.initial import inherit
from gpuboost.training.journal import Journal
from gpuboost.training.libsvm import for_training
from gpuboost.training.progress import Progress, showing_progress
from gpuboost.training.sites import open_site
from gpuboost.training.sources import Source, as_dataset, as_evaluation_set, open_source, require_label_apart

_MOST_PARTS = 4096
_FOR_XGBOOSTS_KEYWORDS = {
    "xgb_model": "`init_model=`",
    "verbose_eval": "`progress=`, or `callbacks=[print]`",
    "evals_result": "the model's `history`",
    "obj": "`objective` in params",
    "custom_metric": "`eval_metric` in params",
    "feval": "`eval_metric` in params",
}


class DatasetOfClasses(Dataset):
    """Its label names classes even if it holds plain numbers."""


@awaitable
def train(
    client: Client | Reservation | None,
    data: Any,
    n_gpus: Count | float | None = None,
    *,
    n_workers: Count | None = None,
    label: Any = None,
    params: Mapping[str, Any] | None = None,
    num_boost_round: int = 100,
    evals: Mapping[str, Any] | None = None,
    early_stopping_rounds: int | None = None,
    maximize: bool | None = None,
    callbacks: Sequence[Callback] | None = None,
    init_model: Any = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    **request: Any,
) -> Model:
    """Reserve workers, grow boosted trees on them, and release them.

    After a lost worker or a preemption the job resumes, and gives the same model.

    Parameters
    ----------
    client
        A Dask `Client`; a `Reservation`, to use its workers; or `None`, to train in this process.
    data
        A frame or a Parquet or CSV path, with `label`; a LIBSVM path; a pair `(X, y)`; or a `Dataset`.
    n_gpus, n_workers
        How many GPU workers, or how many CPU workers. With neither: one GPU if there is any, else one
        CPU worker. As in `reserve`, also a range `(least, most)`, or a fraction of one GPU.
    label
        The column to learn, in `data` and in `evals`; or a list of them.
    params
        XGBoost's parameters.
    evals
        Data to score after every round, by name. The scores are in `model.history`.
    early_stopping_rounds
        Stop when the last metric of the last of `evals` has not improved for this many rounds. The model
        then ends at its best round.
    maximize
        Whether that metric improves by rising. By default its name decides.
    callbacks
        Each is called as `callback(round, metrics)` in this process, once for every round, in order.
        `metrics[eval_name][metric]` is a number. Returning `True` ends the model at that round.
    init_model
        A `Model`, a model file, a fitted estimator or XGBoost's Booster. The rounds are added to a copy.
    checkpoint
        A path or an fsspec URL where this process keeps the finished rounds. The same call resumes from it.
    progress
        Whether to show a progress bar; by default, only in a terminal or a notebook. Without a bar,
        progress and the reason for a wait are logged, unless this is `False`.
    **request
        Keywords of `reserve`, such as `timeout`.
    """
    if not isinstance(client, Client | Reservation | None):
        raise TypeError(f"client must be a Client, a Reservation or None; got a {type(client).__name__}.")
    _require_known_keywords(request)
    if not isinstance(client, Client) and (request or (client and (n_gpus or n_workers))):
        unused = next(iter(request), "n_gpus" if n_gpus else "n_workers")
        raise ReservationError(
            f"train got `{unused}=`, which it cannot use here: it reserves only through a Client."
        )
    datasets, eval_inputs = _datasets(data, label, evals)
    rounds = whole_number(0)("num_boost_round", num_boost_round)
    parsed, listeners = parse_params(params, rounds), check_callbacks(callbacks)
    initial = None if init_model is None else contents_of(getattr(init_model, "model_", init_model))
    parsed = inherit(initial, parsed, params or {}) if initial else parsed
    patience = _patience(early_stopping_rounds, eval_inputs)
    datasets[0] = for_training(datasets[0], len(initial.schema.features) if initial else 0)
    ranks = _expected_ranks(client, n_gpus or n_workers, request)
    sources = _open(datasets, eval_inputs, ranks, has_schema=initial is not None)
    job = Job(
        parsed,
        rounds,
        patience,
        tuple(source.roles for source in sources),
        eval_inputs,
        # Without workers to lose or a checkpoint, nothing could resume, so the data need not be hashed.
        is_resumable=client is not None or checkpoint is not None,
        maximize=None if maximize is None else flag("maximize", maximize),
        initial=initial,
        may_halt=bool(listeners),
        has_classes=isinstance(data, DatasetOfClasses),
    )
    journal = Journal(job, listeners)
    with (
        checkpointing(checkpoint, job, journal),
        _giving_errors_the_model(journal),
        showing_progress(progress, rounds) as shown,
    ):
        plan = _Plan(job, sources, journal, shown)
        plan.raise_if_a_callback_did()  # On a round from the checkpoint.
        if client is None:
            return plan.run_here(device_in_process(parsed.device, n_gpus, n_workers))
        on_wait = None if progress is False else shown.wait
        if isinstance(client, Reservation):
            return plan.run_on(client, on_wait, waited=0.0)
        shown.say("waiting for workers")
        start, near = time.perf_counter(), [source.partitions for source in sources]
        with reserve_for_job(
            client, n_gpus, n_workers, near=near, resumes=True, on_wait=on_wait, **request
        ) as held:
            return plan.run_on(held, on_wait, waited=time.perf_counter() - start)


def _require_known_keywords(request: Mapping[str, Any]) -> None:
    if not request:
        return
    known = [*inspect.signature(train).parameters, *inspect.signature(reserve).parameters]
    for name in request:
        if name in _FOR_XGBOOSTS_KEYWORDS:
            raise TypeError(f"train takes no keyword {name!r}. Use {_FOR_XGBOOSTS_KEYWORDS[name]}.")
        if name not in known:
            hints = [f" Did you mean {nearest!r}?" for nearest in get_close_matches(name, known, 1, 0.75)]
            raise TypeError(f"train takes no keyword {name!r}.{''.join(hints)}")


@contextmanager
def _giving_errors_the_model(journal: Journal) -> Iterator[None]:
    try:
        yield
    except GPUBoostError as error:
        error.model = journal.model_so_far()
        raise


@dataclass(frozen=True)
class _Plan:
    """Each attempt goes on from the rounds that earlier ones left in the journal."""

    job: Job
    sources: list[Source]
    journal: Journal
    progress: Progress

    def run_here(self, device: str) -> Model:
        return self._heeding_callbacks(partial(self._attempt_here, device))

    def run_on(self, reservation: Reservation, on_wait: OnWait | None, waited: float) -> Model:
        def work(attempt: Attempt) -> Model:
            return self._heeding_callbacks(partial(self._attempt_on, reservation, waited, attempt))

        self.progress.report_to(reservation)
        return persevere(reservation, work, lambda: self.journal.rounds, on_wait)

    def raise_if_a_callback_did(self) -> None:
        if self.journal.callback_error is not None:
            raise self.journal.callback_error

    def _heeding_callbacks(self, attempt: Callable[[], Model]) -> Model:
        """What befalls ranks that have run ahead of a callback must not change the outcome."""
        was_halted = self.journal.is_halted
        try:
            model = attempt()
        except Exception as error:
            is_ahead = isinstance(error, TrainingError) and self.journal.is_halted and not was_halted
            if self.journal.callback_error is None and (not is_ahead or str(error) == DIVERGED):
                raise
            model = None
        self.raise_if_a_callback_did()
        return model or attempt()  # This one grows nothing, and is for the report.

    def _attempt_here(self, device: str) -> Model:
        self.progress.say("loading")
        inputs, comm = [source.partitions.local() for source in self.sources], Communicator(SingleRank())
        with open_site() as site:
            host = Host(device, available_cores(), comm, lambda: self.journal.is_halted, site)
            fitted = fit(self.journal.remaining_job(), inputs, host, self._keep)
        return self._finish([fitted], Report([], [], 0, device, {"reserving": 0.0}))

    def _attempt_on(self, reservation: Reservation, waited: float, attempt: Attempt) -> Model:
        device = device_on_workers(self.job.params.device, holds_gpus(reservation))
        self.progress.say("loading")
        capacities = capacities_of(reservation, self.job.params.memory_limit)
        sources = [source.cut_for(capacities) for source in self.sources]
        job = replace(self.journal.remaining_job(), roles=tuple(source.roles for source in sources))
        work = partial(_fit_on_rank, job, device, share=share_of(reservation))
        inputs = [source.partitions for source in sources]
        done = run_job(reservation, work, inputs, on_message=self._keep, capacities=capacities)
        seconds = {"reserving": waited + attempt.seconds_waited}
        bytes_moved = done.bytes_moved + sum(rank.bytes_moved for rank in done.results)
        report = Report(done.workers, [], bytes_moved, device, seconds, attempt.restarts)
        return self._finish(done.results, report)

    def _keep(self, delta: Delta | None) -> bool:
        """Returns whether the ranks should halt."""
        if delta:
            self.journal.add(delta)
        self.progress.update(self.journal.rounds, self.journal.last_metrics)
        return self.journal.is_halted

    def _finish(self, ranks: Sequence[Fitted], report: Report) -> Model:
        start = time.perf_counter()
        self._keep(ranks[0].rest)
        for message in ranks[0].warnings:
            warn(message)
        contents = self.journal.contents()
        seconds = report.seconds | {phase: max(r.seconds[phase] for r in ranks) for phase in ranks[0].seconds}
        seconds["training"] += time.perf_counter() - start
        rows = [rank.rows for rank in ranks]
        pages = {tier: sum(rank.pages[tier] for rank in ranks) for tier in ranks[0].pages}
        return Model(contents, replace(report, rows_per_worker=rows, seconds=seconds, pages=pages))


def _fit_on_rank(job: Job, device: str, rank: RankContext, share: float = 1.0) -> Fitted:
    with open_site(share) as site:
        return fit(job, rank.inputs, Host(device, rank.threads, rank.comm, rank.is_halted, site), rank.send)


def _datasets(data: Any, label: Any, evals: Any) -> tuple[list[Dataset], dict[str, int]]:
    """The training data comes first. An evaluation set that is the very same object is loaded only once."""
    if not isinstance(evals, Mapping | None) or not all(isinstance(name, str) for name in evals or ()):
        raise DataError('evals must be a dict from names to data, such as {"test": test_rows}.')
    datasets, inputs = [as_dataset(data, label)], {}
    own_label = datasets[0].label
    if (
        label is not None
        and own_label is not label
        and not (isinstance(own_label, str | list) and type(label) is type(own_label) and own_label == label)
    ):
        raise DataError("The label is given twice: by `label=`, and with the data. Keep one.")
    for name, rows in (evals or {}).items():
        inputs[name] = 0 if rows is data else len(datasets)
        if rows is not data:
            datasets.append(as_evaluation_set(rows, datasets[0]))
    return datasets, inputs


def _open(
    datasets: Sequence[Dataset], eval_inputs: Mapping[str, int], ranks: int, has_schema: bool
) -> list[Source]:
    """With a schema from an initial model, the training data too is read as evaluation sets are."""
    require_label_apart(datasets[0])
    sources = [open_source(datasets[0], ranks, for_evaluation=has_schema)]
    for name, index in eval_inputs.items():
        if index:
            with naming_evaluation_set(name):
                sources.append(open_source(datasets[index], ranks, for_evaluation=True))
    return sources


def _patience(early_stopping_rounds: Any, evals: Mapping[str, int]) -> int | None:
    if early_stopping_rounds is None:
        return None
    if not evals:
        raise DataError("early_stopping_rounds needs rows to watch. Pass `evals=`.")
    return whole_number(1)("early_stopping_rounds", early_stopping_rounds)


def _expected_ranks(client: Any, count: Any, request: Mapping[str, Any]) -> int:
    """Only a hint for cutting up the data: the scheduler judges the request itself."""
    if isinstance(client, Reservation):
        return len(client.workers)
    named = request.get("workers")
    count = count[-1] if isinstance(count, list | tuple) and count else count
    count = count or (len(named) if isinstance(named, list | tuple | set) else 1)
    return min(int(count), _MOST_PARTS) if isinstance(count, Integral) and int(count) > 1 and client else 1
