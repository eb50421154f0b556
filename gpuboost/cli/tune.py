"""The command `gpuboost tune`, which tries settings on files and saves a blend of the best."""

from typing import Any

import click

from gpuboost.cli.training_options import TrainingOptions, model_options, placement_options, run_or_submit


@click.command()
@model_options
@click.option("--metric", metavar="NAME", help="What to go by, such as auc. [default: the objective's]")
@click.option("--folds", type=click.IntRange(min=2), metavar="COUNT", help="How many folds.")
@click.option(
    "--groups", metavar="NAME", help="A column whose equal values stay in one fold. It is no feature."
)
@click.option("--effort", type=click.IntRange(min=1), metavar="COUNT", help="How many settings to try.")
@click.option("--time-budget", metavar="DURATION", help="Try settings for about this long, say, 10m.")
@click.option("--max-trees", type=click.IntRange(min=1), metavar="COUNT", help="The most trees in the model.")
@placement_options
def tune(
    *,
    metric: str | None,
    folds: int | None,
    groups: str | None,
    effort: int | None,
    time_budget: str | None,
    max_trees: int | None,
    **shared: Any,
) -> None:
    """Try several settings on FILE, and blend the best into one model.

    FILE is a Parquet, CSV or LIBSVM file, a folder or a quoted glob. Every setting keeps what --param gives.
    """
    import gpuboost as gb

    run_or_submit(
        gb.tune,
        TrainingOptions.of(shared),
        metric=metric,
        folds=folds,
        groups=groups,
        effort=effort,
        time_budget=time_budget,
        max_trees=max_trees,
    )
