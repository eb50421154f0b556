"""Plots and the notebook's view."""

import io
import sys
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import gpuboost as gb

FORMULA, TAG, EVAL = r"$\nosuch{$", "<img src=x onerror=alert(1)>", r"_$\bad$ & <b>"


@pytest.fixture(scope="module")
def model():
    rng = np.random.default_rng(0)
    day = pd.Timestamp("2024-03-01") + pd.to_timedelta(rng.integers(0, 60, 600), unit="D")
    rows = pd.DataFrame({FORMULA: rng.normal(size=600), TAG: rng.choice([r"$\a$", "<i>"], 600), "day": day})
    score = 2 * (rows[FORMULA] > 0) + 4 * (rows[TAG] == "<i>") + (day.month == 4)
    data = (rows, np.where(score > 4, "<script>", "no"))
    params = {"device": "cpu", "eval_metric": ["error", "logloss"]}
    return gb.train(None, data, params=params, num_boost_round=3, evals={EVAL: data}, early_stopping_rounds=2)


def drawn(plot, *arguments, **options):
    """The axes, once rendered: a name taken for a formula would fail to parse."""
    ax = Figure().subplots()
    assert plot(*arguments, ax=ax, **options) is ax
    ax.figure.savefig(io.BytesIO(), format="png", dpi=30)
    return ax


def test_the_learning_curve_shows_each_set_by_name(model):
    ax = drawn(model.plot_history)
    assert list(ax.lines[0].get_ydata()) == model.history[EVAL]["logloss"]
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [EVAL, "best round: 2"]


def test_the_most_important_features_are_at_the_top(model):
    ax, scores = drawn(model.plot_importance, "total_gain", max_features=2), model.importance("total_gain")
    _, *leading = sorted(scores, key=scores.get)
    assert [label.get_text() for label in ax.get_yticklabels()] == leading
    assert [bar.get_width() for bar in ax.patches] == [scores[name] for name in leading]
    assert FORMULA in [label.get_text() for label in drawn(model.plot_importance).get_yticklabels()]


def test_a_tree_shows_its_questions_and_leaves(model):
    texts = [text.get_text() for text in drawn(model.plot_tree).texts]
    nodes = model.trees_to_dataframe().query("Tree == 0")
    assert {f"{value:+.4g}" for value in nodes.query("Feature == 'Leaf'")["Gain"]} <= set(texts)
    assert texts[0].endswith(f"in {nodes['Category'][0][0]}")
    assert any(text.startswith(FORMULA) for text in texts)
    assert any("< 2024-04-01 00:00" in text for text in texts)
    assert len(drawn(model.plot_tree, max_depth=1).texts) == 3 + 2  # The boxes, and the answers between.


def test_without_axes_a_plot_makes_its_own(model):
    matplotlib.use("agg")
    from matplotlib import pyplot

    assert model.plot_tree().figure is pyplot.gcf()
    pyplot.close()


def test_without_matplotlib_a_plot_says_what_to_install(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"needs matplotlib.*pip install .*plot"):
        model.plot_importance()


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda model: model.plot_tree(3), "tree must be an integer from 0 to 2"),
        (lambda model: model.plot_history("auc"), "metric must be one of error, logloss"),
        (lambda model: model.importance("shap"), "kind must be one of gain"),
    ],
)
def test_what_the_model_lacks_is_refused(model, ask, message):
    with pytest.raises(gb.DataError, match=message):
        ask(model)


def test_names_stay_text_in_a_notebook(model):
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(model._repr_html_())
    assert tags == {"div", "table", "tr", "th", "td", "span"}
    assert all(name in "".join(texts) for name in (FORMULA, TAG, EVAL, "<script>", model.fingerprint))
    assert all(text.count("$") < 2 for text in texts)
