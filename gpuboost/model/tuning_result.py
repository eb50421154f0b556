"""What `tune` has found besides the model."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class TuningResult:
    """The values behind `Model.leaderboard` and `Model.oof_predictions`."""

    leaderboard: list[dict[str, Any]]  # Plain values, by row and column.
    oof_predictions: np.ndarray
