"""`Job`, the client's handle on a submitted job, and the functions that find and list jobs."""

import codecs
import math
import os
import tarfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from distributed import Client

from gpuboost.cluster import awaitable
from gpuboost.cluster.client.admin import ask_scheduler, ask_through_restarts
from gpuboost.cluster.client.connection import SchedulerTimeout
from gpuboost.cluster.client.request import build_request, parse_duration
from gpuboost.errors import DataError, JobError, ReservationError, ReservationLost, ReservationTimeout
from gpuboost.submission.pickles import load_error, load_result
from scheduler_plugins.jobs import protocol

Duration = float | str | timedelta

_ERRORS = {
    None: JobError,
    "expired": ReservationTimeout,
    "lost": ReservationLost,
}
_FOLLOW_SECONDS = 0.5
# However short a timeout, the scheduler has this long to say whether the job has ended.
_ANSWER_SECONDS = 3.0


class Job:
    """A job that the scheduler keeps. `submit` and `job` return one.

    With an asynchronous client, await its methods.
    """

    def __init__(self, client: Client, id: str) -> None:
        self._client, self._id = client, id

    @property
    def id(self) -> str:
        """What finds the job again, in `job` and in the commands."""
        return self._id

    @awaitable
    def status(self) -> dict[str, Any]:
        """Return the job as `jobs` lists it.

        Its `"state"` is `queued`, `held`, `running`, `done`, `failed` or `cancelled`. Its `"reason"`
        says why.
        """
        return self._read("job")

    @awaitable
    def wait(self, timeout: Duration | None = None) -> dict[str, Any]:
        """Wait for the job to end in any way, also through a restart of the scheduler, and return its status.

        After `timeout`, in seconds or as in `"5m"`, it raises `TimeoutError` and the job goes on.
        """
        seconds = math.inf if timeout is None else parse_duration("timeout", timeout)
        if not isinstance(seconds, int | float) or not seconds >= 0:
            raise DataError(f"timeout must be a duration, 0 or more; got {timeout!r}.")
        deadline = time.monotonic() + seconds
        while True:
            left = max(deadline - time.monotonic(), 0)
            try:
                status = self._read("job", deadline + _ANSWER_SECONDS, wait=min(left, 3600))
            except SchedulerTimeout:
                raise TimeoutError(
                    f"No news of job {self.id} in {seconds:g} s: the scheduler is silent."
                ) from None
            if status["state"] in protocol.FINAL_STATES:
                return status
            if time.monotonic() >= deadline:
                raise TimeoutError(f"Job {self.id} is still {status['state']} after {seconds:g} s.")

    @awaitable
    def result(self, timeout: Duration | None = None) -> Any:
        """Wait as `wait` does, and return what the function returned. For a command, that is None.

        If the function raised, its error is raised here with its traceback. Any other failure, and a
        cancellation, raise a `GPUBoostError` that gives the cause.
        """
        status, stored = self.wait(timeout), self._read("files")
        sizes = stored["sizes"]
        if status["state"] == "done":
            if protocol.RESULT not in sizes:
                return None
            with self._fetch(protocol.RESULT, sizes) as file:
                return load_result(file)
        if protocol.ERROR not in sizes:
            raise _ERRORS[stored["failure"]](describe_ending(status))
        with self._fetch(protocol.ERROR, sizes) as file:
            error = load_error(file)
        error.add_note(describe_ending(status))
        raise error

    @awaitable
    def logs(self) -> str:
        """Return what the job has printed so far, over all its attempts: the last 64 MiB."""
        return "".join(read_log(self, follow=False))

    @awaitable
    def cancel(self) -> bool:
        """Withdraw the job, or end all its processes. Return False if it had already ended."""
        return bool(self._change("cancel", jobs=[self.id])["cancelled"])

    @awaitable
    def hold(self) -> None:
        """Keep a waiting job from starting."""
        if not self._change("hold", jobs=[self.id])["held"]:
            raise JobError(f"Job {self.id} has just started. Only a waiting job can be held.")

    @awaitable
    def release(self) -> None:
        """Let a held job join the back of the queue."""
        self._change("release", jobs=[self.id])

    @awaitable
    def update(self, *, priority: int | None = None, time_limit: Duration | None = None) -> None:
        """Change the job's priority or its time limit, which counts from when it got its workers."""
        self._change("update", job=self.id, **amendment(priority, time_limit))

    @awaitable
    def download(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Wait for the job to end, and copy what it wrote in its working directory into a new folder.

        Return the files' paths. Where several processes wrote one name, the lowest rank's file is taken.
        """
        target = Path(folder)
        if target.exists() and not (target.is_dir() and not any(target.iterdir())):
            raise DataError(f"{target} exists, and is left alone. Name a new or an empty folder.")
        self.wait()
        while not (stored := self._read("files"))["is_over"]:  # A cancelled job may still be saving its work.
            time.sleep(_FOLLOW_SECONDS)
        sizes = stored["sizes"]
        ranks = [
            int(name.removeprefix(protocol.OUTPUTS)) for name in sizes if name.startswith(protocol.OUTPUTS)
        ]
        for rank in sorted(ranks, reverse=True):
            with (
                self._fetch(f"{protocol.OUTPUTS}{rank}", sizes) as file,
                tarfile.open(fileobj=file) as archive,
            ):
                archive.extractall(target, filter=_without_outward_links)
        return sorted(path for path in target.rglob("*") if path.is_symlink() or path.is_file())

    @awaitable
    def delete(self) -> None:
        """Delete a finished job with its log and its result, ahead of the scheduler's `job-retention`."""
        self._change("delete", jobs=[self.id])

    def __repr__(self) -> str:
        return f"<Job {self.id}>"

    def __reduce__(self) -> Any:
        raise TypeError("a Job belongs to its client, so use its id")

    def _read(self, command: str, deadline: float = math.inf, **fields: Any) -> dict[str, Any]:
        with _as_job_errors():
            return ask_through_restarts(self._client, command, deadline, job=self.id, **fields)

    def _change(self, command: str, **fields: Any) -> dict[str, Any]:
        with _as_job_errors():
            return ask_scheduler(self._client, command, **fields)[0]

    @contextmanager
    def _fetch(self, name: str, sizes: dict[str, int]) -> Iterator[IO[bytes]]:
        with TemporaryFile() as file:
            while file.tell() < sizes[name]:
                file.write(self._read("file", name=name, offset=file.tell())["data"])
            file.seek(0)
            yield file


@awaitable
def job(client: Client, id_or_name: str) -> Job:
    """Return a submitted job.

    Parameters
    ----------
    client
        Any Dask `Client` of the cluster.
    id_or_name
        Its id, or its name. A name means your newest job of that name. A job that was submitted under another
        user name is found only by its id.
    """
    if not isinstance(id_or_name, str):
        raise TypeError(f"Expected a job's id or name; got a {type(id_or_name).__name__}.")
    with _as_job_errors():
        return Job(client, ask_through_restarts(client, "find", job=id_or_name)["id"])


@awaitable
def jobs(client: Client, *, user: str | None = None, limit: int | None = None) -> list[dict[str, Any]]:
    """Return the submitted jobs as plain data: those that run, those that wait, and then the latest to end.

    Parameters
    ----------
    client
        Any Dask `Client` of the cluster.
    user
        Whose jobs to list. By default, everybody's.
    limit
        The most to list. Up to a quarter of that is kept for finished jobs.
    """
    with _as_job_errors():
        return ask_through_restarts(client, "jobs", user=user, limit=limit)["jobs"]


def read_log(job: Job, *, follow: bool) -> Iterator[str]:
    """Yield a job's log in pieces. With `follow`, go on until its last process has exited."""
    decoder, offset = codecs.getincrementaldecoder("utf-8")("replace"), 0
    while True:
        piece = job._read("logs", offset=offset)
        if dropped := piece["position"] - offset:
            yield f"[gpuboost: {dropped:,} bytes of earlier output were dropped]\n"
        offset = piece["position"] + len(piece["data"])
        is_last = len(piece["data"]) < protocol.CHUNK_BYTES and (piece["is_over"] or not follow)
        yield decoder.decode(piece["data"], final=is_last)
        if is_last:
            return
        if not piece["data"]:
            time.sleep(_FOLLOW_SECONDS)


def amendment(priority: object, time_limit: object) -> dict[str, Any]:
    """Return the checked fields of the `update` command."""
    given = {"priority": priority, "time_limit": time_limit}
    if not (given := {name: value for name, value in given.items() if value is not None}):
        raise JobError("Give a new priority or a new time limit.")
    request = build_request(None, None, given)
    return {name: request[name] for name in given}


def describe_ending(status: dict[str, Any]) -> str:
    """Return a sentence about a job that has ended."""
    title = f"Job {status['id']}" + (f" ({status['name']!r})" if status["name"] else "")
    if status["state"] == "done":
        return f"{title} is done."
    return f"{title} {'failed' if status['state'] == 'failed' else 'has no result'}: {status['reason']}."


def _without_outward_links(member: tarfile.TarInfo, folder: str) -> tarfile.TarInfo | None:
    try:
        return tarfile.data_filter(member, folder)
    except (tarfile.AbsoluteLinkError, tarfile.LinkOutsideDestinationError):
        warnings.warn(f"{member.name!r} is not copied: it is a link to {member.linkname!r}.", stacklevel=2)
        return None


@contextmanager
def _as_job_errors() -> Iterator[None]:
    try:
        yield
    except ReservationError as error:
        raise JobError(str(error)) from error.__cause__
