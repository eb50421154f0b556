"""The shap library's plots and conventions work on models with text and dates."""

import sys
from functools import cache

import dask.dataframe as dd
import numpy as np
import pytest
import shap
from matplotlib import pyplot

import gpuboost as gb
from tests.samples import FEATURES, mixed_frame, numeric_rows, with_label

FRAME = mixed_frame(1000)
ROWS = FRAME[:60]  # With further columns, which are ignored.


@cache
def trained(label):
    return gb.train(None, with_label(FRAME, label), label=label, params={"max_depth": 3}, num_boost_round=8)


@pytest.mark.parametrize("classes", [2, 3])
def test_it_gives_what_shaps_own_explainer_gives_for_the_booster(classes):
    values, signal = numeric_rows(300, 4)
    label, params = np.digitize(signal, [0, 1][: classes - 1]), {"max_depth": 3}
    params["objective"] = "multi:softprob" if classes > 2 else "binary:logistic"
    model = gb.train(None, (values, label), params=params, num_boost_round=4)
    ours, theirs = model.explainer(), shap.TreeExplainer(model.get_booster())
    assert isinstance(ours, shap.TreeExplainer)
    for method in ("shap_values", "shap_interaction_values"):
        np.testing.assert_allclose(getattr(ours, method)(values), getattr(theirs, method)(values), atol=1e-5)
    np.testing.assert_allclose(ours.expected_value, theirs.expected_value, atol=1e-5)
    np.testing.assert_allclose(ours(values).base_values, theirs(values).base_values, atol=1e-5)


@pytest.mark.parametrize("label", ["price", "grade"])
def test_an_explanation_adds_up_to_the_margin_and_names_the_categories(label):
    model = trained(label)
    explanation = model.explainer()(ROWS)
    total = explanation.values.sum(axis=1) + explanation.base_values
    np.testing.assert_allclose(total, model.predict(ROWS, "margin"), atol=1e-5)
    assert explanation.feature_names == FEATURES
    shown = dict(zip(FEATURES, explanation.display_data.T.tolist(), strict=True))
    assert shown["city"] == ROWS.city.fillna("missing").tolist()
    assert shown["day"] == ROWS.day.astype(str).tolist()


PLOTS = {
    "beeswarm": lambda found: shap.plots.beeswarm(found, show=False),
    "bar": lambda found: shap.plots.bar(found, show=False),
    "waterfall": lambda found: shap.plots.waterfall(found[1], show=False),
    "scatter": lambda found: shap.plots.scatter(found[:, "city"], color=found, show=False),
    "heatmap": lambda found: shap.plots.heatmap(found, show=False),
    "violin": lambda found: shap.plots.violin(found, show=False),
    "force": lambda found: shap.plots.force(found[1], matplotlib=True, show=False),
    "summary": lambda found: shap.summary_plot(found.values, ROWS[FEATURES], show=False),
}


@pytest.mark.parametrize("plot", PLOTS)
def test_shaps_plots_draw_it(plot):
    pyplot.switch_backend("agg")
    try:
        PLOTS[plot](trained("price").explainer()(ROWS))
        texts = " ".join(text.get_text() for text in pyplot.gcf().findobj(pyplot.Text))
    finally:
        pyplot.close("all")
    assert "city" in texts
    assert plot not in ("waterfall", "scatter", "force") or ROWS.city[1] in texts


def test_a_dask_frame_or_a_path_is_sent_to_predict():
    for rows in (dd.from_pandas(ROWS, npartitions=1), "rows.parquet"):
        with pytest.raises(gb.DataError, match="rows in memory"):
            trained("price").explainer()(rows)


@pytest.mark.parametrize(
    ("method", "library"), [("explainer", "shap"), ("to_onnx", "onnx"), ("get_booster", "xgboost")]
)
def test_an_absent_library_is_named_with_its_extra(method, library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=rf'{method} needs {library}.*pip install ".\[{library}\]"'):
        getattr(trained("price"), method)()
