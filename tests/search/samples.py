"""Features with so few values that any large part of the rows gives the same cuts."""

import numpy as np

_RNG = np.random.default_rng(0)
ROWS = 900
X = _RNG.integers(0, 8, (ROWS, 5)).astype(np.float32)
AMOUNT = np.float32(X[:, 0] * 0.5 - np.sin(X[:, 1]) * X[:, 2] / 4 + _RNG.normal(0, 0.5, ROWS))
IS_HIGH = (AMOUNT > 1.5).astype(int)
GRADE = np.digitize(AMOUNT, [1, 2.5])
WEIGHT = np.float32(_RNG.uniform(0.2, 2, ROWS))
QUERY = np.arange(ROWS) // 12


def fingerprint(estimator, X, y):
    """A scorer that shows the trees."""
    return int(estimator.model_.fingerprint[:12], 16)


def scores_of(search):
    return {
        name: list(values)
        for name, values in search.cv_results_.items()
        if name.startswith(("split", "rank")) or name.endswith("test_score")
    }


def logged(caplog, start):
    return [record.getMessage() for record in caplog.records if record.getMessage().startswith(start)]
