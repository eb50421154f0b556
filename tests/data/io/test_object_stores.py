"""Reading from and writing to S3, against moto. `s3` changes the store as another process would."""

import gzip
import pickle
import socket
import traceback
from uuid import uuid4

import fsspec
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import gpuboost as gb
from gpuboost.cli import main
from gpuboost.data.io import open_table
from gpuboost.runtime.storage import redact
from gpuboost.training.inputs import cache_key
from tests.data.io.reading import read

boto3 = pytest.importorskip("boto3")
moto_server = pytest.importorskip("moto.server")
s3fs = pytest.importorskip("s3fs")

ROWS = pd.DataFrame({"x": np.arange(40.0), "y": np.arange(40.0) % 7})
CSV = ROWS.to_csv(index=False).encode()


class Bucket:
    def __init__(self, client):
        self.client, self.name = client, f"b{uuid4().hex}"
        self.url = f"s3://{self.name}"
        client.create_bucket(Bucket=self.name)

    def put(self, key, data=b""):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def keys(self):
        return [each["Key"] for each in self.client.list_objects_v2(Bucket=self.name).get("Contents", [])]

    def signed(self, key):
        return self.client.generate_presigned_url("get_object", {"Bucket": self.name, "Key": key})


@pytest.fixture(scope="module")
def client():
    server = moto_server.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ACCESS_KEY_ID", "dummy")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
        yield boto3.client("s3", endpoint_url=endpoint)
    s3fs.S3FileSystem.clear_instance_cache()
    server.stop()


