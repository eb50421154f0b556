"""Conversion of what a caller passes to `predict` and `encode` into encoded features and base margins."""

from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

import narwhals as nw
import numpy as np

from gpuboost.data.adapters.columns import FeatureKind
from gpuboost.data.adapters.frames import (
    DenseMatrix,
    collect_lazy,
    column_names,
    find_columns,
    is_frame,
    match_columns,
    read_table,
    row_count,
    slice_rows,
)
from gpuboost.data.adapters.records import are_records, records_as_table
from gpuboost.data.adapters.sparse import CsrMatrix, checked_csr, is_sparse, read_sparse
from gpuboost.data.categories import UnseenCategories
from gpuboost.data.diagnostics import format_list
from gpuboost.data.schema import Feature, Schema
from gpuboost.data.zeros import ZeroStorage, count_zeros, require_zeros_as_in_training, rows_to_examine
from gpuboost.errors import DataError
from gpuboost.model.model_data import ModelData
from gpuboost.model.predict import batches
from gpuboost.model.predict.batches import Encoded
from gpuboost.model.stored_form import ExtraColumns
from gpuboost.model.trees import LOWEST_VALUE
from gpuboost.runtime.arrays import Array, is_on_gpu, namespace_of, to_host
from gpuboost.runtime.cuda.launch import why_no_gpu

# Reading a column of a frame has a fixed cost, which about this many rows repay.
_MIN_FRAME_ROWS = 1 << 13
_SPARE_ROW_BYTES = 64  # For the one column that is being converted.


def sliceable(source: Any, schema: Schema, non_features: Sequence[str]) -> Any:
    """Return the same rows in a form that can be counted and sliced.

    `non_features` names further columns to keep, such as those of the base margin.
    """
    if is_sparse(source) and source.ndim == 2:
        return checked_csr(source)
    if are_records(source):
        return records_as_table(source, [*schema.names, *non_features])
    if is_frame(source):
        wanted = {*schema.names, *non_features}
        is_narrowed = schema.has_names and wanted <= set(column_names(source))
        return collect_lazy(source, list(wanted) if is_narrowed else None)
    if getattr(source, "ndim", None) == 2 and hasattr(source, "__getitem__"):
        return source
    return schema.read(source)


def is_gpu_input(source: Any) -> bool:
    """Return whether a frame, array or sparse matrix is on a GPU that can predict from it."""
    if is_frame(source):
        return nw.dependencies.is_cudf_dataframe(source) and not why_no_gpu()
    return is_on_gpu(source.indptr if is_sparse(source) else source)


def _is_used_in_place(source: Any) -> bool:
    """Whether a GPU predicts from it without a copy."""
    return is_on_gpu(source) and getattr(source, "dtype", None) == "float32"


def input_batches(source: Any, features: int, max_bytes: int) -> Iterator[tuple[int, Any]]:
    """Yield the batches of a `sliceable` input before they are encoded, each with its first row's number."""
    rows, row_bytes, indptr = row_count(source), _SPARE_ROW_BYTES, None
    if is_sparse(source):
        indptr = source.indptr
    elif is_frame(source):
        row_bytes += 12 * features  # As Arrow's columns, and as float32.
        if not is_gpu_input(source):
            max_bytes = max(max_bytes, _MIN_FRAME_ROWS * row_bytes)
    elif not _is_used_in_place(source):
        row_bytes += 4 * features
    for begin, end in batches.batch_bounds(rows, max_bytes, row_bytes, indptr):
        yield begin, source if end - begin == rows else _sliced(source, begin, end)


def _sliced(source: Any, begin: int, end: int) -> Any:
    if not is_sparse(source):
        return slice_rows(source, begin, end)
    # SciPy's own slices drop entries that lie beyond the width, which should be refused.
    indptr = source.indptr[begin : end + 1]
    stored = slice(int(indptr[0]), int(indptr[-1]))
    parts = (source.data[stored], source.indices[stored], indptr - stored.start)
    return type(source)(parts, shape=(end - begin, source.shape[1]))


def read_features(
    source: Any,
    model_data: ModelData,
    non_features: Sequence[str] = (),
    unseen: UnseenCategories | None = None,
) -> Encoded:
    """Encode rows as the model's schema says.

    `non_features` names columns to leave out, which matters where columns are matched by position.
    """
    schema = model_data.schema
    if is_sparse(source):
        schema.require_array((table := read_sparse(source)).width)
        values = schema.with_nan_for_missing(table)
    else:
        values = schema.read(_only_features(source, model_data, non_features), unseen)
    if schema.zeros == (ZeroStorage.STORED if isinstance(values, CsrMatrix) else ZeroStorage.OMITTED):
        require_zeros_as_in_training(schema.zeros, count_zeros(values, rows_to_examine(len(schema.features))))
    return values


def _only_features(source: Any, model_data: ModelData, non_features: Sequence[str]) -> Any:
    if non_features and not model_data.schema.has_names and is_frame(source):
        frame = nw.from_native(source)
        source = frame.drop([name for name in frame.columns if str(name) in non_features]).to_native()
    if model_data.coded_features and is_frame(source):
        _require_codes(nw.from_native(source).collect_schema(), model_data)
    return source


