"""A sparse matrix means the dense array with NaN where it stores nothing."""

import tracemalloc

import dask.array as da
import numpy as np
import pytest
import scipy.sparse

import gpuboost as gb
from gpuboost.data.adapters.sparse import read_sparse
from gpuboost.data.column_pool import ColumnPool
from gpuboost.data.ingest import encode
from gpuboost.runtime.arrays import to_host
from gpuboost.runtime.cpu.threads import Threads
from tests.data.ranks import load

_rng = np.random.default_rng(0)
DENSE = np.where(_rng.random((900, 5)) < 0.5, _rng.normal(size=(900, 5)), np.nan)
DENSE[:, 1] = np.round(DENSE[:, 1])  # So that zeros are stored.
DENSE[[0, 450, 899]] = np.nan
Y = np.isnan(DENSE[:, 1]) + np.nan_to_num(DENSE[:, 3])


def stored(dense):
    present = np.nonzero(~np.isnan(dense))
    return scipy.sparse.coo_array((dense[present], present), dense.shape)


def in_halves(matrix):
    """Each entry twice, at half its value."""
    return scipy.sparse.csr_array(
        (np.repeat(matrix.data / 2, 2), np.repeat(matrix.indices, 2), 2 * matrix.indptr), matrix.shape
    )


def fit(features, device="cpu", label=Y):
    data = (features, label)
    return gb.train(
        None, data, params={"device": device}, num_boost_round=3, evals={"again": (features, label)}
    )


@pytest.fixture(scope="module")
def expected():
    return fit(DENSE)


COO = stored(DENSE)


@pytest.mark.parametrize(
    "matrix",
    [COO, COO.tocsc(), COO.todok(), COO.tolil(), scipy.sparse.csr_matrix(COO), in_halves(COO.tocsr())],
    ids=lambda matrix: type(matrix).__name__,
)
def test_any_format_gives_the_model_and_the_predictions_of_the_dense_array(matrix, expected, monkeypatch):
    monkeypatch.setattr(encode, "_HOST_BLOCK_CELLS", 1001)
    entries, model = matrix.nnz, fit(matrix)
    assert (model.fingerprint, model.history) == (expected.fingerprint, expected.history)
    np.testing.assert_array_equal(model.predict(matrix), expected.predict(DENSE))
    assert matrix.nnz == entries


def test_a_dask_array_of_sparse_blocks_gives_the_same_model(expected):
    lazy = da.from_array(DENSE, (250, 3)).map_blocks(stored, meta=scipy.sparse.coo_array((0, 0)))
    assert fit(lazy, label=da.from_array(Y, 400)).fingerprint == expected.fingerprint


def test_sparse_rows_and_labels_can_be_cut_for_ranks_and_moved():
    labels, sizes = np.isnan(DENSE[:, :2]), [310, 500, 90]
    ranks = load(gb.Dataset(COO, label=scipy.sparse.coo_array(labels), group=sizes), 3)
    assert ranks[0].checksum == load(gb.Dataset(DENSE, label=labels, group=sizes))[0].checksum


def test_another_width_is_refused(expected):
    with pytest.raises(gb.DataError, match="4 columns, but training had 5"):
        gb.train(None, (COO, Y), params={"device": "cpu"}, evals={"narrow": (COO.tocsr()[:, :4], Y)})


@pytest.mark.parametrize("kind", ["csr", "csc"])
@pytest.mark.parametrize(("part", "cause"), [("indptr", "indptr must rise"), ("indices", "indices run from")])
def test_a_malformed_matrix_is_refused_before_any_kernel_reads_it(kind, part, cause, expected):
    matrix = COO.asformat(kind, copy=True)
    getattr(matrix, part)[2] = 10**9
    for use in (fit, expected.predict, lambda features: load((features, Y), 3)):
        with pytest.raises(gb.DataError, match=cause):
            use(matrix)


@pytest.mark.parametrize("density", [0.001, 0.2], ids=["sparse pages", "dense pages"])
def test_the_rows_are_never_all_dense_at_once(density):
    matrix = scipy.sparse.random_array((40_000, 256), density=density, format="csr", dtype="f4", rng=0).ceil()
    data, params = (matrix, np.zeros(40_000)), {"device": "cpu", "memory_limit": "20MB"}
    gb.train(None, data, params=params, num_boost_round=1)  # Compiling takes memory too.
    tracemalloc.start()
    try:
        gb.train(None, data, params=params, num_boost_round=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 40_000 * 256 * 2


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["csr_matrix", "coo_matrix"])
def test_a_sparse_matrix_on_the_gpu_gives_the_same_model(kind, expected):
    import cupyx.scipy.sparse

    matrix = getattr(cupyx.scipy.sparse, kind)(getattr(scipy.sparse, kind)(COO))
    model = fit(matrix, "cuda")
    assert model.fingerprint == expected.fingerprint
    np.testing.assert_array_equal(to_host(model.predict(matrix)), expected.predict(DENSE))


@pytest.mark.parametrize("entry", [0, 400_000, -1])
def test_a_bad_index_is_found_in_the_share_of_any_thread(entry):
    matrix = scipy.sparse.csr_array(np.ones((200_000, 4), np.float32))
    matrix.indices[entry] = 4
    with pytest.raises(gb.DataError, match="indices run from 0 to 4"):
        read_sparse(matrix, ColumnPool(Threads(3)))
