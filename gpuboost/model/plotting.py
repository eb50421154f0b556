"""Plots of a model: its learning curves, its feature importances and single trees.

matplotlib is imported only when a plot is drawn.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

import numpy as np

from gpuboost.data.adapters.columns import FeatureKind
from gpuboost.errors import DataError
from gpuboost.extras import import_extra
from gpuboost.model.inspection import categories_at, importance
from gpuboost.model.model_data import ModelData
from gpuboost.model.trees import LEAF, LOWEST_VALUE
from gpuboost.validation import integer, one_of

# Users' names are text: `$` and `_` in them must not start a formula.
_AS_TEXT = {"parse_math": False, "usetex": False}


_MAX_LABEL_CHARACTERS = 40
# For `plot_tree`.
_LEVEL_INCHES, _LINE_INCHES, _FONT_POINTS = 2.5, 0.36, 9
_MAX_CHARACTERS, _MAX_CATEGORIES, _MAX_ENDS = 22, 3, 512
_SPLIT_COLOUR, _RISE_COLOUR, _FALL_COLOUR, _CUT_COLOUR = "#f4f4f4", "#fde0c5", "#d2e3f3", "white"
_VECTOR_COLOUR = "#e2efd9"


def plot_history(model_data: ModelData, metric: str | None, ax: Any) -> Any:
    """Draw one metric by round, with a line for each evaluation set."""
    metrics = list(dict.fromkeys(name for scores in model_data.history.values() for name in scores))
    if not metrics:
        raise DataError("This model has no history to plot. Train it with evals=.")
    metric = metrics[-1] if metric is None else one_of(*metrics)("metric", metric)
    ax = _axes_for(ax, 6.4, 4)
    lines, names = [], []
    for name, scores in model_data.history.items():
        if values := scores.get(metric):
            lines += ax.plot(values, marker="o" if len(values) == 1 else None)
            names.append(_shortened(name, _MAX_LABEL_CHARACTERS))
    if model_data.best_iteration is not None:
        lines.append(ax.axvline(model_data.best_iteration, color="gray", linestyle=":"))
        names.append(f"best round: {model_data.best_iteration}")
    # A legend may skip a name that begins with an underscore, so the names go in afterwards.
    for label, name in zip(ax.legend(lines, ["?"] * len(lines)).get_texts(), names, strict=True):
        label.set(text=name, **_AS_TEXT)
    ax.set_xlabel("round")
    ax.set_ylabel(metric, **_AS_TEXT)
    ax.locator_params(axis="x", integer=True)
    ax.grid(alpha=0.3)
    return ax


def plot_importance(model_data: ModelData, kind: str, max_features: int, ax: Any) -> Any:
    """Draw the most important features as horizontal bars."""
    scores = importance(model_data, kind)
    if not scores:
        raise DataError("This model's trees have no splits, so no feature has an importance.")
    count = integer(1)("max_features", max_features)
    names = sorted(scores, key=scores.__getitem__, reverse=True)[:count][::-1]
    ax = _axes_for(ax, 6.4, 1 + 0.28 * len(names))
    bars = ax.barh(range(len(names)), [scores[name] for name in names])
    ax.bar_label(bars, fmt=lambda score: f"{score:,.0f}" if score >= 1000 else f"{score:.3g}", padding=3)
    ax.set_yticks(range(len(names)), [_shortened(name, _MAX_LABEL_CHARACTERS) for name in names], **_AS_TEXT)
    ax.set_xlabel(kind.replace("_", " "))
    ax.margins(x=0.15, y=0.02)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


@dataclass
class _Box:
    """A node in the drawing of a tree, at column `depth` and row `line`."""

    node: int
    depth: int
    answer: str = ""  # To its parent's question.
    children: list["_Box"] = field(default_factory=list)
    line: float = 0.0


def plot_tree(model_data: ModelData, tree: int, max_depth: int, ax: Any) -> Any:
    """Draw one tree from left to right, so that each leaf takes a line rather than a column."""
    trees = model_data.ensemble.trees
    if not len(trees):
        raise DataError("This model has no trees.")
    root = int(trees.starts[integer(0, len(trees) - 1)("tree", tree)])
    boxes = _lay_out(model_data, root, integer(0)("max_depth", max_depth))
    levels, lines = 1 + max(box.depth for box in boxes), sum(not box.children for box in boxes)
    if lines > _MAX_ENDS:
        raise DataError(
            f"Down to depth {max_depth} this tree has {lines:,} ends, too many to draw. Lower max_depth."
        )
    ax = _axes_for(ax, levels * _LEVEL_INCHES, 0.6 + lines * _LINE_INCHES)
    width, height = ax.bbox.size / ax.figure.dpi
    scale = min(1, 1.25 * width / (levels * _LEVEL_INCHES), 1.25 * height / (lines * _LINE_INCHES))
    for box in boxes:
        _draw(ax, box, *_caption(model_data, box), _FONT_POINTS * scale)
    ax.set(xlim=(-0.05, levels - 0.6), ylim=(lines - 0.4, -0.6))
    ax.set_title(_title(model_data, int(tree)), **_AS_TEXT)
    ax.set_axis_off()
    return ax


def _lay_out(model_data: ModelData, root: int, max_depth: int) -> list[_Box]:
    """Give each leaf or cut-off branch a line, and put each split midway between its children."""
    trees = model_data.ensemble.trees
    boxes, waiting, ends = [], [_Box(root, 0)], 0
    while waiting:
        box = waiting.pop()
        boxes.append(box)
        if trees.left[box.node] == LEAF or box.depth == max_depth:
            box.line, ends = ends, ends + 1
        else:
            box.children = [
                _Box(root + child, box.depth + 1, text) for child, text in _answers(model_data, box.node)
            ]
            waiting += reversed(box.children)
    for box in reversed(boxes):
        if box.children:
            box.line = sum(child.line for child in box.children) / 2
    return boxes


def _answers(model_data: ModelData, node: int) -> list[tuple[int, str]]:
    trees = model_data.ensemble.trees
    yes, no = int(trees.left[node]), int(trees.right[node])
    missing = yes if trees.missing_left[node] else no
    if trees.category_starts[node] < trees.category_starts[node + 1]:
        yes, no = no, yes
    elif _is_derived(model_data, node) or (trees.threshold[node] == LOWEST_VALUE and missing == yes):
        return [(yes, "yes"), (no, "no")]
    return [
        (child, f"{text}, missing" if child == missing else text)
        for child, text in ((yes, "yes"), (no, "no"))
    ]


def _caption(model_data: ModelData, box: _Box) -> tuple[str, str]:
    trees = model_data.ensemble.trees
    if trees.left[box.node] == LEAF:
        value = trees.value[box.node]
        if trees.has_vector_leaves:
            return _vector_caption(model_data, value), _VECTOR_COLOUR
        return f"{value:+.4g}", _RISE_COLOUR if value > 0 else _FALL_COLOUR
    if not box.children:
        return "\N{HORIZONTAL ELLIPSIS}", _CUT_COLOUR
    if _is_derived(model_data, box.node):
        return _derived_caption(model_data, box.node), _SPLIT_COLOUR
    name, condition = (
        _shortened(model_data.schema.features[trees.feature[box.node]].name, _MAX_CHARACTERS),
        _condition(model_data, box.node),
    )
    return name + (" " if len(name) + len(condition) < _MAX_CHARACTERS else "\n") + condition, _SPLIT_COLOUR


def _vector_caption(model_data: ModelData, values: np.ndarray) -> str:
    """Name the outputs that a vector leaf changes most. A box has room for only two lines."""
    largest = np.argsort(-abs(values), kind="stable")[:2]
    labels = model_data.output_labels
    lines = [f"{_shortened(labels[one], _MAX_CHARACTERS // 2)}: {values[one]:+.4g}" for one in largest]
    return "\n".join(lines) + (" \N{HORIZONTAL ELLIPSIS}" if len(values) > len(lines) else "")


def _is_derived(model_data: ModelData, node: int) -> bool:
    return bool(model_data.ensemble.trees.feature[node] >= len(model_data.schema.features))


def _derived_caption(model_data: ModelData, node: int) -> str:
    """Shorten each source's name by itself, so that a long one hides neither the other nor the statistic."""
    trees, derived = model_data.ensemble.trees, model_data.ensemble.derived
    at = derived.table_of_features[trees.feature[node] - derived.inputs]
    table, features = derived.tables[at], model_data.schema.features
    names = (_shortened(features[one].name, _MAX_CHARACTERS // len(table.sources)) for one in table.sources)
    statistic = table.statistics[trees.feature[node] - derived.starts[at]]
    return f"{' & '.join(names)}:\n{_shortened(statistic, _MAX_CHARACTERS)} < {trees.threshold[node]:.6g}"


def _condition(model_data: ModelData, node: int) -> str:
    trees = model_data.ensemble.trees
    feature, threshold = model_data.schema.features[trees.feature[node]], float(trees.threshold[node])
    if categories := categories_at(model_data, node):
        shown = _shortened(", ".join(map(str, categories[:_MAX_CATEGORIES])), _MAX_CHARACTERS - 6)
        others = len(categories) - _MAX_CATEGORIES
        return f"in {shown}" + (f" (+{others:,})" if others > 0 else "")
    if threshold == LOWEST_VALUE and trees.missing_left[node]:
        return "is missing"
    if feature.kind == FeatureKind.DATE:
        with suppress(OverflowError):
            return f"< {datetime(1970, 1, 1) + timedelta(seconds=feature.origin + threshold):%Y-%m-%d %H:%M}"
    return f"< {threshold:.6g}"


def _draw(ax: Any, box: _Box, caption: str, colour: str, points: float) -> None:
    style = {"boxstyle": "round,pad=0.3", "facecolor": colour, "edgecolor": "gray", "linewidth": 0.6}
    ax.text(box.depth, box.line, caption, va="center", size=points, color="black", bbox=style, **_AS_TEXT)
    for child in box.children:
        corner = box.depth + 0.62
        across, down = [box.depth + 0.05, corner, corner, child.depth], [box.line] * 2 + [child.line] * 2
        ax.plot(across, down, color="gray", linewidth=0.8)
        ax.text(corner + 0.02, child.line, child.answer, va="bottom", size=0.8 * points, color="dimgray")


def _title(model_data: ModelData, tree: int) -> str:
    ensemble = model_data.ensemble
    title = f"Tree {tree}: round {tree // ensemble.trees_per_round}"
    label = _shortened(model_data.output_labels[ensemble.output_of_trees[tree]], _MAX_CHARACTERS)
    return f"{title}, output {label}" if ensemble.tree_groups > 1 else title


def _axes_for(ax: Any, width: float, height: float) -> Any:
    """Return `ax`, or else the axes of a new figure of that many inches."""
    if ax is not None:
        return ax
    pyplot = import_extra("matplotlib.pyplot", "Plotting", "plot")
    return pyplot.subplots(figsize=(width, height), layout="constrained")[1]


def _shortened(text: object, limit: int) -> str:
    line = " ".join(str(text).splitlines())
    return line if len(line) <= limit else f"{line[: limit - 1]}\N{HORIZONTAL ELLIPSIS}"
