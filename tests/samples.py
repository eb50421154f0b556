"""Seeded data for tests."""

import numpy as np
import pandas as pd

CITIES = ["Århus", "Bonn", "Cádiz", "Zürich", "a,b", 'say "hi"', "東京", "zz"]


def mixed_frame(rows=3000, seed=0):
    """Every kind of feature, with missing values; a label for each task; and weights."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "size": rng.normal(size=rows),
            "gappy": np.where(rng.random(rows) < 0.3, np.nan, rng.exponential(size=rows)),
            "mostly_zero": np.where(rng.random(rows) < 0.7, 0, rng.normal(size=rows)),
            "floor": rng.integers(0, 7, rows),
            "city": pd.Series(rng.choice(CITIES, rows)).mask(rng.random(rows) < 0.1),
            "shop": pd.Categorical(rng.integers(0, 300, rows) * 7 - 50),
            "day": pd.Timestamp("2024-03-01") + pd.to_timedelta(rng.integers(0, 10**7, rows), unit="s"),
        }
    )
    signal = (
        frame["size"]
        + frame["gappy"].fillna(-1.0)
        + frame["mostly_zero"] * frame["floor"] / 3
        + 2 * frame["city"].isin(CITIES[::3])
        + (frame["shop"].astype(int) % 3 == 0)
        + (frame["day"].dt.month == 4)
        + rng.normal(scale=0.3, size=rows)
    )
    return frame.assign(
        price=signal,
        sold=signal > 1.5,
        grade=pd.cut(signal, [-np.inf, 0.5, 2.5, np.inf], labels=["low", "mid", "top"]).astype(str),
        weight=rng.exponential(size=rows),
    )


FEATURES = ["size", "gappy", "mostly_zero", "floor", "city", "shop", "day"]
LABELS = ["price", "sold", "grade"]


def with_label(frame, label):
    return frame[[*FEATURES, label]]


def numeric_rows(rows, features, seed=0):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(rows, features)).astype(np.float32)
    label = values[:, 0] * values[:, -1] + np.sin(3 * values[:, features // 2]) + rng.normal(0, 0.1, rows)
    values[rng.random(values.shape) < 0.05] = np.nan
    return values, label.astype(np.float32)
