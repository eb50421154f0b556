"""What the commands `train` and `tune` share: their options, and making the call here or as a job."""

import ast
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self

import click

from gpuboost.cli.options import (
    F,
    GpuCount,
    cluster_options,
    optional_client,
    request_options,
    scheduler_client,
)
from gpuboost.cli.outputs import check_model_output, is_among, print_training, refuse_to_overwrite, save_model

if TYPE_CHECKING:
    from gpuboost import Dataset, Model


def _read_params(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    params: dict[str, Any] = {}
    for pair in pairs:
        name, equals, string = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"{pair!r} is not NAME=VALUE.")
        if name == "eval_metric":
            params.setdefault(name, []).extend(string.split(","))
        else:
            params[name] = _parse_value(string)
    return params


def _parse_value(string: str) -> Any:
    """Parse a parameter's value. Numbers, lists and dicts are written as in Python, and a list needs no
    brackets.
    """
    if string.lower() in ("true", "false"):
        return string.lower() == "true"
    for convert in (int, float, ast.literal_eval):
        with suppress(ValueError, TypeError, SyntaxError):
            return convert(string)
    return string


def model_options(command: F) -> F:
    """Add FILE, the options that say how to read it, `--param` and `--out`."""
    options = (
        click.argument("file"),
        click.option(
            "--label",
            "labels",
            multiple=True,
            metavar="NAME",
            help="The column to learn. Repeat it for several. LIBSVM files need none.",
        ),
        click.option(
            "--out", metavar="MODEL", help="The .json or .ubj file to write. Required without --detach."
        ),
        click.option("--weight", metavar="NAME", help="A column of row weights."),
        click.option("--group", metavar="NAME", help="A column of query ids, for ranking."),
        click.option(
            "--feature",
            "features",
            multiple=True,
            metavar="NAME",
            help="A column to learn from. [default: all]",
        ),
        click.option("--encoding", metavar="NAME", help="Of CSV files that are not Unicode, such as cp1252."),
        click.option(
            "-p",
            "--param",
            "params",
            multiple=True,
            metavar="NAME=VALUE",
            callback=_read_params,
            help="An XGBoost parameter. Write a list as 0.1,0.5,0.9.",
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command


def placement_options(command: F) -> F:
    """Add the options that say where to train, and whether as a job."""
    after = click.option(
        "--after", multiple=True, metavar="JOB", help="With --detach: a job that must succeed first."
    )
    detach = click.option(
        "--detach", is_flag=True, help="Leave it to the cluster as a job, and print the job's id."
    )
    elastic = click.option(
        "--elastic",
        is_flag=True,
        help="With a range of GPUs or auto: grow into idle ones, and give them back.",
    )
    return cluster_options(elastic(request_options(detach(after(command)))), GpuCount())


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """The values of `model_options` and `placement_options`."""

    file: str
    labels: tuple[str, ...]
    out: str | None
    weight: str | None
    group: str | None
    features: tuple[str, ...]
    encoding: str | None
    params: dict[str, Any]
    scheduler: str | None
    gpus: int | tuple[int, int] | str | None
    detach: bool
    after: tuple[str, ...]
    request: dict[str, Any]  # Keywords of `reserve`, and `elastic`.

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Collect the values that click passes to a command."""
        own = {field.name: values[field.name] for field in fields(cls) if field.name != "request"}
        return cls(
            **own, request={name: value for name, value in values.items() if value and name not in own}
        )

    def dataset(self, file: str, features: Sequence[str] = ()) -> "Dataset":
        """Return a file's rows, with the columns' roles that the options name."""
        from gpuboost import Dataset

        label = list(self.labels) if len(self.labels) > 1 else next(iter(self.labels), None)
        return Dataset(
            file,
            label=label,
            weight=self.weight,
            group=self.group,
            features=features or None,
            encoding=self.encoding,
        )


def run_or_submit(
    function: Callable[..., "Model"], options: TrainingOptions, eval_files: Sequence[str] = (), **own: Any
) -> None:
    """Call `function` and save its model, or with `--detach` submit it. `own` are its further keywords."""
    from gpuboost import submit

    if options.after and not options.detach:
        raise click.UsageError("--after needs --detach.")
    if options.request.get("elastic") and not isinstance(options.gpus, tuple | str):
        raise click.UsageError("--elastic needs a range of GPUs, such as --gpus 1-4, or --gpus auto.")
    data = options.dataset(options.file, options.features)
    arguments = {"data": data, "n_gpus": options.gpus, "params": options.params, **own, **options.request}
    if options.detach:
        if options.out:
            raise click.UsageError(
                "With --detach the cluster keeps the model. Give --out to `gpuboost result`."
            )
        with scheduler_client(options.scheduler) as client:
            click.echo(submit(client, function, after=options.after, **arguments).id)
        return
    if options.out is None:
        raise click.UsageError("Missing option '--out'.")
    paths = [options.file, *eval_files]
    _check_files(options.out, paths, bool(options.labels), own.get("init_model"), own.get("checkpoint"))
    with optional_client(options.scheduler, options.gpus, options.request) as optional:
        model = function(optional, **arguments)
    saved = save_model(model, options.out)
    print_training(model)
    click.echo(f"Saved {saved}.")


def _check_files(
    out: str, paths: list[str], has_label: bool, init_model: str | None, checkpoint: str | None
) -> None:
    from gpuboost.data.io.libsvm import libsvm_files
    from gpuboost.data.io.sources import files_of

    if checkpoint and is_among(out, [checkpoint]):
        raise click.UsageError("--checkpoint and --out name one file. Choose two names.")
    check_model_output(out)
    libsvm = {path: libsvm_files(path) for path in paths}
    if not has_label and not all(libsvm.values()):
        raise click.UsageError(
            "Name the column to learn with --label. If a file is LIBSVM, end its path with ?format=libsvm."
        )
    inputs = [each for path, files in libsvm.items() for each in files or files_of(path)]
    refuse_to_overwrite(out, [*inputs, init_model] if init_model else inputs)
