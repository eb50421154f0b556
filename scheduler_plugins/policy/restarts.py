"""Workers that have left, and that their nannies should soon bring back."""

from dataclasses import replace

from scheduler_plugins.policy.cluster import PATIENCE_SECONDS, Cluster
from scheduler_plugins.policy.reasons import unknown_workers
from scheduler_plugins.policy.state import Request, Worker


class Restarts:
    def __init__(self) -> None:
        self._awaited: dict[str, tuple[Worker, float]] = {}  # By nanny: its next worker, and until when.

    def note_departure(self, worker: Worker, may_return: bool, now: float) -> None:
        self._forget_overdue(now)
        if worker.nanny and may_return:
            # It will have a new address, so a request for the old one must not match it.
            successor = replace(worker, address=worker.nanny, name=worker.lasting_name)
            self._awaited[worker.nanny] = successor, now + PATIENCE_SECONDS
        elif worker.nanny:
            self._awaited.pop(worker.nanny, None)

    def would_serve(self, request: Request, cluster: Cluster, now: float) -> bool:
        """Whether the request fits once they are back. Never a nested one, which might then deadlock."""
        self._forget_overdue(now)
        if not self._awaited or request.inside:
            return False
        present, restored = cluster.inventory.workers.values(), Cluster(cluster.settings)
        away = self._awaited.keys() - {worker.nanny for worker in present}
        for worker in [*present, *(self._awaited[nanny][0] for nanny in away)]:
            restored.inventory.add(worker)
        return restored.shape_of(request).possible and not unknown_workers(request, restored)

    def _forget_overdue(self, now: float) -> None:
        self._awaited = {nanny: each for nanny, each in self._awaited.items() if now < each[1]}
