"""Training on a real cluster: four labelled workers, which run the CPU engine, and one plain worker."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from distributed import get_task_stream, wait

import gpuboost as gb
from gpuboost.cli import main
from tests.clusters import bytes_sent, eventually, start_cluster
from tests.samples import FEATURES, LABELS, mixed_frame, numeric_rows, with_label

CPU = {"device": "cpu"}
# Sorted, so that the workers' shares are unalike.
FRAME = mixed_frame(6000).sort_values(["city", "size"], ignore_index=True)
PRICES = with_label(FRAME, "price")


@pytest.fixture(scope="module")
def cluster():
    with start_cluster(labelled=4, plain=1) as started:
        yield started


@pytest.fixture
def client(cluster):
    with cluster.client() as connected:
        yield connected
        eventually(lambda: not gb.status(connected)["running"])


@pytest.fixture(scope="module")
def expected():
    return gb.train(None, PRICES, label="price", params=CPU, num_boost_round=5).fingerprint


def train(client, data, n_gpus=None, **options):
    return gb.train(
        client, data, n_gpus, **{"label": "price", "params": CPU, "num_boost_round": 5, **options}
    )


def held_at(partition, folder):
    """Holds its rank in the loading phase until the test lets go."""
    Path(folder, "reached").touch()
    while not Path(folder, "go").exists():
        time.sleep(0.01)
    return partition


def test_two_jobs_take_two_gpus_each_while_other_work_keeps_off_them(cluster, client, expected, tmp_path):
    folders = [tmp_path / "first", tmp_path / "second"]
    with cluster.client() as second, cluster.client() as third, ThreadPoolExecutor(2) as pool:
        jobs = []
        try:
            for owner, folder in zip((client, second), folders, strict=True):
                folder.mkdir()
                data = dd.from_pandas(PRICES, npartitions=4)
                jobs.append(
                    pool.submit(train, owner, data.map_partitions(held_at, str(folder), meta=data), 2)
                )
                eventually((folder / "reached").exists, seconds=90)

            with get_task_stream(third) as ran:
                rows = dd.from_pandas(FRAME[["floor", "price"]], npartitions=6).shuffle(
                    "floor", shuffle_method="p2p"
                )
                assert len(third.compute(rows).result()) == len(FRAME)
                assert third.gather(third.map(abs, range(-20, 0))) == list(range(20, 0, -1))
            assert len(gb.status(third)["running"]) == 2
        finally:
            for folder in folders:
                (folder / "go").touch()
        models = [job.result() for job in jobs]

    assert any("shuffle" in str(task["key"]) for task in ran.data)
    assert {task["worker"] for task in ran.data} == set(cluster.plain)
    assert [len(model.report.workers) for model in models] == [2, 2]
    assert sorted(models[0].report.workers + models[1].report.workers) == sorted(cluster.labelled)
    assert [model.fingerprint for model in models] == [expected, expected]


@pytest.mark.parametrize("form", ["frame", "pair", "path"])
def test_no_row_moves_between_workers_from_parquet(client, tmp_path, form):
    rows = PRICES.drop(columns="shop")
    dd.from_pandas(rows, npartitions=6).to_parquet(tmp_path)
    lazy = dd.read_parquet(tmp_path)
    data = {"frame": lazy, "pair": (lazy.drop(columns="price"), lazy["price"]), "path": tmp_path}[form]
    before = bytes_sent(client)
    model = train(client, data, 3, label=None if form == "pair" else "price")
    assert bytes_sent(client) == before
    assert (model.report.bytes_moved, model.report.rows_per_worker) == (0, [2000] * 3)
    assert model.fingerprint == train(None, rows).fingerprint


@pytest.mark.parametrize("label", LABELS)
def test_one_model_for_any_workers_and_any_partitioning(client, label):
    def fit(where, source, workers=None):
        data, test = (
            gb.Dataset(s, label=label, weight="weight", features=FEATURES) for s in (source, FRAME[:2])
        )
        model = gb.train(
            where, data, workers, params=CPU, num_boost_round=4, evals={"train": data, "test": test}
        )
        assert len(model.report.workers) == (workers or 0)
        return model.fingerprint, model.history

    uneven = dd.from_pandas(FRAME, npartitions=1).repartition(divisions=[0, 1, 50, 5000, 5999])
    alone = fit(None, FRAME)
    for source in (dd.from_pandas(FRAME, npartitions=1), dd.from_pandas(FRAME, npartitions=7), uneven, FRAME):
        assert [fit(client, source, workers) for workers in (1, 2, 3)] == [alone] * 3


def test_persisted_rows_attract_the_job(cluster, client, expected):
    holders = cluster.labelled[2:]
    parts = [
        client.scatter(part, workers=[holder])
        for part, holder in zip((PRICES[:3000], PRICES[3000:]), holders, strict=True)
    ]
    model = train(client, dd.from_delayed(parts, meta=PRICES[:0]), 2)
    assert (sorted(model.report.workers), model.report.bytes_moved) == (sorted(holders), 0)
    assert model.fingerprint == expected


def test_rows_on_another_worker_move_once_and_are_counted(cluster, client, expected):
    persisted = client.persist(dd.from_pandas(PRICES, npartitions=4), workers=cluster.plain)
    with client.as_current():
        wait(persisted)
    before = bytes_sent(client)
    model = train(client, persisted, 2)
    assert model.report.bytes_moved == pytest.approx(bytes_sent(client) - before, rel=0.05)
    assert model.report.bytes_moved > 6000 * 8 * 5
    assert model.fingerprint == expected


def test_a_reservation_stands_in_for_the_client_and_outlives_a_failed_job(client, expected):
    dirty = dd.from_pandas(PRICES.assign(price=PRICES["price"].mask(PRICES.index == 5000)), npartitions=2)
    with gb.reserve(client, n_gpus=2) as gpus:
        with pytest.raises(
            gb.DataError, match=r"Partition 1: .*'price' is missing .* 1 row \(first: row 2,000\)"
        ):
            train(gpus, dirty)
        model = train(gpus, PRICES)
        with pytest.raises(gb.ReservationError, match="n_gpus"):
            train(gpus, PRICES, 1)
    assert (model.report.workers, model.fingerprint) == (gpus.workers, expected)


def test_cpu_workers_train_with_a_progress_bar_and_stop_early(cluster, client, capsys):
    options = {"evals": {"test": with_label(mixed_frame(500, 1), "price")}, "early_stopping_rounds": 2}
    model = train(client, PRICES, n_workers=1, params={}, num_boost_round=99, progress=True, **options)
    assert (model.report.workers, model.report.device) == (cluster.plain, "cpu")
    assert f"{model.best_iteration + 3}/99" in capsys.readouterr().err
    assert train(client, PRICES, 3, num_boost_round=99, **options).fingerprint == model.fingerprint


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"n_gpus": 2, "params": {}}, gb.TrainingError, 'Cannot train on a GPU here.*device="cpu"'),
        ({"n_workers": 1, "params": {"device": "cuda"}}, gb.TrainingError, "needs GPU workers"),
        ({"n_gpus": 5}, gb.ReservationError, "5.*4"),
        ({"n_gpus": 1, "timeuot": 3}, TypeError, "timeuot"),
    ],
)
def test_nothing_falls_back_in_silence(client, options, error, message):
    with pytest.raises(error, match=message):
        train(client, PRICES, **options)


def test_predictions_over_dask_are_computed_on_the_workers(client):
    model = train(None, PRICES)
    lazy = model.predict(dd.from_pandas(PRICES, npartitions=3))
    np.testing.assert_array_equal(client.compute(lazy).result(), model.predict(PRICES))


def test_the_commands_work_through_a_scheduler(cluster, tmp_path):
    rows, saved = tmp_path / "rows.parquet", tmp_path / "model.json"
    PRICES.to_parquet(rows)
    arguments = [
        "train",
        rows,
        "--label",
        "price",
        "--out",
        saved,
        "--rounds",
        5,
        "-p",
        "device=cpu",
        "--gpus",
        2,
    ]
    done = CliRunner().invoke(main, [*map(str, arguments), "--scheduler", cluster.address])
    assert "with 2 CPU workers" in done.output

    with start_cluster(labelled=0, plain=1) as plain:
        arguments = ["predict", saved, rows, "--out", tmp_path / "out.parquet", "--scheduler", plain.address]
        assert CliRunner().invoke(main, list(map(str, arguments))).exit_code == 0
    predictions = pd.read_parquet(tmp_path / "out.parquet")["prediction"]
    np.testing.assert_array_equal(predictions, gb.load(saved).predict(pd.read_parquet(rows)))


def test_labels_that_are_exchanged_to_meet_their_rows_count_as_moved(client):
    values, label = numeric_rows(1000, 3)
    frame = dd.from_pandas(pd.DataFrame(values), npartitions=2)
    models = [
        gb.train(client, (frame, da.from_array(label, chunks=(cuts,))), 2, params=CPU, num_boost_round=1)
        for cuts in ((500, 500), (900, 100))
    ]
    assert [model.report.bytes_moved for model in models] == [0, label.nbytes]
    assert models[0].fingerprint == models[1].fingerprint
