"""Opens the data that a user passes to `train`, `train_forest`, `cv` or a search.

A caller needs only `resolve_datasets(data, label, evals).open(ranks)`. The first step makes a `Dataset` of
each form of data. The second opens each as a `Source`: unread partitions, and the roles of their columns.
That is the first of the four forms in `gpuboost.data`, and the only one on the driver.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import dask
from dask.tokenize import tokenize

from gpuboost.cluster import Partitions, partitions_from_calls, partitions_from_values, partitions_of
from gpuboost.cluster.partitions.shards import shard_bounds, shard_splits
from gpuboost.data import Dataset
from gpuboost.data.adapters.frames import (
    collect_lazy,
    column_names,
    is_frame,
    match_columns,
    row_count,
    select_columns,
    slice_rows,
)
from gpuboost.data.adapters.sparse import checked_csr, is_sparse
from gpuboost.data.diagnostics import RowLocation, evaluation_set_context, format_list
from gpuboost.data.io import FileSource, file_source, is_files, open_table
from gpuboost.data.io.filters import show_filter
from gpuboost.data.io.lazy_parquet import lazy_parquet_partitions, refuse_tables_read_by_dask
from gpuboost.data.io.libsvm import LibsvmTable
from gpuboost.data.roles import (
    ROLE_NAMES,
    ColumnRoles,
    expand_group_sizes,
    names_in,
    require_aligned,
    require_like_training,
    resolve_roles,
    with_base_margin,
)
from gpuboost.data.schema import Schema
from gpuboost.engine.job_size import DataShape
from gpuboost.errors import DataError
from gpuboost.training.cache_key import cache_key
from gpuboost.training.checkpoint.format import TableVersions
from gpuboost.training.file_keywords import FileKeywords
from gpuboost.training.input_files import (
    check_libsvm_arrays,
    libsvm_partitions,
    libsvm_shape,
    resolve_files,
    with_libsvm_training_width,
)
from gpuboost.training.table_versions import at_first_versions, versions_of

_UNKNOWN_SHAPE = DataShape(rows=None, features=1)


@dataclass(frozen=True, kw_only=True)
class Source:
    """An opened dataset: its unread partitions, and the roles of their columns."""

    roles: ColumnRoles
    partitions: Partitions
    # Splits the same rows again, by the ranks' capacities. Dask's partitions stay as they are.
    resplit: "Callable[[Sequence[int]], Source] | None" = None
    shape: DataShape = _UNKNOWN_SHAPE
    is_in_memory: bool = False  # Whether this process holds the rows.

    def split_for(self, capacities: Sequence[int]) -> "Source":
        """Return the same rows, assigned to ranks in proportion to their capacities."""
        if self.resplit is None or len(capacities) <= 1:
            return self
        return replace(self.resplit(capacities), shape=self.shape, is_in_memory=self.is_in_memory)


@dataclass(frozen=True)
class Inputs:
    """The opened sources of a job: the training data, and then the evaluation sets."""

    sources: tuple[Source, ...]
    evals: Mapping[str, int]  # Each evaluation set's position in `sources`.
    key: str | None = None  # Their `cache_key`, if it was asked for.
    tables: TableVersions = field(default_factory=dict)

    @property
    def roles(self) -> tuple[ColumnRoles, ...]:
        return tuple(source.roles for source in self.sources)

    @property
    def partitions(self) -> list[Partitions]:
        return [source.partitions for source in self.sources]

    @property
    def cells(self) -> int:
        """Rows times features, summed over the sources that are dense and whose rows are known."""
        return sum((shape.rows or 0) * shape.features for shape in self.shapes if shape.density == 1)

    @property
    def shapes(self) -> list[DataShape]:
        return [source.shape for source in self.sources]

    @property
    def max_ranks(self) -> int | None:
        """How many ranks can have training rows, if Dask's partitions limit that."""
        training = self.sources[0]
        return None if training.resplit else len(training.partitions)

    @property
    def is_in_memory(self) -> bool:
        return all(source.is_in_memory for source in self.sources)

    def split_for(self, capacities: Sequence[int]) -> "Inputs":
        """Return the same rows, assigned to ranks in proportion to their capacities."""
        return replace(self, sources=tuple(source.split_for(capacities) for source in self.sources))


