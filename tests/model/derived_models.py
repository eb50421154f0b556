"""Small models with derived features, made of random trees and random tables."""

from dataclasses import replace

import numpy as np
import pandas as pd

import gpuboost as gb
from gpuboost.data.adapters.columns import FeatureKind
from gpuboost.data.schema import Feature, Schema
from gpuboost.data.table_entries import pair_keys
from gpuboost.model.derived import CategoryTable, DerivedFeatures
from gpuboost.model.ensemble import Ensemble
from gpuboost.model.model_data import ModelData
from gpuboost.model.trees import LEAF, Trees

CITIES, SHOPS = tuple(f"c{number:02}" for number in range(64)), tuple(range(0, 24, 2))
SCHEMA = Schema(
    (
        Feature("x"),
        Feature("city", FeatureKind.CATEGORY, CITIES),
        Feature("shop", FeatureKind.CATEGORY, SHOPS),
    ),
    has_names=True,
)
CITY, SHOP = 1, 2
PAIR_COLUMNS = ["city & shop: mean", "city & shop: count"]
NODES = 15  # Of each tree.


def random_table(rng, *sources, schema=SCHEMA):
    counts = [len(schema.features[source].categories) for source in sources]
    keys = None
    if len(sources) == 2:
        keys = np.unique(pair_keys(*(rng.integers(-1, count, 600).astype(np.float32) for count in counts)))
    values = rng.normal(size=(2, 1 + (counts[0] if keys is None else len(keys)))).astype(np.float32)
    if keys is None:
        values[1, 0] = 9  # So that a threshold can send only missing values right.
    return CategoryTable(sources, ("mean", "count"), values, keys)


def random_trees(rng, count, derived, schema=SCHEMA):
    """Return complete trees. Their thresholds include tables' own values, and ones beyond all categories."""
    node = np.tile(np.arange(NODES, dtype=np.int32), count)
    is_split = node < NODES // 2
    feature = np.where(is_split, rng.integers(0, derived.starts[-1], len(node)), 0).astype(np.int32)
    statistics = [values for table in derived.tables for values in table.values]
    threshold, sets = np.zeros(len(node), np.float32), [[] for _ in node]
    for at in np.flatnonzero(is_split):
        if feature[at] >= derived.inputs:
            own = rng.choice(statistics[feature[at] - derived.inputs])
            threshold[at] = rng.choice([own, -8, 8, 10], p=[0.7, 0.1, 0.1, 0.1])
        elif categories := schema.features[feature[at]].categories:
            sets[at] = sorted(rng.choice(len(categories), 4, replace=False))
        else:
            threshold[at] = rng.normal()
    cover = rng.uniform(1, 2, (count, NODES)).astype(np.float32)
    for parent in reversed(range(NODES // 2)):
        cover[:, parent] = cover[:, 2 * parent + 1] + cover[:, 2 * parent + 2]
    return Trees(
        starts=np.arange(count + 1) * NODES,
        left=np.where(is_split, 2 * node + 1, LEAF),
        right=np.where(is_split, 2 * node + 2, LEAF),
        feature=feature,
        threshold=threshold,
        missing_left=is_split & (rng.random(len(node)) < 0.5),
        value=rng.normal(size=len(node)).astype(np.float32) / 4,
        gain=(is_split * rng.random(len(node))).astype(np.float32),
        cover=cover.ravel(),
        category_starts=np.cumsum([0, *map(len, sets)]),
        categories=np.array([code for codes in sets for code in codes], np.int32),
    )


def derived_model(tables=((CITY,), (CITY, SHOP), (SHOP,)), schema=SCHEMA, rounds=24, outputs=1):
    """Return a model with a table for each tuple of sources."""
    rng = np.random.default_rng(0)
    made = tuple(random_table(rng, *sources, schema=schema) for sources in tables)
    derived = DerivedFeatures(len(schema.features), made)
    trees = random_trees(rng, rounds * outputs, derived, schema)
    ensemble = Ensemble(trees, "reg:squarederror", np.full(outputs, 0.5, np.float32), derived=derived)
    return gb.Model(ModelData(ensemble, schema, None, {}, None))


def with_feature(schema, position, **changes):
    features = list(schema.features)
    features[position] = replace(features[position], **changes)
    return replace(schema, features=tuple(features))


def random_rows(count=500, cities=CITIES, shops=SHOPS):
    """Return a frame of these categories, with missing values."""
    rng = np.random.default_rng(1)

    def column(categories):
        codes = np.where(rng.random(count) < 0.1, -1, rng.integers(0, len(categories), count))
        return pd.Categorical.from_codes(codes, list(categories))

    return pd.DataFrame({"x": rng.normal(size=count), "city": column(cities), "shop": column(shops)})
