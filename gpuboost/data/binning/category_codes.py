"""The category codes that a binned dataset keeps, so that each fit can compute statistics of its own.

A statistic depends on which rows a fit learns from, and on its objective. So binning only leaves room for
it, and `engine/boosting/category_statistics` fills those bin columns at the start of each fit.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.ingest.blocks import EncodedRows
from gpuboost.data.schema import Schema
from gpuboost.data.table_entries import category_entries, pair_entries, pair_keys
from gpuboost.errors import DataError
from gpuboost.kernels.backend import Backend
from gpuboost.runtime.arrays import Array, to_host

FOLDS = 10  # A training row's statistics leave out the rows of its own fold.
MAX_PAIRS = 5_000_000  # Of two features' categories, that occur together.
ROW_BYTES = 64  # Of the temporaries for one row of a chunk.
_BYTES_PER_OCCUPIED_CELL = 88

Sources = tuple[int, ...]  # One categorical feature, or a pair of them.


@dataclass(frozen=True)
class StatisticsLayout:
    """The categorical features and the pairs that get bin columns for statistics."""

    sources: tuple[Sources, ...] = ()  # The single features come first.
    statistics: int = 0  # Of each, and so its columns.

    @property
    def features(self) -> list[int]:
        return sorted({feature for sources in self.sources for feature in sources})

    def table_bytes(self, schema: Schema, rows: int) -> tuple[int, int]:
        """Estimate the memory of all of a fit's tables, and the temporaries for making the largest."""
        sizes = ([len(schema.features[one].categories) + 1 for one in each] for each in self.sources)
        entries = [min(first * rest[0], rows, MAX_PAIRS) + 1 if rest else first for first, *rest in sizes]
        kept = sum(entries) * ((FOLDS + 5) * self.statistics + 16)  # Bins, values and keys.
        sums = max(entries) * 16 * (FOLDS + 2)
        return kept, sums + min(max(entries) * FOLDS, rows) * _BYTES_PER_OCCUPIED_CELL


NO_STATISTICS = StatisticsLayout()


class CategoryCodes:
    """One rank's float32 codes of a layout's features, for each input. They stay on the host."""

    def __init__(
        self,
        layout: StatisticsLayout,
        schema: Schema,
        inputs: Sequence[EncodedRows],
        backend: Backend,
        comm: Communicator,
        chunk_bytes: int,
    ) -> None:
        self.layout, self.chunk_rows = layout, max(chunk_bytes // ROW_BYTES, 1)
        self._schema, self._codes = schema, [_codes_of(rows, layout.features, backend) for rows in inputs]
        # The pairs that occur among the training rows of all ranks.
        self.keys: dict[Sources, np.ndarray] = {
            pair: self._pair_keys(pair, backend, comm) for pair in layout.sources if len(pair) == 2
        }
        self._device_keys = {pair: backend.upload(keys) for pair, keys in self.keys.items()}

    def entry_count(self, sources: Sources) -> int:
        """Return the length of a table for `sources`."""
        is_pair = sources in self.keys
        return 1 + len(self.keys[sources] if is_pair else self._schema.features[sources[0]].categories)

    def chunks(self, rows: int) -> Iterator[slice]:
        """Split that many rows into ranges whose temporaries fit in memory."""
        return (slice(begin, min(begin + self.chunk_rows, rows)) for begin in range(0, rows, self.chunk_rows))

    def entries(self, sources: Sources, input_number: int, rows: slice, backend: Backend) -> Array:
        """Return the int64 table entry of each of a range of this rank's rows, on the device."""
        codes = [backend.upload(self._codes[input_number][feature][rows]) for feature in sources]
        if sources in self.keys:
            return pair_entries(pair_keys(*codes), self._device_keys[sources])
        return category_entries(*codes)

    def _pair_keys(self, pair: Sources, backend: Backend, comm: Communicator) -> np.ndarray:
        first, second = (self._codes[0][feature] for feature in pair)
        keys = backend.xp.empty(0, np.int64)
        for rows in self.chunks(len(first)):
            found = pair_keys(backend.upload(first[rows]), backend.upload(second[rows]))
            keys = _sorted_distinct(backend.xp.concatenate([keys, found]), backend)[: MAX_PAIRS + 1]
        keys = backend.upload(np.concatenate(comm.allgather(backend.download(keys))))
        if len(keys := _sorted_distinct(keys, backend)) > MAX_PAIRS:
            names = " and ".join(repr(self._schema.names[feature]) for feature in pair)
            raise DataError(
                f"The categories of {names} form more than {MAX_PAIRS:,} pairs. "
                "Leave them out of category_pairs."
            )
        return backend.download(keys)


def _sorted_distinct(keys: Array, backend: Backend) -> Array:
    """NumPy's own `unique` hashes integers, which takes many times as long as sorting them."""
    keys = backend.xp.sort(keys)
    return backend.xp.concatenate([keys[:1], keys[1:][keys[1:] != keys[:-1]]])


def _codes_of(rows: EncodedRows, features: Sequence[int], backend: Backend) -> dict[int, np.ndarray]:
    allocate = backend.row_array if backend.name == "cpu" else np.empty
    codes, filled = {feature: allocate((rows.local_rows,), np.float32) for feature in features}, 0
    for block in rows.blocks:
        values = block.values
        for feature, column in codes.items():
            column[filled : filled + block.rows] = to_host(values[:, feature])  # type: ignore[index]
        filled += block.rows
    return codes
