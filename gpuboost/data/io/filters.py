"""Filters on rows: checking one, ruling out files and row groups by their statistics, and applying it.

Arrow does the reasoning. It is told what the statistics guarantee, and says whether the filter can hold.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs
import pyarrow.parquet as pq

from gpuboost.data.adapters.columns import value_type
from gpuboost.data.diagnostics import format_list
from gpuboost.data.io.listing import Bounds, Statistics
from gpuboost.errors import DataError

_MAX_CASES = 32  # For one file or row group. Beyond that, further columns' bounds go unused.
_EXAMPLE = 'such as [("year", ">=", 2024)], a list of such lists, or a PyArrow expression'


def parse_filters(filters: Any) -> pc.Expression | None:
    """Return PyArrow's lists of conditions as an expression. An empty list chooses all rows."""
    if filters is None or isinstance(filters, pc.Expression):
        return filters
    if not isinstance(filters, list):
        raise DataError(f"filters must be a list of conditions {_EXAMPLE}; got a {type(filters).__name__}.")
    if not filters:
        return None
    try:
        for name, comparison, value in filters if isinstance(filters[0][0], str) else sum(filters, []):  # noqa: RUF017
            if value is None or (comparison in ("in", "not in") and isinstance(value, str)):
                raise ValueError(f"{name!r} cannot be compared with {value!r} by {comparison!r}")
        return pq.filters_to_expression(filters)
    except (ValueError, TypeError, LookupError, pa.ArrowException) as error:
        reason = str(error).rstrip(".")
        raise DataError(f"filters must be a list of conditions {_EXAMPLE}; but {reason}.") from None


def show_filter(expression: pc.Expression) -> str:
    """Return a filter in one line, for a message."""
    return " ".join(str(expression).split())


def both(first: pc.Expression | None, second: pc.Expression | None) -> pc.Expression | None:
    """Return the filter that chooses the rows which both choose."""
    if first is None or second is None:
        return second if first is None else first
    return first & second


@dataclass(frozen=True)
class RowFilter:
    """A filter that has been checked against a table's columns."""

    expression: pc.Expression
    schema: pa.Schema  # Of just the columns that it reads.

    @classmethod
    def bind(cls, expression: pc.Expression, schema: pa.Schema) -> Self:
        text = str(expression)
        if "FieldPath(" in text:
            raise DataError(f"The filter {text} refers to a column by its position. Use its name.")
        # Arrow does not tell which columns an expression reads, so each that it may name is left out in turn.
        fields = [pa.field(one.name, value_type(one.type)) for one in schema if one.name in text]
        with _filter_errors(expression, schema.names):
            result = _result_type(expression, fields)
        if not pa.types.is_boolean(result):
            raise DataError(f"The filter {text} gives {result}. It must be true or false for each row.")
        needed = [one for one in fields if not _binds(expression, [each for each in fields if each != one])]
        return cls(expression, pa.schema(needed))

    def may_match(self, parts: Sequence[Statistics]) -> list[bool]:
        """Return for each file or row group whether any of its rows might be chosen."""
        return self._may_hold(self.expression, parts)

    def may_fail(self, parts: Sequence[Statistics]) -> list[bool]:
        """Return for each file or row group whether any of its rows might be left out."""
        return self._may_hold(~self.expression | self.expression.is_null(), parts)

    def apply(self, rows: pa.Table) -> np.ndarray:
        """Return whether each row is chosen. One for which the filter is null is not."""
        import pyarrow.dataset as ds

        with _filter_errors(self.expression, self.schema.names):
            dataset = ds.dataset(rows.cast(self.schema) if self.schema else rows)
            chosen = dataset.to_table(columns={"chosen": self.expression}, use_threads=False)["chosen"]
        return chosen.fill_null(False).to_numpy()

    def _may_hold(self, expression: pc.Expression, parts: Sequence[Statistics]) -> list[bool]:
        import pyarrow.dataset as ds

        cases = [(at, case) for at, part in enumerate(parts) for case in self._cases(part)]
        # These files are only names for the guarantees, and are never opened.
        dataset = ds.FileSystemDataset.from_paths(
            [str(at) for at, _ in cases],
            self.schema,
            ds.ParquetFileFormat(),
            pyarrow.fs.LocalFileSystem(),
            partitions=[case for _, case in cases],
        )
        with _filter_errors(self.expression, self.schema.names):
            possible = {int(fragment.path) for fragment in dataset.get_fragments(expression)}
        return [at in possible for at in range(len(parts))]

    def _cases(self, part: Statistics) -> Iterator[pc.Expression]:
        """Yield guarantees of which one holds for each row.

        Null and NaN are cases of their own. They lie outside all bounds, and filters such as `!=` choose NaN.
        """
        columns = [[pc.scalar(True)]]
        for one in self.schema:
            if one.name in part:
                cases = _column_cases(one, part[one.name])
                if math.prod(map(len, columns)) * len(cases) <= _MAX_CASES:
                    columns.append(cases)
        return (reduce(operator.and_, case) for case in product(*columns))


def _column_cases(field: pa.Field, known: pa.Scalar | Bounds) -> list[pc.Expression]:
    column = pc.field(field.name)
    if not isinstance(known, Bounds):
        return [column == known if known.is_valid else column.is_null()]
    if pa.types.is_floating(field.type) and known.low.as_py() == known.high.as_py() == 0:
        return [pc.scalar(True)]  # The bounds hide the zeros' signs, which Arrow's `in` tells apart.
    cases = [
        column == known.low if known.low == known.high else (column >= known.low) & (column <= known.high)
    ]
    if known.may_have_nulls:
        cases.append(column.is_null())
    if pa.types.is_floating(field.type):
        cases.append(column == pa.scalar(math.nan, field.type))
    return cases


def bounds_of(low: Any, high: Any, arrow_type: pa.DataType, may_have_nulls: bool) -> Bounds | None:
    """Return the bounds that Python's values give, if they are both known and fit the type."""
    if low is None or high is None or not low <= high:  # Some writers count NaN as the largest value.
        return None
    try:
        return Bounds(pa.scalar(low, arrow_type), pa.scalar(high, arrow_type), may_have_nulls)
    except (pa.ArrowException, OverflowError, TypeError):
        return None


def _result_type(expression: pc.Expression, fields: Sequence[pa.Field]) -> pa.DataType:
    import pyarrow.dataset as ds  # Not at the top, since it loads pandas.

    scanner = ds.dataset([], pa.schema(fields)).scanner(columns={"chosen": expression})
    return scanner.projected_schema.types[0]


def _binds(expression: pc.Expression, fields: Sequence[pa.Field]) -> bool:
    try:
        _result_type(expression, fields)
    except pa.ArrowException:
        return False
    return True


@contextmanager
def _filter_errors(expression: pc.Expression, names: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except pa.ArrowException as error:
        reason, hint = str(error).splitlines()[0], "Compare each column with values of its own type."
        if reason.startswith("No match for"):
            reason, hint = reason.partition(") in ")[0] + ")", f"The columns are {format_list(names, 20)}."
        raise DataError(f"The filter {show_filter(expression)} cannot be applied: {reason}. {hint}") from None
