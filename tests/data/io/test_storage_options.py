"""`storage_options` and tables on S3, against moto. Only the options hold credentials."""

import logging
import pickle
import traceback
from uuid import uuid4

import fsspec
import numpy as np
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import gpuboost as gb
from gpuboost.data.io import file_source, open_table
from gpuboost.training.inputs import resolve_datasets
from tests.data.io.reading import fit, read, sample
from tests.data.io.stores import SECRET, s3_store

ROWS, LATER = sample(), sample(seed=1)


@pytest.fixture(scope="module")
def store():
    with s3_store() as store:
        yield store


@pytest.fixture(scope="module")
def expected():
    return fit(LATER).fingerprint


def test_the_options_reach_the_data_and_its_bucket_and_no_output(store, expected, tmp_path, caplog):
    folder, options = store.folder(), store.options
    for name, rows in (("a", LATER), ("b", ROWS)):
        pq.write_table(rows, f"{folder}/{name}.parquet", filesystem=store.fs)
    data, test = f"{folder}/a.parquet", f"{folder}/b.parquet"
    caplog.set_level(logging.DEBUG, "gpuboost")
    model = fit(data, storage_options=options, evals={"test": test}, checkpoint=tmp_path / "checkpoint")
    assert (model.fingerprint, model.history) == (expected, fit(LATER, evals={"test": ROWS}).history)
    dataset = gb.Dataset(test, storage_options=options)
    assert np.array_equal(model.predict(dataset), model.predict(ROWS))
    inputs = (datasets := resolve_datasets(dataset, "y", None)).open(2, with_key=True)
    shown = repr(
        [dataset, datasets, inputs, vars(inputs.partitions[0].graph), open_table(datasets.all[0].source)]
    )
    stored = pickle.dumps(model) + (tmp_path / "checkpoint").read_bytes()
    assert "b.parquet" in shown
    assert SECRET not in shown + caplog.text + stored.decode("latin-1")
    with pytest.raises(gb.DataError, match="only for the training data's own bucket"):
        fit(data, storage_options=options, evals={"test": "s3://another/b.parquet"})


def test_a_delta_table_is_read_by_its_url_or_with_its_own_options(store, expected):
    deltalake, url = pytest.importorskip("deltalake"), store.folder()
    for rows in (ROWS, LATER):
        deltalake.write_deltalake(url, rows, mode="overwrite", storage_options=store.delta_options)
    table = deltalake.DeltaTable(url, storage_options=store.delta_options)
    for source in (file_source(url, None, store.options), file_source(table)):
        assert fit(pickle.loads(pickle.dumps(source))).fingerprint == expected
        assert read(source) == LATER
        assert SECRET not in repr([source, open_table(source)])


@pytest.mark.parametrize("io", ["pyarrow.PyArrowFileIO", "fsspec.FsspecFileIO"])
def test_an_iceberg_table_is_read_by_its_url_or_with_its_catalogs_options(store, tmp_path, io):
    sql = pytest.importorskip("pyiceberg.catalog.sql")
    properties = {**store.iceberg_properties, "py-io-impl": f"pyiceberg.io.{io}"}
    with sql.SqlCatalog(
        "lake", uri=f"sqlite:///{tmp_path}/db", warehouse=store.folder(), **properties
    ) as lake:
        lake.create_namespace("sales")
        table = lake.create_table("sales.rows", ROWS.schema)
        table.append(ROWS)
    for source in (file_source(table.metadata_location, None, store.options), file_source(table)):
        assert read(pickle.loads(pickle.dumps(source))).to_pydict() == ROWS.to_pydict()
        assert SECRET not in repr([source, open_table(source)])


class TalkativeFileSystem(MemoryFileSystem):
    """A store that quotes its options in the error of one step, as some libraries do."""

    protocol = "talkative"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("talkative://"))

    def _fail_at(self, step):
        if self.storage_options["fails"] == step:
            raise OSError(f"refused {self.storage_options}")

    def info(self, path, **options):
        self._fail_at("info")
        return super().info(path, **options)

    def _open(self, path, *args, **options):
        self._fail_at("open")
        return super()._open(path, *args, **options)


@pytest.mark.parametrize("step", ["info", "open"])
def test_an_error_that_quotes_the_options_loses_their_secrets(step):
    fsspec.register_implementation("talkative", TalkativeFileSystem)
    MemoryFileSystem().pipe_file(path := f"/{uuid4().hex}/a.parquet", b"PAR1")
    options = {"fails": step, "region": "north-1", "client": {"headers": [f"Bearer {SECRET}"]}}
    with pytest.raises(gb.DataError, match=r"refused.*north-1.*\*\*\*") as caught:
        fit(f"talkative:/{path}", storage_options=options)
    assert SECRET not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None