@dataclass(frozen=True)
class Datasets:
    """The checked but unopened datasets of a job: the training data, and then the evaluation sets."""

    all: tuple[Dataset, ...]
    evals: Mapping[str, int]  # Each evaluation set's position in `all`.
    has_schema: bool = False  # With an initial model's schema, the training data is read like the others.

    def open(self, ranks: int, with_key: bool = False) -> Inputs:
        """Open each dataset for that many ranks."""
        key = cache_key(self.all) if with_key else None
        require_label_not_a_feature(self.all[0])
        sources = [open_source(self.all[0], ranks, for_evaluation=self.has_schema)]
        for name, position in self.evals.items():
            if position:
                with evaluation_set_context(name):
                    sources.append(open_source(self.all[position], ranks, for_evaluation=True))
        return Inputs(tuple(sources), self.evals, key, versions_of(self.all))


def resolve_datasets(
    data: Any,
    label: Any,
    evals: Any,
    initial: Schema | None = None,
    *,
    keywords: FileKeywords | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Datasets:
    """Make a `Dataset` of `data` and of each of `evals`. `initial` is the schema of an `init_model`.

    An evaluation set that is `data` itself is loaded only once. Tables get `checkpoint`'s versions.
    """
    if not isinstance(evals, Mapping | None) or not all(isinstance(name, str) for name in evals or ()):
        raise DataError('evals must be a dict from names to data, such as {"test": test_rows}.')
    keywords = keywords or FileKeywords()
    given = keywords.for_training(_wrapped(data))
    training = as_dataset(given, label)
    if initial:
        training = with_base_margin(training, initial.base_margin, "init_model was trained with")
    if label is not None and not _is_same_label(training.label, label):
        raise DataError("The label is given twice: by `label=`, and with the data. Keep one.")
    others, positions = [], {}
    for name, rows in (evals or {}).items():
        if rows is not data:
            options = keywords.options_for_evaluation(_wrapped(rows), given)
            others.append(as_evaluation_set(rows, training, options))
        positions[name] = 0 if rows is data else len(others)
    training = with_libsvm_training_width(training, len(initial.features) if initial else 0)
    resumed = at_first_versions([training, *others], checkpoint)
    return Datasets(tuple(resumed), positions, has_schema=initial is not None)


def _wrapped(data: Any) -> Dataset:
    if isinstance(data, tuple):
        if len(data) != 2:
            raise DataError(f"A tuple of data must be the pair (X, y); this one has {len(data)} items.")
        return Dataset(data[0], label=data[1])
    return data if isinstance(data, Dataset) else Dataset(data)


def as_dataset(data: Any, label: Any) -> Dataset:
    """Make a `Dataset` of any form of `data`. It gets `label` unless it has its own."""
    dataset = resolve_files(_wrapped(data))
    values = {name: collect_lazy(getattr(dataset, name)) for name in ("source", *ROLE_NAMES)}
    is_path = isinstance(dataset.source, FileSource)
    if dataset.label is None:
        if label is None:
            hint = " If the path is LIBSVM, end it with ?format=libsvm." if is_path else ""
            raise DataError(f"Name the column to learn with `label=`, or pass the pair `(X, y)`.{hint}")
        values["label"] = label
    if dataset.encoding is not None and not (is_path or isinstance(dataset.source, LibsvmTable)):
        raise DataError("encoding= is for the path of CSV files. Leave it out.")
    return replace(dataset, **values, features=_feature_names(dataset.features))


def as_evaluation_set(data: Any, training: Dataset, storage_options: Any = None) -> Dataset:
    """Make a `Dataset` of an evaluation set.

    It inherits the names of training's label and base margin. A bare frame or path also inherits the group's.
    """
    roles = resolve_roles(training)[0]
    named = {role: getattr(training, role) for role in ROLE_NAMES if role not in roles.array_positions}
    is_bare, data = not isinstance(data, Dataset | tuple), _wrapped(data)
    data = resolve_files(replace(data, storage_options=storage_options or data.storage_options))
    if is_bare and not isinstance(data.source, LibsvmTable):
        data = replace(data, group=named.get("group"))
    dataset = as_dataset(data, named.get("label"))
    require_like_training(dataset, training)
    margin = None if roles.base_margin is None else names_in(roles.base_margin)
    return with_base_margin(dataset, margin, "An evaluation set is scored like the training data, which has")


def _is_same_label(first: Any, second: Any) -> bool:
    are_names = isinstance(first, str | list) and type(first) is type(second)
    return first is second or (are_names and first == second)


def _feature_names(given: Any) -> tuple[str, ...] | None:
    if given is None:
        return None
    names = list(map(str, given)) if isinstance(given, Iterable) and not isinstance(given, str) else []
    if not names or len(set(names)) < len(names):
        raise DataError(f"features must be a list of different column names; got {given!r}.")
    # Their order decides ties between splits, and a set's differs from process to process.
    return tuple(sorted(names) if isinstance(given, set | frozenset) else names)


def require_label_not_a_feature(dataset: Dataset) -> None:
    """Raise if the label's values are also a feature, as after `label=frame["y"]`."""
    frame, label = dataset.source, dataset.label
    has_columns = hasattr(label, "columns") and getattr(label, "ndim", 2) == 2  # A Dask series has them too.
    names = (
        [*getattr(label, "column_names", label.columns)] if has_columns else [getattr(label, "name", None)]
    )
    shared = [name for name in names if isinstance(name, str) and name in (dataset.features or names)]
    if not shared:
        return
    key = names if has_columns else names[0]
    if dask.is_dask_collection(frame):
        is_same = set(names) <= set(getattr(frame, "columns", ())) and tokenize(frame[key]) == tokenize(label)
    else:
        is_comparable = (
            hasattr(label, "equals") and is_frame(frame) and set(names) <= set(column_names(frame))
        )
        kind = type(frame if has_columns else frame[key]) if is_comparable else None
        is_same = kind is type(label) and label.equals(frame[key])
    if is_same:
        raise DataError(
            f"The label {shared[0]!r} is also among the features. Pass `label={key!r}`, or drop that column."
        )


def open_source(dataset: Dataset, ranks: int, for_evaluation: bool = False) -> Source:
    """Open a dataset. Unless Dask has partitioned it, it is split into at least `ranks` partitions."""
    roles, arrays = resolve_roles(dataset)
    source = dataset.source
    if is_files(source):
        return _open_files(dataset, roles, ranks, for_evaluation)
    if isinstance(source, LibsvmTable):
        splits, others = list(source.splits(ranks)), check_libsvm_arrays(roles, arrays)[1:]
        rows = _from_splits(roles, splits, lambda own: partitions_from_values(libsvm_partitions(own, others)))
        return replace(rows, shape=libsvm_shape(source))
    if dask.is_dask_collection(source):
        return _open_dask(roles, arrays)
    return replace(_open_in_memory(roles, arrays, ranks), shape=_shape_of(source, roles), is_in_memory=True)


def _open_files(dataset: Dataset, roles: ColumnRoles, ranks: int, for_evaluation: bool) -> Source:
    for role in roles.array_positions:
        raise DataError(f"With a path, the {role} must name a column of its files.{_hint(role)}")
    files = file_source(dataset.source)
    table = open_table(
        files,
        columns=roles.needed_columns,
        encoding=dataset.encoding,
        min_splits=ranks,
        defer_errors=for_evaluation,
        by_columns=True,
    )
    match_columns(roles.named_columns, table.names)
    rows = sum(split.row_range.rows for split in table.splits)
    if not rows and files.filter is not None:
        raise DataError(f"No row of {files.origin} passes the filter {show_filter(files.filter)}.")
    source = _from_splits(replace(roles, date_orders=table.date_orders), table.splits, _unread_partitions)
    return replace(source, shape=DataShape(rows, _count_features(len(table.names), roles)))


def _open_dask(roles: ColumnRoles, arrays: list[Any]) -> Source:
    for role, position in roles.array_positions.items():
        if not dask.is_dask_collection(arrays[position]):
            raise DataError(
                f"The features are a Dask collection, so the {role} must be too, or name a column."
                + _hint(role)
            )
    source, *others = arrays
    refuse_tables_read_by_dask(source)
    _check_columns(source._meta if hasattr(type(source), "columns") else source, roles)
    if not others and (unread := lazy_parquet_partitions(source)):
        partitions = _unread_partitions(unread)
    else:
        needed = roles.needed_columns
        partitions = partitions_of(select_columns(source, needed) if needed else source, *others)
    return Source(roles=roles, partitions=partitions, shape=_shape_of(source, roles))


def _open_in_memory(roles: ColumnRoles, arrays: list[Any], ranks: int) -> Source:
    source = arrays[0]
    for role, position in roles.array_positions.items():
        if dask.is_dask_collection(arrays[position]):
            raise DataError(f"The {role} is a Dask collection, so the features must be too.")
    if not (is_frame(source) or isinstance(source, list) or hasattr(source, "shape")):
        raise DataError(f"The data must be a frame, a 2-D array or a path; got a {type(source).__name__}.")
    _check_columns(source, roles)
    if isinstance(roles.group, int):
        arrays = expand_group_sizes(roles, arrays)
    if ranks == 1:
        roles = replace(roles, locations=(RowLocation(),))
        return Source(roles=roles, partitions=partitions_from_values([tuple(arrays)]))
    for role, position in roles.array_positions.items():
        require_aligned(source, arrays[position], role)
    arrays = [checked_csr(array) if is_sparse(array) and array.ndim == 2 else array for array in arrays]
    return _from_slices(roles, arrays, shard_bounds(row_count(source), [1] * ranks))


def _from_splits(
    roles: ColumnRoles,
    splits: Sequence[Any],
    as_partitions: Callable[[Sequence[Any]], Partitions],
    ranks: Sequence[int] | None = None,
) -> Source:
    """Make a partition of each file split. `ranks` assigns each one to a rank."""

    def resplit(capacities: Sequence[int]) -> Source:
        shards, their_ranks = shard_splits(splits, capacities)
        return _from_splits(roles, shards, as_partitions, their_ranks)

    return Source(
        roles=replace(roles, locations=tuple(split.location for split in splits)),
        partitions=replace(as_partitions(splits), assigned_ranks=ranks),
        resplit=resplit,
    )


def _from_slices(roles: ColumnRoles, arrays: list[Any], bounds: Sequence[tuple[int, int]]) -> Source:
    """Make a partition of each range of the arrays' rows."""

    def resplit(capacities: Sequence[int]) -> Source:
        wanted = shard_bounds(bounds[-1][1], capacities)
        # Slices of sparse rows are copies, so they are made again only if they must be.
        is_same = wanted == bounds
        source = Source(roles=roles, partitions=slices) if is_same else _from_slices(roles, arrays, wanted)
        partitions = replace(source.partitions, assigned_ranks=range(len(wanted)))
        return Source(roles=source.roles, partitions=partitions)

    roles = replace(roles, locations=tuple(RowLocation(None, begin) for begin, _ in bounds))
    slices = partitions_from_values([tuple(slice_rows(array, *rows) for array in arrays) for rows in bounds])
    return Source(roles=roles, partitions=slices, resplit=resplit)


def _unread_partitions(splits: Sequence[Any]) -> Partitions:
    """Leave the reading to the ranks: only they know how much fits at once, and what was text in training."""
    return partitions_from_calls([partial(tuple, [split]) for split in splits])


def _check_columns(source: Any, roles: ColumnRoles) -> None:
    """Raise if a named column is absent, before any worker is reserved."""
    named = roles.needed_columns or roles.named_columns
    if is_frame(source):
        match_columns(named, column_names(source))
    elif named:
        raise DataError(
            f"An array has no columns named {format_list(named)}. Pass the pair `(X, y)`, or a frame."
        )


def _hint(role: str) -> str:
    return " It holds each row's query id, not the sizes of the groups." if role == "group" else ""


def _shape_of(source: Any, roles: ColumnRoles) -> DataShape:
    """Return what is known without computing. Of a sparse Dask array, not even the rows say much."""
    shape: Any = getattr(source, "shape", ())
    if isinstance(source, list) and source and isinstance(source[0], Sized):
        shape = len(source), len(source[0])
    if len(shape) != 2 or not isinstance(shape[1], int):
        return _UNKNOWN_SHAPE
    features = _count_features(shape[1], roles)
    if is_sparse(source):
        return DataShape(shape[0], features, source.nnz / max(shape[0] * shape[1], 1))
    is_known = isinstance(shape[0], int) and not is_sparse(getattr(source, "_meta", None))
    return DataShape(shape[0] if is_known else None, features)


def _count_features(columns: int, roles: ColumnRoles) -> int:
    return len(roles.features) if roles.features else columns - len(roles.named_columns)
