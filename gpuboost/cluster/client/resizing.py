"""What a job can ask and say about the size of its reservation."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from gpuboost.cluster.client.grant import PendingResize
from gpuboost.cluster.client.reservation import Reservation, grant_of, lease_of
from gpuboost.errors import ReservationError
from scheduler_plugins.policy import SizeWish


def elastic_range_of(reservation: Reservation) -> tuple[int, int] | None:
    """Return the fewest and the most workers of an elastic reservation, or None for any other."""
    grant = grant_of(reservation)
    return (grant.least, grant.most) if grant.is_elastic else None


def pending_resize(reservation: Reservation) -> PendingResize | None:
    """Return the resize that waits for the reservation's run to end, if any does."""
    return grant_of(reservation).pending_resize


@contextmanager
def wishing(reservation: Reservation, wish: Callable[[], SizeWish | None]) -> Iterator[None]:
    """Tell the scheduler in this block what size an elastic reservation should have.

    `wish` is called twice a second from another thread, and returns None to leave the last wish as it is.
    """
    sources = lease_of(reservation).wish_sources
    sources.append(wish)
    try:
        yield
    finally:
        sources.remove(wish)


def trim(reservation: Reservation, keep: Collection[str]) -> None:
    """Give back all workers but these. Call it between runs.

    Rank 0 must stay, as a submitted job's process runs there, and so must the least of the request's range.
    """
    lease, grant = lease_of(reservation), grant_of(reservation)
    essential = grant.workers[: grant.least if grant.is_elastic else 1]
    if not set(essential) <= set(keep) or len(set(keep) & set(grant.workers)) < grant.least:
        raise ReservationError(
            f"Reservation {grant.id} must keep {grant.least} or more of its workers, "
            f"with {', '.join(essential)} among them."
        )
    while not set(grant.workers) <= set(keep):
        grant = grant.trim(keep)
        lease.repin(grant)
