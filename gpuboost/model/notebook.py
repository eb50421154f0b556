"""A model as a notebook shows it. All text passes through `_row`, which escapes it."""

from collections.abc import Iterator
from html import escape

from gpuboost.data.tables import listed
from gpuboost.model.contents import Contents
from gpuboost.model.inspection import importance
from gpuboost.model.report import Report
from gpuboost.model.trees import LEAF

_MOST_FEATURES = 10
_CELL = 'style="text-align:left;padding:1px 8px"'


def to_html(contents: Contents, report: Report | None) -> str:
    sections = {
        "gpuboost.Model": _summary(contents, report),
        "Scores": _scores(contents),
        "Share of the total gain": _leading_features(contents),
    }
    tables = [
        f"<table><tr><th colspan=3 {_CELL}>{title}</th></tr>{rows}</table>"
        for title, section in sections.items()
        if (rows := "".join(section))
    ]
    return f'<div style="display:flex;flex-wrap:wrap;gap:2em;align-items:flex-start">{"".join(tables)}</div>'


def _summary(contents: Contents, report: Report | None) -> Iterator[str]:
    ensemble = contents.ensemble
    leaves = ((ensemble.trees.left == LEAF) & ~ensemble.trees.is_pruned).sum()
    yield _row("Objective", ensemble.objective_name)
    if contents.classes:
        yield _row("Classes", listed(contents.classes))
    yield _row("Features", f"{len(contents.schema.features):,}")
    yield _row("Rounds", f"{ensemble.rounds:,}, with {len(ensemble.trees):,} trees and {leaves:,} leaves")
    if contents.best_iteration is not None:
        yield _row("Best round", str(contents.best_iteration))
    if report:
        rows, seconds = sum(report.rows_per_worker), sum(report.seconds.values())
        ranks = len(report.rows_per_worker)
        yield _row(
            "Trained", f"{rows:,} rows on {ranks} \N{MULTIPLICATION SIGN} {report.device} in {seconds:,.1f} s"
        )
    yield _row("Fingerprint", ensemble.fingerprint)


def _scores(contents: Contents) -> Iterator[str]:
    for name, metrics in contents.history.items():
        for metric, values in metrics.items():
            if values:
                best = contents.best_iteration
                yield _row(
                    f"{name} {metric}", f"{values[-1 if best is None else min(best, len(values) - 1)]:.6g}"
                )


def _leading_features(contents: Contents) -> Iterator[str]:
    gains = {name: gain for name, gain in importance(contents, "total_gain").items() if gain > 0}
    total = sum(gains.values())
    for name in sorted(gains, key=gains.__getitem__, reverse=True)[:_MOST_FEATURES]:
        yield _row(name, f"{gains[name] / total:.1%}", gains[name] / total)


def _row(name: str, text: str, share: float = 0.0) -> str:
    # Notebooks typeset what lies between two dollar signs, unless each is in an element of its own.
    cells = (escape(cell).replace("$", "<span>$</span>") for cell in (name, text))
    bar = f'<td><div style="background:#4c78a8;height:0.8em;width:{12 * share:.2f}em"></div></td>'
    return f"<tr>{''.join(f'<td {_CELL}>{cell}</td>' for cell in cells)}{bar if share else ''}</tr>"
