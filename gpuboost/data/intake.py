"""Takes in a rank's partitions one at a time, and does all that can be done while each is at hand."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data import precision
from gpuboost.data.files import Part, Wanted
from gpuboost.data.files.libsvm import LibsvmPart
from gpuboost.data.keeping import Keeper, Kept
from gpuboost.data.lending import is_lent
from gpuboost.data.pairing import cut_alike, outline_of
from gpuboost.data.partitions import Partition, RoleColumn, Roles, names_in, require_aligned
from gpuboost.data.places import Place
from gpuboost.data.slabs import Slab, Slicer
from gpuboost.data.sparse import is_sparse
from gpuboost.data.survey import Survey, survey
from gpuboost.data.tables import (
    Frame,
    Table,
    Vector,
    collected,
    column_names,
    is_frame,
    read_table,
    read_vector,
    read_vectors,
    require_columns,
    row_count,
)
from gpuboost.errors import DataError


@dataclass(frozen=True)
class _Unpaired:
    """A partition's other pieces, as they came: they may yet prove to be those of other rows."""

    partition: Partition
    outline: Kept[Any]
    pieces: dict[str, Kept[Any]]  # By role.
    uneven: set[str]  # The roles whose piece has another length than the features.
    lent: set[str]


class Intake:
    def __init__(
        self, roles: Roles, comm: Communicator, keeper: Keeper, slicer: Slicer, is_surveyed: bool
    ) -> None:
        self.survey: Survey | None = None
        self.samples: list[tuple[int, Kept[Any]]] = []  # Each slab's number of rows and its `exact_rows`.
        self._roles, self._comm, self._keeper, self._is_surveyed = roles, comm, keeper, is_surveyed
        self._slicer = slicer
        self._unpaired: list[_Unpaired] = []
        self._rows = 0

    def read(self, partitions: Iterable[tuple[int, Sequence[Any]]]) -> tuple[list[Partition], int]:
        """Those that have rows (an empty one's types are only a guess), and the bytes moved for them."""
        # A loop's variable would hold each partition while the next is made.
        found = list(starmap(self._read, partitions))
        bytes_moved = 0 if self._roles.places else sum(map(self._pair_all, self._roles.pieces))
        self._unpaired.clear()
        return [partition for partition in found if partition.rows], bytes_moved

    def _read(self, index: int, pieces: Sequence[Any]) -> Partition:
        self._comm.raise_if_aborted()
        roles = self._roles
        place = roles.places[index] if roles.places else Place(index)
        if isinstance(pieces[0], LibsvmPart):
            pieces = pieces[0].filled(pieces[1:], roles.width)
        source = _read_part(pieces[0], roles) if isinstance(pieces[0], Part) else pieces[0]
        is_held = source is pieces[0] and is_lent(pieces, 0)
        with place.naming():
            if not is_frame(source) and roles.named_columns:
                raise DataError("An array has no column names. Pass `(X, y)`, or a frame.")
            source = collected(source)
            slabs, found = self._read_features(source, index, place, is_held)
            partition = Partition(index, place, sum(slab.rows for slab in slabs), slabs, {})
            for called, role in roles.given.items():
                if not isinstance(role, int):
                    self._give(partition, called, _read_columns(source, names_in(role)), is_held)
                elif roles.places:
                    self._pair(partition, called, source, pieces[role], is_lent(pieces, role))
        if roles.pieces and not roles.places:
            self._unpaired.append(self._set_aside(partition, source, pieces))
        self.survey = _with(self.survey, found)
        return partition

    def _read_features(
        self, source: Any, index: int, place: Place, is_held: bool
    ) -> tuple[deque[Slab], Survey | None]:
        names = _feature_names(source, self._roles) if is_frame(source) else None
        slabs, found, begin = deque[Slab](), None, 0
        is_held = is_held and (names is not None or _is_read_in_place(source))
        for part, table in self._slicer.tables(source, names):
            self._comm.raise_if_aborted()
            if not table.rows:
                break
            if self._is_surveyed:
                here = Place(place.holder, place.first_row + begin)
                found = _with(found, survey(table, index, here, self._comm.raise_if_aborted))
                self._sample(part, table, index + begin)
            slabs.append(self._slicer.keep(table, begin, is_held))
            begin += table.rows
        return slabs, found

    def _sample(self, source: Any, table: Table, seed: int) -> None:
        """Its share of the rows so far is at least its share of all rows."""
        self._rows += table.rows
        if precision.is_worth_sampling(source, table):
            rows = precision.sampled_rows(table.rows, seed)[
                : precision.share_of_sample(table.rows, self._rows)
            ]
            self.samples.append((table.rows, self._keeper.keep(precision.exact_rows(source, table, rows))))

    def _set_aside(self, partition: Partition, source: Any, pieces: Sequence[Any]) -> _Unpaired:
        positions, keep = self._roles.pieces, self._keeper.keep
        lent = {called for called, at in positions.items() if is_lent(pieces, at)}
        return _Unpaired(
            partition,
            keep(outline_of(source), is_lent(pieces, 0)),
            {called: keep(pieces[at], called in lent) for called, at in positions.items()},
            {called for called, at in positions.items() if row_count(pieces[at]) != partition.rows},
            lent,
        )

    def _pair_all(self, called: str) -> int:
        """Dask did the cutting, perhaps at other rows than for the features. Returns the bytes moved."""
        recut, received = None, 0
        if any(self._comm.allgather(any(called in one.uneven for one in self._unpaired))):
            blocks = {one.partition.index: one.pieces[called]() for one in self._unpaired}
            outlines = {one.partition.index: one.outline() for one in self._unpaired}
            recut, received = cut_alike(blocks, outlines, self._comm)
        for one in self._unpaired:
            own = one.pieces.pop(called)
            piece = recut.pop(one.partition.index) if recut else own()
            with one.partition.place.naming():
                self._pair(one.partition, called, one.outline(), piece, recut is None and called in one.lent)
        return received

    def _pair(self, partition: Partition, called: str, features: Any, piece: Any, is_held: bool) -> None:
        self._comm.raise_if_aborted()
        is_single = called in ("weight", "group")
        vectors = {called: read_vector(piece, called)} if is_single else read_vectors(piece, called)
        require_aligned(features, piece, called)
        self._give(partition, called, vectors, is_held)

    def _give(self, partition: Partition, called: str, vectors: dict[str, Vector], is_held: bool) -> None:
        partition.given[called] = {
            name: RoleColumn(self._keeper.keep(vector, is_held), is_held) for name, vector in vectors.items()
        }


def _with(so_far: Survey | None, more: Survey | None) -> Survey | None:
    if so_far and more:
        so_far.absorb(more)
    return so_far or more


def _is_read_in_place(array: Any) -> bool:
    if getattr(array, "dtype", None) != np.float32 or isinstance(array, np.ma.MaskedArray):
        return False
    return not is_sparse(array) or (array.format == "csr" and array.has_canonical_format)


def _read_part(part: Part, roles: Roles) -> Any:
    names = roles.needed_columns or part.names
    require_columns(names, part.names, part.reader.file.path)
    return part.choosing([Wanted.of(name, roles.texts) for name in names])()


def _feature_names(frame: Any, roles: Roles) -> Sequence[str]:
    if roles.features is not None:
        return roles.features
    taken = set(roles.named_columns)
    return [name for name in column_names(frame) if name not in taken]


def _read_columns(frame: Any, names: Sequence[str]) -> dict[str, Vector]:
    table = read_table(frame, names)
    assert isinstance(table, Frame)
    return table.columns
