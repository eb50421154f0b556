"""When each request or holding next needs attention."""

from math import inf

from sortedcontainers import SortedList


class Agenda:
    def __init__(self) -> None:
        self._times: dict[str, float] = {}
        self._by_time = SortedList()

    def set(self, id: str, when: float) -> None:
        """Infinity takes it off the agenda."""
        if id in self._times:
            self._by_time.remove((self._times.pop(id), id))
        if when < inf:
            self._times[id] = when
            self._by_time.add((when, id))

    def first(self) -> float | None:
        return self._by_time[0][0] if self._by_time else None

    def due(self, now: float) -> list[str]:
        return [id for _, id in self._by_time.irange(maximum=(now, "\U0010ffff"))]
