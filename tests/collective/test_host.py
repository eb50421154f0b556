"""The host transport's collectives, with a thread for each rank."""

import asyncio
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from distributed.comm import CommClosedError, connect

from gpuboost.collective import Aborted, Communicator
from gpuboost.collective.host import HostTransport
from gpuboost.collective.transport import REDUCTIONS
from gpuboost.errors import GPUBoostError
from tests.clusters import eventually, make_certificates


def on_each(transports, fn):
    """Each rank's result, or its exception."""
    with ThreadPoolExecutor(len(transports)) as pool:
        futures = [pool.submit(fn, transport) for transport in transports]
        return [future.exception() or future.result() for future in futures]


@contextmanager
def gang(size, security=None):
    transports = [HostTransport(rank, size, "secret", security) for rank in range(size)]
    try:
        addresses = [t.listen("tls://127.0.0.1" if security else "tcp://127.0.0.1") for t in transports]
        assert on_each(transports, lambda t: t.connect(addresses)) == [None] * size
        yield transports
    finally:
        for transport in transports:
            transport.close()


@pytest.mark.parametrize("size", [2, 3, 5])
@pytest.mark.parametrize("shape", [(), (7, 3), (20_000,), (100_003,)])
def test_allreduce_gives_every_rank_the_bits_of_a_reduction_in_rank_order(size, shape):
    arrays = np.random.default_rng(0).normal(size=(size, *shape))
    with gang(size) as transports:
        for op, ufunc in REDUCTIONS.items():
            expected = arrays[0]
            for array in arrays[1:]:
                expected = ufunc(expected, array)
            for result in on_each(transports, lambda t, op=op: Communicator(t).allreduce(arrays[t.rank], op)):
                assert result.tobytes() == expected.tobytes()


@pytest.mark.parametrize("tls", [False, True])
def test_an_array_of_several_chunks_with_a_short_last_one(tls, tmp_path):
    length = 3 * 2**19 + 2
    with gang(3, make_certificates(tmp_path) if tls else None) as transports:
        results = on_each(transports, lambda t: Communicator(t).allreduce(np.arange(length) + t.rank))
    for result in results:
        np.testing.assert_array_equal(result, 3 * np.arange(length) + 3)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("length", [0, 5, 2**18 + 1])
def test_reduce_scatter_gives_each_rank_the_sum_of_its_parts(size, length):
    parts = np.random.default_rng(0).integers(-(2**60), 2**60, (size, size, length))
    sent, totals = parts.copy(), np.empty((size, length), np.int64)
    with gang(size) as transports:
        assert on_each(transports, lambda t: t.reduce_scatter(sent[t.rank], totals[t.rank])) == [None] * size
    np.testing.assert_array_equal(totals, parts.sum(axis=0))
    np.testing.assert_array_equal(sent, parts)


def test_a_large_reduction_allocates_no_buffers_after_the_first():
    arrays = np.ones((3, 2**20), np.int64)
    with gang(3) as transports:
        on_each(transports, lambda t: t.reduce_in_place(arrays[t.rank], "sum"))
        tracemalloc.start()
        try:
            on_each(transports, lambda t: t.reduce_in_place(arrays[t.rank], "sum"))
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert (arrays == 9).all()
    assert peak < 2**18


@pytest.mark.parametrize("tls", [False, True])
def test_a_rank_may_send_while_its_peers_still_connect(tls, tmp_path):
    security = make_certificates(tmp_path) if tls else None
    transports = [HostTransport(rank, 4, "secret", security) for rank in range(4)]
    try:
        addresses = [t.listen("tls://127.0.0.1" if tls else "tcp://127.0.0.1") for t in transports]
        gathered = on_each(transports, lambda t: t.connect(addresses) or t.allgather(t.rank))
        assert gathered == [[0, 1, 2, 3]] * 4
    finally:
        for transport in transports:
            transport.close()


@pytest.mark.parametrize("size", [2, 5])
def test_exchange_hands_each_rank_only_what_was_meant_for_it(size):
    def payload(sender, receiver):
        return sender, receiver, "x" * (sender * 1_000_000)

    def exchange(transport):
        return Communicator(transport).exchange([payload(transport.rank, rank) for rank in range(size)])

    with gang(size) as transports:
        for rank, received in enumerate(on_each(transports, exchange)):
            assert received == [payload(sender, rank) for sender in range(size)]


@pytest.mark.parametrize("size", [2, 3, 6])
def test_allgather_and_broadcast_carry_any_object(size):
    items = [{"rank": rank, "text": "x" * (rank * 50_000)} for rank in range(size)]
    with gang(size) as transports:
        assert on_each(transports, lambda t: t.allgather(items[t.rank])) == [items] * size
        for root in range(size):
            received = on_each(transports, lambda t, root=root: t.broadcast(items[t.rank], root))
            assert received == [items[root]] * size


