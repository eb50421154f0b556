"""Each team's and user's usage: decayed for fair share, and in full for accounting."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from math import expm1, log

from scheduler_plugins.policy.records import WHOLE_GPU, Request, Worker, count_gpus

# So that users of CPU workers take turns too, without that weighing much on their share of GPUs.
_GPUS_PER_CPU_WORKER = 0.01
# What is held counts as if it had already run this part of a half-life more. Otherwise all GPUs that come
# free together would go to whoever was a second behind.
_LOOKAHEAD = 1 / 32
_FORGOTTEN_BELOW = 1e-3

Account = tuple[str, str | None]  # A team and one of its users, or None for the whole team.


@dataclass
class Usage:
    """One user's usage in one team over some period. Its fields are columns of the state file."""

    gpu_seconds: float = 0.0
    cpu_worker_seconds: float = 0.0
    waiting_seconds: float = 0.0  # Of the requests that were granted.
    grants: int = 0
    preemptions: int = 0


@dataclass(slots=True)
class _DecayedUsage:
    """One account's current rate of usage, and its exponentially decayed total."""

    gpus: int = 0
    cpu_workers: int = 0
    recent: float = 0.0  # Decayed GPU-seconds.
    read_at: float = 0.0

    @property
    def rate(self) -> float:
        return self.gpus / WHOLE_GPU + self.cpu_workers * _GPUS_PER_CPU_WORKER

    def recent_at(self, now: float, half_life: float) -> float:
        mean_life = half_life / log(2)
        return self.recent - (self.rate * mean_life - self.recent) * expm1((self.read_at - now) / mean_life)


class UsageLedger:
    """Charges teams and users for what they hold."""

    def __init__(self, half_life: float) -> None:
        self._half_life = half_life
        self._decayed: dict[Account, _DecayedUsage] = {}
        self._usages: defaultdict[tuple[str, str], Usage] = defaultdict(Usage)
        self._capacity = 0
        self._capacity_seconds = 0.0
        self._capacity_at = 0.0

    def recent(self, account: Account, now: float) -> float:
        """Return the account's decayed GPU-seconds."""
        decayed = self._decayed.get(account)
        return decayed.recent_at(now, self._half_life) if decayed else 0.0

    def teams(self) -> list[str]:
        """Return the teams that hold anything, or whose usage has not yet decayed away."""
        return [team for team, user in self._decayed if user is None]

    def usage_score(self, account: Account, now: float, more_gpus: int = 0) -> float:
        """Return the score that fair share orders by: decayed usage, plus a little for what is held now."""
        decayed = self._decayed.get(account)
        rate = more_gpus / WHOLE_GPU + (decayed.rate if decayed else 0)
        return self.recent(account, now) + rate * self._half_life * _LOOKAHEAD

    def usage_of(self, request: Request) -> Usage:
        return self._usages[request.team, request.user]

    def change(self, request: Request, workers: Collection[Worker], sign: int, now: float) -> None:
        """Start or stop charging for these workers."""
        gpus = count_gpus(workers)
        for user in (None, request.user):
            decayed = self._read((request.team, user), now)
            decayed.gpus += sign * request.fraction * gpus
            decayed.cpu_workers += sign * (len(workers) - gpus)

    def recall(self, team: str, user: str, usage: Usage, now: float) -> None:
        """Count already decayed usage from before this ledger began towards fair share."""
        seconds = usage.gpu_seconds + usage.cpu_worker_seconds * _GPUS_PER_CPU_WORKER
        for account in ((team, None), (team, user)):
            self._read(account, now).recent += seconds

    def set_half_life(self, half_life: float, now: float) -> None:
        for account in self._decayed:
            self._read(account, now)
        self._half_life = half_life

    def set_capacity(self, gpus: int, now: float) -> None:
        self._capacity_seconds += self._capacity * (now - self._capacity_at)
        self._capacity, self._capacity_at = gpus, now

    def collect(self, now: float) -> tuple[dict[tuple[str, str], Usage], float]:
        """Return and reset the usage by team and user, and the GPU-seconds that were available."""
        for account in list(self._decayed):
            decayed = self._read(account, now)
            if not decayed.rate and decayed.recent < _FORGOTTEN_BELOW:
                del self._decayed[account]
        self.set_capacity(self._capacity, now)
        collected = dict(self._usages), self._capacity_seconds
        self._usages.clear()
        self._capacity_seconds = 0.0
        return collected

    def _read(self, account: Account, now: float) -> _DecayedUsage:
        decayed = self._decayed.setdefault(account, _DecayedUsage(read_at=now))
        team, user = account
        if user is not None and decayed.rate:
            usage = self._usages[team, user]
            usage.gpu_seconds += decayed.gpus / WHOLE_GPU * (now - decayed.read_at)
            usage.cpu_worker_seconds += decayed.cpu_workers * (now - decayed.read_at)
        decayed.recent, decayed.read_at = decayed.recent_at(now, self._half_life), now
        return decayed
