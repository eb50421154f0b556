"""A driver for the policy's tests, with a clock that the test moves."""

from scheduler_plugins.policy import (
    WHOLE_GPU,
    Allocate,
    Allocator,
    Ended,
    Explainer,
    Gpu,
    Preempt,
    Request,
    Requested,
    Selector,
    Settings,
    Team,
    Tick,
    UserLimits,
    Vacated,
    Worker,
    WorkerJoined,
    check_invariants,
)


def gpu(address, uuid=None, host="h", memory=16, labels=(), model="model", peers=()):
    device = Gpu(uuid or address, model, memory, frozenset(peers))
    return Worker(address, host, gpu=device, labels=frozenset(labels))


def gpus(count, host="h"):
    return [gpu(f"{host}{index}", host=host) for index in range(count)]


def cpu(address):
    return Worker(address, "h", name=f"name-of-{address}")


def team(quota=0, limit=float("inf"), **fields):
    return Team(quota=quota * WHOLE_GPU, limit=limit * WHOLE_GPU, **fields)


def limits(gpus=float("inf"), **fields):
    return UserLimits(gpus=gpus * WHOLE_GPU, **fields)


def request(id, count=1, kind="gpu", workers=(), labels=(), min_gpu_memory=0, **fields):
    size = {"fraction": int(count * WHOLE_GPU)} if count < 1 else {"count": count}
    selector = Selector(kind, workers, frozenset(labels), min_gpu_memory)
    return Request(id, selector, **{"user": id, **size, **fields})


class Policy:
    """The real allocator on a simulated clock. It checks the invariants after each event."""

    def __init__(self, *workers, load=None, busy=None, **settings):
        self.now, self.cordoned = 0.0, {}
        self.allocator = Allocator(
            lambda: self.now,
            lambda at: (load or {}).get(at, 0),
            Settings(**settings),
            lambda at, request: (busy or {}).get(at, 0),
        )
        self.cluster = self.allocator.cluster
        for worker in workers:
            self.tell(WorkerJoined(worker))

    def tell(self, event):
        decisions = self.allocator.handle(event)
        check_invariants(self.cluster)
        known = self.cordoned | self.cluster.inventory.take_cordon_changes()
        workers = self.cluster.inventory.workers
        self.cordoned = {at: holder for at, holder in known.items() if holder is not None and at in workers}
        return decisions

    def ask(self, *args, **fields):
        return self.tell(Requested(request(*args, **fields)))

    def release(self, id):
        addresses = [worker.address for worker in self.cluster.allocations[id].occupied.values()]
        return self.tell(Ended(id)) + self.tell(Vacated(id, addresses))

    def wait(self, seconds):
        """Ticks only when the policy asks for it, as the plugin does."""
        until, decisions = self.now + seconds, []
        while (deadline := self.allocator.next_deadline()) is not None and deadline <= until:
            self.now = max(self.now, deadline)
            decisions += self.tell(Tick())
        self.now = until
        return decisions

    def reason(self, id):
        return Explainer(self.cluster, self.now).reason(self.cluster.queue.pending[id])

    def expected_start(self, id):
        return Explainer(self.cluster, self.now).expected_start(self.cluster.queue.pending[id])


def granted(decisions):
    assert all(isinstance(decision, Allocate) for decision in decisions), decisions
    return {decision.id: [worker.address for worker in decision.ranks] for decision in decisions}


def preempted(decisions):
    assert all(isinstance(decision, Preempt) for decision in decisions), decisions
    return [decision.id for decision in decisions]
