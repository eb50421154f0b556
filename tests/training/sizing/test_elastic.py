"""Jobs that change their number of workers as they run."""

from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import dask.dataframe as dd
import pytest
from distributed import futures_of

import gpuboost as gb
from gpuboost.cluster import pending_resize
from gpuboost.search import trial_queue
from gpuboost.search.coordinator import SearchCoordinator
from gpuboost.training import executor, size_watch
from tests.cluster.latch import Latch
from tests.clusters import bytes_sent, eventually
from tests.faults.traps import set_trap
from tests.samples import mixed_frame, numeric_rows, with_label
from tests.training.sizing.resizing import (
    ENDLESS,
    FAST,
    SLOW,
    logging_rounds,
    make_rows_costly,
    set_link,
    train_on_1_then_3_then_1,
)

PRICES = with_label(mixed_frame(3000), "price")


def sizes_in(rounds):
    return [size for size, _ in groupby(size for size, _ in rounds)]


def test_a_job_goes_from_1_to_3_to_1_workers_and_ends_with_the_undisturbed_model(client, other, tmp_path):
    set_link(client, FAST)
    data, test = numeric_rows(60_000, 8), numeric_rows(500, 8, seed=1)
    options = {"params": {"max_depth": 3, "subsample": 0.9, "eta": 0.05}, "evals": {"test": test}}
    model, rounds = train_on_1_then_3_then_1(client, other, "n_workers", tmp_path / "log", data, **options)

    assert sizes_in(rounds) == [1, 3, 1]
    assert [number for _, number in rounds] == list(range(len(rounds)))  # None was grown twice.
    report = model.report
    assert (report.resizes, report.restarts, report.bytes_moved, report.rows_per_worker) == (
        2,
        0,
        0,
        [60_000],
    )
    options["params"]["device"] = "cpu"
    undisturbed = gb.train(None, data, num_boost_round=model.num_boosted_rounds, **options)
    assert (model.fingerprint, model.history) == (undisturbed.fingerprint, undisturbed.history)


def test_the_rows_that_each_size_fetched_are_counted(client, other, tmp_path, monkeypatch):
    set_link(client, FAST)
    make_rows_costly(monkeypatch.setattr)
    frame = client.persist(dd.from_pandas(PRICES, 6))
    eventually(lambda: all(future.done() for future in futures_of(frame)))
    before = bytes_sent(client)
    model, _ = train_on_1_then_3_then_1(client, other, "n_workers", tmp_path / "log", frame, label="price")
    assert model.report.resizes == 2
    assert model.report.bytes_moved == pytest.approx(bytes_sent(client) - before, rel=0.05)
    assert model.report.bytes_moved > 0


@pytest.mark.parametrize("moment", ["loading", "second batch of a forest"])
def test_a_forest_steps_down_with_its_trees_and_its_out_of_bag_score(
    cluster, client, other, tmp_path, moment
):
    latch, params = Latch(tmp_path), {"n_estimators": 200, "max_depth": 1, "oob_score": True, "device": "cpu"}
    data = numeric_rows(600, 3)
    held, open_executor = [], executor.ClusterExecutor.__init__
    set_trap(client, cluster.plain[0], moment, latch.hold)
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr(
            executor.ClusterExecutor,
            "__init__",
            lambda *given: held.append(given[1]) or open_executor(*given),
        )
        training = pool.submit(gb.train_forest, client, data, n_workers=(1, 3), elastic=True, params=params)
        latch.await_arrivals(1)
        waiting = pool.submit(gb.reserve, other, n_workers=2, timeout=20)
        eventually(lambda: pending_resize(held[0]) or len(held[0].workers) == 1)
        latch.open()
        with waiting.result():
            model = training.result()
    undisturbed = gb.train_forest(None, data, params=params)
    assert (model.fingerprint, model.history) == (undisturbed.fingerprint, undisturbed.history)
    assert (model.report.resizes, model.report.restarts, len(model.report.workers)) == (1, 0, 1)


def test_a_job_gives_back_workers_that_slow_it_and_does_not_take_them_again(client, tmp_path, monkeypatch):
    set_link(client, SLOW)
    monkeypatch.setattr(size_watch, "_TIMED_SECONDS", 0)
    options = {"n_workers": (1, 3), "elastic": True, "label": "price", "num_boost_round": ENDLESS}
    with logging_rounds(client, tmp_path / "log") as rounds:
        stop = [lambda *_: [size for size, _ in rounds()].count(1) > 150]
        model = gb.train(client, PRICES, params={"max_depth": 2}, callbacks=stop, **options)
        assert (sizes_in(rounds()), model.report.resizes) == ([3, 1], 1)


