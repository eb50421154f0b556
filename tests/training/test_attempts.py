"""Attempts that end early on a real cluster, and those that go on from them."""

import pickle
import threading
import time
from contextlib import contextmanager
from functools import partial
from importlib import import_module

import dask.dataframe as dd
import optuna
import pytest
from distributed import get_worker
from fsspec.implementations.memory import MemoryFileSystem

import gpuboost as gb
from gpuboost.cluster import run_job
from gpuboost.engine import fit, tree_batches
from gpuboost.engine.boosting import trainer
from gpuboost.engine.boosting.learner import BoostingLearner
from gpuboost.engine.boosting.params import parse_params
from gpuboost.engine.boosting.trainer import BoostingTrainer
from gpuboost.engine.job import DatasetSpec, Job, TrainingRank
from gpuboost.training.checkpoint.format import from_bytes
from gpuboost.training.inputs import as_dataset, open_source
from gpuboost.training.state import TrainingState
from scheduler_plugins.reservations import handler
from tests.cluster.latch import Latch
from tests.clusters import patched_on_scheduler, start_cluster
from tests.samples import mixed_frame, with_label
from tests.training.interruptions import at_round, everything_in, raising

PRICES, TEST = (with_label(mixed_frame(rows, seed), "price") for rows, seed in ((1500, 0), (300, 1)))
PARAMS = {"device": "cpu", "eta": 0.9, "max_depth": 4}
_originals = []


@pytest.fixture(scope="module")
def client():
    with start_cluster(labelled=3) as cluster, cluster.client() as connected:
        connected.run(patch, tree_batches.__name__, "_SECONDS_BETWEEN_BATCHES", 0)
        yield connected


@pytest.fixture(scope="module")
def expected():
    return train(None)


def train(client, n_gpus=None, data=PRICES, **options):
    options |= {"num_boost_round": 99, "evals": {"test": TEST}, "early_stopping_rounds": 3}
    return gb.train(client, data, n_gpus, label="price", params=PARAMS, **options)


def patch(owner, name, value):
    owner = import_module(owner) if isinstance(owner, str) else owner
    _originals.append((owner, name, getattr(owner, name)))
    setattr(owner, name, value)


def unpatch():
    setattr(*_originals.pop())


@contextmanager
def sabotaged(client, worker, sabotage, *args):
    client.run(sabotage, *args, workers=[worker])
    try:
        yield
    finally:
        client.run(unpatch, workers=[worker])


def fail_in_round_two(error):
    patch(BoostingTrainer, "_checked", at_round(2, raising(error)))


def take_other_steps():
    start = BoostingTrainer.__init__
    other = parse_params(PARAMS | {"eta": 0.8})
    patch(BoostingTrainer, "__init__", lambda self, context, *_: start(self, context, other))


def misplace_thresholds():
    assemble = trainer.export_trees

    def shifted(*args):
        trees = assemble(*args)
        trees.threshold[:] += 1
        return trees

    patch(trainer, "export_trees", shifted)


def fit_on_rank(job, rank):
    return fit.fit(
        job, TrainingRank(device="cpu", threads=1, comm=rank.comm, inputs=rank.inputs, send=rank.send)
    )


class Attempts:
    def __init__(self, client):
        self.client, self.received = client, []
        roles = open_source(as_dataset(dd.from_pandas(PRICES, 1), "price"), 1).roles
        learner = BoostingLearner(parse_params(PARAMS), 99, early_stopping_rounds=3)
        self.state = TrainingState(
            Job(learner, DatasetSpec((roles, roles), evals={"test": 1}, has_checksums=True))
        )

    def run(self, ranks, parts, until=None, rows=PRICES):
        def keep(batch):
            self.state.add(batch)
            self.received += batch.rounds
            if self.state.rounds == until:
                raise InterruptedError

        frames = (dd.from_pandas(rows, npartitions=parts), TEST)
        inputs = [open_source(as_dataset(frame, "price"), ranks).partitions for frame in frames]
        with gb.reserve(self.client, ranks) as held:
            work = partial(fit_on_rank, self.state.remaining_job())
            first, *others = run_job(held, work, inputs, on_message=keep).results
        assert [other.last_batch for other in others] == [None] * (ranks - 1)
        if first.last_batch:
            keep(first.last_batch)


def test_attempts_on_any_workers_add_up_to_the_undisturbed_model_and_send_each_round_once(client, expected):
    attempts, last = Attempts(client), expected.best_iteration + 4
    assert attempts.state.rounds == 0
    for ranks, parts, until in ((2, 5, 1), (1, 3, 3), (3, 2, last - 1), (2, 7, last)):
        with pytest.raises(InterruptedError):
            attempts.run(ranks, parts, until)
        attempts.state = pickle.loads(pickle.dumps(attempts.state))  # As another process would take it over.
    attempts.run(3, 4)
    assert attempts.received == list(range(last))
    assert everything_in(attempts.state.model()) == everything_in(expected)


