"""`submit`, which stores a function call or a command on the scheduler as a job."""

import asyncio
import inspect
import os
import re
import secrets
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any, TypeAlias

import dask.config
from distributed import Client
from distributed.comm import Comm

from gpuboost.cluster import awaitable, reserve
from gpuboost.cluster.client.admin import answer_seconds
from gpuboost.cluster.client.connection import (
    introduction,
    register_plugin,
    require_running,
    retry_after_reconnection,
    wait_on,
    while_connected,
)
from gpuboost.cluster.client.request import build_request
from gpuboost.cluster.client.retry import max_restarts
from gpuboost.cluster.folders import ArchiveTooLarge, pack_folder
from gpuboost.errors import DataError, JobError, ReservationError
from gpuboost.submission.job import Job
from gpuboost.submission.pickles import dump
from scheduler_plugins.dask_internals import borrow_connection, return_connection
from scheduler_plugins.jobs import protocol
from scheduler_plugins.jobs.protocol import CHUNK_BYTES, HEAD_BYTES, JobOp, Submission
from scheduler_plugins.protocol import Message
from scheduler_plugins.validation import MAX_TEXT, is_fraction, printable

JobNames: TypeAlias = Job | str | Iterable[Job | str]

_REQUEST_KEYWORDS = frozenset(inspect.signature(reserve).parameters) - {"client"}
_INHERITED_SETTINGS = ("gpuboost.checkpoint-interval", "gpuboost.max-restarts")


@awaitable
def submit(
    client: Client,
    fn: Callable[..., Any],
    /,
    *args: Any,
    after: JobNames = (),
    working_dir: str | os.PathLike[str] | None = None,
    **kwargs: Any,
) -> Job:
    """Store a job on the scheduler, which later calls `fn(reservation, *args, **rest)` on the cluster.

    The job needs this process no longer. After a fault, a preemption or a restart of the scheduler, `fn` is
    called again, and each call of `train`, `train_forest` or `tune` in it resumes from a checkpoint. `cv`
    starts again.

    Parameters
    ----------
    client
        A Dask `Client`.
    fn
        `train`, `train_forest`, `cv`, `tune`, or a function of your own.
    *args
        Its arguments after the reservation. They may hold paths, lazy Dask collections, and up to 1 GiB of
        data in memory, but no futures or persisted collections.
    after
        Jobs, or their ids or names, that must succeed first. If one does not, this one fails.
    working_dir
        A folder to send along. The job runs in a copy of it, and can import its modules.
    **kwargs
        The keywords of `reserve`, such as `n_gpus` and `name`, go to the queue. The rest go to `fn`.
        `"auto"` and `elastic=True` work only for `train`, `train_forest`, `cv` and `tune`.

    Returns
    -------
    Job
        The job, once the scheduler has it on disk.
    """
    require_running(client, or_reconnecting=True)
    if not callable(fn):
        raise TypeError(f"fn must be a function, such as gpuboost.train; got a {type(fn).__name__}.")
    if inspect.iscoroutinefunction(fn) or inspect.isgeneratorfunction(fn):
        raise TypeError("fn must return its result, so it cannot be an `async def` or a generator.")
    if client.scheduler and client.scheduler.address.startswith("inproc:"):
        raise JobError(
            "A job's process cannot reach a cluster inside this one. Start it with processes=True."
        )
    function: Callable[..., Any] | str = fn
    paths: list[str] = []
    training = None
    if (getattr(fn, "__module__", None) or "").startswith("gpuboost."):
        from gpuboost.submission.training_calls import as_training_call  # It loads the whole engine.

        if training := as_training_call(fn, args, kwargs):
            function, args, kwargs, paths = training.function, (), training.kwargs, training.paths
    rest = {name: value for name, value in kwargs.items() if name not in _REQUEST_KEYWORDS}
    keywords = {name: value for name, value in kwargs.items() if name in _REQUEST_KEYWORDS}
    if training:
        keywords, rest = training.sized(client, keywords, rest)
    elif any(isinstance(keywords.get(name), str) for name in ("n_gpus", "n_workers")):
        raise ReservationError(
            'Only train, train_forest, cv and tune can be submitted with "auto". Give this job a number.'
        )
    request = _request_from(keywords)
    _require_callable_with(fn, args, rest)
    settings = {name: value for name in _INHERITED_SETTINGS if (value := dask.config.get(name, None))}
    with SpooledTemporaryFile(CHUNK_BYTES) as call:
        dump({"function": function, "args": args, "kwargs": rest, "settings": settings}, call, "The call")
        return _store(
            client,
            {protocol.CALL: call},
            working_dir,
            after,
            request=request,
            what=getattr(fn, "__name__", type(fn).__name__),
            paths=paths,
            requeue=True,
            needs_grace=function is fn,
        )


