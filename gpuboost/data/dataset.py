"""What a user says about their data."""

from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Dataset:
    """Rows to train or evaluate on.

    `source` is a frame, a 2-D array, or a Parquet or CSV path or glob. `label` and `weight` each name one
    of its columns or give a value a row. `features` names the columns to learn from; by default, all others.
    """

    source: Any
    _: KW_ONLY
    label: Any = None
    weight: Any = None
    features: Sequence[Hashable] | None = None