@pytest.fixture
def s3(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ROWS.to_csv("rows.csv", index=False)
    return Bucket(client)


def run(*words):
    return CliRunner().invoke(main, words, catch_exceptions=False)


def fit(data, rounds=2, **options):
    return gb.train(None, data, label="y", num_boost_round=rounds, **options)


@pytest.mark.parametrize("source", ["rows", "rows/", "rows/*.csv", "r*/*"])
def test_files_that_were_added_or_removed_since_the_last_listing_are_seen(s3, source):
    s3.put("rows/1.csv", b"a\n1\n")
    assert read(f"{s3.url}/{source}")["a"].to_pylist() == [1]
    fsspec.filesystem("s3").ls(f"{s3.name}/rows")  # The user's own code fills the same cache.
    s3.put("rows/2.csv", b"a\n2\n")
    s3.client.delete_object(Bucket=s3.name, Key="rows/1.csv")
    assert read(f"{s3.url}/{source}")["a"].to_pylist() == [2]


def test_a_worker_reads_the_whole_of_a_file_that_grew_since_it_listed_it(s3):
    s3.put("rows.parquet", ROWS[:3].to_parquet())
    fs = fsspec.filesystem("s3")
    stale = fs.ls(s3.name, detail=True)
    s3.put("rows.parquet", ROWS.to_parquet())
    (split,) = open_table(f"{s3.url}/rows.parquet").splits
    fs.dircache[s3.name] = stale
    assert split().to_pandas().equals(ROWS)


def test_a_replaced_model_and_checkpoint_are_read_as_they_are_now(s3, tmp_path):
    for rounds in (1, 3):
        fit(ROWS, rounds, checkpoint="job").save("m.json")
        for name in ("m.json", "job"):
            s3.put(name, (tmp_path / name).read_bytes())
        assert gb.load(f"{s3.url}/m.json").num_boosted_rounds == rounds
        with pytest.raises(gb.DataError, match="other data"):
            fit(ROWS[1:], 5, checkpoint=f"{s3.url}/job")
        fsspec.filesystem("s3").ls(s3.name)


def test_cached_data_is_not_used_for_a_file_that_changed(s3):
    keys = set()
    s3.put("rows.csv", CSV)
    sources = [f"{s3.url}/rows.csv", s3.signed("rows.csv")]
    for data in (CSV, CSV.replace(b"39", b"93")):
        s3.put("rows.csv", data)
        keys.update(cache_key([gb.Dataset(source, label="y")]) for source in sources * 2)
    assert len(keys) == 4


@pytest.mark.parametrize("source", ["rows", "rows/", "rows/*", "rows/**", "row*"])
def test_folder_markers_are_not_data(s3, source):
    for marker in (
        "rows",
        "rows/",
        "rows_$folder$",
        "rows/k=1",
        "rows/k=1/",
        "rows/k=2_$folder$",
        "rows/k=3/",
    ):
        s3.put(marker)
    s3.put("rows/k=1/a.parquet", ROWS.to_parquet())
    s3.put("rows/k=2/a.parquet", ROWS.to_parquet())
    assert read(f"{s3.url}/{source}")["k"].to_pylist() == [1] * 40 + [2] * 40


def test_a_partition_of_a_remote_table_is_refused(s3):
    s3.put("table/_delta_log/00000000000000000000.json", b"{}")
    s3.put("table/k=1/a.parquet", ROWS.to_parquet())
    for source in ("table/k=1", "table/*/*.parquet"):
        with pytest.raises(gb.DataError, match="table is a Delta table"):
            read(f"{s3.url}/{source}")


@pytest.mark.parametrize(
    ("key", "data"),
    [("r.csv.gz", gzip.compress(CSV)), ("r.csv", CSV), ("r.parquet", ROWS.to_parquet())],
    ids=len,
)
def test_a_signed_url_is_read_by_its_suffix(s3, key, data):
    s3.put(key, data)
    assert fit(s3.signed(key)).fingerprint == fit(ROWS).fingerprint


@pytest.mark.parametrize(
    ("key", "option"), [("r.svm.gz", ""), ("r.gz", "&format=libsvm"), ("r.gz", "?format=libsvm")]
)
def test_a_signed_url_may_be_libsvm(s3, key, option):
    s3.put(key, gzip.compress(b"1 0:1\n3 0:2\n"))
    assert gb.train(None, s3.signed(key) + option, num_boost_round=0).predict([[1]]).tolist() == [2]


@pytest.mark.parametrize(
    ("key", "data", "message"),
    [
        ("absent.csv", None, "404"),
        ("cut.csv.gz", gzip.compress(CSV)[:-30], "cannot be read"),
        ("ragged.csv", CSV + b"1,2,3\n", "line 42"),
        ("names.csv", b"a,b\n1,2\n", "no column 'y'"),
        ("labels.csv", CSV + b"1,\n", "label 'y'"),
        ("cut.parquet", ROWS.to_parquet()[:-9], "cannot be read"),
        ("empty.svm", b"\n", "no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_error_shows_a_signature(s3, key, data, message):
    if data:
        s3.put(key, data)
    url = s3.signed(key) + "&token=hush"
    with pytest.raises(gb.DataError, match=message) as caught:
        fit(url)
    shown = "".join(traceback.format_exception(caught.value))
    for command in (
        ["train", url, "--label", "y", "--out", "m.json"],
        ["predict", url, url, "--out", "p.csv"],
    ):
        shown += run(*command).output
    assert key in shown
    assert "hush" not in shown
    assert "Signature" not in shown


def test_what_dask_may_log_of_a_split_has_no_signature(s3):
    s3.put("rows.csv", CSV)
    splits = pickle.loads(pickle.dumps(open_table(s3.signed("rows.csv")).splits))
    assert "rows.csv" in repr(splits)
    assert "Signature" not in repr(splits)


def test_no_error_shows_a_password(s3):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        server = f"ftp://ann:hush-hush@127.0.0.1:{unused.getsockname()[1]}"
        model = fit(ROWS)
        for base in (server, "s3://ann:hush-hush@bucket", "unknown://ann:hush-hush@bucket"):
            for attempt in (
                lambda url: fit(f"{url}/rows.csv"),
                lambda url: fit(ROWS, checkpoint=f"{url}/job"),
                lambda url: gb.load(f"{url}/m.json"),
                lambda url: model.save(f"{url}/m.json"),
                lambda url: model.save(f"{url}/m.txt"),
            ):
                with pytest.raises(gb.DataError) as caught:
                    attempt(base)
                assert "hush" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://host/a.csv?sig=s&b=c", "https://host/a.csv?***"),
        ("https://token@host:8080/a.csv?s", "https://***@host:8080/a.csv?***"),
        ("sftp://ann:p@s/s@host/a.csv", "sftp://***@host/a.csv"),
        ("zip://a.csv::https://ann:pass@host/a.zip?sig=s", "zip://a.csv::https://***@host/a.zip?***"),
        *(
            (url, url)
            for url in ("abfs://box@account/a.csv", "s3://b/part-?/k=1/*", "hdfs://host:8020/a@b", "a@b.csv")
        ),
    ],
)
def test_only_secrets_are_hidden(url, shown):
    assert redact(url) == shown


def test_commands_write_to_a_store_and_leave_nothing_else_there(s3):
    model, out = f"{s3.url}/new/m.json", f"{s3.url}/p.csv"
    assert run("train", "rows.csv", "--label", "y", "--rounds", "2", "--out", model).exit_code == 0
    assert run("predict", model, "rows.csv", "--out", out).exit_code == 0
    np.testing.assert_allclose(read(out)["prediction"], fit(ROWS).predict(ROWS), rtol=1e-6)
    assert s3.keys() == ["new/m.json", "p.csv"]
    again = run("train", "rows.csv", "--label", "y", "--init-model", model, "--out", model)
    assert "also an input" in again.output


def test_an_output_that_cannot_be_written_is_refused_before_the_work(s3, monkeypatch):
    fit(ROWS).save("m.json")
    monkeypatch.setattr(gb, "train", None)
    monkeypatch.setattr("gpuboost.training.predict_files.predict_files", None)
    s3.put("folder.json/a")
    s3.put("folder.csv/a")
    for stem in ("s3://no-such-bucket/out", f"{s3.url}/folder", s3.signed("out") + "x", "x" * 300):
        for command in (
            ["train", "rows.csv", "--label", "y", "--out", f"{stem}.json"],
            ["demo", "--out", f"{stem}.json"],
            ["predict", "m.json", "rows.csv", "--out", f"{stem}.csv"],
        ):
            done = run(*command)
            assert (done.exit_code, "Cannot write" in done.output) == (1, True), done.output


def test_the_model_is_saved_locally_if_the_store_fails_after_training(s3, tmp_path, monkeypatch):
    def train_while_the_bucket_goes(*arguments, train=gb.train, **options):
        s3.client.delete_bucket(Bucket=s3.name)
        return train(*arguments, **options)

    expected = fit(ROWS).fingerprint
    monkeypatch.setattr(gb, "train", train_while_the_bucket_goes)
    done = run("train", "rows.csv", "--label", "y", "--rounds", "2", "--out", f"{s3.url}/m.json")
    (saved,) = tmp_path.glob("*.json")
    assert done.exit_code == 1
    assert f"saved to {saved} instead" in done.output
    assert gb.load(saved).fingerprint == expected
