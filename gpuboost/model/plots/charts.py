"""The learning curve and the importances."""

from typing import Any

from gpuboost.checks import one_of, whole_number
from gpuboost.errors import DataError
from gpuboost.model.contents import Contents
from gpuboost.model.inspection import importance
from gpuboost.model.plots.canvas import AS_TEXT, axes_for, shortened

_MOST_CHARACTERS = 40


def plot_history(contents: Contents, metric: str | None, ax: Any) -> Any:
    metrics = list(dict.fromkeys(name for scores in contents.history.values() for name in scores))
    if not metrics:
        raise DataError("This model has no history to plot. Train it with evals=.")
    metric = metrics[-1] if metric is None else one_of(*metrics)("metric", metric)
    ax = axes_for(ax, 6.4, 4)
    lines, names = [], []
    for name, scores in contents.history.items():
        if values := scores.get(metric):
            lines += ax.plot(values, marker="o" if len(values) == 1 else None)
            names.append(shortened(name, _MOST_CHARACTERS))
    if contents.best_iteration is not None:
        lines.append(ax.axvline(contents.best_iteration, color="gray", linestyle=":"))
        names.append(f"best round: {contents.best_iteration}")
    # A legend may skip a name that begins with an underscore, so the names go in afterwards.
    for label, name in zip(ax.legend(lines, ["?"] * len(lines)).get_texts(), names, strict=True):
        label.set(text=name, **AS_TEXT)
    ax.set_xlabel("round")
    ax.set_ylabel(metric, **AS_TEXT)
    ax.locator_params(axis="x", integer=True)
    ax.grid(alpha=0.3)
    return ax


def plot_importance(contents: Contents, kind: str, max_features: int, ax: Any) -> Any:
    scores = importance(contents, kind)
    if not scores:
        raise DataError("This model's trees have no splits, so no feature has an importance.")
    most = whole_number(1)("max_features", max_features)
    names = sorted(scores, key=scores.__getitem__, reverse=True)[:most][::-1]
    ax = axes_for(ax, 6.4, 1 + 0.28 * len(names))
    bars = ax.barh(range(len(names)), [scores[name] for name in names])
    ax.bar_label(bars, fmt=lambda score: f"{score:,.0f}" if score >= 1000 else f"{score:.3g}", padding=3)
    ax.set_yticks(range(len(names)), [shortened(name, _MOST_CHARACTERS) for name in names], **AS_TEXT)
    ax.set_xlabel(kind.replace("_", " "))
    ax.margins(x=0.15, y=0.02)
    ax.spines[["top", "right"]].set_visible(False)
    return ax
