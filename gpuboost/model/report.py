"""How a model was trained."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Report:
    workers: list[str]  # Addresses in rank order; none if it was trained in the caller's process.
    rows_per_worker: list[int]  # Training rows in rank order.
    bytes_moved: int  # Rows that travelled between workers.
    device: str  # "cuda" or "cpu".
    seconds: dict[str, float]  # By phase, each for its slowest rank.
    restarts: int = 0
    # Bytes of binned rows on "device", "host" and "disk", over all ranks.
    pages: dict[str, int] = field(default_factory=dict)
