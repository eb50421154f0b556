"""Several label columns, intervals and base margins reach the pages as they were given."""

from collections import deque
from functools import partial

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import gpuboost as gb
from gpuboost.data.binning import external_memory
from gpuboost.data.diagnostics import RowLocation
from gpuboost.data.ingest.labels import summarize_labels
from gpuboost.data.ingest.partition import Partition
from gpuboost.objectives.objectives import Task
from gpuboost.training.inputs import as_dataset, as_evaluation_set
from tests.data.ranks import load

VALUES = np.random.default_rng(0).random((40, 6))
X, Y, MARGIN = VALUES[:, :2], VALUES[:, 2:4], VALUES[:, 4:]
FRAME = pd.DataFrame(VALUES, columns=["u", "v", "a", "b", "m", "n"])
LAZY = dd.from_pandas(FRAME, npartitions=3)


def joined(ranks, part):
    found = sorted((page for rank in ranks for page in rank.pages), key=lambda page: page.runs[0, 1])
    return np.hstack([getattr(page, part) for page in found])


def named(source):
    return gb.Dataset(source, label=["a", "b"], base_margin=["m", "n"])


@pytest.mark.parametrize(
    "data",
    [
        named(FRAME),
        named(LAZY),
        named(pl.from_pandas(FRAME)),
        gb.Dataset(FRAME, label=FRAME.columns[2:4], base_margin=("m", "n")),
        gb.Dataset(FRAME, label=np.array(["a", "b"]), base_margin=FRAME.columns[4:].to_numpy()),
        gb.Dataset(pd.DataFrame(VALUES), label=[2, 3], base_margin=[4, 5]),
        gb.Dataset(X, label=Y.tolist(), base_margin=np.asfortranarray(MARGIN)),
        gb.Dataset(X, label=FRAME[["a", "b"]], base_margin=pa.table(FRAME[["m", "n"]])),
        gb.Dataset(LAZY[["u", "v"]], label=LAZY[["a", "b"]], base_margin=da.from_array(MARGIN, (7, 1))),
        gb.Dataset(da.from_array(X, 15), label=da.from_array(Y, (9, 1)), base_margin=da.from_array(MARGIN)),
    ],
)
def test_every_way_to_give_several_columns_gives_the_same_pages(data, monkeypatch):
    (expected,) = load(gb.Dataset(X, label=Y, base_margin=MARGIN))
    monkeypatch.setattr(external_memory, "PAGE_ROWS", 11)
    ranks = load(data, 3)
    np.testing.assert_array_equal(joined(ranks, "labels"), np.float32(Y.T), strict=True)
    np.testing.assert_array_equal(joined(ranks, "base_margin"), np.float32(MARGIN.T), strict=True)
    assert ranks[0].checksum == expected.checksum


def test_a_path_takes_lists_of_names(tmp_path):
    FRAME.to_parquet(tmp_path / "rows.parquet")
    assert load(named(tmp_path / "rows.parquet"), 2)[0].checksum == load(named(FRAME))[0].checksum


def test_a_list_of_one_name_is_one_label():
    assert load(gb.Dataset(FRAME, label=["a"]))[0].checksum == load(gb.Dataset(FRAME, label="a"))[0].checksum


@pytest.mark.parametrize(("label", "classes"), [(["u", "v", "u"], ("u", "v")), ([0, 1, 2], None)])
def test_a_label_for_each_row_may_look_like_column_names(label, classes):
    frame = pd.DataFrame(np.eye(3, 5), columns=["u", "v", 0, 1, 2])
    assert load((frame, label), classes=classes)[0].pages[0].label.tolist() == [0, 1, 0 if classes else 2]


@pytest.mark.parametrize("kind", [bool, int])
def test_several_binary_labels_are_zeros_and_ones(kind):
    ranks = load((X, (Y > 0.5).astype(kind)), task=Task.BINARY, classes=(kind(0), kind(1)))
    np.testing.assert_array_equal(joined(ranks, "labels"), Y.T > 0.5)


def test_each_label_and_margin_shows_in_the_checksum():
    variants = [(Y, None), (Y[:, ::-1], None), (Y[:, 0], None), (Y, MARGIN), (MARGIN, Y), (Y, MARGIN[:, 0])]
    assert len({load(gb.Dataset(X, label=y, base_margin=m))[0].checksum for y, m in variants}) == len(
        variants
    )


def test_an_interval_may_have_no_upper_bound():
    bounds = [[0, 2], [3, 3], [4, np.inf]]
    assert load((X[:3], bounds), task=Task.INTERVAL)[0].pages[0].labels.T.tolist() == bounds


