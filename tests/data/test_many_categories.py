"""Columns of ids are loaded and matched with work in proportion to their rows."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import gpuboost as gb
from gpuboost.collective import Communicator, SingleRank
from gpuboost.data.adapters import columns
from gpuboost.data.categories import UnseenCategories, number_in
from gpuboost.data.ingest import infer_schema
from gpuboost.data.ingest.encode import IngestedPartitions
from gpuboost.data.schema import Feature, Schema
from gpuboost.engine.continuation import continued_schema
from gpuboost.objectives.objectives import Task
from gpuboost.training.inputs import as_dataset, open_source

COUNT = 110_000
IDS = tuple(f"User-{number:06}" for number in range(COUNT))
CODES = np.random.default_rng(0).permutation(COUNT)
FRAME = pd.DataFrame({"id": np.array(IDS)[CODES], "y": 0.0})


def schema_of(categories):
    return Schema((Feature("id", columns.FeatureKind.CATEGORY, categories),), has_names=True)


def ingest(data):
    source = open_source(as_dataset(data, "y"), 1)
    ingested = IngestedPartitions(source.partitions.local(), source.roles, Communicator(SingleRank()))
    schema = ingested.find_schema()
    blocks = ingested.encode(schema, Task.REGRESSION, None).blocks
    return schema, np.concatenate([block.values[:, 0] for block in blocks])


@pytest.mark.parametrize(
    ("form", "dtype"), [("frame", "str"), ("parquet", "category"), ("dask", "str"), ("dask", "category")]
)
def test_every_id_gets_its_code(form, dtype, tmp_path):
    data = FRAME.astype({"id": dtype})
    if form == "parquet":
        data.to_parquet(tmp_path / "ids.parquet")
    schema, codes = ingest({"frame": data, "parquet": tmp_path, "dask": dd.from_pandas(data, 30)}[form])
    assert schema == schema_of(IDS)
    assert schema.features[0].unused == ()
    np.testing.assert_array_equal(codes, CODES)


def test_of_a_large_dictionary_only_the_values_that_occur_are_looked_up():
    column, asked = pa.DictionaryArray.from_arrays([7, None, 99_999, 7], pa.array(IDS)), []
    found = columns.look_up(pa.chunked_array([column]), lambda value: asked.append(value) or int(value[5:]))
    np.testing.assert_array_equal(found, [7, np.nan, 99_999, 7])
    assert asked == [IDS[7], IDS[99_999]]


def test_ids_match_in_other_spellings_and_the_tables_for_that_are_not_pickled():
    schema, unseen = schema_of(IDS), UnseenCategories()
    size = len(pickle.dumps(schema))
    found = schema.read(pd.DataFrame({"id": [" User-000003", "USER-000004", "User-x", None]}), unseen)
    np.testing.assert_array_equal(found[:, 0], [3, 4, np.nan, np.nan])
    assert unseen.unseen == {"id": 1}
    assert len(pickle.dumps(schema)) == size


def test_new_ids_join_those_of_a_model():
    assert continued_schema(schema_of(IDS[:-9]), schema_of(IDS[-20:])) == schema_of(IDS)


@pytest.mark.parametrize("partitions", [1, 4])
@pytest.mark.parametrize("values", [IDS[:41], range(41), np.arange(41) / 8], ids=["text", "integer", "float"])
def test_the_limit_is_exact(monkeypatch, values, partitions):
    monkeypatch.setattr(infer_schema, "MAX_CATEGORIES", 40)
    frame = pd.DataFrame({"id": pd.Categorical([None, *values]), "y": 0.0})
    assert len(ingest(dd.from_pandas(frame[:-1], partitions))[0].features[0].categories) == 40
    with pytest.raises(gb.DataError, match="'id' has more than 40 different values"):
        ingest(dd.from_pandas(frame, partitions))


def test_the_quick_test_for_numbers_lets_every_spelling_through():
    spellings = {"+1.": 1, " .5E-0 ": 0.5, "-Infinity": -np.inf, "inf": np.inf, "١٢": 12, "1e+2": 100}
    assert {text: number_in(text) for text in spellings} == spellings
    assert {number_in(text) for text in ["", ".", "1.2.3", "1_000", "nan", "e5", "1e999999"]} == {None}
