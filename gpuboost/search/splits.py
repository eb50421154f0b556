"""Makes folds: from scratch, or from the row numbers that a splitter gives."""

from collections.abc import Iterable, Sized
from typing import Any

import numpy as np

from gpuboost.engine.folds import Fold, RowMask
from gpuboost.errors import DataError
from gpuboost.search.worker import DataSummary


def folds_from(splits: Iterable[Any], rows: int) -> list[Fold]:
    """Return the folds for pairs of training and test row numbers."""
    folds = []
    for number, split in enumerate(splits):
        if not isinstance(split, tuple | list) or len(split) != 2:
            raise DataError(f"Fold {number} must be a pair of arrays: its training rows, and its test rows.")
        names = (f"The {part} rows of fold {number}" for part in ("training", "test"))
        train, test = (_mask(np.asarray(given), rows, name) for given, name in zip(split, names, strict=True))
        folds.append(Fold(train, test))
    if not folds:
        raise DataError("There are no folds. If they come from a generator, it may have been used up.")
    return folds


def _mask(given: np.ndarray, rows: int, name: str) -> RowMask:
    if given.dtype == bool and given.shape == (rows,):
        given = np.flatnonzero(given)
    if not given.size:
        raise DataError(f"{name} are none. Use fewer folds.")
    if given.ndim != 1 or given.dtype.kind not in "iu" or given.min() < -rows or given.max() >= rows:
        raise DataError(f"{name} must be numbers of rows, from 0 to {rows - 1:,}.")
    is_chosen = np.zeros(rows, bool)
    is_chosen[given] = True
    if (mask := RowMask.of(is_chosen)).rows < len(given):
        raise DataError(f"{name} name a row twice, which a mask cannot hold. Use weights in place of copies.")
    return mask


def count_folds(folds: Any, default: int) -> int:
    """Return how many folds a count, a splitter or a list stands for, if that shows without the data."""
    count = len(folds) if isinstance(folds, Sized) else getattr(folds, "n_splits", folds)
    return count if isinstance(count, int) and count > 0 else default


def given_folds(folds: Any, data: DataSummary, groups: np.ndarray | None = None) -> list[Fold]:
    """Return the folds of a splitter, or of pairs of row numbers."""
    if isinstance(folds, str) or not (hasattr(folds, "split") or hasattr(folds, "__iter__")):
        raise DataError(
            f"folds must be a splitter, or pairs of row numbers; got {folds!r}. A count is `nfold=` in cv."
        )
    units = _units(data, groups)
    if hasattr(folds, "split"):
        label = data.labels[0].astype(np.int64) if data.has_classes else data.labels[0]
        folds = folds.split(np.empty((data.rows, 0)), label, units)
    made = folds_from(folds, data.rows)
    for number, fold in enumerate(made if groups is not None else ()):
        if np.intersect1d(groups[fold.train.positions()], groups[fold.test.positions()]).size:  # type: ignore[index]
            raise DataError(
                f"Fold {number} has a group among both its training and its test rows. Use a splitter that "
                "keeps groups whole, such as GroupKFold, or leave groups out."
            )
    return made


def even_folds(
    data: DataSummary,
    count: int,
    stratified: bool,
    shuffle: bool,
    seed: int,
    groups: np.ndarray | None = None,
) -> list[Fold]:
    """Return folds with equally many rows, or groups. Plain ones are those of `xgboost.cv`."""
    unit_of = _units(data, groups)
    units = data.rows if unit_of is None else int(unit_of.max()) + 1
    if count > units:
        kind = "rows" if unit_of is None else "query groups" if groups is None else "groups"
        raise DataError(f"There are to be {count:,} folds, but the data has {units:,} {kind}.")
    if stratified and (unit_of is not None or not data.has_classes):
        raise DataError("stratified needs a label of classes, and no groups or query groups. Leave it out.")
    order = np.random.RandomState(seed).permutation(units) if shuffle else np.arange(units)
    fold_of = np.empty(units, np.int32)
    if stratified:
        fold_of[order[np.argsort(data.labels[0, order], kind="stable")]] = np.arange(units) % count
    else:
        for fold, members in enumerate(np.array_split(order, count)):
            fold_of[members] = fold
    fold_of = fold_of if unit_of is None else fold_of[unit_of]
    return [Fold(RowMask.of(fold_of != fold), RowMask.of(fold_of == fold)) for fold in range(count)]


def _units(data: DataSummary, groups: np.ndarray | None) -> np.ndarray | None:
    """Return each row's group, or else its query group, as a number from 0. None if rows stand alone."""
    if groups is not None and len(groups) != data.rows:
        raise DataError(f"The data has {data.rows:,} rows but groups has {len(groups):,}. Give one for each.")
    if data.query_starts is None:
        return groups
    queries = np.repeat(np.arange(len(data.query_starts)), np.diff(data.query_starts, append=data.rows))
    if groups is not None and (groups != groups[data.query_starts][queries]).any():
        raise DataError(
            "The rows of a query group differ in groups, and must stay in one fold. Make them equal."
        )
    return queries if groups is None else groups
