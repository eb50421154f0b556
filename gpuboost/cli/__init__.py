"""The `gpuboost` command. Each subcommand imports the library only when it runs, so `--help` is quick."""

from typing import Any

import click

from gpuboost.cli.demo import demo
from gpuboost.cli.predict import predict
from gpuboost.cli.train import train
from gpuboost.errors import GPUBoostError
from gpuboost.version import __version__


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (GPUBoostError, OSError) as error:
            raise click.ClickException("\n".join([str(error), *getattr(error, "__notes__", ())])) from error


@click.group(cls=_Commands, commands=[demo, predict, train])
@click.version_option(__version__)
def main() -> None:
    """Boosted trees on reserved GPUs of a shared Dask cluster."""
