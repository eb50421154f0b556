"""Matches a column's values to a feature's categories, however they are spelled."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal, InvalidOperation
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from gpuboost.data.adapters import columns
from gpuboost.data.adapters.columns import Category, Column
from gpuboost.runtime.arrays import Array

_MIN_ROWS_TO_WARN = 100
_MAX_EXPONENT = 400  # "1e999999" is a code, and writing it out would take a megabyte.
_WORDS_FOR_MISSING = frozenset(["", "nan", "none", "<na>", "nat"])  # As `astype(str)` writes it.
# Every number matches. Most ids do not, which is quicker to find than by a parser's exception.
_LIKE_A_NUMBER = re.compile(r"[-+]?([\d.]+(e[-+]?\d+)?|inf|infinity)")
_PLAIN_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2212", "''\"\"--")


@dataclass
class UnseenCategories:
    """Counts, for each column, its values and those among them that training never saw."""

    present: Counter[str] = field(default_factory=Counter)
    unseen: Counter[str] = field(default_factory=Counter)
    examples: dict[str, Any] = field(default_factory=dict)

    def update(self, other: "UnseenCategories") -> None:
        self.present.update(other.present)
        self.unseen.update(other.unseen)
        self.examples = other.examples | self.examples

    def warnings(self) -> list[str]:
        """Return a warning for each column of a large batch that is mostly unseen."""
        return [
            f"Of the {self.present[name]:,} values in column {name!r}, {count:,} are categories that "
            f"training never saw, such as {self.examples[name]!r}. They count as missing."
            for name, count in sorted(self.unseen.items())
            if self.present[name] >= _MIN_ROWS_TO_WARN and 2 * count > self.present[name]
        ]


class CategoryMatcher:
    """Finds a value's code: by its exact spelling, or else by the one category that it equals.

    A value that equals several categories, which training told apart, is unseen.
    """

    def __init__(self, categories: Sequence[Category]) -> None:
        self._exact_codes = {category: code for code, category in enumerate(categories)}
        self._are_integers = bool(categories) and isinstance(categories[0], int)
        self._tables: dict[Callable[[str], Hashable], dict[Hashable, int | None]] = {}

    @cached_property
    def _codes(self) -> dict[Any, int]:
        """The codes by spelling."""
        exact = self._exact_codes
        return {str(category): code for category, code in exact.items()} if self._are_integers else exact

    @cached_property
    def has_numbers(self) -> bool:
        return self._are_integers or any(number_in(text) is not None for text in self._codes)

    def encode(
        self, column: Column, name: str, counts: UnseenCategories | None = None, out: Array | None = None
    ) -> Array:
        """Return float32 codes, with NaN for what is missing or unseen. They may be written into `out`."""
        dtype = columns.value_type(column.type)
        code_of = self._code_of_number if columns.is_numeric(dtype) else self._code_of_text
        known = self._exact_codes if pa.types.is_integer(dtype) or columns.is_string(dtype) else None
        return look_up_counting(column, code_of, name, counts, known, out)

    def knows(self, category: Category) -> bool:
        """Whether a category matches one of the feature's."""
        return self._code_of_text(category) in range(len(self._codes))

    def _code_of_text(self, value: Any) -> float | None:
        text = str(value)
        if (code := self._codes.get(text)) is not None or (
            code := self._codes.get(_trimmed(text))
        ) is not None:
            return code
        code = self._first_match(text, (_trimmed, _value_in, _value_in_float32, _folded))
        return math.nan if code is None and is_word_for_missing(text) else code

    def _code_of_number(self, number: Any) -> float | None:
        """A number has no spelling, so of "1" and "01" it means the plain one."""
        if (code := self._codes.get(str(number))) is not None:
            return code
        if (code := self._codes.get(str(columns.as_category(number)))) is not None:
            return code
        if self._are_integers and isinstance(number, int):  # No other integer equals it.
            return None
        return self._first_match(str(number), (_value_in, _value_in_float32))

    def _first_match(self, text: str, forms: Iterable[Callable[[str], Hashable]]) -> int | None:
        for form in forms:
            if (key := form(text)) is not None and key in (table := self._table_for(form)):
                return table[key]
        return None

    def _table_for(self, form: Callable[[str], Hashable]) -> dict[Hashable, int | None]:
        if form not in self._tables:
            table: dict[Hashable, int | None] = {}
            for text, code in self._codes.items():
                key = form(text)
                # A value that trims to a category's own spelling is found before any table is asked.
                if key is not None and not (form is _trimmed and key == text):
                    table[key] = None if key in table else code
            self._tables[form] = table
        return self._tables[form]


