"""What a source of files says before any of them is opened: which there are, and what a log knows of them.

Paths, Delta and Iceberg tables and PyArrow's datasets each give a `Listing`, and are read alike from there.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import pyarrow as pa

from gpuboost.data.io.files import InputFile


class Bounds(NamedTuple):
    """Limits of a column's values in a file or a row group. They say nothing of NaN."""

    low: pa.Scalar
    high: pa.Scalar
    may_have_nulls: bool


# By column: the one value that all of some rows have, or their bounds.
Statistics: TypeAlias = Mapping[str, pa.Scalar | Bounds]


@dataclass(frozen=True, kw_only=True)
class DeclaredColumn:
    """A column as its table declares it. Files may store it under an earlier name or type, or lack it."""

    name: str
    type: pa.DataType
    field_id: int | None = None  # If given, it identifies the column in the files that have such ids.
    stored_names: tuple[str, ...] | None  # In other files. `None` if those cannot be read.
    default: Any = None  # Its value in files that lack it.


@dataclass(frozen=True)
class ListedFile:
    """A data file, and what its table's log adds to it."""

    file: InputFile
    partition: Mapping[str, pa.Scalar] = field(default_factory=dict)
    bounds: Callable[[DeclaredColumn], Bounds | None] = lambda column: None
    # Given the row groups' lengths, returns whether each row of the file is live, or `None` if all are.
    live_rows: Callable[[Sequence[int]], np.ndarray | None] = lambda lengths: None


@dataclass(frozen=True)
class Listing:
    """A source's live files, in the order of its rows."""

    files: Sequence[ListedFile]
    root: InputFile  # It stands for the whole source in messages.
    columns: Sequence[DeclaredColumn] | None = None  # `None` if only the files tell.
    selected: Sequence[str] | None = None  # The columns that the user sees, if not all. A filter sees all.


class Origin(Protocol):
    """Where files are listed from. It can be pickled, and its `repr` holds no secret."""

    def list(self) -> Listing: ...

    def contents_key(self) -> Any:
        """Return plain values that change whenever the rows do."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Snapshot:
    """One version of a Delta or Iceberg table. Subclasses are an `Origin`."""

    url: str  # Without secrets.
    table_id: str
    version: tuple[int | None, ...]  # The first number is the one that users know.
    is_named: bool  # Whether the user chose the version, rather than taking the latest.

    def __repr__(self) -> str:
        return self.url

    def contents_key(self) -> Any:
        return self.url, self.table_id, self.version
