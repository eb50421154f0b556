"""Makes folds: from scratch, or from the row numbers that a splitter gives."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from gpuboost.engine.folds import Fold, Mask
from gpuboost.engine.shift import RowFacts
from gpuboost.errors import DataError


def folds_from(splits: Iterable[Any], rows: int, is_metered: bool = False) -> list[Fold]:
    folds = []
    for number, split in enumerate(splits):
        if not isinstance(split, tuple | list) or len(split) != 2:
            raise DataError(f"Fold {number} must be a pair of arrays: its training rows, and its test rows.")
        names = (f"The {part} rows of fold {number}" for part in ("training", "test"))
        train, test = (_mask(np.asarray(given), rows, name) for given, name in zip(split, names, strict=True))
        folds.append(Fold(train, test, is_metered))
    if not folds:
        raise DataError("There are no folds. If they come from a generator, it may have been used up.")
    return folds


def _mask(given: np.ndarray, rows: int, name: str) -> Mask:
    if given.dtype == bool and given.shape == (rows,):
        given = np.flatnonzero(given)
    if not given.size:
        raise DataError(f"{name} are none. Use fewer folds.")
    if given.ndim != 1 or given.dtype.kind not in "iu" or given.min() < -rows or given.max() >= rows:
        raise DataError(f"{name} must be numbers of rows, from 0 to {rows - 1:,}.")
    is_chosen = np.zeros(rows, bool)
    is_chosen[given] = True
    if (mask := Mask.of(is_chosen)).rows < len(given):
        raise DataError(f"{name} name a row twice, which a mask cannot hold. Use weights in place of copies.")
    return mask


def query_numbers(facts: RowFacts) -> np.ndarray | None:
    if facts.query_starts is None:
        return None
    return np.repeat(np.arange(len(facts.query_starts)), np.diff(facts.query_starts, append=len(facts.label)))


def even_folds(facts: RowFacts, count: int, stratified: bool, shuffle: bool, seed: int) -> list[Fold]:
    """Query groups stay whole. Plain folds are the ones that `xgboost.cv` makes from that seed."""
    queries = query_numbers(facts)
    units = len(facts.label) if queries is None else int(queries[-1]) + 1
    if count > units:
        kind = "rows" if queries is None else "query groups"
        raise DataError(f"nfold is {count:,}, but the data has {units:,} {kind}.")
    if stratified and (queries is not None or not facts.has_classes):
        raise DataError("stratified needs a label of classes, and no query groups. Leave it out.")
    order = np.random.RandomState(seed).permutation(units) if shuffle else np.arange(units)
    homes = np.empty(units, np.int32)
    if stratified:
        homes[order[np.argsort(facts.label[order], kind="stable")]] = np.arange(units) % count
    else:
        homes[order] = np.repeat(np.arange(count), units // count + (np.arange(count) < units % count))
    homes = homes if queries is None else homes[queries]
    return [Fold(Mask.of(homes != fold), Mask.of(homes == fold), True) for fold in range(count)]
