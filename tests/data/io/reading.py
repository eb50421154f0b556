import pickle

import numpy as np
import pyarrow as pa

import gpuboost as gb
from gpuboost.data.io import open_table
from gpuboost.data.io.files import InputFile


def read(source, **options):
    """Read every split as a worker would: after a trip through pickle."""
    table = open_table(source, **options)
    rows = pa.concat_tables(pickle.loads(pickle.dumps(split))() for split in table.splits)
    assert tuple(rows.column_names) == table.names
    return rows


def opened_files(monkeypatch):
    """Return a list that gets the path of each data file that is opened from now on."""
    paths, real = [], InputFile.open

    def recording(file, *args):
        paths.append(file.path)
        return real(file, *args)

    monkeypatch.setattr(InputFile, "open", recording)
    return paths


def fit(data, rounds=3, **options):
    return gb.train(None, data, label="y", num_boost_round=rounds, params={"max_depth": 3}, **options)


def sample(rows=60, seed=0):
    """Rows in the order of `id` and of `year`."""
    rng = np.random.default_rng(seed)
    x, city = rng.normal(size=rows), rng.choice(["Oslo", "Rome", "007"], rows)
    columns = {"id": np.arange(rows), "x": x, "city": city, "y": x + (city == "Rome") + seed}
    return pa.table(columns | {"year": 2022 + 3 * np.arange(rows) // rows})
