"""The scheduler's side of the SUBMIT exchange, which checks a new job and stores it."""

import asyncio
import hashlib
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

from dask.utils import format_bytes
from distributed.comm import Comm

from scheduler_plugins.controller import Caller, Controller
from scheduler_plugins.jobs import protocol
from scheduler_plugins.jobs.attempt import ask_workers, fetch_file
from scheduler_plugins.jobs.commands import JobCommands
from scheduler_plugins.jobs.manager import JobManager
from scheduler_plugins.jobs.protocol import HEAD_BYTES, JobOp, Submission
from scheduler_plugins.jobs.records import JobRecord, StoredFile
from scheduler_plugins.jobs.store import StoreError
from scheduler_plugins.policy import Request
from scheduler_plugins.policy.explain import why_queue_is_full
from scheduler_plugins.protocol import ID_LENGTH, Message, certified_user, version_mismatch
from scheduler_plugins.validation import InvalidRequest, parse_request, text, texts
from scheduler_plugins.workers.autoscaling import Autoscaler

_MAX_MACHINES_ASKED = 16
_NOT_DURABLE = (
    "This scheduler has no gpuboost.state-path, so its jobs, logs and results end with it. "
    "Its operator can set one."
)


class SubmitHandler:
    """Serves submissions. A job is acknowledged only once it is on disk."""

    def __init__(
        self, controller: Controller, manager: JobManager, commands: JobCommands, autoscaler: Autoscaler
    ) -> None:
        self._controller, self._manager = controller, manager
        self._commands, self._autoscaler = commands, autoscaler
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()  # By the job's id.
        # The user and the size of each job that is on its way into the store. They count against the limits.
        self._arriving: dict[str, tuple[str, int]] = {}

    async def serve(self, comm: Comm, fields: Message) -> None:
        """Serve one SUBMIT exchange."""
        with suppress(OSError):  # The client has gone, and with it a job that was not yet stored.
            try:
                if mismatch := version_mismatch(fields.get("version"), "The client", "the scheduler"):
                    raise InvalidRequest(mismatch)
                record = await self._store_once(comm, fields)
            except (InvalidRequest, StoreError) as error:
                await comm.write({"op": JobOp.REFUSED.value, "reason": str(error)})
            else:
                warning = None if self._manager.store.path else _NOT_DURABLE
                await comm.write({"op": JobOp.STORED.value, "job": record.id, "warning": warning})

    async def _store_once(self, comm: Comm, fields: Message) -> JobRecord:
        """Store the job, unless its client has sent it before and missed the answer."""
        controller, submission = self._controller, Submission(**fields["submission"])
        controller.config.require_valid()
        await controller.registry.wait_for_registrations()
        self._autoscaler.set_job_size(fields.get("workers_per_job"))
        is_adaptive = bool(fields.get("adaptive")) or self._autoscaler.is_on
        request = parse_request(_id_from(submission.key), submission.request, adaptive=is_adaptive)
        caller = controller.identify(certified_user(comm), request.user, fields.get("token"))
        async with self._locks.setdefault(request.id, asyncio.Lock()):
            if job := self._manager.get(request.id):
                return job.record
            return await self._store(
                comm, submission, replace(request, user=caller.name), caller, fields["heads"]
            )

    async def _store(
        self, comm: Comm, submission: Submission, request: Request, caller: Caller, heads: Mapping[str, bytes]
    ) -> JobRecord:
        controller, store = self._controller, self._manager.store
        record = self._record_of(submission, request, caller)
        self._require_admissible(request)
        size = _total_size(submission.files)
        self._arriving[request.id] = request.user, size
        files: dict[str, StoredFile] = {}
        try:
            await self._require_visible(submission.paths, request)
            if size > HEAD_BYTES:  # So that it is refused before it is sent.
                arriving_bytes = sum(each for _, each in self._arriving.values())
                await store.require_room(arriving_bytes, controller.config.config.job_storage)
            for name, head in heads.items():
                files[name] = await fetch_file(store, comm, name, submission.files[name], head)
            return (await self._manager.add(replace(record, files=files))).record
        except (OSError, InvalidRequest, StoreError):
            store.discard(*files.values())
            raise
        finally:
            del self._arriving[request.id]

    def _record_of(self, submission: Submission, request: Request, caller: Caller) -> JobRecord:
        if request.elastic and submission.command:
            raise InvalidRequest("A command cannot be elastic, as it has a process on each of its workers.")
        record = JobRecord(
            id=request.id,
            request=self._settled(submission.request, request),
            what=text("The name of the function or the program", submission.what),
            command=list(submission.command),
            cwd=submission.cwd,
            after=[self._commands.find(name, caller).record.id for name in texts("after", submission.after)],
            requeue=submission.requeue,
            needs_grace=submission.needs_grace,
            max_restarts=submission.max_restarts,
            submitted=time.time(),
            position=0,
        )
        return record.after_event("it was submitted")

    def _settled(self, raw: Mapping[str, Any], request: Request) -> dict[str, Any]:
        """Return the request in a form that means the same to a scheduler whose workers have yet to join."""
        settled = {**raw, "user": request.user, "inside": []}
        known = self._controller.cluster.inventory.known_workers()
        if request.selector.kind == "default" and any(worker.gpu for worker in known):
            settled["n_gpus"] = 1
        if request.selector.workers:
            names = {worker.address: worker.stable_name for worker in known}
            settled["workers"] = [names.get(given, given) for given in request.selector.workers]
        return settled

    def _require_admissible(self, request: Request) -> None:
        controller = self._controller
        if refusal := controller.refusal_of(request):
            raise InvalidRequest(refusal)
        # The queue does not know of jobs that are held, or that wait for others.
        limit = controller.cluster.settings.max_queued_for(request.user)
        running = sum(lease.request.user == request.user for lease in controller.job_leases.values())
        arriving = sum(user == request.user for user, _ in self._arriving.values())
        if self._manager.unfinished_by_user[request.user] + arriving - running >= limit:
            raise InvalidRequest(why_queue_is_full(request.user, controller.cluster.settings))

    async def _require_visible(self, paths: Collection[str], request: Request) -> None:
        """Refuse a job that reads a path which none of its possible workers can see."""
        if not paths:
            return
        cluster = self._controller.cluster
        workers = [each for unit in cluster.pool_for(request).usable for each in cluster.inventory.on[unit]]
        by_host = {worker.host: worker.address for worker in workers}
        addresses = list(by_host.values())[:_MAX_MACHINES_ASKED]
        answers = await ask_workers(self._controller, addresses, protocol.MISSING_PATHS, paths=paths)
        if answers and not any(isinstance(answer, BaseException) for answer in answers):
            for path in set(paths).intersection(*answers):
                raise InvalidRequest(
                    f"The workers cannot see {path}, and the job will not have your files. Put it on storage "
                    "that they can read, such as s3://, or load it and pass the value."
                )


def _id_from(key: str) -> str:
    """Return a job's id. It is a hash, so that no client can choose another job's."""
    return hashlib.sha256(key.encode()).hexdigest()[:ID_LENGTH]


def _total_size(files: Mapping[str, int]) -> int:
    if (size := sum(files.values())) > protocol.MAX_FILE_BYTES:
        raise InvalidRequest(
            f"A job may bring {format_bytes(protocol.MAX_FILE_BYTES)}; got {format_bytes(size)}."
        )
    return size