def submit_command(
    client: Client,
    command: Sequence[str],
    *,
    after: JobNames = (),
    working_dir: str | os.PathLike[str] | None = None,
    requeue: bool = False,
    **keywords: Any,
) -> Job:
    """Store a job that runs a command on each reserved worker. `keywords` are those of `reserve`."""
    require_running(client, or_reconnecting=True)
    if is_fraction(keywords.get("n_gpus")):
        raise ReservationError("A command cannot be kept to a fraction of a GPU. Ask for a whole one.")
    _require_runnable(command)
    # The name is public, and a command that was quoted by mistake has its arguments in its first word.
    request, program = _request_from(keywords), os.path.basename(re.split(r"\s", command[0])[0])
    return _store(
        client,
        {},
        working_dir,
        after,
        request=request,
        what=program,
        command=command,
        requeue=requeue,
        needs_grace=True,
    )


def _require_runnable(command: Sequence[str]) -> None:
    if not (command and command[0]):
        raise JobError("The command is empty.")
    # A program's name is public, and the value of an assignment may be a secret.
    if assignment := re.match(r"\w+=", command[0]):
        raise JobError(
            f"No shell runs the command. To set a variable, begin it with `env {assignment[0]}...`."
        )
    if any(re.search("[\0\ud800-\udfff]", word) for word in command):
        raise JobError("The command has a NUL, or bytes that are not UTF-8.")


def _current_directory() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # It has been deleted, so the job runs in an empty folder.
        return ""


def _request_from(keywords: dict[str, Any]) -> Message:
    return build_request(keywords.pop("n_gpus", None), keywords.pop("n_workers", None), keywords)


def _require_callable_with(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    try:
        inspect.signature(fn, follow_wrapped=False).bind(None, *args, **kwargs)
    except ValueError:  # It is built in, and has no signature.
        pass
    except TypeError as error:
        raise TypeError(
            f"The job could not call fn(reservation, *args, **rest): {error}. "
            "The keywords of `reserve` go to the queue, and not to fn."
        ) from None


def _store(
    client: Client,
    files: dict[str, IO[bytes]],
    working_dir: str | os.PathLike[str] | None,
    after: JobNames,
    *,
    what: str,
    paths: Sequence[str] = (),
    **fields: Any,
) -> Job:
    earlier = [after] if isinstance(after, Job | str) else list(after or ())
    with ExitStack() as cleanup:
        if working_dir is not None:
            files[protocol.FOLDER] = cleanup.enter_context(SpooledTemporaryFile(CHUNK_BYTES))
            _pack_working_directory(Path(working_dir).expanduser(), files[protocol.FOLDER])
        submission = Submission(
            key=secrets.token_hex(16),
            what=printable(what)[:MAX_TEXT] or "?",
            files={name: file.tell() for name, file in files.items()},
            cwd=_current_directory(),
            paths=[] if earlier else paths,  # An earlier job may have yet to write them.
            after=[job.id if isinstance(job, Job) else job for job in earlier],
            max_restarts=max_restarts(),
            **fields,
        )
        answer = _send_through_restarts(client, submission, files)
    if answer["op"] == JobOp.REFUSED:
        raise ReservationError(answer["reason"])
    if answer["warning"]:
        warnings.warn(answer["warning"], stacklevel=4)
    return Job(client, answer["job"])


def _pack_working_directory(folder: Path, archive: IO[bytes]) -> None:
    try:
        pack_folder(folder, archive)
    except ArchiveTooLarge as error:
        raise DataError(
            f"Cannot send the files in {folder}: {error}. "
            "Keep data out of it, on storage that the workers can read."
        ) from None
    except OSError as error:
        raise DataError(f"Cannot send the working directory {folder}: {error}.") from error


def _send_through_restarts(client: Client, submission: Submission, files: Mapping[str, IO[bytes]]) -> Message:
    """Send the submission, and again whenever the connection breaks before the answer."""

    def send() -> Message:
        try:
            return wait_on(client, while_connected(client, _send(client, submission, files)))
        except TimeoutError:
            raise ReservationError(f"It was silent for {answer_seconds():g} s.") from None

    try:
        return retry_after_reconnection(client, send)
    except ReservationError as error:
        raise JobError(
            f"The scheduler did not confirm the job, and may or may not have it. {error} "
            "Look for it with `gpuboost jobs` before you submit it again."
        ) from error


async def _send(client: Client, submission: Submission, files: Mapping[str, IO[bytes]]) -> Message:
    """The client's side of the SUBMIT exchange."""

    def read(name: str, offset: int, size: int) -> bytes:
        files[name].seek(offset)
        return files[name].read(size)

    await register_plugin(client)
    address = client.scheduler.address
    comm: Comm = await borrow_connection(client.rpc, address)
    try:
        heads = {name: read(name, 0, HEAD_BYTES) for name in files}
        opening = {"op": protocol.SUBMIT, "reply": False, "submission": vars(submission), "heads": heads}
        await comm.write(opening | introduction(client))
        while (asked := await asyncio.wait_for(comm.read(), answer_seconds()))["op"] == JobOp.READ:
            await comm.write({"data": read(asked["name"], asked["offset"], CHUNK_BYTES)})
        return asked
    except BaseException:
        comm.abort()
        raise
    finally:
        return_connection(client.rpc, address, comm)
