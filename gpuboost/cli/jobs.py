"""The commands for submitted jobs: `submit`, `jobs`, `logs`, `wait`, `result`, and those that change one."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from gpuboost.cli.admin import print_lists, scheduler_options, send_command
from gpuboost.cli.options import request_options, scheduler_client, scheduler_option
from gpuboost.cli.outputs import check_model_output, print_training, save_model

if TYPE_CHECKING:
    from gpuboost import Job

_NO_FILES = (
    "The job has no stored files. Without --working-dir, it writes to the folder that it was submitted from, "
    "if its worker's host has that path."
)
_timeout_option = click.option(
    "--timeout", metavar="DURATION", help="Give up after, say, 5m, with status 124. The job goes on."
)


class _TimedOut(click.ClickException):
    """The job has not ended in time."""

    exit_code = 124  # As from the `timeout` command.


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
@click.option("--gpus", "n_gpus", type=click.IntRange(min=1), help="How many GPUs, each with a process.")
@click.option("--cpu-workers", "n_workers", type=click.IntRange(min=1), help="Or how many CPU workers.")
@click.option(
    "--working-dir",
    type=click.Path(exists=True, file_okay=False),
    help="A folder to send along, and to run in a copy of.",
)
@click.option("--requeue", is_flag=True, help="Run it again after a fault, a preemption or a restart.")
@click.option(
    "--after", multiple=True, metavar="JOB", help="A job that must succeed first. Repeat it for several."
)
@click.option("--timeout", metavar="DURATION", help="Give up waiting for workers after, say, 30s or 5m.")
@request_options
@scheduler_option
def submit(command: tuple[str, ...], scheduler: str | None, **options: Any) -> None:
    """Queue a command that runs once for each GPU, with torchrun's variables, and print the job's id."""
    from gpuboost.submission.submit import submit_command

    with scheduler_client(scheduler) as client:
        given = {name: value for name, value in options.items() if value}
        click.echo(submit_command(client, command, **given).id)


@click.command()
@click.option("--user", metavar="NAME", help="Only this user's.")
@click.option("--limit", type=click.IntRange(min=1), default=100, show_default=True, help="The most to list.")
@scheduler_options
def jobs(user: str | None, limit: int, scheduler: str | None, as_json: bool) -> None:
    """List the submitted jobs: those that run, those that wait, and then the latest to end."""
    from gpuboost.cli.tables import print_jobs

    send_command(scheduler, as_json, print_jobs, "jobs", user=user, limit=limit)


@click.command()
@click.argument("job")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the job has ended.")
@scheduler_option
def logs(job: str, follow: bool, scheduler: str | None) -> None:
    """Print what a job has printed. A JOB is an id, or the name of your newest job of that name."""
    from gpuboost.submission.job import read_log

    with _open_job(scheduler, job) as found:
        for text in read_log(found, follow=follow):
            click.echo(_as_plain_lines(text), nl=False)


@click.command()
@click.argument("job")
@_timeout_option
@scheduler_option
def wait(job: str, timeout: str | None, scheduler: str | None) -> None:
    """Wait for a job to end. The status is 0 if it is done, and 1 if it failed or was cancelled."""
    with _open_job(scheduler, job) as found:
        click.echo(_wait_for_success(found, timeout))


@click.command()
@click.argument("job")
@click.option(
    "--out",
    metavar="PATH",
    help="A .json or .ubj file for a model, or a .pickle for any result. [default: print it]",
)
@click.option("--files", "folder", metavar="FOLDER", help="A new folder for the files that the job wrote.")
@_timeout_option
@scheduler_option
def result(job: str, out: str | None, folder: str | None, timeout: str | None, scheduler: str | None) -> None:
    """Wait for a job, and save or print its result. A command's result is its files."""
    from gpuboost.runtime.storage import probe_destination

    with _open_job(scheduler, job) as found:
        if found.status()["is_command"]:
            out, folder = None, folder or out
            if folder is None:
                raise click.UsageError(
                    "A command's result is the files that it wrote. Name a folder with --out."
                )
        elif out:
            probe_destination(out)
        if folder:  # Even a job that failed may have written something.
            _wait(found, timeout)
            copied = found.download(folder)
            click.echo(f"Copied {len(copied)} files to {folder}." if copied else _NO_FILES)
        _wait_for_success(found, timeout)
        if out:
            _save(found.result(), out)
        elif not folder:
            _print(found.result())


