"""The handler of all commands, and the operators' own: status, usage, drain, resume, forget and reload."""

from collections.abc import Callable, Mapping
from typing import Any

from distributed.comm import Comm
from distributed.core import Status

from scheduler_plugins import protocol
from scheduler_plugins.admin.accounting import Accounting
from scheduler_plugins.admin.reports import cluster_status, jobs_report, usage_report, worker_report
from scheduler_plugins.config import Config, InvalidConfig, changes_between
from scheduler_plugins.controller import Caller, Controller
from scheduler_plugins.jobs.commands import Command, JobCommands
from scheduler_plugins.jobs.manager import JobManager
from scheduler_plugins.jobs.store import StoreError
from scheduler_plugins.policy import Drained, Forgotten, Worker
from scheduler_plugins.protocol import Message, Op, certified_user, message
from scheduler_plugins.validation import InvalidRequest, amount, text, texts

_STATUS_SECONDS = 30 * 24 * 3600
_FOR_OPERATORS = ("drain", "resume", "forget")
_ABOUT_WORKERS = ("status", "usage", "workers", "reload", *_FOR_OPERATORS)


class AdminCommands:
    """Authorises and executes the commands that arrive at the OPERATE handler."""

    def __init__(
        self,
        controller: Controller,
        accounting: Accounting,
        jobs: JobManager,
        job_commands: JobCommands,
        latest_snapshot: Callable[[], bytes],
    ) -> None:
        self._controller, self._accounting, self._latest_snapshot = controller, accounting, latest_snapshot
        self._jobs, self._job_commands = jobs, job_commands
        self._inventory = controller.cluster.inventory
        self._commands: dict[str, Command] = {
            **job_commands.table,
            "status": self._status,
            "snapshot": self._snapshot,
            "usage": self._usage,
            "workers": self._list_workers,
            "drain": self._drain,
            "resume": self._resume,
            "forget": self._forget,
            "reload": self._reload,
        }

    async def restore_state(self, config: Config) -> None:
        """Open the state file that `config` names, and restore its drains, known workers and jobs."""
        drained, remembered = await self._accounting.open(config.state_path, config.policy.half_life)
        self._controller.dispatch(Drained({**drained.targets, **self._inventory.drains}), remembered)
        await self._jobs.restore(config.state_path)

    async def answer(self, comm: Comm, received: Message) -> Message:
        """Execute one command, and return its reply or a refusal."""
        controller, command = self._controller, received["command"]
        try:
            if mismatch := protocol.version_mismatch(received["version"], "The client", "the scheduler"):
                raise InvalidRequest(mismatch)
            controller.config.check()
            caller = controller.identify(
                certified_user(comm), text("user", received["user"]), received["token"]
            )
            if command in _FOR_OPERATORS:
                self._require_operator(command, caller)
            if command in _ABOUT_WORKERS:
                await controller.registry.wait_for_registrations()
            answer = await self._commands[command](caller, received["fields"])
        except (InvalidRequest, InvalidConfig, StoreError) as error:
            if controller.scheduler.status != Status.running:
                comm.abort()  # The client may ask the next scheduler.
            return message(Op.REFUSED, reason=str(error))
        return message(
            Op.DONE, answer=answer, problems=list_problems(controller, self._accounting, self._jobs)
        )

    def _require_operator(self, command: str, caller: Caller, config: Config | None = None) -> None:
        """Refuse a certified user who is not an operator under `config`, by default the settings in force."""
        watcher = self._controller.config
        if not caller.is_certified:
            return
        if config is None and not watcher.was_ever_valid:
            raise InvalidRequest(
                f"Nobody may {command} until it is known who the operators are. {watcher.problem} "
                "Correct that, then run `gpuboost reload`."
            )
        if (operators := (config or watcher.config).operators) and caller.name not in operators:
            raise InvalidRequest(
                f"Only an operator may {command}, and {caller.name!r} is not in gpuboost.operators."
            )

    async def _status(self, caller: Caller, fields: Mapping[str, Any]) -> Message:
        usage = await self._usage(caller, {"seconds": _STATUS_SECONDS})
        jobs = jobs_report(self._job_commands)
        return {**cluster_status(self._controller), **jobs, "usage": usage}

    async def _snapshot(self, caller: Caller, fields: Mapping[str, Any]) -> Message:
        return {"gzipped_json": self._latest_snapshot()}

    async def _usage(self, caller: Caller, fields: Mapping[str, Any]) -> Message:
        period = await self._accounting.total(amount("The duration", fields["seconds"], _STATUS_SECONDS))
        return usage_report(period, self._controller.cluster, self._controller.now())

    async def _list_workers(self, caller: Caller, fields: Mapping[str, Any]) -> Message:
        down = sorted({f"{each.stable_name} on {each.host}" for each in self._inventory.outages.workers()})
        return {
            "workers": worker_report(self._controller),
            "left_out": self._controller.registry.warning(),
            "down": down,
        }

    async def _drain(self, caller: Caller, fields: Mapping[str, Any]) -> Message:
        reason = "" if fields["reason"] is None else text("reason", fields["reason"])
        found = {target: self._workers_called(target) for target in texts("targets", fields["targets"])}
        names = {_stable_name(target, worker) for target, workers in found.items() for worker in workers}
        await self._set_drains({**self._inventory.drains, **dict.fromkeys(names, reason)})
        workers = {worker for workers in found.values() for worker in workers}
        owners = {held.request.id for w in workers for held in self._inventory.occupants_of(w.unit)}
        return {"drained": sorted(worker.address for worker in workers), "still_held_by": sorted(owners)}

    async def _resume(self, caller: Caller, fields: Mapping[str, Any]) -> Message:
        lifted = {
            name for target in texts("targets", fields["targets"]) for name in self._drains_within(target)
        }
        await self._set_drains(
            {name: why for name, why in self._inventory.drains.items() if name not in lifted}
        )
        return {"resumed": sorted(lifted), "still_drained": sorted(self._inventory.drains)}

    def _drains_within(self, target: str) -> list[str]:
        inventory = self._inventory
        units = {worker.unit for worker in inventory.workers_named(target)}

        def is_within(name: str) -> bool:
            own = {worker.unit for worker in inventory.workers_named(name)}
            return name == target or (bool(own) and own <= units)

        if not (names := list(filter(is_within, inventory.drains))):
            drained = ", ".join(sorted(inventory.drains)) or "nothing"
            raise InvalidRequest(f"{target!r} has no drain of its own to lift. What is drained: {drained}.")
        return names

    def _workers_called(self, target: str) -> list[Worker]:
        if not (workers := self._inventory.workers_named(target)):
            raise InvalidRequest(f"No host, GPU or worker is called {target!r}, so nothing was drained.")
        return workers

    async def _set_drains(self, drains: dict[str, str]) -> None:
        self._controller.dispatch(Drained(drains))
        await self._accounting.flush(drains)

    async def _forget(self, caller: Caller, fields: Mapping[str, Any]) -> Message:
        down = self._inventory.outages.workers()
        workers: dict[Worker, None] = {}
        for target in texts("targets", fields["targets"]):
            if not (found := [worker for worker in self._inventory.workers_named(target) if worker in down]):
                hosts = ", ".join(sorted({worker.host for worker in down})[:10]) or "none"
                raise InvalidRequest(
                    f"Nothing called {target!r} is down, so nothing was forgotten. "
                    f"The hosts with workers that are down: {hosts}."
                )
            workers |= dict.fromkeys(found)
        self._controller.dispatch(Forgotten(list(workers)))
        await self._accounting.flush()
        return {"forgotten": sorted(worker.stable_name for worker in workers)}

    async def _reload(self, caller: Caller, fields: Mapping[str, Any]) -> Message:
        watcher, is_dry_run = self._controller.config, bool(fields.get("check"))
        is_first = not watcher.was_ever_valid
        if not is_first:
            self._require_operator("reload", caller)
        try:
            candidate = await watcher.read_candidate()
        except InvalidConfig as error:
            if not is_dry_run:
                watcher.report(error)
            raise InvalidConfig(f"{error} Nothing was changed.") from error
        if is_first:  # Only the new settings can say who the operators are.
            self._require_operator("reload", caller, candidate.config)
        changes = changes_between(Config() if is_first else watcher.config, candidate.config)
        if not is_dry_run:
            if is_first and candidate.config.state_path and not self._accounting.path:
                # First, or the tasks that have been kept off the GPUs would start on drained ones.
                await self.restore_state(candidate.config)
            watcher.adopt(candidate)
        return {"applied": not is_dry_run, "changes": changes, "teams": list(candidate.config.policy.teams)}


def list_problems(controller: Controller, accounting: Accounting, jobs: JobManager) -> list[str]:
    """Return the warnings that `status` prints."""
    problems = [
        controller.config.problem,
        accounting.problem,
        jobs.store.problem,
        controller.registry.warning(),
    ]
    if controller.config.config.state_path != accounting.path:
        problems.append("gpuboost.state-path has changed. That takes effect when the scheduler restarts.")
    return list(filter(None, problems))


def _stable_name(target: str, worker: Worker) -> str:
    """Return the name to store a drain under. It must outlast restarts, and an address does not."""
    if target == worker.host:
        return target
    return (worker.gpu and worker.gpu.uuid) or worker.stable_name
