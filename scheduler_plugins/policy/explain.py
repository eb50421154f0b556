"""Explanations for users: a request's place in the queue, its expected start, and why it waits."""

from collections import Counter
from collections.abc import Callable
from functools import cache, cached_property, partial
from math import inf

from scheduler_plugins.policy.cluster_state import ClusterState
from scheduler_plugins.policy.forecast import MAX_FORECAST_REQUESTS, QueuePosition, forecast
from scheduler_plugins.policy.queue import PendingRequest, RequestClass
from scheduler_plugins.policy.records import (
    DEFAULT_TEAM,
    WHOLE_GPU,
    Allocation,
    Request,
    Selector,
    Settings,
    Unit,
)

_NOUNS = {"gpu": "GPU", "cpu": "CPU worker", "any": "worker"}
_STATES: dict[str | None, str] = {"paused": "paused for lack of memory"}


def why_waiting(
    request: Request, request_class: RequestClass, position: QueuePosition | None, obstacle: str
) -> str:
    """Say why a request waits. `obstacle` comes from `obstacle_to`, and is shared by its whole class."""
    text = f"{_asked(request, request_class)}; {obstacle}"
    if not request_class.servable:
        return text
    if position is None and request_class.limited_user is not None:
        return f"{text}, it is far back in the queue"
    if position is None:
        return f"{text}, over {MAX_FORECAST_REQUESTS} requests are ahead"
    return (
        f"{text}, {_count(position.ahead, 'request')} {_is(position.ahead)} ahead" if position.ahead else text
    )


def obstacle_to(
    request_class: RequestClass, cluster: ClusterState, owners_of: Callable[[frozenset[Unit]], list[str]]
) -> str:
    """Say what keeps requests of this class from starting. `owners_of` is a cached `largest_owners`.

    The whole class gets this answer, so it must not depend on a priority, a time limit, or a user other than
    its `limited_user`. A reason that does goes in `Explainer.reason`.
    """
    request = request_class.example
    if request_class.over_limit:
        return _shortfall(request_class, cluster)
    if not request_class.possible:
        return f"{_shortfall(request_class, cluster)}; waiting for workers to join"
    if not request_class.servable:
        return _out_of_service(request_class, cluster)
    user, user_limit = request.user, cluster.settings.limits_of(request.user).gpus
    if request_class.gpus and cluster.quotas.under_user_limit(user) < request_class.gpus:
        held = cluster.quotas.held_by_user.get(user, 0)
        return f"user {user!r} holds {held / WHOLE_GPU:g} of their limit of {_gpus(user_limit)}"
    held = cluster.quotas.held[request.team]
    if request_class.gpus and cluster.quotas.under_limit(request.team) < request_class.gpus:
        limit = cluster.settings.team(request.team).limit
        return f"team {request.team!r} holds {held / WHOLE_GPU:g} of its limit of {_gpus(limit)}"
    unused = cluster.inventory.free.fitting(request.fraction, request_class.usable)
    kept = unused & {
        unit
        for pending, units in cluster.kept
        if pending.request_class is not request_class
        and (pending.request.interrupted_by == "fault" or not pending.request_class.servable)
        for unit in units
    }
    free, lent = len(unused - kept), len((unused - kept) & cluster.inventory.loans.keys())
    if free >= request.count and cluster.quotas.remaining_quota(request) < request_class.gpus:
        return "the free GPUs are kept for other teams' quotas, and lent only with preemptible=True"
    parts = [f"{free - lent} of {len(request_class.usable)} {_is(free - lent)} free"]
    if lent:
        parts.append(f"elastic jobs give back up to {lent} as soon as it can start")
    if kept:
        parts.append(f"{len(kept)} {_is(len(kept))} kept for a job that lost a worker")
    if free >= request.count and request_class.gpus and user_limit < inf:
        parts.append(f"user {user!r} has a limit of {_gpus(user_limit)}")  # An earlier request may need it.
    return ", ".join([*parts, *owners_of(request_class.usable)])


