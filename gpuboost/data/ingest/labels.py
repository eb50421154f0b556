"""Checks labels, weights and base margins, and numbers a classifier's classes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.adapters import columns, vectors
from gpuboost.data.adapters.frames import Vector
from gpuboost.data.diagnostics import format_list
from gpuboost.data.ingest.partition import Partition, refuse_rows
from gpuboost.errors import DataError
from gpuboost.objectives.objectives import Task
from gpuboost.runtime.arrays import Array, is_on_gpu, namespace_of, to_host

Classes: TypeAlias = tuple[bool | int | str, ...]

MAX_CLASSES = 4096
_FINITE_FIX = "Drop or fill them; beyond 3.4e38 is infinite."


@dataclass(frozen=True)
class LabelSummary:
    """The types and the range of the labels of all ranks."""

    kinds: frozenset[str] = frozenset()  # Of "number", "bool", "text" and "category" (of numbers).
    min: float = np.inf
    max: float = -np.inf
    columns: int = 1

    @property
    def names_classes(self) -> bool:
        """Whether the labels' type says that they are classes."""
        return bool(self.kinds - {"number"})

    @property
    def within_unit_range(self) -> bool:
        return "text" not in self.kinds and self.min >= 0 and self.max <= 1


@dataclass(frozen=True)
class _PartitionSummary:
    """The types and the range of one partition's label columns."""

    kinds: frozenset[str]
    min: float
    max: float
    is_finite: bool


def summarize_labels(
    partitions: Sequence[Partition], name: str, comm: Communicator, is_interval: bool = False
) -> LabelSummary:
    """Summarize the labels of all ranks, and refuse missing and infinite ones.

    Only an interval's upper bound may be infinite.
    """
    width = _common_width((partition.names("label") for partition in partitions), name, comm)
    mine = [_summarize(partition.labels, name) for partition in partitions]
    summaries = [one for of_rank in comm.allgather(mine) for one in of_rank]
    kinds = frozenset(kind for one in summaries for kind in one.kinds)
    if "text" in kinds and width > 1:
        raise DataError(f"The {name} has text among its {width} columns. Give it numbers or booleans.")
    if is_interval:
        _check_intervals(partitions, width, name, comm)
    elif any(not one.is_finite for one in summaries):
        masks = ((partition, _not_finite(partition.labels)) for partition in partitions)
        refuse_rows(masks, f"The {name} is missing or infinite", _FINITE_FIX, comm)
    if "text" in kinds and len(kinds) > 1:
        raise DataError(f"The {name} is text in some partitions and not in others. Give it one type.")
    lowest, highest = min(one.min for one in summaries), max(one.max for one in summaries)
    return LabelSummary(kinds=kinds, min=lowest, max=highest, columns=width)


def check_weights(partitions: Sequence[Partition], name: str, comm: Communicator) -> None:
    """Refuse weights that are negative, missing or infinite."""
    _require_numbers((partition.weight for partition in partitions), name)
    masks = ((partition, vectors.outside(partition.weight, min_value=0)) for partition in partitions)
    refuse_rows(masks, f"The {name} is negative, missing or infinite", "Drop or mend them.", comm)


def check_base_margins(partitions: Sequence[Partition], name: str, comm: Communicator) -> int:
    """Refuse base margins that are missing or infinite, and return the number of their columns."""
    width = _common_width((partition.names("base_margin") for partition in partitions), name, comm)
    _require_numbers((one for partition in partitions for one in partition.base_margins), name)
    masks = ((partition, _not_finite(partition.base_margins)) for partition in partitions)
    refuse_rows(masks, f"The {name} is missing or infinite", _FINITE_FIX, comm)
    return width


def distinct_labels(
    partitions: Sequence[Partition], summary: LabelSummary, name: str, comm: Communicator
) -> Classes:
    """Return the sorted classes of all ranks."""
    mine: set[Any] = set()
    for label in (label for partition in partitions for label in partition.labels):
        mine |= _distinct(label)
        _check_class_count(mine, name)
    values = set().union(*comm.allgather(mine))
    _check_class_count(values, name)
    if "text" in summary.kinds:
        columns.require_short(values, f"In the {name}, the class")
        return tuple(sorted(values))
    fraction = next((value for value in sorted(values) if value != int(value)), None)
    if fraction is not None:
        raise DataError(f"The {name} holds {fraction}, which is no class. Use a regression objective.")
    if not -(2**63) <= min(values) <= max(values) < 2**63:
        raise DataError(f"The {name} holds classes beyond 64-bit integers. Convert it to text.")
    return tuple(sorted(map(bool if summary.kinds == {"bool"} else int, values)))


def encode_labels(
    labels: Iterable[Vector], summary: LabelSummary, task: Task, classes: Classes | None, name: str
) -> Array:
    """Return a chunk's labels as float32 `[columns, rows]`. A class becomes its position in `classes`."""
    if summary.columns > 1 and task in (Task.MULTICLASS, Task.RANKING):
        raise DataError(
            f"The {name} has {summary.columns} columns, but the objective needs one column of {task.value}."
        )
    return vectors.stacked([_encode(label, summary, task, classes, name) for label in labels])


