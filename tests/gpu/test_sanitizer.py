"""compute-sanitizer finds no fault in any kernel."""

import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import gpuboost as gb
from gpuboost.engine.memory.layouts import LayoutChooser
from gpuboost.kernels.cuda.feature_groups import dense_layouts
from gpuboost.model.model import predictor_of
from gpuboost.model.predict import traverse
from tests.samples import FEATURES, mixed_frame, numeric_rows

pytestmark = pytest.mark.gpu


def plain_trees():
    import cupy

    frame = mixed_frame(2100)
    data, test = (
        gb.Dataset(f, label="grade", weight="weight", features=FEATURES) for f in (frame, frame[:99])
    )
    model = gb.train(None, data, 1, params={"max_depth": 3}, num_boost_round=2, evals={"test": test})
    predictor = predictor_of(model, "value")
    predictor.from_encoded(cupy.asarray(predictor.schema.read(frame)), threads=1).get()

    values, label = numeric_rows(700, 131)
    label[0] = 1e6
    gb.train(None, (values, label), 1, params={"max_depth": 2}, num_boost_round=2).predict(
        cupy.asarray(values)
    ).get()
    # Constant columns make shared-memory bins overflow.
    values, label = numeric_rows(20_000, 2)
    values[:, 1] = 0
    gb.train(None, (values, label), 1, params={"max_depth": 18, "max_bin": 4}, num_boost_round=1)
    gb.train(None, numeric_rows(1500, 2), 1, params={"max_depth": 0, "lambda": 0}, num_boost_round=1)
    for output in ("leaf", "contributions"):
        model.predict(frame[:99], output, device="cuda")


def wide_trees():
    """Histograms that are not cleared first, and prediction from rows that shared memory cannot hold."""
    import cupy

    from gpuboost.kernels.cuda import histogram

    traverse.FEW_MARGINS = 0
    histogram.MIN_BYTES_TO_REPLACE = 0
    histogram._MAX_VALUES_BY_WIDTH = {}
    values, label = numeric_rows(600, 300)
    label[:3] = 1e3  # They carry.
    model = gb.train(None, (values, label), 1, params={"max_depth": 3}, num_boost_round=1)
    model.predict(cupy.asarray(values)).get()
    options = {"params": {"device": "cpu", "colsample_bynode": 0.01}, "num_boost_round": 9}
    gb.train(None, (values, label), **options).predict(cupy.asarray(values)).get()


def compact_columns():
    from gpuboost.kernels.cuda import column_compaction

    column_compaction._MIN_SAVED_ADDITIONS = 0
    values, label = numeric_rows(700, 301)
    for max_bin in (5, 256):
        params = {"max_depth": 3, "colsample_bytree": 0.2, "max_bin": max_bin}
        gb.train(None, (values, label), 1, params=params, num_boost_round=1)
    gb.train(None, numeric_rows(2100, 13), 1, params={"max_depth": 3, "max_bin": 1024}, num_boost_round=1)


def sorted_rows_and_deep_trees():
    import cupy

    from gpuboost.kernels.cuda import partition, ranking

    ranking._MIN_RADIX_ROWS = partition._MIN_ROWS_TO_LIST_GRADIENTS = 0
    values, label = numeric_rows(2100, 3)
    gb.train(None, (values, label), 1, params={"max_depth": 7}, num_boost_round=1)
    params = {"objective": "binary:logistic", "eval_metric": "auc", "max_depth": 1}
    gb.train(
        None, (values, label > 0), 1, params=params, num_boost_round=1, evals={"test": (values, label > 0)}
    )
    model = gb.train(None, (values, label), params={"device": "cpu", "max_depth": 0}, num_boost_round=2)
    model.predict(cupy.asarray(np.tile(values, (4, 1)))).get()


def one_narrow_feature_group():
    """Its last block of columns is half there, and nothing follows the last row."""
    LayoutChooser._dense_layouts = lambda *_: (dense_layouts(70)[1],) * 2
    model = gb.train(None, numeric_rows(1024, 70), 1, params={"max_depth": 2}, num_boost_round=1)
    assert model.report.pages["device"] == 1024 * 80