def largest_owners(cluster: ClusterState, units: frozenset[Unit]) -> list[str]:
    """Name the three teams or users that hold the most of these units."""
    by_owner: Counter[str] = Counter()
    for unit in units:
        for allocation in cluster.inventory.allocations_on.get(unit, ()):
            by_owner[_owner_name(allocation)] += allocation.request.fraction
    largest = sorted(by_owner.items(), key=lambda item: (-item[1], item[0]))[:3]
    return [f"{owner} holds {fraction / WHOLE_GPU:g}" for owner, fraction in largest]


def why_impossible(request_class: RequestClass, cluster: ClusterState) -> str:
    """Say why the cluster can never meet a request of this class, and what to do."""
    request = request_class.example
    if cluster.enclosing(request):
        advice = "Use the enclosing reservation, or leave its `with` block first."
    elif request_class.over_limit:
        advice = "Ask for less, or have the limit raised."
    elif len(request_class.pool.known) >= request.count:
        advice = "Pass preemptible=True to borrow the rest, or ask for less."
    elif _mig_instances_left_out(request_class, cluster):
        advice = "Reserve MIG instances one at a time, or add whole GPUs."
    elif request.selector.kind == "gpu" and not cluster.inventory.pool(Selector("gpu")).known:
        advice = "Start GPU workers with dask-cuda or `--resources GPU=1`, or ask for n_workers."
    else:
        advice = "Ask for less, add workers, or pass wait_for_workers=True."
    return f"{_asked(request, request_class)}; {_shortfall(request_class, cluster)}. {advice}"


def why_deadlocked(request_class: RequestClass) -> str:
    """Say why a nested request is refused."""
    return (
        f"{_asked(request_class.example, request_class)}; it and other requests from inside reservations "
        "would wait for each other for ever. Reserve all that is needed at once, or leave the enclosing "
        "`with` block first."
    )


def why_queue_is_full(user: str, settings: Settings) -> str:
    """Say why a user's further requests are refused."""
    allowed = _count(settings.max_queued_for(user), "waiting request")
    return f"User {user!r} may have {allowed}, and has that many. Wait for one to start, or cancel one."


def why_time_ran_out(request: Request, settings: Settings) -> str:
    """Say why a reservation is revoked at its time limit, which its user may never have set."""
    reason = f"its time limit of {request.time_limit:g} s ran out"
    if request.time_limit == settings.max_time_limit:
        return f"{reason} (gpuboost.max-time-limit)"
    if request.time_limit == settings.default_time_limit:
        return f"{reason} (gpuboost.default-time-limit; pass time_limit for a longer one)"
    return reason


def unknown_workers(request: Request, cluster: ClusterState) -> str:
    """Name the requested workers that do not exist. The string is empty if all do."""
    if not request.selector.workers:
        return ""
    known = {name for worker in cluster.inventory.known_workers() for name in worker.names}
    unknown = [name for name in request.selector.workers if name not in known]
    return f"no worker is called {', '.join(unknown[:3])}" if unknown else ""


def _shortfall(request_class: RequestClass, cluster: ClusterState) -> str:
    request, quotas = request_class.example, cluster.idle_quotas(request_class.example)
    serving = len(request_class.pool.known - cluster.units_of_caller(request))
    if request_class.over_limit and request_class.gpus > quotas.under_user_limit(request.user):
        return f"user {request.user!r} has a limit of {_gpus(cluster.settings.limits_of(request.user).gpus)}"
    if request_class.over_limit:
        return f"team {request.team!r} has a limit of {_gpus(cluster.settings.team(request.team).limit)}"
    if serving >= request.count:
        allowed = _gpus(quotas.remaining_quota(request))
        return f"other teams' quotas leave team {request.team!r} {allowed} for jobs that cannot be preempted"
    gpus, cpus = (len(cluster.inventory.pool(Selector(kind)).known) for kind in ("gpu", "cpu"))
    text = f"the cluster has {_count(gpus, 'GPU')} and {_count(cpus, 'CPU worker')}"
    if request.selector != Selector(request.selector.kind) or request.inside:
        text += f", of which {serving} can serve"
    if instances := _mig_instances_left_out(request_class, cluster):
        text += f"; NCCL cannot join its {_count(instances, 'MIG instance')} to other GPUs"
    return f"{text} ({unknown})" if (unknown := unknown_workers(request, cluster)) else text