@click.command()
@click.argument("jobs", nargs=-1, required=True, metavar="JOB...")
@scheduler_options
def hold(jobs: tuple[str, ...], scheduler: str | None, as_json: bool) -> None:
    """Keep waiting jobs from starting."""
    send_command(scheduler, as_json, print_lists, "hold", jobs=jobs)


@click.command()
@click.argument("jobs", nargs=-1, required=True, metavar="JOB...")
@scheduler_options
def release(jobs: tuple[str, ...], scheduler: str | None, as_json: bool) -> None:
    """Let held jobs join the back of the queue."""
    send_command(scheduler, as_json, print_lists, "release", jobs=jobs)


@click.command()
@click.argument("job")
@click.option("--priority", type=int, help="Higher goes first.")
@click.option("--time-limit", metavar="DURATION", help="Counted from when it got, or gets, its workers.")
@scheduler_options
def update(
    job: str, priority: int | None, time_limit: str | None, scheduler: str | None, as_json: bool
) -> None:
    """Change the priority or the time limit of a job or a reservation."""
    from gpuboost.submission.job import amendment

    send_command(scheduler, as_json, print_lists, "update", job=job, **amendment(priority, time_limit))


@click.command()
@click.argument("jobs", nargs=-1, required=True, metavar="JOB...")
@scheduler_options
def delete(jobs: tuple[str, ...], scheduler: str | None, as_json: bool) -> None:
    """Delete finished jobs, with their logs and results."""
    send_command(scheduler, as_json, print_lists, "delete", jobs=jobs)


@contextmanager
def _open_job(scheduler: str | None, id_or_name: str) -> Iterator["Job"]:
    from gpuboost.submission.job import job

    with scheduler_client(scheduler) as client:
        yield job(client, id_or_name)


def _wait(job: "Job", timeout: str | None) -> dict[str, Any]:
    try:
        return job.wait(timeout)
    except TimeoutError as error:
        raise _TimedOut(str(error)) from None


def _wait_for_success(job: "Job", timeout: str | None) -> str:
    """Return a sentence that says that the job is done, or raise one that says why it is not."""
    from gpuboost.submission.job import describe_ending

    status = _wait(job, timeout)
    ending = _as_plain_lines(describe_ending(status))
    if status["state"] != "done":
        raise click.ClickException(f"{ending} See `gpuboost logs {job.id}`." if status["started"] else ending)
    return ending


def _print(value: Any) -> None:
    _print_leaderboard_of(value)
    click.echo(_as_plain_lines(str(value)))


def _print_leaderboard_of(value: Any) -> None:
    from gpuboost.model import Model

    if isinstance(value, Model) and value.leaderboard is not None:
        print_training(value)


def _save(value: Any, out: str) -> None:
    from gpuboost.model import Model
    from gpuboost.runtime.storage import atomic_write, redact

    if isinstance(value, Model) and not out.endswith(".pickle"):
        check_model_output(out)
        saved = save_model(value, out)
        print_training(value)
        click.echo(f"Saved {saved}.")
        return
    if not out.endswith(".pickle"):
        raise click.UsageError(f"The result is a {type(value).__name__}, not a model. Name a .pickle file.")
    with atomic_write(out) as temporary:
        temporary.write_bytes(pickle.dumps(value))
    _print_leaderboard_of(value)
    click.echo(f"Saved {redact(out)}.")


def _as_plain_lines(text: str) -> str:
    """Escape all that a terminal would obey, other than tabs and line ends. A carriage return ends a line."""
    from scheduler_plugins.validation import printable

    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    return "\n".join("\t".join(map(printable, line.split("\t"))) for line in lines)
