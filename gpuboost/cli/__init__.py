"""The `gpuboost` command, which runs in a process of its own and is a client of the cluster.

Each subcommand imports the library only when it runs, so that `--help` is quick.
"""

import warnings
from typing import Any

import click

from gpuboost.cli.admin import cancel, drain, forget, reload, resume, status, usage
from gpuboost.cli.demo import demo
from gpuboost.cli.doctor import doctor
from gpuboost.cli.jobs import delete, hold, jobs, logs, release, result, submit, update, wait
from gpuboost.cli.predict import predict
from gpuboost.cli.train import train
from gpuboost.cli.tune import tune
from gpuboost.errors import GPUBoostError
from scheduler_plugins.version import __version__


class _Commands(click.Group):
    """A command group that prints gpuboost's errors and warnings as messages, without tracebacks."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *where: click.echo(f"Warning: {message}", err=True)
                return super().invoke(ctx)
        except (GPUBoostError, OSError) as error:
            raise click.ClickException("\n".join([str(error), *getattr(error, "__notes__", ())])) from error
        except ValueError as error:
            if not str(error).startswith("A dask config file"):  # Dask reads them as it is imported.
                raise
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_Commands,
    commands=[
        *(demo, doctor, predict, train, tune),
        *(delete, hold, jobs, logs, release, result, submit, update, wait),
        *(cancel, drain, forget, reload, resume, status, usage),
    ],
)
@click.version_option(__version__)
def main() -> None:
    """Boosted trees on reserved GPUs of a shared Dask cluster."""
