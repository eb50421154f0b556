"""The commands that report on and change submitted jobs. `cancel` and `update` also take reservations."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from math import inf
from typing import Any, get_args

from scheduler_plugins.controller import Caller, Controller
from scheduler_plugins.jobs.manager import JobManager, SubmittedJob
from scheduler_plugins.jobs.records import JobState
from scheduler_plugins.policy import WHOLE_GPU, Amended, Request
from scheduler_plugins.protocol import Message, job_of
from scheduler_plugins.validation import InvalidRequest, amount, parse_request, text, texts

Command = Callable[[Caller, Mapping[str, Any]], Awaitable[Message]]

_MAX_WAIT_SECONDS = 5.0
_MAX_OWNERS_NAMED = 5


class JobCommands:
    """Authorises and executes the commands about jobs. A job is called by its id or by its name."""

    def __init__(self, controller: Controller, manager: JobManager) -> None:
        self._controller, self._manager = controller, manager
        self.table: dict[str, Command] = {
            "jobs": self._list,
            "find": self._find,
            "job": self._describe,
            "logs": self._read_log,
            "files": self._list_files,
            "file": self._read_file,
            "cancel": self._cancel,
            "hold": self._hold,
            "release": self._release,
            "update": self._update,
            "delete": self._delete,
        }

    def find(self, name: str, caller: Caller) -> SubmittedJob:
        """Return the job with this id, or else the caller's newest with this name.

        A name never means another user's job: anybody can take any name, and loading a result runs its code.
        """
        manager = self._manager
        if job := manager.get(job_of(name)):
            return job
        named = sorted(manager.named.get(name, {}).values(), key=lambda job: job.record.submitted)
        newest = {job.record.user: job for job in named}
        if caller.name in newest:
            return newest[caller.name]
        if newest:
            raise InvalidRequest(_why_name_is_refused(name, newest, caller))
        cause = manager.store.problem or "It may have been deleted. `gpuboost jobs` lists them."
        raise InvalidRequest(f"No submitted job is called {name!r}. {cause}")

    def list_jobs(self, limit: int | None = None, user: str | None = None) -> list[Message]:
        """Report the running jobs, then the waiting ones, then the finished ones from the latest back.

        Finished jobs have up to a quarter of the limit, so that a long queue does not hide them.
        """

        def first(jobs: Iterable[SubmittedJob], count: int | None) -> list[SubmittedJob]:
            return list(islice((job for job in jobs if user in (None, job.record.user)), count))

        unfinished = self._manager.unfinished.values()
        running = (job for job in unfinished if job.record.state == "running")
        waiting = (job for job in unfinished if job.record.state != "running")
        finished = first(reversed(self._manager.finished.values()), limit)
        active = first(chain(running, waiting), limit and limit - min(len(finished), limit // 4))
        return [self._report(job) for job in (active + finished)[:limit]]

    def list_held_jobs(self, limit: int) -> list[Message]:
        """Report the held jobs that were submitted first."""
        held = (job for job in self._manager.unfinished.values() if job.record.state == "held")
        return [self._report(job) for job in islice(held, limit)]

    def count_jobs(self) -> dict[str, int]:
        """Count the jobs in each state. A finished one counts until it is deleted."""
        jobs = chain(self._manager.unfinished.values(), self._manager.finished.values())
        counts = Counter(job.record.state for job in jobs)
        return {state: counts[state] for state in get_args(JobState)}

    def _report(self, job: SubmittedJob) -> Message:
        """Report what anybody may know of a job, which leaves out its arguments and its errors' messages."""
        record, request = job.record, self._request_of(job)
        size = request.count if request.fraction == WHOLE_GPU else record.request["n_gpus"]
        is_on_gpus = request.selector.kind == "gpu"
        return {
            "id": record.id,
            "name": record.name,
            "user": record.user,
            "team": request.team,
            "what": record.what,
            "is_command": bool(record.command),
            "state": record.state,
            "reason": record.reason or self._why_it_waits(job),
            "n_gpus": size if is_on_gpus else 0,
            "n_workers": 0 if is_on_gpus else size,
            "priority": request.priority,
            "time_limit": request.time_limit if request.time_limit < inf else None,
            "after": list(record.after),
            "submitted": record.submitted,
            "started": record.started,
            "ended": record.ended,
            "restarts": record.restarts,
            "exit_code": record.exit_code,
            "progress": job.lease.progress.latest if job.lease else None,
            "history": list(record.history),
        }

    def _request_of(self, job: SubmittedJob) -> Request:
        in_force = self._in_force(job.lease.id) if job.lease else None
        settings = self._controller.cluster.settings
        return in_force or settings.with_defaults(parse_request(job.record.id, job.record.request))

    def _in_force(self, id: str) -> Request | None:
        """Return a request as the policy has it, with its team and the default time limit filled in."""
        cluster = self._controller.cluster
        holder = cluster.queue.pending.get(id) or cluster.allocations.get(id)
        return holder.request if holder else None

    def _why_it_waits(self, job: SubmittedJob) -> str | None:
        controller, lease = self._controller, job.lease
        if refusal := self._manager.refused.get(job):
            return f"it waits for a change of the scheduler's settings. {refusal}"
        if lease is None:
            awaited = [] if job.record.is_final else self._manager.awaited_by(job.record)
            return f"it waits for job {awaited[0].title}" if awaited else None
        if pending := controller.cluster.queue.pending.get(lease.id):
            return controller.explainer(since=max(controller.now() - 1, pending.since)).reason(pending)
        return lease.stall.reason if lease.stall else None

    # Reading.

    async def _list(self, caller: Caller, fields: Mapping[str, Any]) -> Message:
        limit, user = fields.get("limit"), fields.get("user")
        if not (limit is None or (isinstance(limit, int) and limit >= 0)):
            raise InvalidRequest(f"limit must be an integer, 0 or more; got {limit!r}.")
        return {"jobs": self.list_jobs(limit, None if user is None else text("user", user))}

    async def _find(self, caller: Caller, fields: Mapping[str, Any]) -> Message:
        return {"id": self.find(text("The job", fields["job"]), caller).record.id}

    async def _describe(self, caller: Caller, fields: Mapping[str, Any]) -> Message:
        """Report a job, after waiting up to `wait` seconds for it to end."""
        job = self.find(text("The job", fields["job"]), caller)
        if seconds := min(amount("wait", fields.get("wait"), 0), _MAX_WAIT_SECONDS):
            with suppress(TimeoutError):
                await asyncio.wait_for(job.has_ended.wait(), seconds)
        return self._report(job)

    async def _read_log(self, caller: Caller, fields: Mapping[str, Any]) -> Message:
        job = self._own_job(fields["job"], caller, "its log is not shown")
        is_over = job.is_over  # Before the read, which may miss what comes meanwhile.
        position, data = await self._manager.store.read(job.record.id, fields["offset"])
        return {"position": position, "data": data, "is_over": is_over}

    async def _list_files(self, caller: Caller, fields: Mapping[str, Any]) -> Message:
        job = self._own_job(fields["job"], caller, "its result is not given")
        sizes = {name: file.size for name, file in job.record.files.items()}
        return {"sizes": sizes, "failure": job.record.failure, "is_over": job.is_over}

    async def _read_file(self, caller: Caller, fields: Mapping[str, Any]) -> Message:
        file = self._own_job(fields["job"], caller, "its result is not given").record.files[fields["name"]]
        position, data = await self._manager.store.read(file.id, fields["offset"])
        if position != fields["offset"] or not data:
            raise InvalidRequest("The job's files were deleted while they were being read.")
        return {"data": data}

    def _own_job(self, name: str, caller: Caller, consequence: str) -> SubmittedJob:
        job = self.find(text("The job", name), caller)
        _require_owner(name, job.record.user, caller, consequence)
        return job

    # Changing.

    async def _cancel(self, caller: Caller, fields: Mapping[str, Any]) -> Message:
        ids = self._active_ids(texts("jobs", fields["jobs"]), caller, "nothing was cancelled")
        if (user := fields.get("user")) is not None:
            if user != caller.name and not caller.is_operator:
                raise InvalidRequest(f"Only {user!r} and gpuboost.operators may cancel that user's jobs.")
            # From the back of the queue, so that none starts in the place of another.
            ids += reversed([id for id, (_, owner) in self._active().items() if owner == user])
        ids, reason = list(dict.fromkeys(ids)), f"it was cancelled by {caller.name!r}"
        jobs, wanted = list(filter(None, map(self._manager.get, ids))), set(ids)
        were_cancelled = await asyncio.gather(*(self._manager.cancel(job, reason) for job in jobs))
        wanted -= {
            job.record.id for job, cancelled in zip(jobs, were_cancelled, strict=True) if not cancelled
        }
        with self._controller.batch():
            for lease in self._controller.attached_leases():
                if job_of(lease.id) in wanted:
                    lease.force(reason)
        return {"cancelled": [id for id in ids if id in wanted]}

    def _active(self) -> dict[str, tuple[str | None, str]]:
        """Return the name and the user of every unfinished job and every reservation or request, by id."""
        jobs = {id: (job.record.name, job.record.user) for id, job in self._manager.unfinished.items()}
        leases = self._controller.attached_leases()
        return jobs | {job_of(each.id): (each.request.name, each.request.user) for each in leases}

    def _active_ids(self, names: Iterable[str], caller: Caller, consequence: str) -> list[str]:
        """Return the id of the one job or reservation that each name means, other than finished jobs' ids."""
        active = self._active()
        owners_by_name: defaultdict[str | None, dict[str, str]] = defaultdict(dict)
        for id, (name, owner) in active.items():
            owners_by_name[name][id] = owner
        found = []
        for name in names:
            if job := self._manager.finished.get(id := job_of(name)):
                _require_owner(name, job.record.user, caller, consequence)
            else:
                owners = {id: active[id][1]} if id in active else owners_by_name[name]
                found.append(_only_id(name, owners, caller, consequence))
        return found

    def _unfinished_jobs(
        self, fields: Mapping[str, Any], caller: Caller, consequence: str
    ) -> list[SubmittedJob]:
        names = texts("jobs", fields["jobs"])
        ids = self._active_ids(names, caller, consequence)
        ended = [name for name in names if job_of(name) in self._manager.finished]
        if others := ended + [id for id in ids if id not in self._manager.unfinished]:
            raise InvalidRequest(f"{others[0]!r} has ended, or is a reservation and not a submitted job.")
        return [self._manager.unfinished[id] for id in ids]

    async def _hold(self, caller: Caller, fields: Mapping[str, Any]) -> Message:
        jobs = self._unfinished_jobs(fields, caller, "nothing was held")
        for job in jobs:
            if job.record.state == "running":
                raise InvalidRequest(f"Job {job.record.title} is running. Only a waiting job can be held.")
        reason = f"it was held by {caller.name!r}"
        held = [
            job
            for job in jobs
            if await self._manager.hold(job, reason, by_operator=caller.name != job.record.user)
        ]
        return {"held": _ids(held), "already_started": _ids(set(jobs).difference(held))}

    async def _release(self, caller: Caller, fields: Mapping[str, Any]) -> Message:
        jobs = self._unfinished_jobs(fields, caller, "nothing was released")
        for job in jobs:
            if job.record.is_held_by_operator and not caller.is_operator:
                raise InvalidRequest(
                    f"Only an operator may release job {job.record.title}: {job.record.reason}."
                )
        event = f"it was released by {caller.name!r}"
        released = [job for job in jobs if await self._manager.release(job, event)]
        return {"released": _ids(released), "not_held": _ids(set(jobs).difference(released))}

    async def _update(self, caller: Caller, fields: Mapping[str, Any]) -> Message:
        """Change the priority or the time limit of one job or reservation."""
        controller, name = self._controller, text("The job", fields["job"])
        if not (ids := self._active_ids([name], caller, "nothing was changed")):
            raise InvalidRequest(f"{name!r} has ended, so nothing was changed.")
        (id,) = ids
        changes = {key: fields[key] for key in ("priority", "time_limit") if fields.get(key) is not None}
        checked, job = parse_request(id, changes), self._manager.unfinished.get(id)
        values = {key: getattr(checked, key) for key in changes}
        if not caller.is_operator:
            leases = [lease for lease in controller.leases.values() if job_of(lease.id) == id]
            old = self._request_of(job) if job else self._in_force(leases[-1].id) or leases[-1].request
            new = replace(old, **values)
            if refusal := controller.cluster.settings.amendment_refusal(old, new.priority, new.time_limit):
                raise InvalidRequest(refusal)
        if job:
            described = " and ".join(f"{key.replace('_', ' ')} to {value:g}" for key, value in values.items())
            await self._manager.amend(job, changes, f"{caller.name!r} set its {described}")
        for lease in [lease for lease in controller.leases.values() if job_of(lease.id) == id]:
            lease.request = replace(lease.request, **values)
            lease.on_amended(changes)
            if in_force := self._in_force(lease.id):
                amended = replace(in_force, **values)
                controller.dispatch(Amended(lease.id, amended.priority, amended.time_limit))
        return {"updated": [id]}

    async def _delete(self, caller: Caller, fields: Mapping[str, Any]) -> Message:
        jobs = [self._own_job(name, caller, "nothing was deleted") for name in texts("jobs", fields["jobs"])]
        for job in jobs:
            if not self._manager.is_deletable(job):
                advice = "Try again once it has stopped" if job.record.is_final else "Cancel it first"
                raise InvalidRequest(f"Job {job.record.title} is not over, so nothing was deleted. {advice}.")
        return {"deleted": _ids(await self._manager.delete(jobs))}


