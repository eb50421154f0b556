"""The sort and the ROC area of one large group, beside plain NumPy."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from gpuboost.engine.ranking.groups import ONE, QueryGroups
from gpuboost.kernels.ranking_structs import ROC_TILE, RocSums

EDGES = np.array([-np.inf, -1e38, -1e-45, -0.0, 0, 1e-45, 1e38, np.inf], np.float32)


def random_scores(rows, distinct):
    rng = np.random.default_rng(rows)
    return rng.choice(rng.normal(size=distinct).astype(np.float32), rows)


@pytest.mark.parametrize(("rows", "distinct"), [(1 << 17, 1), (150_001, 40), (600_000, 1_000_000)])
def test_a_large_group_is_sorted_by_falling_score_and_then_by_row(device, rows, distinct):
    scores = random_scores(rows, distinct)
    scores[: 100 * len(EDGES)] = np.tile(EDGES, 100)
    groups = QueryGroups(np.array([0, rows]), device)
    order = device.download(groups.sort(device.upload(scores)))
    np.testing.assert_array_equal(order, np.argsort(-scores, kind="stable"))
    np.testing.assert_array_equal(device.download(groups.ranking.slots)[order], np.arange(rows))


@pytest.mark.parametrize(
    ("rows", "distinct"), [(2, 9), (ROC_TILE, 3), (5000, 1), (5000, 700), (ROC_TILE**2 + 5, 300_000)]
)
def test_the_roc_area_is_scikit_learns(device, rows, distinct):
    scores, rng = random_scores(rows, distinct), np.random.default_rng(0)
    is_positive, weights = scores + rng.normal(size=rows) > 0, rng.integers(1, 2**40, rows)
    is_positive[:2] = True, False
    positive, negative = weights * is_positive, weights * ~is_positive
    scratch = (device.zeros((size,), np.int64) for size in (rows + 1, rows // ROC_TILE + 1))
    sums, area = (
        RocSums(device.upload(positive), device.upload(negative), *scratch),
        device.upload(np.array([7])),
    )
    groups = QueryGroups(np.array([0, rows]), device)
    groups.sort(device.upload(scores))
    device.roc_area(groups.ranking, sums, float(positive.sum()) * float(negative.sum()), ONE, area)
    expected = roc_auc_score(is_positive, scores, sample_weight=weights)
    assert device.download(area)[0] / ONE == pytest.approx(expected, abs=1e-10)
