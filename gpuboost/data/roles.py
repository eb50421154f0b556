"""Column roles: which columns or arrays of a `Dataset` are its features, label, weight, group and margin.

The driver resolves them once, and sends them to the ranks with the job.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any, TypeAlias

import numpy as np
from narwhals.dependencies import is_pandas_index

from gpuboost.data.adapters import columns, vectors
from gpuboost.data.adapters.frames import (
    column_names,
    find_columns,
    fold,
    is_frame,
    read_vector,
    row_count,
)
from gpuboost.data.dataset import Dataset
from gpuboost.data.diagnostics import RowLocation, format_list
from gpuboost.data.io import ColumnRequest, is_files
from gpuboost.data.schema import Schema
from gpuboost.errors import DataError
from gpuboost.runtime.arrays import to_host

# The name of a column of a partition's first array, several such names, or the position of another array.
RoleSpec: TypeAlias = str | tuple[str, ...] | int
ROLE_NAMES = ("label", "weight", "group", "base_margin")


@dataclass(frozen=True, kw_only=True)
class ColumnRoles:
    """Where the partitions of a source hold their features, label, weight, query group and base margin.

    A partition is a tuple of arrays or frames. The first holds the features, and any named columns.
    """

    label: RoleSpec = field(kw_only=False)
    weight: RoleSpec | None = None
    group: RoleSpec | None = None
    base_margin: RoleSpec | None = None
    features: tuple[str, ...] | None = None  # By default, all columns that have no other role.
    # For partitions that are unread file splits: how to read their columns as training did.
    requests: Mapping[str, ColumnRequest] = field(default_factory=dict, compare=False, repr=False)
    width: int | None = None  # For unread LIBSVM splits: how many features training had.
    # What the CSV files showed about their dates, for the model to remember.
    date_orders: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    # By partition, for messages. Empty if Dask made the partitions, whose arrays may then be unaligned.
    locations: tuple[RowLocation, ...] = field(default=(), compare=False, repr=False)

    @cached_property
    def specs(self) -> dict[str, RoleSpec]:
        """The roles that are present, by the name of `Dataset`'s keyword."""
        return {role: spec for role in ROLE_NAMES if (spec := getattr(self, role)) is not None}

    @cached_property
    def array_positions(self) -> dict[str, int]:
        """The position in a partition of each role that has an array of its own."""
        return {role: spec for role, spec in self.specs.items() if isinstance(spec, int)}

    @cached_property
    def named_columns(self) -> list[str]:
        """The columns of the first array that have a role other than feature."""
        return [name for spec in self.specs.values() for name in names_in(spec)]

    @property
    def needed_columns(self) -> list[str] | None:
        """The columns that must be read; `None` for all of them."""
        return None if self.features is None else list(dict.fromkeys([*self.features, *self.named_columns]))

    def for_schema(self, schema: Schema, classes: Sequence[Any] | None) -> "ColumnRoles":
        """Return roles that read a schema's features as training did, and no other feature columns."""
        requests = ColumnRequest.for_features(schema)
        if classes and isinstance(classes[0], str) and isinstance(self.label, str):
            requests[self.label] = ColumnRequest.text(self.label, classes)
        features = tuple(schema.names) if schema.has_names else self.features
        return replace(self, requests=requests, features=features, width=len(schema.features))


def names_in(spec: RoleSpec) -> tuple[str, ...]:
    """Return the columns that a role names; none if it has an array of its own."""
    if isinstance(spec, int):
        return ()
    return (spec,) if isinstance(spec, str) else spec


