"""Several ranks as threads, which load and bin the partitions that they are dealt."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from gpuboost.collective import Aborted, Communicator, SingleRank
from gpuboost.collective.host import HostTransport
from gpuboost.data.cuts import find_cuts
from gpuboost.data.digest import Digest, digest_rows
from gpuboost.data.extents import Cutter
from gpuboost.data.lanes import lay_out
from gpuboost.data.pages import Page, bin_pages
from gpuboost.data.paging import PagedBins, Placement, Tier
from gpuboost.data.raw_rows import RawRows
from gpuboost.engine.devices import open_device
from gpuboost.losses.objectives import Task
from gpuboost.runtime.threads import Threads
from gpuboost.training.sources import as_dataset, open_source


class Loaded(NamedTuple):
    pages: list[Page]
    digest: Digest
    bytes_moved: int


def on_ranks(size, work):
    """`work(comm)` on each. As in a job, one rank's error stops the others."""
    if size == 1:
        return [work(Communicator(SingleRank()))]
    transports = [HostTransport(rank, size, "secret") for rank in range(size)]
    addresses = [transport.listen("tcp://127.0.0.1") for transport in transports]

    def run(transport):
        try:
            transport.connect(addresses)
            return work(Communicator(transport))
        except Aborted:
            return None
        except BaseException:
            for other in transports:
                other.abort("a rank failed")
            raise

    try:
        with ThreadPoolExecutor(size) as pool:
            return list(pool.map(run, transports))
    finally:
        for transport in transports:
            transport.close()


def resident_pages(rows, lanes, device, layout=None):
    layout = layout or device.dense_layouts(len(lanes))[0]
    extents = Cutter(rows).pages(layout, math.inf, math.inf)
    bins = PagedBins(Placement(layout, extents, [Tier.DEVICE] * len(extents)), device, None)
    return bin_pages(rows, lanes.tables(device.upload), bins, device, 1 << 30)


def load(data, ranks=1, holders=None, task=Task.REGRESSION, classes=None, device_name="cpu"):
    """`holders` gives each partition's rank; by default they are dealt in turn."""
    source = open_source(as_dataset(data, None), ranks)
    partitions = list(source.partitions.local())

    def work(comm):
        mine = [one for one in partitions if (holders[one[0]] if holders else one[0] % ranks) == comm.rank]
        raw = RawRows(mine, source.roles, comm, is_interval=task == Task.INTERVAL)
        schema = raw.find_schema()
        rows = raw.encode(schema, task, classes)
        digest = digest_rows(rows, Threads(1), comm)
        with open_device(device_name, comm, 1) as device:
            lanes = lay_out(schema, find_cuts(rows, schema, 16, device, comm))
            return Loaded(resident_pages(rows, lanes, device).pages, digest, raw.bytes_moved)

    return on_ranks(ranks, work)
