"""Saying where something is in the user's own terms, however we cut their rows up."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from gpuboost.errors import DataError


@dataclass(frozen=True)
class Place:
    """Where the user would look for some rows."""

    holder: int | str | None = None  # A Dask partition's number or a file's path; none for data in memory.
    first_row: int = 0  # Within the holder.

    def naming(self) -> AbstractContextManager[None]:
        """Put the holder in front of any `DataError`."""
        if self.holder is None:
            return nullcontext()
        return naming(self.holder if isinstance(self.holder, str) else f"Partition {self.holder}")

    def __str__(self) -> str:
        if self.holder is None:
            return f"the rows from {self.first_row:,}"
        return self.holder if isinstance(self.holder, str) else f"partition {self.holder}"


@contextmanager
def naming(place: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{place}: {error}") from error.__cause__