@pytest.mark.parametrize(
    "odd_call",
    [
        lambda t: t.allgather(1),
        lambda t: t.broadcast(1, 2),
        lambda t: t.reduce_in_place(np.zeros(4), "max"),
        lambda t: t.reduce_in_place(np.zeros(4, np.int64), "sum"),
        lambda t: t.reduce_in_place(np.zeros(1_000_000), "sum"),
    ],
)
def test_mismatched_calls_fail_on_every_rank(odd_call):
    with gang(4) as transports:
        errors = on_each(
            transports, lambda t: odd_call(t) if t.rank == 2 else t.reduce_in_place(np.zeros(4), "sum")
        )
    for error in errors:
        assert type(error) is GPUBoostError
        assert "while rank 2 called" in str(error)


@pytest.mark.parametrize(
    ("interrupt", "reason"),
    [
        (lambda waiting, absent: waiting.abort("told to"), "told to"),
        (lambda waiting, absent: waiting.peer_returned(1, 0), "rank 1 returned"),
        (lambda waiting, absent: absent.close(), "lost its connection"),
    ],
)
def test_a_waiting_call_and_all_later_ones_can_be_ended(interrupt, reason):
    with gang(2) as (waiting, absent), ThreadPoolExecutor(1) as pool:
        call = pool.submit(waiting.allgather, 0)
        eventually(lambda: waiting.call_counter.calls)
        interrupt(waiting, absent)
        with pytest.raises(Aborted, match=reason):
            call.result(timeout=30)
        with pytest.raises(Aborted, match=reason):
            waiting.allgather(0)


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("is_closed", [False, True])
def test_a_call_that_waits_to_send_can_be_ended(tls, is_closed, tmp_path):
    security = make_certificates(tmp_path) if tls else None
    with gang(2, security) as (sending, absent), ThreadPoolExecutor(1) as pool:
        call = pool.submit(sending.allgather, bytes(2**25))
        eventually(lambda: sending.call_counter.calls)
        if is_closed:
            absent.close()
        else:
            sending.abort("told to")
        with pytest.raises(Aborted, match="lost its connection" if is_closed else "told to"):
            call.result(timeout=30)


def test_ranks_that_made_mismatched_calls_can_go_on():
    with gang(3) as transports:
        on_each(transports, lambda t: t.broadcast(1, t.rank))
        assert on_each(transports, lambda t: t.allgather(t.rank)) == [[0, 1, 2]] * 3


def test_a_rank_that_survives_an_error_within_a_collective_neither_misreads_nor_blocks_its_peer():
    arrays = np.ones((2, 2**19))
    arrays[:, 0] = 1e308  # In the slice that rank 0 sums.
    with ThreadPoolExecutor(1) as pool, gang(2) as (failing, waiting):
        call = pool.submit(waiting.reduce_in_place, arrays[1], "sum")
        with np.errstate(over="raise"), pytest.raises(FloatingPointError):
            failing.reduce_in_place(arrays[0], "sum")
        waiting.peer_returned(0, failing.call_counter.calls)
        with pytest.raises(Aborted, match="rank 0 returned"):
            call.result(timeout=30)
        with pytest.raises(Aborted, match=r"rank 0 left a collective unfinished \(FloatingPointError"):
            failing.allgather(0)


def test_a_peer_that_returned_after_this_call_does_not_abort_it():
    with gang(2) as transports:
        transports[0].peer_returned(1, 1)
        assert on_each(transports, lambda t: t.allgather(t.rank)) == [[0, 1]] * 2


@pytest.mark.parametrize("greeting", [("another run", 1), ("secret", 7), "hello"])
def test_only_the_runs_own_ranks_are_admitted(greeting):
    async def knock(address):
        comm = await connect(address)
        await comm.write(greeting)
        await comm.read()

    transports = [HostTransport(rank, 2, "secret") for rank in range(2)]
    addresses = [transport.listen("tcp://127.0.0.1") for transport in transports]
    assert addresses[0].startswith("tcp://127.0.0.1:")
    first = threading.Thread(target=transports[0].connect, args=(addresses,))
    first.start()
    try:
        with pytest.raises(CommClosedError):
            asyncio.run(knock(addresses[0]))
        transports[1].connect(addresses)
        first.join()
        assert on_each(transports, lambda t: t.allgather(t.rank)) == [[0, 1]] * 2
    finally:
        for transport in transports:
            transport.close()
