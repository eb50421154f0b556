"""Views of a trained model: feature importances, a table of its nodes, and its HTML summary for notebooks."""

from collections.abc import Iterator
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuboost.data.adapters.columns import Category
from gpuboost.data.diagnostics import format_list
from gpuboost.model.model_data import ModelData
from gpuboost.model.report import Report
from gpuboost.model.trees import LEAF
from gpuboost.runtime.arrays import Array, namespace_of
from gpuboost.validation import one_of

if TYPE_CHECKING:
    import pandas as pd


IMPORTANCES = ("gain", "cover", "weight", "total_gain", "total_cover")


# For the HTML summary.
_MAX_FEATURES = 10
_CELL = 'style="text-align:left;padding:1px 8px"'


def importance(model_data: ModelData, kind: str) -> dict[str, float]:
    """Return the importance of each feature that is split, as `Model.importance` describes it."""
    one_of(*IMPORTANCES)("kind", kind)
    trees, names = model_data.ensemble.trees, model_data.schema.names
    is_split = trees.left != LEAF
    features = trees.feature[is_split]
    scores = counts = _sums_by_input(model_data, features, None)
    if kind != "weight":
        amounts = trees.gain if kind.endswith("gain") else trees.cover
        totals = _sums_by_input(model_data, features, amounts[is_split])
        scores = totals if kind.startswith("total") else totals / np.where(counts > 0, counts, 1)
    return {names[feature]: float(scores[feature]) for feature in np.flatnonzero(counts)}


def _sums_by_input(model_data: ModelData, features: np.ndarray, amounts: np.ndarray | None) -> np.ndarray:
    """Sum the amounts, or count, by feature. A derived feature's sum is shared equally among its sources."""
    inputs, derived = len(model_data.schema.features), model_data.ensemble.derived
    sums = np.bincount(features, amounts, minlength=inputs + len(derived)).astype(np.float64)
    for feature, sources in enumerate(derived.sources, inputs):
        sums[list(sources)] += sums[feature] / len(sources)
    return sums[:inputs]


def categories_at(model_data: ModelData, node: int) -> list[Category]:
    """Return the categories that go right at a node, or their codes if they have no names."""
    trees = model_data.ensemble.trees
    codes = trees.categories[trees.category_starts[node] : trees.category_starts[node + 1]].tolist()
    names = model_data.schema.features[trees.feature[node]].categories if codes else ()
    return [names[code] for code in codes] if names else codes


def trees_to_dataframe(model_data: ModelData) -> "pd.DataFrame":
    """Return a row for each node, as XGBoost's method does. A vector leaf has a row for each output."""
    import pandas as pd

    trees = model_data.ensemble.trees
    is_split, is_categorical = trees.left != LEAF, trees.is_categorical
    tree = np.repeat(np.arange(len(trees)), np.diff(trees.starts))
    node, prefix = np.arange(len(tree)) - trees.roots, pd.Series(tree).astype("str") + "-"

    def ids(numbers: np.ndarray) -> Any:
        return (prefix + pd.Series(numbers).astype("str")).where(numbers != LEAF)

    sets = np.full(len(tree), None)
    for position in np.flatnonzero(is_categorical).tolist():
        sets[position] = categories_at(model_data, position)
    is_input = trees.feature < len(model_data.schema.features)  # A derived feature is never missing.
    columns = {
        "Tree": tree,
        "Target": model_data.ensemble.output_of_trees[tree],
        "Node": node,
        "ID": ids(node),
        "Feature": np.where(is_split, np.array(model_data.split_names, object)[trees.feature], "Leaf"),
        "Split": np.where(is_split & ~is_categorical, trees.threshold, np.nan).astype(np.float64),
        "Yes": ids(np.where(is_categorical, trees.right, trees.left)),
        "No": ids(np.where(is_categorical, trees.left, trees.right)),
        "Missing": ids(np.where(trees.missing_left, trees.left, trees.right)).where(is_input),
        "Gain": np.where(is_split, trees.gain, trees.payloads).astype(np.float64),
        "Cover": trees.cover.astype(np.float64),
        "Category": sets,
    }
    table = pd.DataFrame(columns)[~trees.is_pruned]
    if trees.has_vector_leaves:
        table = table.loc[table.index.repeat(np.where(is_split[table.index], 1, trees.value.shape[1]))]
        target, is_leaf = table.groupby(level=0).cumcount(), ~is_split[table.index]
        table = table.assign(
            Target=target.astype("Int64").where(is_leaf),  # A split serves all outputs.
            Gain=np.where(is_leaf, trees.value[table.index, target], table["Gain"]),
        )
    return table.reset_index(drop=True)


