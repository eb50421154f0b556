from itertools import combinations

import numpy as np
import pytest

from gpuboost.engine.ranking import GRADIENTS
from gpuboost.errors import DataError
from tests.engine.ranking.harness import (
    Case,
    assert_xgboost_learns_the_same,
    gradients,
    groups_of,
    on_ranks,
    queries,
)

OBJECTIVES = ["rank:ndcg", "rank:map", "rank:pairwise"]
MEAN = {"lambdarank_pair_method": "mean"}
DRAWN = {**MEAN, "lambdarank_num_pair_per_sample": 3}
UNBIASED = {"lambdarank_unbiased": True}
PLAIN = {"lambdarank_normalization": False, "lambdarank_score_normalization": False}


def case_for(objective, settings, groups=40, **shape):
    case = queries(groups, grades=2 if objective == "rank:map" else 5, **shape)
    weight = np.random.default_rng(1).uniform(0.1, 3, groups)
    return case.but(objective=objective, settings=settings, weight=weight)


def quality(objective, labels):
    """Of a whole group, in ranked order."""
    places = np.arange(1, len(labels) + 1)
    if objective == "rank:map":
        return (np.cumsum(labels) / places) @ labels / labels.sum()
    gains, discounts = 2.0**labels - 1, 1 / np.log2(places + 1)
    return gains @ discounts / (np.sort(gains)[::-1] @ discounts)


def naive(case, draws=False):
    """Over all pairs, each worth what really swapping it changes; with `draws`, times its chance."""
    pairs = np.zeros((case.rows, 2))
    for group, weight in zip(groups_of(case), case.weight / case.weight.mean(), strict=True):
        order = group.start + np.argsort(-case.margins[group], kind="stable")
        labels = np.float64(case.labels[order])
        for i, j in combinations(range(len(order)), 2):
            if labels[i] == labels[j]:
                continue
            swapped, worth = labels.copy(), weight
            swapped[[i, j]] = labels[[j, i]]
            if case.objective != "rank:pairwise":
                worth *= abs(quality(case.objective, labels) - quality(case.objective, swapped))
            if draws:
                worth *= 1 / (labels != labels[i]).sum() + 1 / (labels != labels[j]).sum()
            better, worse = order[[i, j] if labels[i] > labels[j] else [j, i]]
            wrong = 1 / (1 + np.exp(float(case.margins[better]) - float(case.margins[worse])))
            pairs[better] += worth * np.array([-wrong, 2 * wrong * (1 - wrong)])
            pairs[worse] += worth * np.array([wrong, 2 * wrong * (1 - wrong)])
    return pairs


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_pair_counts_by_what_swapping_it_changes(objective, device_name):
    case = case_for(objective, PLAIN, groups=10, longest=25)
    np.testing.assert_allclose(gradients(case, device_name), naive(case), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_drawn_pairs_are_uniform_over_other_labels(objective):
    settings = {**MEAN, "lambdarank_num_pair_per_sample": 5000, "lambdarank_score_normalization": False}
    case = case_for(objective, settings, groups=8, longest=15)
    expected = naive(case, draws=True)
    np.testing.assert_allclose(gradients(case), expected, atol=0.02 * abs(expected).max())


@pytest.mark.parametrize(("objective", "norm"), [("rank:ndcg", 1), ("rank:map", 0.5), ("rank:pairwise", 2)])
def test_the_biases_of_places_are_those_that_xgboost_settles_on(objective, norm):
    xgboost = pytest.importorskip("xgboost")
    settings = {**UNBIASED, "lambdarank_bias_norm": norm, "lambdarank_num_pair_per_sample": 8}
    case = case_for(objective, settings)
    case = case.but(margins=np.float32(np.random.default_rng(2).normal(size=case.rows)))
    matrix = case.matrix(np.random.default_rng(0).integers(0, 4, (case.rows, 3)))
    params = {"objective": objective, "max_depth": 3, "nthread": 1, **settings}
    still = xgboost.callback.LearningRateScheduler([0] * 39 + [0.3] * 2)  # Until the last round.
    theirs = xgboost.train(params | {"eta": 0}, matrix, 41, callbacks=[still])
    ours = xgboost.train(params, matrix, 1, obj=lambda *_: tuple(gradients(case).T.copy()))
    ours, theirs = (booster.predict(matrix, output_margin=True) - case.margins for booster in (ours, theirs))
    assert abs(theirs).max() > 1e-3
    np.testing.assert_allclose(ours, theirs, atol=2e-6)


def test_each_round_and_each_group_draws_other_pairs():
    random = np.random.default_rng(0)
    margins, labels = np.tile(random.normal(size=30), 2), np.tile(random.integers(0, 3, 30), 2)
    twins = Case(margins, labels, None, np.array([30, 30]), "rank:pairwise", MEAN)
    pairs = gradients(twins)
    assert not np.array_equal(pairs[:30], pairs[30:])
    assert not np.array_equal(pairs, gradients(twins, round_key=2))


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"lambdarank_num_pair_per_sample": 3, "ndcg_exp_gain": False},
        {"lambdarank_normalization": False},
        {"lambdarank_score_normalization": False},
    ],
    ids=str,
)
def test_xgboost_grows_the_same_trees_from_our_gradients(objective, settings):
    case = case_for(objective, settings)
    untied = np.float32(np.random.default_rng(2).normal(size=case.rows))
    for margins in (untied, np.zeros_like(untied)):
        assert_xgboost_learns_the_same(pytest.importorskip("xgboost"), case.but(margins=margins))


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("settings", [{}, DRAWN, UNBIASED, DRAWN | UNBIASED], ids=str)
class TestTheSameBits:
    def test_on_any_ranks(self, objective, settings):
        case = case_for(objective, settings)
        assert gradients(case, ranks=3).tobytes() == gradients(case).tobytes()

    @pytest.mark.gpu
    def test_on_a_gpu(self, objective, settings):
        for case in (case_for(objective, settings, 3000), case_for(objective, settings, 6, longest=70_001)):
            assert gradients(case, "cuda").tobytes() == gradients(case).tobytes()


