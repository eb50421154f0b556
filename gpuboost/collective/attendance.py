"""Telling a peer that is late from one that will never come."""


class Attendance:
    """Counts a rank's collectives, and compares them with those of the peers that have returned."""

    def __init__(self) -> None:
        self.calls = 0  # The collectives begun so far.
        self._returned: tuple[int, int] | None = None  # The peer that made the fewest, and its count.

    def peer_returned(self, rank: int, calls: int) -> None:
        self._returned = min(self._returned or (rank, calls), (rank, calls), key=lambda pair: pair[1])

    @property
    def deserter(self) -> int | None:
        """A peer that returned before this rank's latest collective."""
        returned = self._returned
        return returned[0] if returned and self.calls > returned[1] else None
