"""ONNX Runtime predicts from the converted model what gpuboost predicts."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest

import gpuboost as gb
from tests.model.derived_models import derived_model, random_rows
from tests.model.io.test_every_objective import CASES, VALUES, trained
from tests.model.predict import test_outputs
from tests.samples import FEATURES, mixed_frame, with_label

FRAME = mixed_frame(1500)


def run(model, inputs):
    graph = model.to_onnx()
    onnx.checker.check_model(graph, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options)
    return dict(zip((one.name for one in session.get_outputs()), session.run(None, inputs), strict=True))


def assert_same(model, rows, inputs, **options):
    found = run(model, inputs)
    assert list(found) == ["value", "margin"] + ([] if model.classes is None else ["class"])
    for output, theirs in found.items():
        ours = model.predict(rows, output, **options)
        assert (theirs.shape, theirs.dtype) == (ours.shape, ours.dtype)
        if output == "class":
            np.testing.assert_array_equal(theirs, ours)
        else:
            np.testing.assert_allclose(theirs, ours, rtol=1e-5, atol=1e-5)


def columns_of(rows):
    def column(values):
        if values.name == "day":
            return (values - pd.Timestamp(0)).dt.total_seconds().to_numpy()
        if values.name == "shop":
            return values.astype(float).fillna(-1).to_numpy(np.int64)
        return values.astype(object).fillna("").to_numpy() if values.name == "city" else values.to_numpy("f4")

    return {name: column(values) for name, values in rows.items()}


@pytest.mark.parametrize(("name", "targets"), CASES)
def test_every_objective(name, targets):
    assert_same(trained(name, targets), VALUES, {"X": np.float32(VALUES)})


@pytest.mark.parametrize("label", ["price", "sold", "grade"])
@pytest.mark.parametrize("kind", ["statistics", "sets", "forest"])
def test_text_ids_and_dates_go_in_as_they_are(kind, label):
    data = gb.Dataset(with_label(FRAME, label), label=label)
    if kind == "forest":
        model = gb.train_forest(None, data, params={"n_estimators": 3, "max_depth": 8})
    else:
        model = gb.train(None, data, params={"category_statistics": kind != "sets"}, num_boost_round=4)
    rows = mixed_frame(300, 1)[FEATURES]
    rows.loc[::7, "city"], rows.loc[::5, "day"] = "Atlantis", pd.NaT
    assert_same(model, rows, columns_of(rows))


def test_statistics_of_pairs_are_looked_up():
    rows = random_rows()
    assert_same(derived_model(outputs=2), rows, columns_of(rows))


def test_single_leaves_infinities_and_stray_codes_go_where_they_go_here():
    model, rows = test_outputs.random_model(5, [0, 9, 30] * 4, outputs=2), test_outputs.random_rows(300, 5)
    assert_same(model, rows, {"X": rows})


def test_the_models_missing_value_best_round_and_base_margin_hold():
    rows = np.float32(np.nan_to_num(VALUES)).round()
    start = rows[:, 2:3] / 7
    data = gb.Dataset(rows, label=rows[:, 0] ** 2 + rows[:, 1], base_margin=start)
    model = gb.train(None, data, params={"missing": 1}, num_boost_round=5)
    model = gb.Model(replace(model._model_data, best_iteration=2, stops_at_best=True))
    assert_same(model, rows, {"X": rows, "base_margin": start}, base_margin=start)


def test_an_output_gives_way_to_a_feature_of_its_name():
    rows = pd.DataFrame({"value": np.arange(50, dtype=np.float32)})
    model = gb.train(None, (rows, rows["value"] * 2), num_boost_round=2)
    np.testing.assert_allclose(run(model, columns_of(rows))["value_"], model.predict(rows), atol=1e-5)


def test_a_model_without_trees_is_refused():
    with pytest.raises(gb.DataError, match="without trees"):
        test_outputs.random_model(2, []).to_onnx()
