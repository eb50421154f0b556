"""`gpuboost predict`."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import click

from gpuboost.cli.shared import cluster_options, connect, refuse_to_overwrite

if TYPE_CHECKING:
    import pyarrow as pa


@click.command()
@click.argument("model")
@click.argument("file")
@click.option("--out", required=True, metavar="FILE", help="The .parquet or .csv file to write.")
@click.option(
    "--output",
    type=click.Choice(["value", "class", "margin"]),
    default="value",
    show_default=True,
    help="A classifier's values are probabilities.",
)
@click.option(
    "--keep", multiple=True, metavar="NAME", help="A column to copy beside the predictions, such as an id."
)
@cluster_options
def predict(
    *,
    model: str,
    file: str,
    out: str,
    output: str,
    keep: tuple[str, ...],
    scheduler: str | None,
    gpus: int | None,
    timeout: str | None,
) -> None:
    """Write MODEL's prediction for each row of FILE, in order."""
    from gpuboost.data.files import check_writable, write_table
    from gpuboost.model.model import load, predictor_of
    from gpuboost.training.prediction import predict_files, read_verbatim

    check_writable(out)
    refuse_to_overwrite(out, file)
    predictor = predictor_of(load(model), output)
    names = [f"prediction_{label}" for label in predictor.columns] if predictor.columns else ["prediction"]
    if clash := set(names) & set(keep):
        raise click.UsageError(f"--keep {clash.pop()} has the name of a column of predictions.")
    kept = read_verbatim(file, keep) if keep else None
    with connect(scheduler, gpus, timeout) as client:
        write_table(_tables(predict_files(client, predictor, file, gpus, timeout=timeout), names, kept), out)
    click.echo(f"Wrote {out}.")


def _tables(predictions: Iterable[Any], names: list[str], kept: "pa.Table | None") -> Iterator["pa.Table"]:
    import pyarrow as pa

    done = 0
    for batch in predictions:
        columns = (
            {} if kept is None else {name: kept[name][done : done + len(batch)] for name in kept.column_names}
        )
        yield pa.table(columns | dict(zip(names, batch.reshape(len(batch), len(names)).T, strict=True)))
        done += len(batch)