@pytest.mark.parametrize("bounds", [[-1, 2], [3, 2], [np.inf, np.inf], [np.nan, 1], [1, np.nan]])
def test_bounds_that_are_no_interval_are_refused(bounds):
    with pytest.raises(gb.DataError, match=r"no interval in 1 row \(first: row 2\)"):
        load((X[:3], [[1, 2], [1, 2], bounds]), 2, task=Task.INTERVAL)


SWAPPED = dd.from_map(lambda names: FRAME[list(names)][:20], ["ab", "ba"], enforce_metadata=False)


@pytest.mark.parametrize(
    ("data", "task", "message"),
    [
        ((X, Y[:, 0]), Task.INTERVAL, "needs two label columns"),
        ((X, Y), Task.RANKING, "2 columns, but the objective needs one"),
        ((X, Y * 3), Task.PROBABILITY, "runs from"),
        ((X, Y[:, :0]), Task.REGRESSION, "no columns"),
        (named(FRAME.assign(b=np.inf)), Task.REGRESSION, "label 'a', 'b' is missing or infinite in 40"),
        (named(FRAME.assign(b="x")), Task.REGRESSION, "text among its 2 columns"),
        (named(FRAME.assign(n=1e39)), Task.REGRESSION, "base_margin 'm', 'n' is missing or infinite"),
        (named(FRAME.assign(n="x")), Task.REGRESSION, "base_margin 'm', 'n' is text"),
        (gb.Dataset(FRAME, label=["a", "bb"]), Task.REGRESSION, "no column 'bb'. Did you mean 'b'"),
        (gb.Dataset(FRAME, label=["a", "a"]), Task.REGRESSION, "different columns"),
        (gb.Dataset(FRAME, label=["a", "b"], features=["u", "b"]), Task.REGRESSION, "'b' is also among"),
        (gb.Dataset(X, label=Y, base_margin=MARGIN.ravel()), Task.REGRESSION, "base_margin has 80"),
        ((da.from_array(X, 20), SWAPPED), Task.REGRESSION, "same columns, in one order"),
    ],
)
def test_bad_labels_and_margins_are_refused_with_their_cause(data, task, message):
    with pytest.raises(gb.DataError, match=message):
        load(data, task=task)


@pytest.mark.parametrize("frame", [FRAME, LAZY, pl.from_pandas(FRAME)])
def test_any_label_column_that_is_also_a_feature_is_refused(frame):
    data = gb.Dataset(frame, label=frame[["a", "b"]], features=["u", "b"])
    with pytest.raises(gb.DataError, match="'b' is also among the features"):
        gb.train(None, data)


def test_a_bare_evaluation_frame_is_read_by_the_names_of_training():
    training = as_dataset(gb.Dataset(FRAME, group="u", weight="v", base_margin=["v"]), ["a", "b"])
    bare = as_evaluation_set(FRAME, training)
    assert (bare.label, bare.group, bare.weight, bare.base_margin) == (["a", "b"], "u", None, ["v"])


@pytest.mark.parametrize(
    ("training", "evaluation", "message"),
    [
        ((X, Y), (X, Y[:, 0].tolist()), "has 1 column, but in training it has 2"),
        ((X, Y[:, :1]), (X, Y.tolist()), "has 2 columns, but in training it has 1"),
        ((LAZY[["u"]], LAZY["a"]), (LAZY[["u"]], da.from_array(Y)), "has 2 columns"),
        (named(FRAME), (FRAME, LAZY[["b", "a"]]), "'b', 'a', but in training they are 'a', 'b'"),
        (gb.Dataset(X, label=Y, group=[40]), (X, Y), "an evaluation set has none"),
    ],
)
def test_an_evaluation_set_unlike_the_training_data_is_refused(training, evaluation, message):
    with pytest.raises(gb.DataError, match=message):
        gb.train(None, training, evals={"test": evaluation})


@pytest.mark.parametrize("types", [["f4"], ["f4", "f4", "f4"], ["?", "i8", "f4"]])
def test_the_range_of_labels_covers_all_their_columns(device, comm, types):
    def summary(columns):
        handles = {str(at): partial(device.upload, column) for at, column in enumerate(columns)}
        partition = Partition(
            index=0, location=RowLocation(0), rows=40, chunks=deque(), role_columns={"label": handles}
        )
        return summarize_labels([partition], "label", comm)

    columns = [(9 * VALUES[:, at] - 4 * at).astype(dtype) for at, dtype in enumerate(types)]
    found = summary(columns)
    assert (found.min, found.max) == (np.min(columns), np.max(columns))
    columns[-1][7] = np.nan
    with pytest.raises(gb.DataError, match=r"missing or infinite in 1 row \(first: row 7"):
        summary(columns)