def margin_columns(base_margin: Any) -> list[str]:
    """Return the column names that `base_margin` gives, or an empty list if it gives values."""
    names = [base_margin] if isinstance(base_margin, str) else base_margin
    return list(names) if isinstance(names, list | tuple) and all(isinstance(n, str) for n in names) else []


def read_base_margin(base_margin: Any, source: Any, rows: int, outputs: int) -> Array | None:
    """Return the base margins as float32 `[outputs, rows]`, or None if none are given."""
    if base_margin is None:
        return None
    if isinstance(base_margin, Real):
        margins = np.full((rows, outputs), base_margin, np.float32)
    elif names := margin_columns(base_margin):
        require_margin_columns(names, column_names(source) if is_frame(source) else [])
        margins = _numbers_in(source, names)
    else:
        _require_same_index(base_margin, source)
        margins = _numbers_in(_in_two_dimensions(base_margin))
    if margins.shape != (rows, outputs):
        raise DataError(
            f"base_margin has {len(margins):,} rows of {margins.shape[1]}, and needs {rows:,} rows of "
            f"{outputs}: a number for each row and each of the model's outputs."
        )
    if wrong := int((~namespace_of(margins).isfinite(margins).all(axis=1)).sum()):
        raise DataError(f"base_margin is missing or infinite in {wrong:,} rows. Drop or fill them.")
    return margins.T


def require_margin_columns(names: Sequence[str], present: Sequence[str]) -> None:
    """Raise `DataError` unless the base margin's columns are all `present`."""
    try:
        match_columns(names, present)
    except DataError as error:
        problem = error if present else "An array has no names."
        raise DataError(
            f"The base margin comes from {format_list(names)}. {problem} "
            "Add what is absent, or pass `base_margin=` with a value for each row, or 0 for the trees' part "
            "alone."
        ) from None


def _in_two_dimensions(values: Any) -> Any:
    if nw.dependencies.is_into_series(values):
        return nw.from_native(values, series_only=True).alias("base_margin").to_frame().to_native()
    if is_frame(values):
        return values
    array = namespace_of(values).asanyarray(values)
    return array[:, None] if array.ndim == 1 else array


def _numbers_in(source: Any, names: list[str] | None = None) -> Array:
    try:
        if is_frame(source):
            names = names or column_names(source)
            return Schema(tuple(map(Feature, names)), has_names=True).read(source)
        table = read_table(source)
        assert isinstance(table, DenseMatrix)
        return table.values
    except DataError as error:
        raise DataError(f"base_margin cannot be read as numbers. {error}") from error


def _require_same_index(base_margin: Any, source: Any) -> None:
    if not (hasattr(base_margin, "iloc") and hasattr(source, "iloc")) or len(base_margin) != len(source):
        return
    if not base_margin.index.equals(source.index):
        raise DataError("base_margin has another index than the rows. Align it, or pass its values alone.")


def _require_codes(types: Any, model_data: ModelData) -> None:
    """Refuse categorical columns for features whose categories XGBoost stored without names.

    XGBoost used a column's codes, which another frame may give to other categories.
    """
    by_name = {str(name): dtype for name, dtype in types.items()}
    if not model_data.schema.has_names:
        by_name = dict(zip(model_data.schema.names, by_name.values(), strict=False))
    matched = find_columns(model_data.coded_features, list(by_name))
    if wrong := [name for name in matched if by_name[matched[name]] in (nw.Categorical, nw.Enum)]:
        raise DataError(
            f"XGBoost stored no names for the categories of {format_list(wrong)}. "
            "Pass the codes that they had in training, as numbers, with NaN for what is missing."
        )


def encode(source: Any, schema: Schema, extra: ExtraColumns) -> Any:
    """Return the rows as the trees see them, in a form that XGBoost takes. See `Model.encode`."""
    if is_sparse(source):
        return _encode_sparse(checked_csr(source), schema)
    source = records_as_table(source, schema.names) if are_records(source) else source
    values = schema.read(source)
    values = namespace_of(values).maximum(values, LOWEST_VALUE)
    if not is_frame(source):  # Then there are no categories, and so no extra columns.
        return values
    import pandas as pd

    features = (*schema.features, *map(Feature, extra.names))
    columns = {
        feature.name: _column(feature, column)
        for feature, column in zip(features, extra.derived.appended_to(to_host(values)).T, strict=True)
    }
    return pd.DataFrame(columns, index=source.index if isinstance(source, pd.DataFrame) else None)


def _encode_sparse(matrix: Any, schema: Schema) -> Any:
    table = read_sparse(matrix)
    schema.require_array(table.width)
    table = schema.with_nan_for_missing(table)
    parts = (table.xp.maximum(table.data, LOWEST_VALUE), table.indices, table.indptr)
    return type(matrix)(parts, shape=matrix.shape, copy=True)


def _column(feature: Feature, values: np.ndarray) -> Any:
    import pandas as pd

    if feature.kind != FeatureKind.CATEGORY:
        return values
    are_integers = isinstance(feature.categories[0], int)
    categories = (
        np.array(feature.categories, feature.integer_type) if are_integers else list(feature.categories)
    )
    return pd.Categorical.from_codes(np.nan_to_num(values, nan=-1).astype(np.int32), categories)