def _why_name_is_refused(name: str, newest: Mapping[str, SubmittedJob], caller: Caller) -> str:
    """Return the error for a name that only other users have. `newest` is by user."""
    owners = sorted(newest)[:_MAX_OWNERS_NAMED]
    ids = ", ".join(f"{newest[owner].record.id} belongs to {owner!r}" for owner in owners)
    more = ", and `gpuboost jobs` lists the rest" if len(newest) > len(owners) else ""
    advice = (
        "If you submitted one under that user name, or trust its owner, give its id in place of the name."
    )
    if not caller.is_operator:
        advice = (
            "For its status, give its id. If it is yours, connect with the certificate that submitted it."
        )
    return f"{caller.name!r} has no job called {name!r}. Of that name, job {ids}{more}. {advice}"


def _only_id(name: str, owners: Mapping[str, str], caller: Caller, consequence: str) -> str:
    """Return the only id that the caller may change, among those with that name. `owners` is by id."""
    if not owners:
        raise InvalidRequest(f"Nothing called {name!r} runs or waits, so {consequence}.")
    if not (ids := [id for id, owner in owners.items() if caller.is_operator or owner == caller.name]):
        _require_owner(name, min(owners.values()), caller, consequence)
    if len(ids) > 1:
        raise InvalidRequest(f"{len(ids)} jobs are called {name!r}. Give ids: {' '.join(sorted(ids)[:10])}")
    return ids[0]


def _require_owner(name: str, owner: str, caller: Caller, consequence: str) -> None:
    if owner != caller.name and not caller.is_operator:
        raise InvalidRequest(
            f"{name!r} belongs to {owner!r}, not to {caller.name!r}, so {consequence}. "
            "Only its user and gpuboost.operators may do this."
        )


def _ids(jobs: Iterable[SubmittedJob]) -> list[str]:
    return [job.record.id for job in jobs]
