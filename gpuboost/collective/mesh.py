"""Moves bytes between one rank and its peers, straight from and into the caller's buffers."""

import select
import socket
import ssl
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import TypeAlias

import numpy as np

Bytes: TypeAlias = bytes | memoryview

# Up to this size, copying a message's parts together costs less than a system call for each.
_JOINED_BYTES = 64 * 1024


class Mesh:
    """A rank's connections to all others, as non-blocking sockets with or without TLS.

    Dask's comms allocate a buffer for each message. Faulting its pages in takes longer than the transfer.
    """

    def __init__(self) -> None:
        self.sockets: dict[int, socket.socket] = {}  # By rank. Their owner closes them.
        self._alarm, self._alarm_trigger = socket.socketpair()

    def transfer(
        self, outgoing: Mapping[int, Iterable[Bytes]], incoming: Mapping[int, Iterable[memoryview]]
    ) -> None:
        """Send and fill these buffers of bytes, with all the ranks at once. Raise `OSError` on failure."""
        ready = [_send(self.sockets[rank], buffers) for rank, buffers in outgoing.items()]
        ready += [_receive(self.sockets[rank], buffers) for rank, buffers in incoming.items()]
        blocked: dict[_Flow, _Wait] = {}
        while True:
            blocked |= {flow: wait for flow in ready if (wait := next(flow, None))}
            if not blocked:
                return
            ready = self._wait_for_any(blocked)
            for flow in ready:
                del blocked[flow]

    def send_receive(self, receiver: int, parts: Sequence[Bytes], sender: int) -> list[memoryview]:
        """Send parts of any lengths to one rank, and return as many from another."""
        lengths = np.array([len(part) for part in parts], np.int64)
        received: list[memoryview] = []
        message = [lengths.tobytes(), *parts]
        if sum(map(len, parts)) <= _JOINED_BYTES:
            message = [b"".join(message)]

        def buffers() -> Iterator[memoryview]:
            yield bytes_of(lengths)
            bounds = [0, *accumulate(lengths.tolist())]
            yield (body := np.empty(bounds[-1], np.uint8).data)
            received.extend(body[start:end] for start, end in pairwise(bounds))

        self.transfer({receiver: message}, {sender: buffers()})
        return received

    def interrupt(self) -> None:
        """Make this and every later wait raise. Safe from any thread; never blocks."""
        with suppress(OSError):  # It is closed.
            self._alarm_trigger.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._alarm.close()
        self._alarm_trigger.close()

    def _wait_for_any(self, blocked: Mapping["_Flow", "_Wait"]) -> list["_Flow"]:
        """Return the flows that can go on. Those on a broken socket can, to raise its error."""
        poll, awaited = select.poll(), Counter({self._alarm.fileno(): select.POLLIN})
        for descriptor, event in blocked.values():
            awaited[descriptor] |= event
        for descriptor, events in awaited.items():
            poll.register(descriptor, events)
        happened = Counter(dict(poll.poll()))
        if happened[self._alarm.fileno()]:
            raise InterruptedError
        broken = select.POLLERR | select.POLLHUP | select.POLLNVAL
        return [
            flow for flow, (descriptor, event) in blocked.items() if happened[descriptor] & (event | broken)
        ]


# A flow moves bytes in one direction. Whenever it cannot go on, it yields a descriptor and a poll event.
_Wait: TypeAlias = tuple[int, int]
_Flow: TypeAlias = Iterator[_Wait]


def bytes_of(array: np.ndarray) -> memoryview:
    """Return the memory of a contiguous array of one dimension."""
    return array.view(np.uint8).data


def _send(peer: socket.socket, buffers: Iterable[Bytes]) -> _Flow:
    for buffer in buffers:
        rest = memoryview(buffer)
        while rest:
            try:
                rest = rest[peer.send(rest) :]
            except (BlockingIOError, ssl.SSLWantWriteError):
                yield peer.fileno(), select.POLLOUT
            except ssl.SSLWantReadError:
                yield peer.fileno(), select.POLLIN


def _receive(peer: socket.socket, buffers: Iterable[memoryview]) -> _Flow:
    for rest in buffers:
        while rest:
            try:
                if not (count := peer.recv_into(rest)):
                    raise ConnectionResetError("the peer closed it")
                rest = rest[count:]
            except (BlockingIOError, ssl.SSLWantReadError):
                yield peer.fileno(), select.POLLIN
            except ssl.SSLWantWriteError:
                yield peer.fileno(), select.POLLOUT
