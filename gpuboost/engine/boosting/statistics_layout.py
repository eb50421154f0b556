"""Chooses the categorical features, and the pairs of them, that get category statistics."""

import math
from collections.abc import Sequence
from itertools import combinations

from gpuboost.data.binning.category_codes import MAX_PAIRS, Sources, StatisticsLayout
from gpuboost.data.schema import Schema
from gpuboost.engine.boosting.constraints import feature_position, interaction_table
from gpuboost.engine.boosting.params import BoostingParams
from gpuboost.errors import DataError

MAX_MEANS = 32  # Of a category. With more outputs, those with the largest hessians get one.
# Likely pairs take no more than this many bin columns, and this many bytes of bins.
_MAX_PAIR_COLUMNS, _MAX_PAIR_BYTES = 72, 1 << 31


def statistics_layout(
    schema: Schema, params: BoostingParams, pairs: Sequence[Sequence[int | str]], outputs: int
) -> StatisticsLayout:
    """Choose the features that get statistics, and check the `pairs`."""
    singles = [
        (position,)
        for position, feature in enumerate(schema.features)
        if feature.is_split_by_sets and len(feature.categories) > params.max_plain_categories
    ]
    checked = dict.fromkeys(_pair_sources(pair, schema) for pair in pairs)
    return StatisticsLayout((*singles, *checked), min(outputs, MAX_MEANS) + 1)


def _pair_sources(pair: Sequence[int | str], schema: Schema) -> Sources:
    sources = tuple(sorted({feature_position(key, schema, "category_pairs") for key in pair}))
    if len(sources) != 2 or not all(schema.features[source].is_split_by_sets for source in sources):
        raise DataError(
            f"category_pairs lists {list(pair)!r}. Each must be two different categorical features, "
            "without a monotone constraint."
        )
    return sources


def likely_pairs(schema: Schema, outputs: int, rows: int) -> list[Sources]:
    """Return the pairs that are worth trying: all among the features with most categories, as many as fit."""
    sizes = {at: len(one.categories) + 1 for at, one in enumerate(schema.features) if one.is_split_by_sets}
    max_pairs = min(_MAX_PAIR_COLUMNS, _MAX_PAIR_BYTES // rows) // (min(outputs, MAX_MEANS) + 1)
    chosen: list[int] = []
    for feature in sorted(sizes, key=lambda at: -sizes[at]):
        pairs = list(combinations([*chosen, feature], 2))
        entries = sum(min(math.prod(sizes[at] for at in pair), rows) for pair in pairs)
        if len(pairs) <= max_pairs and entries <= MAX_PAIRS:
            chosen.append(feature)
    return list(combinations(sorted(chosen), 2))


def require_allowed_pairs(sources: Sequence[Sources], params: BoostingParams, schema: Schema) -> None:
    """Raise if a pair would let features interact that the constraints keep apart."""
    groups = interaction_table(params.interaction_constraints, schema)
    for pair in sources:
        if len(pair) == 2 and len(groups) and not groups[:, pair].all(axis=1).any():
            raise DataError(
                f"category_pairs joins {schema.names[pair[0]]!r} and {schema.names[pair[1]]!r}, which "
                "interaction_constraints keeps apart. Change one of the two."
            )
