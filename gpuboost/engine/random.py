"""Random keys. Each is a hash of the seed and of its purpose, so no rank has a generator's state to keep."""

import hashlib

import numpy as np

from gpuboost.runtime.arrays import Array

POSITION_BITS = 53


def hashed(*parts: int | str) -> int:
    """Return a signed 64-bit hash of `parts`."""
    return int.from_bytes(
        hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little", signed=True
    )


def hashed_positions(positions: Array, key: int) -> Array:
    """Return a random integer of `POSITION_BITS` for each int64 position, by SplitMix64."""
    bits = positions.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key % 2**64)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((bits ^ (bits >> np.uint64(31))) >> np.uint64(64 - POSITION_BITS)).view(np.int64)