def resolve_roles(dataset: Dataset) -> tuple[ColumnRoles, list[Any]]:
    """Tell for each keyword of a `Dataset` whether it names columns or holds values.

    Also returns the arrays: the dataset's source, and then the values of those that hold some.
    """
    arrays = [dataset.source]

    def resolve(role: str) -> RoleSpec | None:
        value = getattr(dataset, role)
        if value is None:
            return None
        are_numbers = role == "group" and isinstance(value, list | tuple) and _are_all(Integral, value)
        names = None if are_numbers else _column_names_in(value, dataset.source)
        if names is None:
            arrays.append(value)
            return len(arrays) - 1
        if not names or len(set(names)) < len(names):
            raise DataError(f"{role} must name different columns, at least one; got {value!r}.")
        if len(names) > 1 and role in ("weight", "group"):
            raise DataError(f"The {role} must be one column; got {format_list(names)}.")
        return names if len(names) > 1 else names[0]

    label, weight, group, base_margin = map(resolve, ROLE_NAMES)
    assert label is not None
    features = None if dataset.features is None else tuple(map(str, dataset.features))
    for name in set(names_in(label)).intersection(features or ()):
        raise DataError(f"The label {name!r} is also among the features. Leave it out of them.")
    roles = ColumnRoles(label=label, weight=weight, group=group, base_margin=base_margin, features=features)
    return roles, arrays


def _column_names_in(value: Any, source: Any) -> tuple[str, ...] | None:
    """Return the columns that a keyword names, or `None` if it holds a value for each row."""
    is_sized = hasattr(value, "__len__") or hasattr(type(value), "__dask_graph__")
    if isinstance(value, str) or _is_tuple_name(value, source) or not is_sized:
        return (str(value),)
    is_string_array = isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "UO"
    if not (isinstance(value, list | tuple) or is_pandas_index(value) or is_string_array):
        return None
    if is_files(source):
        return tuple(map(str, value)) if _are_all(str, value) else None
    frame = getattr(source, "_meta", source)
    if not is_frame(frame) or len(value) > len(present := column_names(frame)):
        return None
    names, are_strings = tuple(map(str, value)), _are_all(str, value)
    are_columns = set(names) <= set(present)
    if frame is source and len(value) == len(frame):
        return names if names and are_strings and are_columns and len(set(names)) == len(names) else None
    return names if are_strings or are_columns else None


def _are_all(kind: type, items: Any) -> bool:
    return all(isinstance(item, kind) for item in items)


def _is_tuple_name(value: Any, source: Any) -> bool:
    """Whether it is one column's name. pandas names the columns of a MultiIndex by tuples."""
    levels = getattr(getattr(source, "columns", None), "nlevels", 1)
    return isinstance(value, tuple) and len(value) == levels > 1


def _label_columns(dataset: Dataset) -> list[str]:
    """Return the names of the label's columns. Those of an array are named by position."""
    roles, arrays = resolve_roles(dataset)
    if not isinstance(roles.label, int):
        return list(names_in(roles.label))
    label = arrays[roles.label]
    if is_frame(frame := getattr(label, "_meta", label)):
        return column_names(frame)
    shape: Any = np.shape(label[:1]) if isinstance(label, list | tuple) else getattr(label, "shape", ())
    return [str(position) for position in range(shape[1] if len(shape) == 2 else 1)]


def require_aligned(features: Any, values: Any, role: str) -> None:
    """Raise unless a role's values pair with the features' rows.

    Rows are paired by position, so indexes that disagree mean that the pairs are wrong.
    """
    rows, count = row_count(features), row_count(values)
    if count != rows:
        raise DataError(
            f"The features have {rows:,} rows but the {role} has {count:,}. "
            f"Give {'a query id' if role == 'group' else 'a value'} for each row."
        )
    if hasattr(features, "iloc") and hasattr(values, "iloc") and not features.index.equals(values.index):
        raise DataError(
            f"The features and the {role} have different indexes. Put them in one order, "
            f"or pass the {role} as an array to pair the rows by position."
        )


