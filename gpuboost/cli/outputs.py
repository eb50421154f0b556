"""The commands' outputs: files that are checked before the work starts, and a trained model's summary."""

import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING
from uuid import uuid4

import click

from gpuboost.errors import DataError

if TYPE_CHECKING:
    from gpuboost.data.io.files import InputFile
    from gpuboost.model import Model


def check_model_output(out: str) -> None:
    """Raise now if a model could not be saved to `out` after training."""
    from gpuboost.model.io.files import check_model_path
    from gpuboost.runtime.storage import probe_destination

    check_model_path(out)
    probe_destination(out)


def is_among(out: str, others: Iterable["str | InputFile"]) -> bool:
    """Whether `out` names one of the other files, perhaps by way of a link."""
    from gpuboost.data.io.files import InputFile
    from gpuboost.runtime.storage import resolve

    target = InputFile(*resolve(out))
    for other in others:
        file = InputFile(*resolve(other)) if isinstance(other, str) else other
        if target.is_local and file.is_local:
            both_exist = os.path.exists(target.path) and os.path.exists(file.path)
            if both_exist and os.path.samefile(target.path, file.path):
                return True
            if os.path.realpath(target.path) == os.path.realpath(file.path):
                return True
        elif (file.fs, file.path) == (target.fs, target.path):
            return True
    return False


def refuse_to_overwrite(out: str, inputs: Iterable["str | InputFile"]) -> None:
    """Raise a usage error if `out` is one of the inputs."""
    from gpuboost.runtime.storage import redact

    if is_among(out, inputs):
        raise click.UsageError(f"--out {redact(out)} is also an input. Choose another name.")


def save_model(model: "Model", out: str) -> str:
    """Save a trained model, and return `out` as it may be shown. If that fails, save it locally."""
    from gpuboost.runtime.storage import redact

    try:
        model.save(out)
    except (DataError, OSError) as error:
        name = f"gpuboost-model-{uuid4().hex[:8]}.{out.rpartition('.')[2]}"
        for folder in (os.curdir, tempfile.gettempdir()):
            with suppress(DataError, OSError):
                model.save(fallback := os.path.abspath(os.path.join(folder, name)))
                error.add_note(f"The model was saved to {fallback} instead.")
                break
        raise
    return redact(out)


def print_training(model: "Model") -> None:
    """Print a tuned model's leaderboard, or else how a model was trained, if that is known."""
    from gpuboost.cli.tables import print_leaderboard

    if (leaderboard := model.leaderboard) is not None:
        print_leaderboard(leaderboard.reset_index().to_dict("records"), metric=leaderboard.columns[0])
    elif model.report:
        click.echo(describe_training(model))


def describe_training(model: "Model") -> str:
    """Return the lines that say how a model was trained, and its final metrics."""
    report = model.report
    assert report is not None
    count, kind = len(report.workers), "GPU" if report.device == "cuda" else "CPU"
    noun = "workers" if count > 1 else "worker"
    place = f"{count} {kind} {noun}" if count else f"the {kind}"
    lines = [
        f"Trained {model.num_boosted_rounds:,} rounds on {sum(report.rows_per_worker):,} rows "
        f"with {place} in {sum(report.seconds.values()):.1f} s."
    ]
    if report.sizing:
        lines.append(report.sizing)
    if report.resizes:
        times = "once" if report.resizes == 1 else f"{report.resizes} times"
        lines.append(f"The number of workers changed {times}.")
    for name, metrics in model.history.items():
        lines += [
            f"{name} {metric}: {values[model.num_boosted_rounds - 1]:.5g}"
            for metric, values in metrics.items()
        ]
    return "\n".join(lines)
