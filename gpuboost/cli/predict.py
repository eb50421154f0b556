"""The command `gpuboost predict`, which writes a model's predictions for the rows of a file."""

from typing import TYPE_CHECKING

import click

from gpuboost.cli.options import cluster_options, optional_client
from gpuboost.cli.outputs import refuse_to_overwrite

if TYPE_CHECKING:
    import pyarrow as pa

    from gpuboost.training.predict_files import FilePredictions

_STEMS = {"leaf": "leaf", "contributions": "contribution"}  # Of the columns' names.


@click.command()
@click.argument("model")
@click.argument("file")
@click.option("--out", required=True, metavar="FILE", help="The .parquet or .csv file to write.")
@click.option(
    "--output",
    type=click.Choice(["value", "class", "margin", "leaf", "contributions"]),
    default="value",
    show_default=True,
    help="A classifier's values are probabilities. Contributions are each feature's TreeSHAP values.",
)
@click.option(
    "--keep", multiple=True, metavar="NAME", help="A column to copy beside the predictions, such as an id."
)
@click.option(
    "--base-margin",
    multiple=True,
    metavar="NAME",
    help="The column of an output's base margin. By default, training's.",
)
@click.option("--encoding", metavar="NAME", help="Of CSV files that are not Unicode, such as cp1252.")
@cluster_options
def predict(
    *,
    model: str,
    file: str,
    out: str,
    output: str,
    keep: tuple[str, ...],
    base_margin: tuple[str, ...],
    encoding: str | None,
    scheduler: str | None,
    gpus: int | None,
    timeout: str | None,
) -> None:
    """Write MODEL's prediction for each row of FILE, in order."""
    from gpuboost.data.io import check_writable, write_table
    from gpuboost.data.io.libsvm import libsvm_files
    from gpuboost.data.io.sources import files_of
    from gpuboost.model.model import load, predictor_of
    from gpuboost.runtime.storage import redact
    from gpuboost.training.predict_files import predict_files

    check_writable(out)
    refuse_to_overwrite(out, libsvm_files(file) or files_of(file))
    predictor = predictor_of(load(model), output)
    stem = _STEMS.get(output, "prediction")
    names = [stem] if predictor.columns is None else [f"{stem}_{label}" for label in predictor.columns]
    if clash := set(names) & set(keep):
        raise click.UsageError(f"--keep {clash.pop()} has the name of a column of predictions.")
    with optional_client(scheduler, gpus, {"timeout": timeout} if timeout else {}) as client:
        parts = predict_files(client, predictor, file, gpus, keep, encoding, base_margin, timeout=timeout)
        write_table((_table(part, names) for part in parts), out)
    click.echo(f"Wrote {redact(out)}.")


def _table(part: "FilePredictions", names: list[str]) -> "pa.Table":
    import pyarrow as pa

    columns = part.results.reshape(len(part.results), len(names)).T
    return pa.table(part.kept | dict(zip(names, columns, strict=True)))
