"""One rank's whole job: from its partitions to finished rounds."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import replace
from functools import partial

from gpuboost.collective import Communicator
from gpuboost.data.paging import Tier
from gpuboost.engine.boosting import DIVERGED
from gpuboost.engine.cpu.device import CpuDevice
from gpuboost.engine.cpu.waves import Waves
from gpuboost.engine.deltas import Delta, Relay, join
from gpuboost.engine.device import Device
from gpuboost.engine.forest.out_of_bag import OutOfBag
from gpuboost.engine.forest.run import ForestRun
from gpuboost.engine.growth import Growth, Order, start_growth
from gpuboost.engine.job import Fitted, Host, Job, Pieces
from gpuboost.engine.loading import Loaded, load
from gpuboost.engine.prepared import Demand, prepare
from gpuboost.errors import TrainingError
from gpuboost.runtime.cuda import why_no_gpu
from gpuboost.runtime.room import Room, open_room


def fit(job: Job, inputs: Sequence[Pieces], host: Host, send: Callable[[Delta], object]) -> Fitted:
    """Rank 0 calls `send` with finished rounds, in order, at most about ten times a second."""
    if host.device == "cuda" and (obstacle := why_no_gpu()):
        raise TrainingError(
            f'Cannot train on a GPU here: {obstacle}. For the CPU engine, set device="cpu" in params.'
        )
    threads = job.params.nthread if job.params.nthread > 0 else host.threads
    with open_room(host.device, job.params.memory_limit, host.site) as room:
        is_first, run = host.comm.rank == 0, _Run(job, host, room, Waves(threads, host.comm))
        loaded = load(job, inputs, host.comm, run.threads, room)
        run.end_phase("loading")
        own_rows, rest = loaded.rows[0].own_rows, None
        if not job.resumption or job.resumption.earlier:
            with open_device(host.device, host.comm, threads) as device:
                rest = run.train(loaded, device, send if is_first else lambda delta: None)
            run.end_phase("training")  # Freeing its graph and buffers is part of its cost.
    rest, moved = rest if is_first else None, loaded.bytes_moved + run.bytes_copied
    return Fitted(rest, own_rows, run.seconds, loaded.warnings, moved, run.pages, run.out_of_bag)


def open_device(name: str, comm: Communicator, threads: int) -> AbstractContextManager[Device]:
    if name == "cpu":
        return closing(CpuDevice(comm, threads))
    from gpuboost.engine.cuda.device import open_cuda

    return open_cuda(comm)


class _Run:
    def __init__(self, job: Job, host: Host, room: Room, threads: Waves) -> None:
        self.seconds = dict.fromkeys(("loading", "binning", "training"), 0.0)
        self.pages = dict.fromkeys((tier.value for tier in Tier), 0)
        self._job, self._comm, self._room, self.threads = job, host.comm, room, threads
        self._hears_halt, self._is_halted = host.is_halted, False
        self._earlier = job.resumption.earlier if job.resumption else None
        self._phase_start = time.perf_counter()
        self.bytes_copied, self.out_of_bag = 0, list[OutOfBag]()

    def end_phase(self, phase: str) -> None:
        now = time.perf_counter()
        self.seconds[phase], self._phase_start = now - self._phase_start, now

    def train(self, loaded: Loaded, device: Device, send: Callable[[Delta], object]) -> Delta | None:
        job, demand = self._job, Demand(self._job, loaded.problem)
        unbinned = list(loaded.rows[0].blocks) if job.forest and job.forest.oob_score else []
        prepared, grown = prepare([demand], loaded, device, self._comm, self._room, self.threads)
        self.pages = prepared.plan.pages
        self.end_phase("binning")
        order = Order(job, loaded.problem, prepared.plan.trees, grown=grown)
        if job.forest:
            forest = ForestRun(prepared, order, device, self._comm)
            forest.grow(send)
            self.bytes_copied, self.out_of_bag = (
                forest.forester.bytes_moved,
                forest.out_of_bag(unbinned, self.threads),
            )
            return None
        return self._grow(start_growth(prepared, order, device, self._comm), send)

    def _grow(self, growth: Growth, send: Callable[[Delta], object]) -> Delta:
        job, earlier, basis = self._job, self._earlier, growth.basis
        numbers = range(earlier.rounds.stop if earlier else 0, job.rounds)
        watch = job.watch(earlier.history if earlier else {})
        relay = Relay(basis, growth.rows.lanes, numbers.start, send)
        try:
            for finished in growth.grower.rounds(numbers, meanwhile=partial(self._between_batches, relay)):
                relay.add(finished)
                watch.add(finished.metrics)
                if watch.should_stop or self._is_halted:
                    break
        except BaseException:
            with suppress(Exception):  # The first error says more.
                relay.send()
            raise
        rest = relay.take()
        if self._comm.size > 1:
            grown = replace(basis.blank.ensemble, trees=join(relay.taken).trees)
            if len(set(self._comm.allgather(grown.fingerprint))) > 1:
                raise TrainingError(DIVERGED)
        return rest

    def _between_batches(self, relay: Relay) -> None:
        relay.send_if_due()
        if self._job.may_halt:  # Through the hosts, while the GPUs work.
            self._is_halted = any(self._comm.allgather(self._hears_halt()))
