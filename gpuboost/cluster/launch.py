"""The client's side of one run."""

from collections.abc import Callable, Sequence
from typing import Any

from gpuboost.cluster.channel import Channel
from gpuboost.cluster.lease import Lease
from gpuboost.cluster.parcel import Parcel, pack, unpack, unpack_error
from gpuboost.errors import GPUBoostError
from scheduler_plugins import protocol
from scheduler_plugins.protocol import Message, Op, message


def launch(
    lease: Lease,
    jobs: Sequence[Parcel],
    on_message: Callable[[Any], None] | None = None,
    supply: Callable[[Any], Any] | None = None,
) -> list[Any]:
    """Call each job on its rank and return the results. Both callbacks run in the calling thread."""
    channel, clean = Channel(lease.client), False
    try:
        lease.wait_on(channel.open(protocol.RUN, reservation=lease.id, jobs={"parcels": list(jobs)}))
        while (note := lease.wait_on(channel.read()))["op"] in (Op.MESSAGE, Op.WANT):
            if note["op"] == Op.WANT and supply:
                given = message(Op.GIVE, rank=note["rank"], parcel=pack(supply(note["item"])))
                lease.wait_on(channel.write(given))
            elif on_message:
                on_message(unpack(note["parcel"]))
        if note["op"] == Op.LOST:
            raise lease.wait_on(lease.ended())
        lease.wait_on(channel.write(message(Op.STOP)))
        clean = True
    finally:
        channel.close(clean=clean)
    return _results(note, lease)


def _results(outcome: Message, lease: Lease) -> list[Any]:
    if outcome["op"] == Op.DONE:
        return [unpack(parcel) for parcel in outcome["results"]]
    if outcome["op"] == Op.FAILED:
        raise GPUBoostError(f"The run on reservation {lease.id} failed: {outcome['reason']}.")
    error = unpack_error(outcome["parcel"], outcome["text"])
    error.add_note(f"Raised on rank {outcome['rank']}, worker {lease.workers[outcome['rank']]}.")
    raise error
