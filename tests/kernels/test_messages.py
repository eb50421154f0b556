"""Packed messages add up to the very sums that whole histograms would, at the limits of their fields."""

import numpy as np
import pytest

from gpuboost.collective import Communicator, SingleRank
from gpuboost.engine.boosting.quantize import GradientScaling
from gpuboost.engine.tree.bin_format import choose_bin_format
from gpuboost.engine.tree.message_plan import HistogramSizes, MessagePlan
from gpuboost.engine.tree.row_counts import MAX_COUNTED_ROWS, dropped_bits, largest_sum
from gpuboost.kernels.devices import open_backend
from gpuboost.kernels.message_structs import NOT_SENT, SentBins

SLOTS, LEVELS, UNTOUCHED = 3, 4, 77
SCALINGS = {
    "plain": GradientScaling(),
    "copies": GradientScaling(copies_per_row=31.5),
    "wide": GradientScaling(has_wide_sums=True),
}


def listed(device, features, shards, own_shard=0):
    """Return random needs of features of random sizes, their lists on the device, and the plan."""
    rng = np.random.default_rng(features)
    bins, needed = rng.choice([2, 11, 256, 700], features), rng.random((LEVELS, features)) < 0.3
    needed[-1, 0], first_bins = True, np.cumulative_sum(bins, dtype=np.int32, include_initial=True)
    needed_bins = tuple(int(bins[needed[level:].any(axis=0)].sum()) for level in range(LEVELS))
    plan = MessagePlan(HistogramSizes(int(bins.sum()), int(bins.max()), needed_bins, 1, 0), None, shards)
    results = [((shards, plan.length(0)), "i4"), (features, "i4"), (LEVELS, "i4"), (features, "u1")]
    arrays = [device.upload(np.full(shape, UNTOUCHED, dtype)) for shape, dtype in results]
    sent = SentBins(shards, own_shard, plan.length(0), plan.padding, device.upload(first_bins), *arrays)
    device.list_sent_bins(device.upload(needed.astype(np.uint8)), sent)
    return needed, sent, plan


def packed(device, histograms, sent, bin_format):
    message = device.upload(np.full((sent.shards, SLOTS, bin_format.words(sent.capacity)), UNTOUCHED))
    device.pack_histograms(device.upload(histograms), sent, sent.capacity, bin_format, message)
    return device.download(message)


def divided(limit, shape, ranks, rng):
    """Return parts for the ranks. Most sums reach the limit, some on one rank alone."""
    totals = np.where(rng.random(shape) < 0.7, limit, rng.integers(0, limit + 1, shape))
    cuts = np.sort(rng.integers(0, totals + 1, (ranks - 1, *shape)), axis=0) * (rng.random(shape) < 0.8)
    return np.diff(cuts, axis=0, prepend=0, append=totals[None])


def extreme_histograms(rows, scaling, has_unit_hessians, counts_rows, bins, ranks):
    rng, largest, shape = np.random.default_rng(0), largest_sum(rows, scaling), (SLOTS, bins)
    dropped = dropped_bits(rows, scaling) if counts_rows else 0
    counts = divided(rows, shape, ranks, rng)
    hessians = counts << 18 - dropped if has_unit_hessians else divided(largest >> dropped, shape, ranks, rng)
    if counts_rows:
        hessians = (hessians << rows.bit_length()) + counts
    return np.stack([divided(largest, shape, ranks, rng) * rng.choice([-1, 1], shape), hessians], axis=-1)


@pytest.mark.parametrize("features", [1, 9, 2500])
@pytest.mark.parametrize("shards", [1, 3, 8])
def test_each_level_finds_its_features_whole_in_a_prefix_of_one_shard(device, features, shards):
    needed, sent, plan = listed(device, features, shards, own_shard=shards // 2)
    first_bins, bins, _, lengths, is_owned = map(device.download, sent[4:])
    feature_of = np.repeat(np.arange(features), np.diff(first_bins))
    for level in range(LEVELS):
        prefix, wanted = bins[:, : lengths[level]], needed[level:].any(axis=0)[feature_of]
        np.testing.assert_array_equal(np.sort(prefix[prefix != NOT_SENT]), np.flatnonzero(wanted))
        assert lengths[level] <= plan.length(level)
    assert (bins[:, lengths[0] :] == NOT_SENT).all()
    own = bins[sent.own_shard]
    np.testing.assert_array_equal(np.sort(own[own != NOT_SENT]), np.flatnonzero(is_owned[feature_of]))


@pytest.mark.parametrize("ranks", [2, 3, 8, 33])
@pytest.mark.parametrize("counts_rows", [False, True])
@pytest.mark.parametrize("kind", ["unit", *SCALINGS])
def test_the_sum_of_messages_unpacks_to_the_sum_of_histograms(device, kind, counts_rows, ranks):
    scaling, is_unit, shards = SCALINGS.get(kind, SCALINGS["plain"]), kind == "unit", 1 + ranks % 2
    _, sent, plan = listed(device, 9, shards, own_shard=shards - 1)
    own = device.download(sent.bins)[sent.own_shard]
    is_own = np.isin(np.arange(plan.sizes.total_bins), own)[:, None]
    for rows in (1, 4000, 2**21 - 9, 2**21, 11_000_000, MAX_COUNTED_ROWS if counts_rows else 2**35):
        bin_format = choose_bin_format(
            rows, scaling, ranks, has_unit_hessians=is_unit, counts_rows=counts_rows
        )
        by_rank = extreme_histograms(rows, scaling, is_unit, counts_rows, len(is_own), ranks)
        total = sum(packed(device, histograms, sent, bin_format) for histograms in by_rank)
        found = device.upload(np.full_like(by_rank[0], UNTOUCHED))
        device.unpack_histograms(device.upload(total[sent.own_shard]), sent, sent.capacity, bin_format, found)
        expected = np.where(is_own, by_rank.sum(axis=0), UNTOUCHED)
        np.testing.assert_array_equal(device.download(found), expected)


@pytest.mark.parametrize("rows", [1000, 2_000_000, 11_000_000, 115_000_000, 2_000_000_000])
@pytest.mark.parametrize("ranks", [2, 8, 256])
def test_a_bin_whose_hessian_is_a_count_takes_at_most_three_quarters_of_two_words(rows, ranks):
    assert choose_bin_format(rows, GradientScaling(), ranks, has_unit_hessians=True).words(1000) <= 1500


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [4000, 11_000_000])
@pytest.mark.parametrize("shards", [1, 3])
def test_the_gpu_makes_the_lists_and_the_words_of_the_cpu(rows, shards):
    def made_on(name):
        with open_backend(name, Communicator(SingleRank()), threads=1) as device:
            _, sent, plan = listed(device, 2500, shards)
            bin_format = choose_bin_format(rows, GradientScaling(), 2, has_unit_hessians=False)
            histograms = extreme_histograms(rows, GradientScaling(), False, False, plan.sizes.total_bins, 2)
            return [*map(device.download, sent[4:]), packed(device, histograms[0], sent, bin_format)]

    for on_gpu, on_cpu in zip(made_on("cuda"), made_on("cpu"), strict=True):
        np.testing.assert_array_equal(on_gpu, on_cpu)