def expand_group_sizes(roles: ColumnRoles, arrays: list[Any]) -> list[Any]:
    """Return the arrays with a query id and a weight for each row.

    XGBoost takes the size of each group, and a weight for each. Fewer values than rows cannot be ids.
    """
    rows, positions, arrays = row_count(arrays[0]), roles.array_positions, list(arrays)
    if len(arrays[positions["group"]]) < rows:
        sizes = _group_sizes(arrays[positions["group"]], rows)
        arrays[positions["group"]] = np.repeat(np.arange(len(sizes)), sizes)
    elif "weight" in positions and len(arrays[positions["weight"]]) < rows:
        sizes = _run_lengths(arrays[positions["group"]])
    else:
        return arrays
    if "weight" in positions and len(arrays[positions["weight"]]) == len(sizes):
        weights = _numbers_on_host(arrays[positions["weight"]], "weight")
        if weights is not None:
            arrays[positions["weight"]] = np.repeat(weights, sizes)
    return arrays


def _group_sizes(value: Any, rows: int) -> np.ndarray:
    sizes = _numbers_on_host(value, "group")
    if sizes is None or sizes.sum() != rows or (sizes < 0).any() or (sizes % 1).any():
        raise DataError(
            f"The features have {rows:,} rows but the group has {len(value):,} values. "
            "Give a query id for each row, or the sizes of the groups, which add up to the rows."
        )
    return sizes.astype(np.int64)


def _run_lengths(value: Any) -> np.ndarray:
    vector = read_vector(value, "group")
    are_strings = vectors.kind_of(vector, "group") == "text"
    ids = to_host(columns.string_codes(vector)[0] if are_strings else vectors.numbers_of(vector))
    return np.diff(np.flatnonzero(ids[1:] != ids[:-1]) + 1, prepend=0, append=len(ids))


def _numbers_on_host(value: Any, role: str) -> np.ndarray | None:
    vector = read_vector(value, role)
    return None if vectors.kind_of(vector, role) == "text" else to_host(vectors.numbers_of(vector))


def with_base_margin(dataset: Dataset, names: tuple[str, ...] | None, reason: str) -> Dataset:
    """Give a dataset the base margin that its trees assume. `names` is as in `Schema.base_margin`."""
    if names is None or dataset.base_margin is not None:
        return dataset
    frame = getattr(dataset.source, "_meta", dataset.source)
    present: Sequence[str] = column_names(frame) if is_frame(frame) else ()
    if is_files(frame):  # Its columns are checked when the files are opened.
        present = names
    if not names or len(find_columns(names, present)) < len(names):
        origin = f" from {format_list(names)}" if names else ""
        raise DataError(
            f"{reason} a base margin{origin}, but these rows have none. Pass them as "
            "`Dataset(..., base_margin=)`, or give an estimator `base_margin=` and `base_margin_eval_set=`."
        )
    return replace(dataset, base_margin=list(names))


def require_like_training(dataset: Dataset, training: Dataset) -> None:
    """Raise unless an evaluation set has training's targets, in the same order, and its query groups.

    Otherwise it would get scores, but wrong ones.
    """
    evaluated, trained = _label_columns(dataset), _label_columns(training)
    if len(evaluated) != len(trained):
        noun = "column" if len(evaluated) == 1 else "columns"
        raise DataError(
            f"An evaluation set's label has {len(evaluated)} {noun}, "
            f"but in training it has {len(trained)}. Give both the same targets."
        )
    folded = [*map(fold, evaluated)], [*map(fold, trained)]
    if _differ_in_order(evaluated, trained) or _differ_in_order(*folded):
        raise DataError(
            f"An evaluation set's labels are {format_list(evaluated)}, "
            f"but in training they are {format_list(trained)}. Put them in one order."
        )
    if training.group is not None and dataset.group is None:
        raise DataError(
            "The training data has query groups, but an evaluation set has none. "
            "Pass it as `Dataset(..., group=)`."
        )


def _differ_in_order(one: list[str], other: list[str]) -> bool:
    return one != other and sorted(one) == sorted(other)