def test_data_that_changes_between_attempts_is_an_error(client):
    attempts = Attempts(client)
    with pytest.raises(InterruptedError):
        attempts.run(2, 4, until=2)
    swapped = PRICES.iloc[[*range(1498), 1499, 1498]].reset_index(drop=True)
    with pytest.raises(gb.DataError, match="data changed when it was loaded again: the features and labels"):
        attempts.run(3, 4, rows=swapped)
    assert attempts.state.rounds == 2


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("error", [ZeroDivisionError("own"), MemoryError("own"), gb.TrainingError("own")])
def test_the_caller_sees_a_ranks_own_error_and_the_workers_go_on(client, expected, tmp_path, rank, error):
    path = tmp_path / "job"
    with gb.reserve(client, 3) as held:
        failing = sabotaged(client, held.workers[rank], fail_in_round_two, error)
        with failing, pytest.raises(type(error), match="own") as caught:
            train(held, checkpoint=path)
        assert f"rank {rank}" in caught.value.__notes__[0]
        if rank == 0 and isinstance(error, gb.TrainingError):
            assert caught.value.model.history["test"]["rmse"] == expected.history["test"]["rmse"][:2]
            assert path.exists()
        assert everything_in(train(held, checkpoint=path)) == everything_in(expected)


@pytest.mark.parametrize("sabotage", [take_other_steps, misplace_thresholds])
def test_ranks_that_diverge_are_an_error(client, expected, tmp_path, sabotage):
    with gb.reserve(client, 2) as held:
        diverging = sabotaged(client, held.workers[1], sabotage)
        with diverging, pytest.raises(gb.TrainingError, match="ranks grew different trees"):
            train(held, checkpoint=tmp_path / "job")
        assert (tmp_path / "job").exists() == (sabotage is misplace_thresholds)
        assert train(held).fingerprint == expected.fingerprint


def test_a_cluster_refuses_a_checkpoint_of_other_data(client, tmp_path):
    train(None, checkpoint=tmp_path / "job")
    with pytest.raises(gb.DataError, match=r"checkpoint .* other data: .*had 1,500 rows and has 1,499"):
        train(client, 2, PRICES[:-1], checkpoint=tmp_path / "job")


def test_an_unwritable_place_fails_before_the_wait_for_workers(client, monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "pipe_file", lambda *args: raising(PermissionError())())
    with pytest.raises(gb.DataError, match=r"Cannot write the checkpoint memory://job.*PermissionError"):
        train(client, 9, checkpoint="memory://job", wait_for_workers=True, timeout=5)


def endless(client, n_gpus=None, **options):
    options = {"num_boost_round": 10**7, "evals": {"test": TEST}, **options}
    return gb.train(client, PRICES, n_gpus, label="price", params=PARAMS, **options)


def links_of(held):
    """Each rank's holder of the NCCL communicator, which an abort would replace."""

    def mark(comm):
        return vars(comm._nccl).setdefault("mark", (get_worker().address, time.time_ns()))

    return held.run(mark)


def tell_of_round_nine(folder):
    patch(BoostingTrainer, "_checked", at_round(9, Latch(folder).arrive))


def test_ranks_run_ahead_of_a_callback_which_still_ends_the_model_at_its_round(client, tmp_path):
    heard, path = [], tmp_path / "job"

    def callback(number, metrics):
        Latch(tmp_path).await_arrivals(1)
        heard.append((number, metrics["test"]["rmse"], threading.current_thread()))
        return number == 4

    expected = endless(None, num_boost_round=5)
    with gb.reserve(client, 3) as held:
        links = links_of(held)
        with sabotaged(client, held.workers[1], tell_of_round_nine, tmp_path):
            model = endless(held, callbacks=[callback], checkpoint=path)
        assert links_of(held) == links
    here = threading.current_thread()
    assert heard == [(number, value, here) for number, value in enumerate(expected.history["test"]["rmse"])]
    assert everything_in(model) == everything_in(expected)
    assert (sum(model.report.rows_per_worker), model.report.restarts) == (len(PRICES), 0)
    assert len(from_bytes(path.read_bytes()).batch.rounds) == 5


def test_optuna_prunes_trials_and_the_workers_are_free_or_still_linked(client):
    def objective(where, n_gpus, trial):
        def report(number, metrics):
            trial.report(metrics["test"]["rmse"], number)
            if trial.should_prune():
                raise optuna.TrialPruned

        return endless(where, n_gpus, callbacks=[report]).history["test"]["rmse"][-1]

    study = optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0, n_warmup_steps=3))
    with patched_on_scheduler(client, handler, "_VACATE_SECONDS", 30):  # A release then waits for slow ranks.
        study.optimize(partial(objective, client, 2), n_trials=1)
    assert not gb.status(client)["running"]
    with gb.reserve(client, 2) as held:
        links = links_of(held)
        study.optimize(partial(objective, held, None), n_trials=2)
        assert links_of(held) == links
    assert [(trial.state.name, trial.last_step) for trial in study.trials] == [("PRUNED", 3)] * 3


def test_several_ranks_go_on_from_a_model(client):
    model = endless(client, 3, num_boost_round=3, init_model=endless(None, num_boost_round=4))
    assert everything_in(model) == everything_in(endless(None, num_boost_round=7))
