"""The names and files that the manual's examples take for granted."""

import gzip
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import sklearn.metrics

import gpuboost as gb

ROWS = 240


def flights(seed):
    random = np.random.default_rng(seed)
    distance, hour = random.uniform(100, 3000, ROWS), random.integers(0, 24, ROWS)
    minutes = distance / 8 + hour + random.normal(size=ROWS)
    grade = random.integers(0, 4, ROWS)
    columns = {"distance": distance, "hour": hour, "minutes": minutes, "late": hour + grade > 16}
    return pd.DataFrame({**columns, "grade": grade, "relevance": grade, "query": np.arange(ROWS) // 10})


def write_files(rows):
    for folder in ("flights", "bucket/rows", "train"):
        Path(folder).mkdir(parents=True)
    rows.to_parquet("flights/0.parquet")
    rows.to_parquet("bucket/rows/0.parquet")
    libsvm = "".join(f"{row.late:d} 0:{row.distance} 1:{row.hour}\n" for row in rows.itertuples())
    Path("train/0.svm.gz").write_bytes(gzip.compress(libsvm.encode()))
    Path("test.txt").write_text(libsvm)


def one_epoch(comm):
    comm.barrier()


def givens(client):
    """Also writes the files, into the current folder."""
    optuna, xgboost = (pytest.importorskip(name) for name in ("optuna", "xgboost"))
    rows, held_out = flights(0), flights(1)
    df, test_df = dd.from_pandas(rows, 2), dd.from_pandas(held_out, 2)
    write_files(rows)
    model = gb.train(None, rows, label="late", params={"device": "cpu"}, num_boost_round=3)
    model.save("late.json")
    return {
        **{"gb": gb, "gpuboost": gb, "np": np, "optuna": optuna, "sklearn": sklearn, "xgboost": xgboost},
        **{"client": client, "model": model, "trial": optuna.trial.FixedTrial({})},
        **dict.fromkeys(("rows", "frame", "trips"), rows),
        **dict.fromkeys(("new_rows", "new_trips", "test_rows", "test_frame"), held_out),
        **{"df": df, "X": df[["distance", "hour"]], "y": df["late"]},
        **{"test_df": test_df, "X_test": test_df[["distance", "hour"]], "y_test": test_df["late"]},
        **{"one_epoch": one_epoch, "work_remains": iter([True, False]).__next__},
    }
