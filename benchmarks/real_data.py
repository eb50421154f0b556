"""Reads the real datasets from the folder in GPUBOOST_TEST_DATA. docs/contributing.md describes them."""

import os
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd


class Split(NamedTuple):
    """A dataset's fixed training rows and test rows."""

    X: pd.DataFrame
    y: np.ndarray
    test_X: pd.DataFrame
    test_y: np.ndarray


def folder() -> Path:
    return Path(
        os.environ.get("GPUBOOST_TEST_DATA") or sys.exit("Set GPUBOOST_TEST_DATA to the data's folder.")
    )


def read_split(name: str) -> Split:
    rows = pd.read_parquet(folder() / f"{name}.parquet")
    is_test, label = rows.pop("is_test").to_numpy(), rows.pop("target").to_numpy(np.float64)
    return Split(rows[~is_test], label[~is_test], rows[is_test], label[is_test])