def _out_of_service(request_class: RequestClass, cluster: ClusterState) -> str:
    # If its own workers are healthy, the trouble is that too few GPUs are in service to cover the quotas.
    lacks_units = len(request_class.usable) < request_class.example.count
    pool = request_class.pool if lacks_units else cluster.inventory.pool(Selector("gpu"))
    states = Counter(
        cluster.inventory.unavailability_of(unit) for unit in pool.workers if unit not in pool.usable
    )
    parts = [f"{count} {_is(count)} {_STATES.get(state, state)}" for state, count in states.items()]
    if pool.down:
        hosts = ", ".join(sorted({worker.host for worker in pool.down.values()})[:3])
        parts.append(f"{len(pool.down)} {_is(len(pool.down))} down (on {hosts})")
    return f"of the {len(pool.known)} that could serve, {' and '.join(parts)}"


def _mig_instances_left_out(request_class: RequestClass, cluster: ClusterState) -> int:
    return len(cluster.inventory.pool(request_class.example.selector).known) - len(request_class.pool.known)


def _asked(request: Request, request_class: RequestClass) -> str:
    selector, noun = request.selector, _NOUNS[request_class.pool.kind]
    if request.fraction < WHOLE_GPU:
        text = f"asked for {request.fraction / WHOLE_GPU:g} of a GPU"
    elif request.extra:
        text = f"asked for {request.count} to {request.count + request.extra} {noun}s"
    else:
        text = f"asked for {_count(request.count, noun)}"
    if selector.workers:
        text += " by name"
    if selector.labels:
        text += f" labelled {', '.join(sorted(selector.labels))}"
    if selector.min_gpu_memory:
        text += f" with at least {_memory(selector.min_gpu_memory)}"
    return text


def _owner_name(allocation: Allocation) -> str:
    if allocation.ended:
        return "a job that is stopping"
    if allocation.preemption_reason:
        return "a job that is being preempted"
    request = allocation.request
    return f"user {request.user!r}" if request.team == DEFAULT_TEAM else f"team {request.team!r}"


def _memory(nbytes: int) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB")):
        if nbytes >= 2**power:
            return f"{nbytes / 2**power:.4g} {unit}"
    return _count(nbytes, "byte")


def _gpus(amount: float) -> str:
    return _count(amount / WHOLE_GPU, "GPU")


def _count(number: float, noun: str) -> str:
    return f"{number:,.10g} {noun}{'' if number == 1 else 's'}"


def _is(number: int) -> str:
    return "is" if number == 1 else "are"


class Explainer:
    """Explains many waiting requests from one view of the cluster, and caches what they share."""

    def __init__(self, cluster: ClusterState, now: float) -> None:
        self.now = now
        self._cluster = cluster
        self._obstacles: dict[RequestClass, str] = {}
        self._owners_of = cache(partial(largest_owners, cluster))

    @cached_property
    def positions(self) -> dict[str, QueuePosition]:
        return forecast(self._cluster, self.now)

    @cached_property
    def kept_for(self) -> dict[Unit, Request]:
        """The blocked request that has the first claim on each unit."""
        return {unit: pending.request for pending, units in reversed(self._cluster.kept) for unit in units}

    @cached_property
    def _recalling(self) -> set[PendingRequest]:
        return {pending for pending, _ in self._cluster.claims if pending.has_recalled}

    def reason(self, pending: PendingRequest) -> str:
        """Say why this request waits."""
        request_class = pending.request_class
        if pending in self._recalling:
            return f"{_asked(pending.request, request_class)}; elastic jobs are stepping down for it"
        if request_class not in self._obstacles:
            self._obstacles[request_class] = obstacle_to(request_class, self._cluster, self._owners_of)
        return why_waiting(
            pending.request,
            request_class,
            self.positions.get(pending.request.id),
            self._obstacles[request_class],
        )

    def expected_start(self, pending: PendingRequest) -> float | None:
        position = self.positions.get(pending.request.id)
        return position.start if position else None

    def why_expired(self, pending: PendingRequest) -> str:
        start = self.expected_start(pending)
        remark = "" if start is None else f"; it could have started in {start - self.now:.0f} s"
        return f"{self.reason(pending)}. Gave up after {pending.request.timeout:g} s{remark}."
