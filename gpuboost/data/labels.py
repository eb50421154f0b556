"""Checks labels and weights, and numbers a classifier's classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from gpuboost.collective import Communicator
from gpuboost.data import columns
from gpuboost.data.partitions import Partition
from gpuboost.data.places import Place
from gpuboost.data.tables import Vector, listed
from gpuboost.errors import DataError
from gpuboost.losses.objectives import Task
from gpuboost.runtime.arrays import Array, namespace_of, to_host

Classes: TypeAlias = tuple[bool | int | str, ...]

MOST_CLASSES = 4096
_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class LabelSurvey:
    """What the labels of all ranks are like."""

    kinds: frozenset[str] = frozenset()  # Of "number", "bool", "text" and "category" (of numbers).
    least: float = np.inf
    most: float = -np.inf
    columns: int = 1

    @property
    def names_classes(self) -> bool:
        return bool(self.kinds - {"number"})

    @property
    def within_unit_range(self) -> bool:
        return "text" not in self.kinds and self.least >= 0 and self.most <= 1


@dataclass(frozen=True)
class _WrongRows:
    """Those of one partition."""

    partition: int
    place: Place
    count: int
    first: int

    @classmethod
    def of(cls, partition: Partition, wrong: np.ndarray) -> "_WrongRows":
        return cls(partition.index, partition.place, int(wrong.sum()), int(wrong.argmax()))


def survey_labels(partitions: Sequence[Partition], name: str, comm: Communicator) -> LabelSurvey:
    """Refuses missing and infinite labels."""
    found = [one for of_rank in comm.allgather([_survey(p, name) for p in partitions]) for one in of_rank]
    wrong = [one for one in found if isinstance(one, _WrongRows)]
    _refuse(wrong, f"The {name} is missing or infinite", "Drop or fill them; beyond 3.4e38 is infinite.")
    surveys = [one for one in found if isinstance(one, LabelSurvey)]
    kinds = frozenset().union(*(one.kinds for one in surveys))
    if "text" in kinds and len(kinds) > 1:
        raise DataError(f"The {name} is text in some partitions and not in others. Give it one type.")
    return LabelSurvey(kinds, min(one.least for one in surveys), max(one.most for one in surveys))


def check_weights(partitions: Sequence[Partition], name: str, comm: Communicator) -> None:
    mine = [wrong for partition in partitions if (wrong := _wrong_weights(partition, name))]
    wrong_rows = [one for of_rank in comm.allgather(mine) for one in of_rank]
    _refuse(wrong_rows, f"The {name} is negative, missing or infinite", "Drop or mend them.")


def distinct_labels(
    partitions: Sequence[Partition], found: LabelSurvey, name: str, comm: Communicator
) -> Classes:
    mine: set[Any] = set()
    for partition in partitions:
        mine |= _distinct(partition.label)
        _require_few(mine, name)
    values = set().union(*comm.allgather(mine))
    _require_few(values, name)
    if "text" in found.kinds:
        columns.require_short(values, f"In the {name}, the class")
        return tuple(sorted(values))
    fraction = next((value for value in sorted(values) if value != int(value)), None)
    if fraction is not None:
        raise DataError(f"The {name} holds {fraction}, which is no class. Use a regression objective.")
    if not -(2**63) <= min(values) <= max(values) < 2**63:
        raise DataError(f"The {name} holds classes beyond 64-bit integers. Convert it to text.")
    return tuple(sorted(map(bool if found.kinds == {"bool"} else int, values)))


def encode_labels(label: Vector, found: LabelSurvey, task: Task, classes: Classes | None, name: str) -> Array:
    """float32 targets: a class's number in `classes`, or the label itself."""
    if classes is not None and _kind(label) == "text":
        return _require_known(columns.look_up(label, {c: i for i, c in enumerate(classes)}, str), label, name)
    if _kind(label) == "text":
        raise DataError(f"The {name} is text, but the objective needs {task.value}.")
    numbers = _numbers(label)
    xp = namespace_of(numbers)
    if classes is None or (task == Task.BINARY and classes == (0, 1)):
        if task != Task.REGRESSION and not found.within_unit_range:
            span = f"{found.least:g} to {found.most:g}"
            raise DataError(f"The {name} runs from {span}, but the objective needs {task.value}.")
        return numbers.astype(np.float32, copy=False)
    if isinstance(classes[0], str):
        raise DataError(f"The {name} holds numbers, but in training it was text.")
    known = xp.asarray(np.array(classes, np.int64))
    places = xp.minimum(xp.searchsorted(known, numbers.astype(np.int64)), len(known) - 1)
    return _require_known(xp.where(known[places] == numbers, places, np.nan).astype(np.float32), label, name)


