"""Writing and reading of the metadata from which a file's stored form becomes the compact model again.

It holds all tables, and the splits that were restated as sets. Arrays are little-endian, in base64.
"""

from base64 import b64decode, b64encode
from dataclasses import replace
from typing import Any

import numpy as np

from gpuboost.data.adapters.columns import FeatureKind
from gpuboost.data.schema import Schema
from gpuboost.data.table_entries import PAIR_SHIFT, split_keys
from gpuboost.model.derived import CategoryTable, DerivedFeatures
from gpuboost.model.ensemble import Ensemble
from gpuboost.model.restating import DerivedSplits, as_thresholds
from gpuboost.model.stored_form import StoredForm, category_counts
from gpuboost.model.trees import require

_SPLIT_ARRAYS = {"nodes": "<i8", "feature": "<i4", "threshold": "<f4", "missing_left": "u1"}


def derived_metadata(form: StoredForm) -> dict[str, Any]:
    """Return the metadata's keys for derived features, if the model has any."""
    if not form.compact.derived.tables:
        return {}
    tables = [
        {
            "sources": [int(source) for source in table.sources],
            "categories": [len(form.inputs.features[source].categories) for source in table.sources],
            "statistics": table.statistics,
            "values": _to_text(table.values, "<f4"),
            "keys": None if table.keys is None else _to_text(table.keys, "<i8"),
            "restated": at in form.restated,
        }
        for at, table in enumerate(form.compact.derived.tables)
    ]
    splits = form.restated_splits
    arrays = {name: _to_text(getattr(splits, name), dtype) for name, dtype in _SPLIT_ARRAYS.items()}
    return {"tables": tables, "restated_splits": arrays}


def extra_column_count(metadata: Any) -> int:
    """Return how many of the file's features come after the inputs."""
    return sum(len(table["statistics"]) for table in metadata.get("tables", ()) if not table["restated"])


def read_compact(stored: Ensemble, schema: Schema, metadata: Any) -> tuple[Ensemble, Schema]:
    """Return the compact ensemble and the schema of its inputs, from the stored form of both."""
    if not (listed := metadata.get("tables")):
        return stored, schema
    inputs, trees = len(schema.features) - extra_column_count(metadata), stored.trees
    require((trees.feature >= 0) & (trees.feature < len(schema.features)), "a split names no feature")
    require(
        all(feature.kind == FeatureKind.NUMBER for feature in schema.features[inputs:])
        and bool((trees.feature[trees.is_categorical] < inputs).all()),
        "a derived feature is not a number",
    )
    schema = replace(schema, features=schema.features[:inputs])
    counts = category_counts(schema)
    derived = DerivedFeatures(inputs, tuple(_table(table, counts) for table in listed))
    is_restated = np.array([table["restated"] for table in listed])[derived.table_of_features]
    numbers = np.append(np.arange(inputs), inputs + np.flatnonzero(~is_restated)).astype(np.int32)
    splits = _splits(metadata["restated_splits"], inputs + np.flatnonzero(is_restated))
    trees = as_thresholds(replace(trees, feature=numbers[trees.feature]), splits, derived, counts)
    return replace(stored, trees=trees, derived=derived), schema


def fitted_to(derived: DerivedFeatures, schema: Schema, metadata: Any) -> DerivedFeatures:
    """Return the tables with entries for the unused categories that have become ordinary ones."""
    sizes: dict[int, int] = {}
    for table in metadata.get("tables", ()):
        for source, size in zip(table["sources"], table["categories"], strict=True):
            fits = sizes.setdefault(source, size) == size <= len(schema.features[source].categories)
            require(fits, "a table does not suit its features")
    counts = category_counts(schema)
    codes = {source: np.arange(size) for source, size in sizes.items() if size < counts[source]}
    return derived.recoded(codes, counts)


def _table(stored: Any, counts: np.ndarray) -> CategoryTable:
    sources, sizes, statistics = stored["sources"], stored["categories"], stored["statistics"]
    require(
        _is_list_of(sources, int)
        and _is_list_of(sizes, int)
        and len(set(sources)) == len(sources) == len(sizes) == (1 if stored["keys"] is None else 2)
        and all(0 <= source < len(counts) for source in sources)
        and all(0 < size <= counts[source] for source, size in zip(sources, sizes, strict=True)),
        "a table does not suit its features",
    )
    require(_is_list_of(statistics, str), "a table's statistics have no names")
    "".join(statistics).encode()  # JSON can spell what UTF-8 cannot.
    keys = None if stored["keys"] is None else _keys(stored["keys"], sizes)
    require(
        stored["restated"] is False or (stored["restated"] is True and keys is None), "a table is misplaced"
    )
    values, entries = _from_text(stored["values"], "<f4"), 1 + (sizes[0] if keys is None else len(keys))
    require(len(values) == len(statistics) * entries, "a table has the wrong length")
    require(np.isfinite(values), "a number is not finite")
    return CategoryTable(tuple(sources), tuple(statistics), values.reshape(-1, entries), keys)


def _keys(text: Any, sizes: list[int]) -> np.ndarray:
    keys = _from_text(text, "<i8")
    require(len(keys) > 0 and bool((keys[1:] > keys[:-1]).all()), "a table's pairs are out of order")
    is_known = (keys >= 0) & (keys >> PAIR_SHIFT <= sizes[0]) & (split_keys(keys)[1] <= sizes[1])
    require(is_known, "a table has a pair of unknown categories")
    return keys


def _splits(stored: Any, features: np.ndarray) -> DerivedSplits:
    nodes, feature, threshold, flags = (
        _from_text(stored[name], dtype) for name, dtype in _SPLIT_ARRAYS.items()
    )
    require(
        len(nodes) == len(feature) == len(threshold) == len(flags)
        and bool((nodes >= 0).all() and (nodes[1:] > nodes[:-1]).all())
        and bool(np.isin(feature, features).all() and (flags <= 1).all()),
        "its restated splits disagree",
    )
    require(np.isfinite(threshold), "a number is not finite")
    return DerivedSplits(nodes, feature, threshold, flags.astype(bool))


def _is_list_of(items: Any, kind: type) -> bool:
    """Whether it is a list with at least one item, and only items of exactly this type."""
    return type(items) is list and set(map(type, items)) == {kind}


def _to_text(array: np.ndarray, dtype: str) -> str:
    return b64encode(array.astype(dtype).tobytes()).decode()


def _from_text(text: Any, dtype: str) -> np.ndarray:
    stored = np.frombuffer(b64decode(text, validate=True), dtype)
    return stored.astype(stored.dtype.newbyteorder("="))
