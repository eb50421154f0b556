"""The messages about submitted jobs, and the names of a job's files.

In both exchanges the scheduler asks and the other side answers, so neither can outrun the scheduler's disk.
Everything else that clients do with jobs is a command of the OPERATE handler.

SUBMIT, opened by a client::

    -> version, token, a `Submission`, and heads (the first HEAD_BYTES of each file)
    <- READ(name, offset)    -> data, until the scheduler has every file
    <- STORED(job, warning)  |  REFUSED(reason)

PROCESS, opened by the scheduler on a worker, for one process of one attempt. Closing it kills the process::

    -> spec (a `ProcessSpec`)
    -> WRITE(name, data)     <- nothing but an acknowledgement, until the worker has the job's files
    -> PREPARE               <- host, port (a free one), or error
    -> START(host, port)     <- an acknowledgement, or error
    -> POLL(grace)           <- output, files (the sizes of those that are new), exit (a `ProcessExit`)
    -> READ(name, offset)    <- data

A POLL with a `grace` asks the process to stop, and kills it after that many seconds.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

SUBMIT = "gpuboost_submit"  # The scheduler's handler.

# A worker's handlers.
PROCESS = "gpuboost_process"
JOB_RUNS = "gpuboost_job_runs"  # Does any process of this job run on your machine? Kill its orphans.
MISSING_PATHS = "gpuboost_missing_paths"  # Which of these paths can you not see?

# The environment variable by which a job's processes show the scheduler whose they are.
TOKEN_VARIABLE = "GPUBOOST_JOB_TOKEN"

# A job's files.
CALL = "call"  # The pickled function and arguments.
FOLDER = "folder"  # An archive of the working directory.
CHECKPOINT = "checkpoint-"  # Followed by the number of the training call, and for `tune` a name for each fit.
OUTPUTS = "outputs-"  # Followed by a rank. An archive of what that process wrote in its working directory.
RESULT = "result"
ERROR = "error"

HEAD_BYTES = 1 << 14  # Most calls are smaller, and so need no round trip.
CHUNK_BYTES = 1 << 20
MAX_FILE_BYTES = 1 << 30

FINAL_STATES = ("done", "failed", "cancelled")


class JobOp(StrEnum):
    """The types of message. The module's docstring shows their order and their fields."""

    POLL = "poll"
    PREPARE = "prepare"
    READ = "read"
    REFUSED = "refused"
    START = "start"
    STORED = "stored"
    WRITE = "write"


@dataclass(frozen=True, kw_only=True)
class Submission:
    """A job as its client describes it."""

    key: str  # Random. A submission that is sent again with the same key is stored only once.
    request: Mapping[str, Any]  # As for a reservation.
    what: str  # The name of the function or the program. Anybody may see it.
    command: Sequence[str] = ()  # Empty for a function.
    files: Mapping[str, int]  # The sizes of those that come with it.
    cwd: str  # The client's, in which the job runs if it brings no folder and its worker has this one.
    paths: Sequence[str] = ()  # Local paths that the job will read.
    after: Sequence[str] = ()
    requeue: bool  # Whether it runs again after an interruption.
    needs_grace: bool  # Whether it gets a preemption notice, as opposed to being stopped at once.
    max_restarts: int


@dataclass(frozen=True, kw_only=True)
class ProcessSpec:
    """What a worker needs to know to run one of a job's processes."""

    job: str
    token: str  # New for each attempt.
    command: Sequence[str]
    cwd: str
    request: Mapping[str, Any]
    rank: int
    size: int  # The number of processes.
    restarts: int
    has_gpu: bool
    max_silence: float  # The process is killed if the scheduler sends nothing for this many seconds.


@dataclass(frozen=True)
class ProcessExit:
    """How a process ended."""

    code: int  # Negative for a signal.
    fault: str | None = None  # Set if the cluster, and not the job, was the cause.