def encode_weights(weight: Vector) -> Array:
    return _numbers(weight).astype(np.float32, copy=False)


def _wrong_weights(partition: Partition, name: str) -> _WrongRows | None:
    if _kind(partition.weight, name) == "text":
        raise DataError(f"The {name} is text; it must hold numbers.")
    numbers = _numbers(partition.weight)
    if 0 <= float(numbers.min()) <= float(numbers.max()) <= _FLOAT32_MAX:
        return None
    return _WrongRows.of(partition, ~(to_host(numbers >= 0) & to_host(numbers <= _FLOAT32_MAX)))


def _survey(partition: Partition, name: str) -> LabelSurvey | _WrongRows:
    label, kind = partition.label, _kind(partition.label, name)
    if kind == "text":
        least, most = np.inf, -np.inf
        wrong = label.is_null().to_numpy() if label.null_count else None
    else:
        numbers = _numbers(label)
        least, most = float(numbers.min()), float(numbers.max())
        finite = -_FLOAT32_MAX <= least <= most <= _FLOAT32_MAX
        wrong = None if finite else ~(np.abs(to_host(numbers)) <= _FLOAT32_MAX)
    return LabelSurvey(frozenset([kind]), least, most) if wrong is None else _WrongRows.of(partition, wrong)


def _kind(vector: Vector, name: str = "label") -> str:
    if not isinstance(vector, pa.ChunkedArray):
        return "bool" if vector.dtype == bool else "number"
    dtype = columns.value_type(vector.type)
    if columns.is_text(dtype):
        return "text"
    if not (columns.is_numeric(dtype) or pa.types.is_null(dtype)):
        raise DataError(f"The {name} cannot be of type {dtype}. Convert it to numbers or text.")
    if pa.types.is_boolean(dtype):
        return "bool"
    return "category" if pa.types.is_dictionary(vector.type) else "number"


def _numbers(vector: Vector) -> Array:
    return columns.as_numbers(vector) if isinstance(vector, pa.ChunkedArray) else vector


def _distinct(label: Vector) -> set[Any]:
    if _kind(label) == "text":
        return columns.distinct_values(label, MOST_CLASSES + 1)
    numbers = _numbers(label)
    return set(namespace_of(numbers).unique(numbers)[: MOST_CLASSES + 1].tolist())


def _require_few(values: set[Any], name: str) -> None:
    if len(values) > MOST_CLASSES:
        raise DataError(
            f"The {name} has more than {MOST_CLASSES:,} different values, too many for classes. "
            "Check that it is the right column, or use a regression objective."
        )


def _require_known(codes: Array, label: Vector, name: str) -> Array:
    unknown = namespace_of(codes).isnan(codes)
    if unknown.any():
        value = label[int(unknown.argmax())]
        shown = listed([value.as_py() if isinstance(label, pa.ChunkedArray) else value.item()])
        raise DataError(f"The {name} holds {shown}, which is not a class of the training rows.")
    return codes


def _refuse(wrong: Sequence[_WrongRows], fault: str, cure: str) -> None:
    """Count within the first frame, file or Dask partition that has any, however many ranks share it."""
    if not wrong:
        return
    first = min(wrong, key=lambda one: one.partition)
    count = sum(one.count for one in wrong if one.place.holder == first.place.holder)
    row = first.place.first_row + first.first
    with first.place.naming():
        raise DataError(f"{fault} in {count:,} row{'s' * (count > 1)} (first: row {row:,}). {cure}")
