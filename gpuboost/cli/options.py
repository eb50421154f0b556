"""The options that name a cluster, and the clients that the commands open from them."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from distributed import Client


F = TypeVar("F", bound=Callable[..., Any])

_CLOSING_SECONDS = 5.0


class GpuCount(click.ParamType):
    """A number of GPUs, a range such as 1-4, or "auto"."""

    name = "COUNT|MIN-MAX|auto"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isinstance(value, str) or value == "auto":
            return value
        if found := re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", value):
            least, most = int(found[1]), int(found[2] or found[1])
            if 1 <= least <= most:
                return (least, most) if found[2] else least
        return self.fail(f"{value!r} is not a number from 1, a range such as 1-4, or auto.", param, ctx)


def cluster_options(command: F, gpus: click.ParamType | None = None) -> F:
    """Add `--scheduler`, `--gpus` and `--timeout` to a command. By default `--gpus` takes only a number."""
    for option in (
        click.option(
            "--timeout", metavar="DURATION", help="Give up waiting for workers after, say, 30s or 5m."
        ),
        click.option("--gpus", type=gpus or click.IntRange(min=1), help="How many GPUs to use."),
        click.option(
            "--scheduler", metavar="ADDRESS", help="A Dask scheduler. Without one, work in this process."
        ),
    ):
        command = option(command)
    return command


def scheduler_option(command: F) -> F:
    """Add `--scheduler` to a command that always needs a cluster."""
    where = "The Dask scheduler. [default: Dask's setting scheduler-address]"
    return click.option("--scheduler", metavar="ADDRESS", help=where)(command)


def request_options(command: F) -> F:
    """Add the options that say how a request is queued. They are named as `reserve`'s keywords."""
    for option in (
        click.option("--name", help="Shown by `gpuboost status`, and taken by the other commands."),
        click.option(
            "--time-limit", metavar="DURATION", help="End it after, say, 2h. It may then start sooner."
        ),
        click.option(
            "--preemptible", is_flag=True, help="Let it borrow others' GPUs, and be interrupted for them."
        ),
        click.option("--priority", type=int, help="Higher goes first. [default: 0]"),
        click.option("--team", help="Whose fair share it counts against."),
    ):
        command = option(command)
    return command


@contextmanager
def optional_client(
    scheduler: str | None, gpus: Any, request: Mapping[str, Any]
) -> Iterator["Client | None"]:
    """Yield a client, or None without `--scheduler`. In that case options that need a cluster are refused."""
    if scheduler is None:
        if request or gpus not in (None, 1, "auto"):
            count = "-".join(map(str, gpus)) if isinstance(gpus, tuple) else gpus
            option = next(iter(request), f"gpus {count}").replace("_", "-")
            raise click.UsageError(f"--{option} needs --scheduler.")
        yield None
        return
    with scheduler_client(scheduler) as client:
        yield client


@contextmanager
def scheduler_client(scheduler: str | None) -> Iterator["Client"]:
    """Yield a client, and close it afterwards without waiting long for a scheduler that has frozen."""
    from gpuboost.doctor.timeouts import call_with_timeout

    client = open_client(scheduler)
    try:
        yield client
    finally:
        call_with_timeout(_CLOSING_SECONDS, client.close)


def open_client(scheduler: str | None) -> "Client":
    """Connect to the scheduler, or raise a message that says why that failed."""
    import dask.config
    from distributed import Client

    from gpuboost.cluster.client.admin import connect_timeout
    from gpuboost.doctor.timeouts import call_with_timeout

    if not (address := scheduler or dask.config.get("scheduler-address", None)):
        raise click.UsageError("Pass --scheduler ADDRESS, or set DASK_SCHEDULER_ADDRESS.")
    if address.startswith("tls://") and not _has_certificate():
        raise click.ClickException(
            f"{address} takes only clients with a certificate, and Dask's config names none "
            "(distributed.comm.tls). Put the file that its operator made for you in ~/.config/dask/."
        )
    # Dask's own timeout does not cover a frozen scheduler, whose port still accepts.
    client = call_with_timeout(connect_timeout() + 1, lambda: Client(address))
    if isinstance(client, TimeoutError):
        raise click.ClickException(
            f"The port of {address} is open, but nothing answers. If the scheduler is frozen, restart it."
        )
    if isinstance(client, OSError | ValueError | RuntimeError):
        raise click.ClickException(f"No Dask scheduler answers at {address}: {client}") from client
    if isinstance(client, Exception):
        raise client
    return client


def _has_certificate() -> bool:
    import dask.config

    loader, authority, own = (
        dask.config.get(f"distributed.{name}", None)
        for name in ("client.security-loader", "comm.tls.ca-file", "comm.tls.client.cert")
    )
    return bool(loader or (authority and own))