def look_up_counting(
    column: Column,
    value_of: Callable[[Any], float | None],
    name: str,
    counts: UnseenCategories | None,
    known: Mapping[Any, float] | None = None,
    out: Array | None = None,
) -> Array:
    """Map a column's values like `columns.look_up`, and count the unseen ones.

    A value is unseen if `value_of` gives `None`. It becomes NaN.
    """
    unseen = set()

    def value_or_nan(value: Any) -> float:
        if (found := value_of(value)) is None:
            unseen.add(value)
        return math.nan if found is None else found

    values = columns.look_up(column, value_or_nan, known, out)
    if counts is not None and unseen:
        count = int((columns.look_up(column, lambda value: float(value in unseen)) == 1).sum())
        counts.unseen[name] += count
        counts.present[name] += count + int((values == values).sum())
        counts.examples.setdefault(name, min(unseen))
    elif counts is not None:
        counts.present[name] += len(column) - column.null_count
    return values


def is_plain_value(text: str) -> bool:
    """Whether it is a number or a boolean that a reader of files would write back the same."""
    for parse in (int, float):
        with suppress(ValueError):
            return str(parse(text)) == text != "nan"
    return text in ("True", "False")


def is_word_for_missing(text: str) -> bool:
    """Whether a string is how pandas writes a missing value."""
    return text.strip().lower() in _WORDS_FOR_MISSING


def date_in(text: str) -> datetime | None:
    """Parse an ISO 8601 date; `None` for any other string."""
    if (text := text.strip())[:4].isdigit():
        with suppress(ValueError):
            return datetime.fromisoformat(text)
    return None


def seconds_of(date: datetime, origin: int) -> float:
    """Return a date's seconds from `origin`, as `columns.seconds_since` counts them."""
    span = date.replace(tzinfo=date.tzinfo or UTC) - datetime.fromtimestamp(0, UTC)
    return (span.days * 86_400 + span.seconds - origin) + span.microseconds / 1e6


def _trimmed(text: str) -> str:
    """Readers differ on spaces round a value, and systems on whether é is one character or two."""
    return unicodedata.normalize("NFC", text.strip())


def _folded(text: str) -> str:
    """Without letter case, runs of spaces, or the punctuation that editors put in."""
    if text.isascii():
        return " ".join(text.lower().split())
    return " ".join(unicodedata.normalize("NFKC", text).casefold().translate(_PLAIN_PUNCTUATION).split())


def _value_in(text: str) -> Decimal | datetime | None:
    return date_in(text) if (number := number_in(text)) is None else number


def _value_in_float32(text: str) -> float | None:
    """Readers differ on a fraction's width. Integers are ids, and stay exact."""
    number = number_in(text)
    if number is None or number == number.to_integral_value():
        return None
    with np.errstate(over="ignore"):
        return float(np.float32(number))


def number_in(text: str) -> Decimal | None:
    """Parse a number or a boolean exactly; `None` for any other string."""
    word = text.strip().lower()
    if word in ("true", "false"):
        return Decimal(word == "true")
    if not _LIKE_A_NUMBER.fullmatch(word):
        return None
    with suppress(InvalidOperation):
        if abs((number := Decimal(word)).adjusted()) < _MAX_EXPONENT:
            return number
    return None