def many_categories():
    return mixed_frame(2100).assign(shop=pd.Categorical(np.arange(2100) % 1100))


def sampling_and_constraints():
    data = gb.Dataset(many_categories(), label="price", features=FEATURES)
    for params in (
        {"subsample": 0.5, "colsample_bytree": 0.8, "colsample_bynode": 0.7, "max_cat_threshold": 300},
        {"subsample": 0.5, "sampling_method": "gradient_based", "monotone_constraints": [1], "one_drop": 1},
        {"grow_policy": "lossguide", "max_leaves": 4, "interaction_constraints": [[0, 5]]},
    ):
        gb.train(None, data, 1, params={"max_depth": 3, **params}, num_boost_round=2)


def pages_and_batches():
    """The first gathers its sample. The second has batches both of nodes and of features."""
    for shape, own in (((6000, 40), {"subsample": 0.02, "max_bin": 32}), ((5000, 12), {"max_bin": 600})):
        params = {"max_depth": 3, "memory_limit": 6e5, **own}
        assert gb.train(None, numeric_rows(*shape), 1, params=params, num_boost_round=1).report.pages["host"]


def sparse_sample():
    return sparse.random_array((2000, 50), density=0.1, rng=0).tocsr(), numeric_rows(2000, 3)[1]


def sparse_rows():
    stored, label = sparse_sample()
    for limit in (None, 6e5):
        model = gb.train(
            None, (stored, label), 1, params={"max_depth": 3, "memory_limit": limit}, num_boost_round=1
        )
    many = sparse.vstack([stored] * 20), np.tile(label, 20)
    gathered = {"max_depth": 1, "max_bin": 4, "subsample": 0.02, "memory_limit": 2e6}
    assert gb.train(None, many, 1, params=gathered, num_boost_round=1).report.pages["host"]
    for output in ("value", "leaf", "contributions"):
        model.predict(stored[:200], output, device="cuda")


def forests():
    gb.train_forest(None, sparse_sample(), 1, params={"n_estimators": 1, "max_depth": 3})
    gb.train_forest(
        None, numeric_rows(9000, 3), 1, params={"n_estimators": 1, "max_depth": 2}
    )  # Large nodes.
    classes = gb.Dataset(many_categories(), label="grade", weight="weight", features=FEATURES)
    gb.train_forest(None, classes, 1, params={"n_estimators": 2, "max_depth": 6, "criterion": "entropy"})


def launch(work):
    import cupy

    # Inside the pool's large blocks, a stray access would go unseen.
    cupy.cuda.set_allocator(None)
    work()
    print("launched all")


@pytest.mark.timeout(900)
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize(
    ("tool", "verdict"), [("memcheck", "SUMMARY: 0 errors"), ("racecheck", "SUMMARY: 0 hazards")]
)
@pytest.mark.parametrize(
    "work",
    [
        plain_trees,
        wide_trees,
        compact_columns,
        sorted_rows_and_deep_trees,
        one_narrow_feature_group,
        sampling_and_constraints,
        pages_and_batches,
        sparse_rows,
        forests,
    ],
)
def test_the_kernels_are_clean(work, tool, verdict):
    program = f"import {__name__} as module; module.launch(module.{work.__name__})"
    # CuPy probes the driver with calls that may fail; those are no faults of a kernel.
    options = ["--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no"]
    # A host backtrace keeps Python's frames, and so their arrays, which soon exceeds a `memory_limit`.
    options += ["--show-backtrace", "device"]
    if tool == "racecheck":  # It warns about this kernel of CuPy's, which is not ours to change.
        options += ["--kernel-name-exclude", "kns=cupy_nonzero_kernel"]
        options += ["--force-synchronization-limit", "1"]  # Or queued launches soon fill the host's memory.
    done = subprocess.run(
        ["compute-sanitizer", *options, sys.executable, "-c", program], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]
    assert "launched all" in done.stdout
    assert verdict in done.stdout
