"""Reads files and tables as a model's training did, for `Model.predict`, `encode` and `gpuboost predict`."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import pyarrow as pa

from gpuboost.data import Dataset
from gpuboost.data.adapters.frames import is_frame, match_columns, select_columns
from gpuboost.data.categories import UnseenCategories
from gpuboost.data.diagnostics import warn
from gpuboost.data.io import ColumnRequest, TableSplit, file_source, is_files, open_table
from gpuboost.data.io.csv.values import NULL_VALUES
from gpuboost.data.io.libsvm import LibsvmSplit, libsvm_files, open_libsvm
from gpuboost.data.io.sources import require_no_file_options
from gpuboost.data.schema import Schema
from gpuboost.errors import DataError
from gpuboost.model.predict import batches
from gpuboost.model.predict.inputs import margin_columns, read_base_margin, require_margin_columns
from gpuboost.model.predict.predictor import Predictor
from gpuboost.runtime.arrays import Array

Split: TypeAlias = TableSplit | LibsvmSplit


def as_rows(given: Any, schema: Schema) -> Any:
    """Return a `Dataset` if the rows lie in files, and otherwise the frame, array or collection itself."""
    if not isinstance(given, Dataset):
        return Dataset(given) if is_files(given) else given
    if is_files(source := given.source):
        return given
    require_no_file_options(given)
    if given.features is None or schema.has_names or not is_frame(getattr(source, "_meta", source)):
        return source
    return select_columns(source, [*map(str, given.features), *margin_columns(given.base_margin)])


def predict_splits(predictor: Predictor, dataset: Dataset, base_margin: Any, threads: int) -> Array:
    """Predict for a dataset in files, holding only one split's rows at a time."""
    schema, names, unseen = predictor.schema, margin_columns(base_margin), UnseenCategories()
    splits = open_splits(dataset, schema, names)
    rows, outputs = sum(split.rows for split in splits), predictor.model_data.ensemble.outputs
    values = None if names else read_base_margin(base_margin, None, rows, outputs)

    def parts() -> Iterator[Array]:
        begin = 0
        for split in splits:
            own = (names or None) if values is None else values[:, begin : begin + split.rows].T
            yield predictor.predict(read_split(len(schema.features), split), threads, own, unseen)
            begin += split.rows

    results = batches.concatenate_batches(parts(), rows)
    for message in unseen.warnings():
        warn(message)
    return results


def read_features_of(dataset: Dataset, schema: Schema) -> Any:
    """Return all the rows of a dataset in files, as an Arrow table or a sparse matrix."""
    from scipy.sparse import vstack

    parts = [read_split(len(schema.features), split) for split in open_splits(dataset, schema)]
    return pa.concat_tables(parts) if isinstance(parts[0], pa.Table) else vstack(parts, format="csr")


def open_splits(
    dataset: Dataset, schema: Schema, margins: Sequence[str] = (), keep: Sequence[str] = (), count: int = 1
) -> list[Split]:
    """Return `count` or more splits that read the features and the base margin, then the columns to keep."""
    source = file_source(dataset.source, dataset.filters, dataset.storage_options)
    if files := libsvm_files(source):
        if keep:
            raise DataError(f"LIBSVM files have no named columns, so {keep[0]!r} cannot be kept.")
        require_margin_columns(margins, [])
        lines = open_libsvm(files)
        if not lines.rows:
            raise DataError(f"{source.origin} has no rows.")
        return list(lines.splits(count))
    known = ColumnRequest.for_features(schema)
    texts = {name for name, wanted in known.items() if wanted.string_nulls is not None}
    chosen = None if dataset.features is None else list(map(str, dataset.features))
    table = open_table(
        source,
        columns=schema.names if schema.has_names else chosen,
        also=[*margins, *keep],
        encoding=dataset.encoding,
        min_splits=count,
        text_columns={*texts, *(set(keep) - {*schema.names, *margins})} if schema.has_names else (),
        keep_empty_rows=True,
        defer_errors=True,
    )
    require_margin_columns(margins, table.names)
    kept = match_columns([*keep, *margins], table.names)
    features = schema.names if schema.has_names else list(table.names)
    if len(features) > len(schema.names):  # Columns go by position, so an id must be set aside.
        features = [name for name in features if name not in kept.values()]
    wanted = [known.get(name) or ColumnRequest(name) for name in dict.fromkeys([*features, *margins])]
    return list(table.select([*wanted, *(ColumnRequest.text(kept[name], NULL_VALUES) for name in keep)]))


def read_split(width: int, split: Split) -> Any:
    """Return a split's rows. `width` is the model's number of features."""
    return split.read(width).features if isinstance(split, LibsvmSplit) else split()