def impurity_importances(model_data: ModelData) -> np.ndarray:
    """Return a forest's importances as scikit-learn does: each tree with any gain counts equally."""
    trees, count = model_data.ensemble.trees, model_data.ensemble.parallel_trees
    tree = np.repeat(np.arange(len(trees)) % count, np.diff(trees.starts))
    gains = np.where(trees.left == LEAF, 0, trees.gain)
    totals = np.bincount(tree, gains, minlength=count)
    fractions = gains / np.where(totals > 0, totals, 1)[tree]
    scores = _sums_by_input(model_data, trees.feature, fractions)
    return scores / (scores.sum() or 1)


def forest_leaves(leaves: Array, model_data: ModelData) -> Array:
    """Return one leaf number for each row and tree of a forest, from the leaves in each output's copy.

    With scalar leaves, each tree is copied for each output. A leaf of the tree itself is reached by the copy
    for any class that occurs in it, and by all copies for targets.
    """
    xp, ensemble = namespace_of(leaves), model_data.ensemble
    by_output = leaves.reshape(len(leaves), ensemble.outputs, -1)
    if not model_data.classes:
        return by_output[:, 0].astype(np.int64)
    values = xp.asarray(ensemble.trees.value)[leaves + xp.asarray(ensemble.trees.starts[:-1])]
    first = (values > 0).reshape(by_output.shape).argmax(axis=1)
    return xp.take_along_axis(by_output, first[:, None], axis=1)[:, 0] * ensemble.outputs + first


def to_html(model_data: ModelData, report: Report | None) -> str:
    """Return the summary that a notebook shows. All text passes through `_row`, which escapes it."""
    sections = {
        "gpuboost.Model": _summary(model_data, report),
        "Scores": _scores(model_data),
        "Share of the total gain": _top_features(model_data),
    }
    tables = [
        f"<table><tr><th colspan=3 {_CELL}>{title}</th></tr>{rows}</table>"
        for title, section in sections.items()
        if (rows := "".join(section))
    ]
    return f'<div style="display:flex;flex-wrap:wrap;gap:2em;align-items:flex-start">{"".join(tables)}</div>'


def _summary(model_data: ModelData, report: Report | None) -> Iterator[str]:
    ensemble = model_data.ensemble
    leaves = ((ensemble.trees.left == LEAF) & ~ensemble.trees.is_pruned).sum()
    yield _row("Objective", ensemble.objective_name)
    if model_data.classes:
        yield _row("Classes", format_list(model_data.classes))
    yield _row("Features", f"{len(model_data.schema.features):,}")
    if tables := ensemble.derived.tables:
        names = model_data.schema.names
        sources = dict.fromkeys(" & ".join(names[source] for source in table.sources) for table in tables)
        yield _row("Statistics of", format_list(list(sources)))
    kind = "vector leaves" if ensemble.trees.has_vector_leaves else "leaves"
    yield _row("Rounds", f"{ensemble.rounds:,}, with {len(ensemble.trees):,} trees and {leaves:,} {kind}")
    if model_data.best_iteration is not None:
        yield _row("Best round", str(model_data.best_iteration))
    if report:
        rows, seconds = sum(report.rows_per_worker), sum(report.seconds.values())
        ranks = len(report.rows_per_worker)
        yield _row(
            "Trained", f"{rows:,} rows on {ranks} \N{MULTIPLICATION SIGN} {report.device} in {seconds:,.1f} s"
        )
    yield _row("Fingerprint", ensemble.fingerprint)


def _scores(model_data: ModelData) -> Iterator[str]:
    for name, metrics in model_data.history.items():
        for metric, values in metrics.items():
            if values:
                best = model_data.best_iteration
                yield _row(
                    f"{name} {metric}", f"{values[-1 if best is None else min(best, len(values) - 1)]:.6g}"
                )


def _top_features(model_data: ModelData) -> Iterator[str]:
    gains = {name: gain for name, gain in importance(model_data, "total_gain").items() if gain > 0}
    total = sum(gains.values())
    for name in sorted(gains, key=gains.__getitem__, reverse=True)[:_MAX_FEATURES]:
        yield _row(name, f"{gains[name] / total:.1%}", gains[name] / total)


def _row(name: str, text: str, fraction: float = 0.0) -> str:
    # Notebooks typeset what lies between two dollar signs, unless each is in an element of its own.
    cells = (escape(cell).replace("$", "<span>$</span>") for cell in (name, text))
    bar = f'<td><div style="background:#4c78a8;height:0.8em;width:{12 * fraction:.2f}em"></div></td>'
    return f"<tr>{''.join(f'<td {_CELL}>{cell}</td>' for cell in cells)}{bar if fraction else ''}</tr>"
