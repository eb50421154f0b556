"""How a model was trained."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Report:
    workers: list[str]  # Addresses in rank order; none if it was trained in the caller's process.
    rows_per_worker: list[int]  # Training rows in rank order.
    bytes_moved: int  # Rows that travelled between workers.
    device: str  # "cuda" or "cpu".
    seconds: dict[str, float]  # By phase, each for its slowest rank.
    restarts: int = 0
