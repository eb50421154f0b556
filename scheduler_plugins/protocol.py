"""The messages between clients, the scheduler and workers, and the ids of users and jobs in them.

Each exchange below has a connection of its own, opened by calling a handler. Either side ends it early by
closing the connection, so a killed or interrupted peer needs no message. A field named `payload` is a
serialized payload, which the scheduler passes on without unpickling it.

As an exception, a client's RESERVE exchanges are streams on one connection, its *session* (see
`multiplexing`). Calling the handler opens that::

    -> version, client
    <- OPENED  |  REFUSED(reason)

RESERVE, client to scheduler, for as long as the reservation lasts::

    -> version, client, request, task (the key of the one that asks, if any), and a `LeaseOwner`'s flags
    <- QUEUED(ticket), unless the answer is immediate
    <- WAITING(reason, seconds), any number, if the client wants its queue status
    <- GRANTED(id, generation, workers, hosts, gpus, gpu_memory, gpu_fraction, least, most, elastic,
               unlabelled_gpu, left_out, ticket)  |  REFUSED(reason)  |  EXPIRED(reason)
    <- NOTICE, if it is preempted; STALLED(stall), whenever what it waits for changes
    <- AMENDED(changes), at any time, if the `update` command changes fields of the request
    -> RELEASE
    <- RELEASED  |  LOST(reason, interruption, planned), at any time, even before the answer
    -> RENEW, only if LOST had an `interruption`; then it goes on from QUEUED

While it holds a range, these may come in between, any number of times::

    -> WISH(workers, across_hosts, resize_seconds), if it is elastic and would like another size
    <- RESIZE_NOTICE(joining, leaving), whenever the pending resize changes
    -> PAUSED(generation), once it is ready for that  |  TRIM(keep), to give workers back unasked
    <- RESIZED(is_trim, and the fields of GRANTED), after either, or unasked if workers were recalled

A client whose session broke may repeat the request on a new one, also to a restarted scheduler. Its opening
then has `waited`, in seconds, and the last `ticket` that it got, if any (see `reservations.tickets`).

A submitted job's process instead opens with `adopts`, its token, and is GRANTED the job's reservation. The
other exchanges about submitted jobs are in `scheduler_plugins.jobs.protocol`.

RUN, client to scheduler, for one function call on every rank::

    -> reservation, generation, jobs (a payload for each rank), resumes, stops_for_resize
    <- MESSAGE(payload) and WANT(rank, item), any number; the client answers WANT with GIVE(rank, payload)
    -> FINISH_EARLY, if the ranks may return early
    <- DONE(results, stopped_for_resize)  |  RAISED(rank, payload, text)  |  FAILED(reason)  |  LOST(reason)
    -> STOP

RANK, scheduler to worker, for one rank of one run::

    -> spec (a `RankSpec`), job
    <- LISTENING(address)    -> PEERS(addresses), unless the rank is alone
    <- MESSAGE, WANT         -> GIVE, PEER_RETURNED(rank, calls), NOTICE, FINISH_EARLY
    <- RETURNED(payload, calls)  |  RAISED(payload, text, sticky_error)  |  ABORTED(reason)
    -> STOP(reason), at any time; the reason is None if every rank has returned
    <- LEFT(sticky_error), once the rank's thread has ended; the flag says that its CUDA context is unusable
"""

import secrets
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, TypeAlias

from distributed.comm import Comm

from scheduler_plugins.version import __version__

# Raise the number with any change to a message. The release counts too: another may grow other trees.
VERSION = f"{__version__} (protocol 13)"

ID_LENGTH = 12  # Hexadecimal digits.

PLUGIN_NAME = "gpuboost"
# The task annotation that tells one client's reservations apart: the ids of those that a graph is meant for.
ANNOTATION = "gpuboost_reservation"
# The task annotation that asks for partition i to be made on rank i % n.
SPREAD = "gpuboost_spread"
# The function that adds its handlers to a worker. Only workers import it.
AGENT = "gpuboost.cluster.worker.agent:install"