def test_the_sums_of_a_huge_group_of_the_heaviest_pairs_do_not_overflow(device_name):
    rows, settings = 1_000_000, {"lambdarank_normalization": False, "lambdarank_num_pair_per_sample": 1}
    labels, margins = np.r_[0, np.ones(rows - 1)], np.r_[1e-30, np.zeros(rows - 1)]
    pairs = gradients(Case(margins, labels, None, np.array([rows]), "rank:pairwise", settings), device_name)
    np.testing.assert_allclose(pairs[0], [50 * (rows - 1)] * 2, rtol=1e-6)
    np.testing.assert_allclose(pairs[1:] / [-50, 50], 1, rtol=1e-6)


@pytest.mark.parametrize(
    ("objective", "settings", "label", "words"),
    [
        (
            "rank:ndcg",
            {},
            32,
            "Row 700 has the label 32, but rank:ndcg takes integers .* ndcg_exp_gain=False",
        ),
        ("rank:ndcg", {}, 0.5, "Row 700 has the label 0.5"),
        ("rank:ndcg", {"ndcg_exp_gain": False}, -1, "takes no negative gains"),
        ("rank:map", {}, 2, "rank:map takes only 0 and 1"),
    ],
)
def test_every_rank_refuses_alike(objective, settings, label, words, monkeypatch):
    monkeypatch.setattr("gpuboost.engine.ranking.groups._CACHED_ROWS", 7)
    case = case_for(objective, settings)
    case.labels[[700, 900]] = label

    def start(context):
        with pytest.raises(DataError, match=words):
            GRADIENTS[objective](context)

    on_ranks(case, "cpu", 3, start)