def _encode(label: Vector, summary: LabelSummary, task: Task, classes: Classes | None, name: str) -> Array:
    """Return each row's position in `classes`, or the label itself."""
    if classes is not None and vectors.kind_of(label) == "text":
        codes = {one: code for code, one in enumerate(classes)}
        return _require_known(columns.look_up(label, lambda value: codes.get(value, np.nan)), label, name)
    if vectors.kind_of(label) == "text":
        raise DataError(f"The {name} is text, but the objective needs {task.value}.")
    numbers = vectors.numbers_of(label)
    xp = namespace_of(numbers)
    if classes is None or (task == Task.BINARY and classes == (0, 1)):
        if classes is not None and not summary.within_unit_range:  # So these are not the training rows.
            _require_known(xp.where((numbers >= 0) & (numbers <= 1), 0, np.nan), label, name)
        elif task in (Task.PROBABILITY, Task.BINARY) and not summary.within_unit_range:
            span = f"{summary.min:g} to {summary.max:g}"
            raise DataError(f"The {name} runs from {span}, but the objective needs {task.value}.")
        return columns.as_float32(numbers)
    if isinstance(classes[0], str):
        raise DataError(f"The {name} holds numbers, but in training it was text.")
    known = xp.asarray(np.array(classes, np.int64))
    positions = xp.minimum(xp.searchsorted(known, numbers.astype(np.int64)), len(known) - 1)
    return _require_known(
        xp.where(known[positions] == numbers, positions, np.nan).astype(np.float32), label, name
    )


def _common_width(tables: Iterable[tuple[str, ...]], name: str, comm: Communicator) -> int:
    """Return the number of columns, which all partitions must share. A single one may have any name."""
    mine = {table if len(table) > 1 else ("",) for table in tables}
    first, *others = sorted(set().union(*comm.allgather(mine)))
    if others:
        shown = [format_list(names) if len(names) > 1 else "one column" for names in (first, others[0])]
        raise DataError(
            f"The {name} has {shown[0]} in some partitions, and {shown[1]} in others. "
            "Give them all the same columns, in one order."
        )
    return len(first)


def _summarize(labels: Sequence[Vector], name: str) -> _PartitionSummary:
    kinds = frozenset(vectors.kind_of(label, name) for label in labels)
    if "text" in kinds:
        has_nulls = any(label.null_count for label in labels if vectors.kind_of(label) == "text")
        return _PartitionSummary(kinds=kinds, min=np.inf, max=-np.inf, is_finite=not has_nulls)
    parts = [vectors.numbers_of(label) for label in labels]
    if any(map(is_on_gpu, parts)):
        # Each result is a round trip, and CuPy reduces a matrix's column far more slowly than its copy.
        joined = vectors.stacked(parts).ravel()
        parts = [namespace_of(joined).ascontiguousarray(joined)]
    ends = np.array([(float(part.min()), float(part.max())) for part in parts])
    lowest, highest = float(ends.min()), float(ends.max())
    is_finite = -vectors.FLOAT32_MAX <= lowest <= highest <= vectors.FLOAT32_MAX
    return _PartitionSummary(kinds=kinds, min=lowest, max=highest, is_finite=is_finite)


def _check_intervals(partitions: Sequence[Partition], width: int, name: str, comm: Communicator) -> None:
    if width != 2:
        raise DataError(
            f"The objective needs two label columns, a lower and an upper bound, but the {name} has {width}. "
            'Pass `label=["lower", "upper"]`.'
        )
    refuse_rows(
        ((partition, _no_interval(*partition.labels)) for partition in partitions),
        f"The {name} is no interval",
        "The lower bound must be finite and not negative, and the upper not below it; "
        "write an unknown upper bound as infinity.",
        comm,
    )


def _no_interval(*bounds: Vector) -> Array:
    lower, upper = vectors.stacked([vectors.numbers_of(bound).astype(np.float64) for bound in bounds])
    return ~((lower >= 0) & (lower <= vectors.FLOAT32_MAX) & (lower <= upper))


def _not_finite(role_columns: Iterable[Vector]) -> np.ndarray | None:
    masks = [to_host(mask) for mask in map(vectors.outside, role_columns) if mask is not None]
    return reduce(np.logical_or, masks) if masks else None


def _require_numbers(role_columns: Iterable[Vector], name: str) -> None:
    if any(vectors.kind_of(vector, name) == "text" for vector in role_columns):
        raise DataError(f"The {name} is text; it must hold numbers.")


def _distinct(label: Vector) -> set[Any]:
    if vectors.kind_of(label) == "text":
        return columns.distinct_values(label, MAX_CLASSES + 1)
    numbers = vectors.numbers_of(label)
    return set(namespace_of(numbers).unique(numbers)[: MAX_CLASSES + 1].tolist())


def _check_class_count(values: set[Any], name: str) -> None:
    if len(values) > MAX_CLASSES:
        raise DataError(
            f"The {name} has more than {MAX_CLASSES:,} different values, too many for classes. "
            "Check that it is the right column, or use a regression objective."
        )


def _require_known(codes: Array, label: Vector, name: str) -> Array:
    unknown = namespace_of(codes).isnan(codes)
    if unknown.any():
        row = int(unknown.argmax())
        value = label.take([row])[0].as_py() if isinstance(label, columns.Column) else label[row].item()
        raise DataError(f"The {name} holds {value!r}, which is not a class of the training rows.")
    return codes