# The scheduler's handlers.
RESERVE = "gpuboost_reserve"
RUN = "gpuboost_run"
CLAIM = "gpuboost_claim"  # Compute these keys on the reserved workers. What stands in the way?
LOCATE = "gpuboost_locate"  # Where are these keys, and what did computing them move?
OPERATE = "gpuboost_operate"  # A command, such as status, drain, cancel or logs.
# On a client's stream, while it holds or waits. It has the progress that has changed, by reservation.
BEAT = "gpuboost-beat"
BEAT_SECONDS = 0.5
# The topic of the Dask events that warn one client about its reservations.
WARNINGS = "gpuboost-warnings"
# However short its timeout, a request waits this long for newly joined workers to describe themselves.
MIN_WAIT_SECONDS = 3.0
# A job that itself kills its workers must not go through the whole cluster.
MAX_FAULTS_WITHOUT_PROGRESS = 5

# A worker's handlers.
RANK = "gpuboost_rank"
FORGET = "gpuboost_forget"  # Free what was kept for this reservation.
HEALTH = "gpuboost_health"  # What is wrong with the GPU, if anything, and how busy is it?
WHERE = "gpuboost_where"  # Where in its code is this reservation's rank?

STICKY_CUDA_ERROR = "an error had made its CUDA context unusable"

Message: TypeAlias = dict[str, Any]


def certified_user(comm: Comm) -> str | None:
    """Return the common name of the peer's TLS certificate, if it has one."""
    subject = (comm.extra_info.get("peercert") or {}).get("subject", ())
    return next((value for part in reversed(subject) for key, value in part if key == "commonName"), None)


def new_id() -> str:
    """Return a random id for a new job."""
    return secrets.token_hex(ID_LENGTH // 2)


def next_id(id: str) -> str:
    """Return the id of the renewal of a lost reservation: `3fa85f64c1d2.1`, then `3fa85f64c1d2.2`."""
    job, _, number = id.partition(".")
    return f"{job}.{int(number or 0) + 1}"


def job_of(id: str) -> str:
    """Return the id of the job that a reservation belongs to, which all its renewals share."""
    return id.partition(".")[0]


class Op(StrEnum):
    """The types of message. The module's docstring shows their order and their fields."""

    ABORTED = "aborted"
    AMENDED = "amended"
    DONE = "done"
    EXPIRED = "expired"
    FAILED = "failed"
    GIVE = "give"
    GRANTED = "granted"
    FINISH_EARLY = "finish-early"
    LEFT = "left"
    LISTENING = "listening"
    LOST = "lost"
    MESSAGE = "message"
    NOTICE = "notice"
    OPENED = "opened"
    PAUSED = "paused"
    PEERS = "peers"
    PEER_RETURNED = "peer-returned"
    QUEUED = "queued"
    RAISED = "raised"
    REFUSED = "refused"
    RELEASE = "release"
    RELEASED = "released"
    RENEW = "renew"
    RESIZED = "resized"
    RESIZE_NOTICE = "resize-notice"
    RETURNED = "returned"
    STALLED = "stalled"
    STOP = "stop"
    TRIM = "trim"
    WAITING = "waiting"
    WANT = "want"
    WISH = "wish"


@dataclass(frozen=True)
class RankSpec:
    """What a worker needs to know to run one rank of one run."""

    reservation: str
    secret: str  # New for each run. Ranks admit only peers that know it.
    rank: int
    size: int
    gpu_fraction: float
    preempted: bool
    host_threads: list[int]  # Of each worker on its host, its own among them.
    generation: int = 0  # How often the reservation's workers have changed.


def message(op: Op, **fields: Any) -> Message:
    """Build a message of the given type."""
    return {"op": op.value, **fields}


def version_mismatch(theirs: object, them: str, us: str) -> str | None:
    """Return an error message if the peer's version differs from this process's, else None."""
    if theirs == VERSION:
        return None
    return (
        f"{them} has gpuboost {theirs!r:.40} and {us} has {VERSION!r}. "
        "Install the same release on both, and restart the one that you change."
    )