def test_a_submitted_job_steps_down_without_a_restart(client, other, tmp_path):
    set_link(client, FAST)
    latch = Latch(tmp_path)
    options = {"label": "price", "params": {"max_depth": 2, "device": "cpu"}}
    stop = [lambda *_: (latch.directory / "open").exists()]
    with logging_rounds(client, tmp_path / "log") as rounds:
        request = {"n_workers": (1, 3), "elastic": True, "callbacks": stop, "num_boost_round": ENDLESS}
        job = gb.submit(client, gb.train, PRICES, **request, **options)
        eventually(rounds, seconds=60)
        with gb.reserve(other, n_workers=2, timeout=20):
            eventually(lambda: sizes_in(rounds()) == [3, 1])
            last = rounds()[-1][1]
            eventually(lambda: (progress := job.status()["progress"]) and progress["done"] > last)
            latch.open()
            model = job.result()
    assert (model.report.resizes, job.status()["restarts"]) == (1, 0)
    undisturbed = gb.train(None, PRICES, num_boost_round=model.num_boosted_rounds, **options)
    assert model.fingerprint == undisturbed.fingerprint


def test_a_search_gains_and_loses_workers_between_fits_and_none_loads_twice(
    client, other, caplog, monkeypatch
):
    caplog.set_level("DEBUG", "gpuboost")
    monkeypatch.setattr(trial_queue, "_MIN_SAVED_SECONDS", -60)  # These fits are too short to repay anything.
    X, y = numeric_rows(600, 4)
    turns, take = [], SearchCoordinator._take  # For each rationed fit, the search's size and the group.

    def search(**placement):
        estimator = gb.BoostingRegressor(n_estimators=2, device="cpu", **placement)
        return gb.GridSearchCV(estimator, {"reg_lambda": list(range(40))}, cv=2).fit(X, y)

    def take_in_turn(coordinator, group):
        """Give each group one fit at each size until the last resize, so that the fits outlast any delay."""
        reservation = coordinator.executor.reservation
        if len(turns) == 1 + 3:
            return take(coordinator, group)
        if (turn := (len(reservation.workers), group)) in turns or (id := take(coordinator, group)) is None:
            return None
        turns.append(turn)
        if len(turns) in (1, 1 + 3):
            eventually(lambda: pending_resize(reservation), seconds=60)
        return id

    def wishes(dask_scheduler):
        holders = dask_scheduler.plugins["gpuboost"]._controller.cluster.elastic.values()
        return [holder.elasticity.wish.workers for holder in holders]

    def while_searching(condition):
        eventually(lambda: searching.done() or condition(), seconds=60)
        assert not searching.done(), searching.result()

    undisturbed = search()
    caplog.clear()
    monkeypatch.setattr(SearchCoordinator, "_take", take_in_turn)
    with ThreadPoolExecutor(1) as pool:
        with gb.reserve(other, n_workers=2):
            placement = {"n_workers": (1, 3), "elastic": True, "request": {"name": "job"}}
            searching = pool.submit(search, client=client, **placement)
            # Before its first fit it may wish for fewer, and would then grow in two steps.
            while_searching(lambda: turns and other.run_on_scheduler(wishes) == [3])
        while_searching(lambda: len(turns) == 1 + 3)
        with gb.reserve(other, n_workers=2, timeout=20):
            found = searching.result()

    assert [size for size, _ in turns] == [1, 3, 3, 3]
    assert (
        found.cv_results_["mean_test_score"].tolist() == undisturbed.cv_results_["mean_test_score"].tolist()
    )
    report = found.best_estimator_.model_.report
    assert (report.resizes, report.restarts, report.workers) == (2, 0, list(turns[0][1]))
    binned = [line for line in caplog.messages if line.startswith("Binned the data")]
    assert len(binned) == len(set(binned)) == 3


@pytest.mark.parametrize(
    ("workers", "before", "size", "after"),
    [
        ("abcde", ["abc"], 2, ["abc", "de"]),
        ("abcd", ["abc"], 2, ["abc"]),  # One more is of no use yet.
        ("abc", ["ab", "cd"], 2, ["ab"]),
        ("acde", ["ab", "cd"], 2, ["cd"]),
        ("a", ["ab"], 2, ["a"]),
        ("abcd", ["a", "b"], 2, ["ab", "cd"]),  # The bins have turned out to need two.
    ],
)
def test_groups_that_are_whole_stay_as_they_are(workers, before, size, after):
    assert trial_queue.regroup(list(workers), list(map(tuple, before)), size) == list(map(tuple, after))


@pytest.mark.parametrize("function", [gb.train, gb.train_forest, gb.cv, gb.tune])
def test_elastic_needs_a_client_and_a_range(client, function):
    for count in (None, 2, 0.5):
        with pytest.raises(gb.ReservationError, match="needs a range"):
            function(client, PRICES, count, label="price", elastic=True)
        with pytest.raises(gb.ReservationError, match="needs a range"):
            gb.submit(client, function, PRICES, count, label="price", elastic=True)
    with pytest.raises(gb.ReservationError, match=r"`elastic=`.* only through a Client"):
        function(None, PRICES, label="price", elastic=True)
    with gb.reserve(client) as held, pytest.raises(gb.ReservationError, match="only through a Client"):
        function(held, PRICES, label="price", elastic=True)
    with pytest.raises(gb.DataError, match="elastic must be"):
        function(client, PRICES, (1, 2), label="price", elastic="yes")
