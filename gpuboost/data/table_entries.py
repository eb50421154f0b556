"""Finds a row's entry in a table that has one for each category, or for each pair of categories."""

import numpy as np

from gpuboost.runtime.arrays import Array, namespace_of

PAIR_SHIFT = 32  # A pair's key is its first category's entry above its second's.


def category_entries(codes: Array) -> Array:
    """Return the int64 table entry for each float32 category code: 0 if missing, and else the code plus 1."""
    return (namespace_of(codes).fmax(codes, np.float32(-1)) + np.float32(1)).astype(np.int64)


def pair_keys(first: Array, second: Array) -> Array:
    """Return the int64 key for each pair of float32 category codes."""
    return category_entries(first) << PAIR_SHIFT | category_entries(second)


def split_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the entries of the pairs' first categories, and of their second."""
    return keys >> PAIR_SHIFT, keys & ((1 << PAIR_SHIFT) - 1)


def pair_entries(wanted: Array, keys: Array) -> Array:
    """Return the table entry for each wanted key: 0 if it is not among `keys`, else its position plus 1."""
    entries = keys.searchsorted(wanted, side="right")
    return entries * (keys[entries - 1] == wanted)
