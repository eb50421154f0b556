"""Loading within a room whose disk counts what it is given."""

from gpuboost.collective import Communicator, SingleRank
from gpuboost.data.digest import digest_rows
from gpuboost.data.keeping import Keeper
from gpuboost.data.raw_rows import RawRows
from gpuboost.losses.objectives import Task
from gpuboost.runtime.room import Room
from gpuboost.runtime.scratch import Scratch
from gpuboost.runtime.threads import Threads


class CountingScratch(Scratch):
    written = 0

    def write(self, buffer):
        stored = super().write(buffer)
        self.written += stored.nbytes
        return stored


def room_of(size, folder):
    return Room(size, lambda: size, CountingScratch(str(folder)))


def read(partitions, roles, comm, room):
    raw = RawRows(partitions, roles, comm, keeper=Keeper(room))
    return raw.encode(raw.find_schema(), Task.REGRESSION, None)


def digest_of(rows, comm=None):
    return digest_rows(rows, Threads(1), comm or Communicator(SingleRank()))
