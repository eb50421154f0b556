import numpy as np
import pandas as pd
import pytest

import gpuboost as gb
from gpuboost.collective import Aborted
from gpuboost.data import schema
from gpuboost.data.adapters import frames
from gpuboost.data.ingest import checksum, infer_schema
from gpuboost.data.roles import ColumnRoles
from gpuboost.engine.fit import fit
from gpuboost.engine.job import TrainingRank
from gpuboost.kernels.cpu import binning, evaluate_splits, exact_sum, histogram, partition
from gpuboost.runtime.cpu import interruptible, threads
from tests.fitting import boosting_job
from tests.samples import numeric_rows

ROWS = numeric_rows(4000, 6)


def fit_one_round(inputs, comm, **spec):
    rank = TrainingRank(device="cpu", threads=1, comm=comm, inputs=inputs, send=print)
    fit(boosting_job({}, 1, [ColumnRoles(1)], **spec), rank)


@pytest.mark.parametrize("nthread", [1, 3])
def test_chunks_do_not_change_the_model(monkeypatch, nthread):
    def train():
        params = {"device": "cpu", "nthread": nthread}
        model = gb.train(None, ROWS, params=params, num_boost_round=2, evals={"own": ROWS})
        return model.fingerprint, model.history

    expected = train()
    monkeypatch.setattr(interruptible, "_STEPS_PER_CHUNK", 1700)
    monkeypatch.setattr(threads, "_STEPS_PER_THREAD", 100)
    assert train() == expected


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (checksum, "_sum_rows"),
        (binning, "collect_distinct"),
        (binning, "bin_rows"),
        (binning, "copy_by_row"),
        (exact_sum, "add_exactly"),
        (histogram, "build_histograms"),
        (evaluate_splits, "evaluate_splits"),
        (partition, "update_positions"),
        (partition, "list_rows"),
        (partition, "add_leaves"),
    ],
)
def test_a_single_rank_that_is_aborted_stops_within_a_kernel(comm, monkeypatch, module, name):
    kernel, done = getattr(module, name), []

    def abort_meanwhile(*args):
        comm.abort("enough")
        done.append(args[-1] - args[-2])
        return kernel(*args)

    monkeypatch.setattr(interruptible, "_STEPS_PER_CHUNK", 1700)
    monkeypatch.setattr(module, name, abort_meanwhile)
    with pytest.raises(Aborted, match="enough"):
        fit_one_round([[(0, ROWS)]], comm, has_checksums=True)
    items = ROWS[0].shape[name in ("collect_distinct", "evaluate_splits")]
    assert len(done) == 1
    assert done[0] <= items / 2


@pytest.mark.parametrize(
    ("owner", "name"), [(frames, "to_arrow"), (infer_schema, "_examine"), (schema.Feature, "encode")]
)
def test_a_rank_that_is_aborted_while_it_reads_a_frame_stops_at_the_next_column(
    comm, monkeypatch, owner, name
):
    step, done = getattr(owner, name), []

    def abort_meanwhile(*args):
        comm.abort("enough")
        done.append(args)
        return step(*args)

    monkeypatch.setattr(owner, name, abort_meanwhile)
    inputs = [[(0, (pd.DataFrame(ROWS[0]), ROWS[1]))]]
    with pytest.raises(Aborted, match="enough"):
        fit_one_round(inputs, comm)
    assert len(done) == 1


def test_a_rank_that_is_aborted_while_it_converts_an_array_stops_at_the_next_slab(comm, monkeypatch):
    done = []

    class Aborting:
        def __float__(self):
            comm.abort("enough")
            done.append(self)
            return 0.0

    monkeypatch.setattr(frames, "_CHUNK_CELLS", 20)
    inputs = [[(0, (np.full((100, 2), Aborting()), np.zeros(100)))]]
    with pytest.raises(Aborted, match="enough"):
        fit_one_round(inputs, comm)
    assert len(done) == 20
