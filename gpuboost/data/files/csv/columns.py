"""Choosing a column's type from its tally, and converting its values."""

from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from gpuboost.data.files.csv.forms import (
    DATES,
    FEW_VALUES,
    MISSING,
    NUMBERS,
    Form,
    Tally,
    has_form,
    plain_number,
    tidy,
    try_cast,
)

KINDS = {"numbers": NUMBERS, "dates": DATES, "true or false": frozenset({Form.BOOL})}
VALUES = frozenset(Form) - {Form.PLACEHOLDER}
IF_TEXT = "If the column is text, store the table as Parquet."
DATE_TYPES = {
    Form.ZONED: pa.timestamp("us", "UTC"),
    Form.TIMESTAMP: pa.timestamp("us"),
    Form.DATE: pa.date32(),
}


class BadValue(Exception):
    """A value and what is wrong with it. The caller knows its column, and finds its line."""

    def __init__(self, value: str, problem: str) -> None:
        super().__init__(f"{value!r} {problem}")
        self.value = value


@dataclass(frozen=True)
class Column:
    type: pa.DataType
    decimal_mark: str = "."
    missing: tuple[str, ...] = MISSING  # In text.
    refusal: str | None = None  # Why it can be read only as text.

    def convert(self, values: pa.Array) -> pa.Array:
        if pa.types.is_null(self.type):
            return pa.nulls(len(values))
        if pa.types.is_string(self.type):
            return tidy(values, self.missing)
        if self.decimal_mark == "." and (converted := try_cast(values, self.type)) is not None:
            return converted
        values = tidy(values)
        values = pc.if_else(has_form(values, Form.PLACEHOLDER), None, values)
        if pa.types.is_temporal(self.type):
            values = pc.replace_substring(values, "/", "-")
            values = pc.replace_substring_regex(pc.utf8_upper(values), r"(\.\d{6})\d+", r"\1")
            values = pc.replace_substring_regex(values, " ?(UTC|Z)$", "Z")
            values = pc.replace_substring_regex(values, " ([-+])", r"\1")
        elif not pa.types.is_boolean(self.type):
            values = plain_number(values, self.decimal_mark)
        return values.cast(self.type)


def usual_decimal_mark(tallies: Iterable[Tally], delimiters: set[str]) -> tuple[str | None, bool]:
    """Return the decimal mark that the numbers show, and whether 1.234 is as it seems."""
    numbers = [tally for tally in tallies if tally.count(NUMBERS) == tally.count(VALUES)]
    marks = {mark for t in numbers for form, mark in ((Form.POINT, "."), (Form.COMMA, ",")) if t.counts[form]}
    # Semicolons are what spreadsheets write where the dot separates thousands.
    point_is_plain = delimiters == {","} or (";" not in delimiters and "," not in marks)
    return (marks.pop() if len(marks) == 1 else None), point_is_plain


def choose_column(tally: Tally, usual_mark: str | None, point_is_plain: bool) -> Column:
    """Raises BadValue where any reading would be a guess."""
    if not tally.count(VALUES):
        return Column(pa.null())
    kind, forms = max(KINDS.items(), key=lambda item: tally.count(item[1]))
    if tally.count(VALUES - forms):
        if _are_strays(tally, forms):
            raise BadValue(
                tally.distinct(VALUES - forms)[0],
                f"is among {tally.count(forms):,} values that are {kind}. Correct it, or leave it empty "
                f"if it is missing. {IF_TEXT}",
            )
        return Column(pa.string())
    if forms is NUMBERS:
        return _numbers(tally, usual_mark, point_is_plain)
    return _dates(tally) if forms is DATES else Column(pa.bool_())


def _are_strays(tally: Tally, forms: frozenset[Form]) -> bool:
    """Tell slips among numbers from categories such as 1, 2, 3+ or codes that are often all digits."""
    fitting, others = tally.count(forms), tally.count(VALUES - forms)
    few_others = len(tally.distinct(VALUES - forms)) <= 2
    if len(tally.distinct(forms)) > FEW_VALUES:
        return few_others or fitting >= 9 * others
    is_measured = tally.count(forms - {Form.INTEGER, Form.BOOL}) > 0
    return fitting >= 99 * others or (fitting > 2 * others and (others == 1 or (few_others and is_measured)))


def _numbers(tally: Tally, usual_mark: str | None, point_is_plain: bool) -> Column:
    first = {form: values[0] for form, values in tally.examples.items()}
    if Form.AMOUNT in first:
        raise BadValue(first[Form.AMOUNT], f"is a formatted amount. Write it as a plain number. {IF_TEXT}")
    if Form.POINT in first and Form.COMMA in first:
        raise BadValue(
            first[Form.COMMA], f"and {first[Form.POINT]!r} have different decimal marks. Use one of them."
        )
    if Form.POINT in first or Form.COMMA in first:
        return Column(pa.float64(), "." if Form.POINT in first else ",")
    unclear = first.get(Form.COMMA_OR_THOUSANDS) or first.get(Form.POINT_OR_THOUSANDS)
    if unclear is None:
        return Column(pa.float64() if Form.FLOAT in first else pa.int64())
    if point_is_plain and Form.COMMA_OR_THOUSANDS not in first:
        return Column(pa.float64())
    if usual_mark is None:
        raise BadValue(
            unclear,
            "may have a decimal mark or a thousands separator. Save the file with commas between columns, "
            "decimal points and no thousands separators.",
        )
    return Column(pa.float64(), usual_mark)


def _dates(tally: Tally) -> Column:
    if tally.counts[Form.LOCAL_DATE]:
        raise BadValue(
            tally.examples[Form.LOCAL_DATE][0],
            f"is a date in a local format, which is not guessed. Write dates as 2024-01-31. {IF_TEXT}",
        )
    forms = [form for form in DATE_TYPES if tally.counts[form]]
    if forms[0] is Form.ZONED and len(forms) > 1:
        raise BadValue(
            tally.examples[forms[1]][0], "has no time zone, but others have. Give all or none one."
        )
    return Column(DATE_TYPES[forms[0]])
