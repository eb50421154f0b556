"""Continued training: how the data is read when rounds are added to an existing model."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from gpuboost.data.adapters.columns import MAX_CATEGORIES, FeatureKind, common_integer_type
from gpuboost.data.adapters.frames import find_columns
from gpuboost.data.diagnostics import format_list
from gpuboost.data.ingest.infer_schema import sorted_categories
from gpuboost.data.schema import Feature, Schema
from gpuboost.engine.task import LearningTask
from gpuboost.errors import DataError
from gpuboost.model.model_data import ModelData


def continued_schema(known: Schema, found: Schema) -> Schema:
    """Return the model's schema, with the categories and the columns' values that are new in the data."""
    features = tuple(map(_continued_feature, known.features, _matched(known, found)))
    return replace(known, features=features, missing=found.missing, base_margin=found.base_margin)


def _continued_feature(feature: Feature, seen: Feature) -> Feature:
    if feature.kind == FeatureKind.EMPTY:
        return replace(seen, name=feature.name)
    if feature.kind == FeatureKind.DATE:
        has_zone = seen.has_zone if feature.has_zone is None else feature.has_zone
        return replace(feature, date_order=seen.date_order or feature.date_order, has_zone=has_zone)
    feature = replace(feature, declared_order=seen.declared_order)
    if not (new := _new_categories(feature, seen)):
        return feature
    if feature.is_ordinal or len(feature.categories) + len(new) > MAX_CATEGORIES:
        reason = "its trees keep to their order" if feature.is_ordinal else f"the limit is {MAX_CATEGORIES:,}"
        raise DataError(
            f"Column {feature.name!r} holds {format_list(new)}, which cannot join the categories of "
            f"init_model: {reason}. Replace them by missing values, or train afresh."
        )
    integer_type = common_integer_type(feature.integer_type, seen.integer_type)
    categories = sorted_categories([*feature.categories, *new])
    return replace(feature, categories=categories, integer_type=integer_type).with_declared(
        feature.unused + seen.unused
    )


def continued_task(initial: ModelData, found: LearningTask) -> LearningTask:
    """Return the task with the model's classes, some of which the data may lack."""
    ensemble = initial.ensemble
    if found.objective.name != ensemble.objective_name:
        raise DataError(
            f"init_model was trained with {ensemble.objective_name}, so it cannot go on with this objective."
        )
    task = replace(found, classes=initial.classes)
    if task.outputs != ensemble.outputs:
        raise DataError(
            f"The label asks for {task.outputs} outputs, but init_model has {ensemble.outputs}. "
            "Give the label that it was trained on."
        )
    return task


def _matched(known: Schema, found: Schema) -> list[Feature]:
    """Match features as prediction does: by name where both have names, else by position."""
    own = find_columns(known.names, found.names)
    odd = sorted({*known.names} - own.keys() | {*found.names} - {*own.values()})
    if not odd:
        by_name = dict(zip(found.names, found.features, strict=True))
        return [by_name[own[name]] for name in known.names]
    if known.has_names and found.has_names:
        raise DataError(
            f"Of init_model and the data, only one has {format_list(odd)}. "
            "Add what is absent, or choose columns with `Dataset(features=...)`."
        )
    if len(found.features) != len(known.features):
        raise DataError(
            f"The data has {len(found.features)} columns, but init_model has {len(known.features)}."
        )
    return list(found.features)


def _new_categories(feature: Feature, seen: Feature) -> list[int | str]:
    if feature.kind != FeatureKind.CATEGORY or not seen.categories:
        return []
    codes = feature.encode(pa.chunked_array([seen.categories]))
    return [seen.categories[position] for position in np.flatnonzero(np.isnan(codes)).tolist()]
