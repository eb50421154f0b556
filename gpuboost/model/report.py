"""The report of how a model was trained. Users' pickles of a report name this module."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Report:
    """Where and how a model was trained. It is the value of `Model.report`.

    Attributes
    ----------
    workers : list of str
        The workers' addresses at the end, in rank order. It is empty without a cluster.
    rows_per_worker : list of int
        The number of training rows on each rank.
    bytes_moved : int
        The size of the rows that were sent from one worker to another.
    device : {"cuda", "cpu"}
        What the trees were grown on.
    seconds : dict of str to float
        The time of each phase, on the rank that was slowest in it.
    restarts : int
        How often the job started again after an interruption.
    pages : dict of str to int
        The bytes of binned rows that were kept on "device", "host" and "disk", summed over the ranks.
    resizes : int
        How often an elastic job changed its number of workers. These are not among the `restarts`.
    sizing : str or None
        With `n_gpus="auto"` or `n_workers="auto"`: how many workers were chosen, and why.
    """

    workers: list[str]
    rows_per_worker: list[int]
    bytes_moved: int
    device: str
    seconds: dict[str, float]
    restarts: int = 0
    pages: dict[str, int] = field(default_factory=dict)
    # An old pickle lacks these, and finds their defaults in the class.
    resizes: int = 0
    sizing: str | None = None
