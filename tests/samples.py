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


def frame_of_ids(rows, seed=0):
    """Shops and items that each have an effect, a colour whose effect depends on the size, and labels."""
    effects, random = np.random.default_rng(7), np.random.default_rng(seed)
    of_shop, of_item, of_pair = (effects.normal(size=shape) for shape in (300, 40, (40, 12)))
    shop, item, colour = (random.integers(count, size=rows) for count in (300, 40, 12))
    x = random.normal(size=rows).astype(np.float32)
    amount = x + of_shop[shop] + of_item[item] + of_pair[item, colour] + random.normal(size=rows)
    return pd.DataFrame(
        {
            "x": x,
            "shop": pd.Series(shop).map("s{}".format).mask(random.random(rows) < 0.05),
            "item": pd.Categorical(item),
            "colour": pd.Series(colour).map("c{}".format),
            "amount": amount.astype(np.float32),
            "is_high": amount > 0,
            "grade": pd.cut(amount, [-np.inf, -1, 1, np.inf], labels=list("abc")),
            "stars": np.clip(amount + 2, 0, 4).astype(np.int32),
            "query": np.arange(rows) // 20,
            "weight": random.choice([0, 0.5, 1, 3], rows).astype(np.float32),
        }
    )


ID_FEATURES = ["x", "shop", "item", "colour"]
