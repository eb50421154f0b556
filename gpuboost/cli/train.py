"""The command `gpuboost train`, which trains on files and saves the model."""

from typing import Any

import click

from gpuboost.cli.training_options import TrainingOptions, model_options, placement_options, run_or_submit


@click.command()
@model_options
@click.option("--init-model", metavar="MODEL", help="Add the rounds to a copy of this model.")
@click.option("--rounds", type=click.IntRange(min=0), default=100, show_default=True, help="Boosting rounds.")
@click.option("--eval", "eval_file", metavar="FILE", help="Rows to score after every round.")
@click.option(
    "--validation-fraction",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    metavar="FRACTION",
    help="Hold out this share of FILE's rows, and score them after every round.",
)
@click.option(
    "--early-stopping",
    type=click.IntRange(min=1),
    metavar="ROUNDS",
    help="Stop when the held-out rows, or else those of --eval, stop improving.",
)
@click.option("--checkpoint", metavar="URL", help="Keep finished rounds here; the same command resumes.")
@placement_options
def train(
    *,
    init_model: str | None,
    rounds: int,
    eval_file: str | None,
    validation_fraction: float | None,
    early_stopping: int | None,
    checkpoint: str | None,
    **shared: Any,
) -> None:
    """Train on FILE: a Parquet, CSV or LIBSVM file, a folder or a quoted glob."""
    import gpuboost as gb

    if early_stopping and not (eval_file or validation_fraction):
        raise click.UsageError("--early-stopping needs --eval or --validation-fraction.")
    options = TrainingOptions.of(shared)
    run_or_submit(
        gb.train,
        options,
        [eval_file] if eval_file else [],
        num_boost_round=rounds,
        evals={"eval": options.dataset(eval_file)} if eval_file else None,
        validation_fraction=validation_fraction,
        early_stopping_rounds=early_stopping,
        init_model=init_model,
        checkpoint=checkpoint,
    )
