"""CPU kernels for what ranks send each other while they grow a tree. See `kernels/message_structs.py`."""

from typing import Any

import numpy as np

from gpuboost.kernels.message_structs import NOT_SENT, BinFormat, SentBins
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cpu.interruptible import InterruptibleThreads
from gpuboost.runtime.cpu.spin_pool import ThreadSlot, run_in_parts
from gpuboost.runtime.cpu.threads import kernel, no_alloc_kernel


class CpuMessageKernels:
    """The part of `CpuBackend` that only several ranks use."""

    threads: InterruptibleThreads

    def list_sent_bins(self, needed: Array, sent: SentBins) -> None:
        list_sent_bins(needed, sent)

    def pack_histograms(
        self, histograms: Array, sent: SentBins, length: int, bin_format: BinFormat, message: Array
    ) -> None:
        arguments = (histograms, sent.bins, length, bin_format, message)
        self.threads.spin_for(len(histograms), 2 * sent.shards * length, pack_histograms, *arguments)

    def unpack_histograms(
        self, shard: Array, sent: SentBins, length: int, bin_format: BinFormat, histograms: Array
    ) -> None:
        arguments = (shard, sent.bins[sent.own_shard], length, bin_format, histograms)
        self.threads.spin_for(len(histograms), 2 * length, unpack_histograms, *arguments)

    def pick_best_splits(self, gathered: Array, best_split_keys: Array, best_splits: Array) -> None:
        split_keys, offered = np.hsplit(gathered, [len(best_splits)])
        best_split_keys[:] = split_keys.max(axis=0)
        best_splits[:] = offered.reshape(-1, *best_splits.shape)[
            split_keys.argmax(axis=0), np.arange(len(best_splits))
        ]


@kernel
def list_sent_bins(needed: np.ndarray, sent: Any) -> None:
    """Place the features level by level from the deepest, and list their bins."""
    first_bins, bins, end = sent.first_bins, sent.bins.reshape(-1), 0
    bins[:], sent.places[:], sent.is_owned[:] = NOT_SENT, NOT_SENT, 0
    for level in range(len(needed) - 1, -1, -1):
        features = np.flatnonzero((needed[level] > 0) & (sent.places == NOT_SENT))
        total, before = (first_bins[features + 1] - first_bins[features]).sum(), 0
        run = (total + sent.shards - 1) // sent.shards
        for feature in features:
            first, count = first_bins[feature], first_bins[feature + 1] - first_bins[feature]
            place = before // run * sent.capacity + end + before % run
            sent.places[feature], sent.is_owned[feature] = place, before // run == sent.own_shard
            for offset in range(count):
                bins[place + offset] = first + offset
            before += count
        end += run + sent.padding if total else 0
        sent.lengths[level] = end


@no_alloc_kernel
def pack_histograms(
    histograms: np.ndarray,
    bins: np.ndarray,
    length: int,
    form: BinFormat,
    message: np.ndarray,
    thread: ThreadSlot,
    begin: int,
    end: int,
) -> None:
    """Pack a range of slots, for every shard."""
    if run_in_parts(thread, begin, end):
        return
    groups = (length + form.bins_per_word - 1) // form.bins_per_word
    multiplier_mask, low_mask = (1 << form.multiplier_bits) - 1, (1 << form.low_bits) - 1
    for slot in range(begin, end):
        for shard in range(len(bins)):
            histogram, listed, words = histograms[slot], bins[shard], message[shard, slot]
            for index in range(np.uint64(length), np.uint64(len(words))):
                words[index] = 0
            for field in range(form.bins_per_word):
                first = field * groups
                for index in range(first, min(first + groups, length)):
                    hist_bin, gradient, multiplier = listed[np.uint64(index)], 0, 0
                    if hist_bin != NOT_SENT:
                        gradient = histogram[np.uint64(hist_bin), 0]
                        multiplier = histogram[np.uint64(hist_bin), 1] >> form.multiplier_shift
                        multiplier &= multiplier_mask
                    words[np.uint64(index)] = gradient << form.gradient_shift | multiplier & low_mask
                    if form.high_bits:
                        high = multiplier >> form.low_bits << field * form.high_bits
                        words[np.uint64(length + index - first)] |= high


@no_alloc_kernel
def unpack_histograms(
    shard: np.ndarray,
    listed: np.ndarray,
    length: int,
    form: BinFormat,
    histograms: np.ndarray,
    thread: ThreadSlot,
    begin: int,
    end: int,
) -> None:
    """Unpack a range of slots from one shard."""
    if run_in_parts(thread, begin, end):
        return
    groups = (length + form.bins_per_word - 1) // form.bins_per_word
    below_gradient, high_mask = (1 << form.gradient_shift) - 1, (1 << form.high_bits) - 1
    for slot in range(begin, end):
        histogram, words = histograms[slot], shard[slot]
        for field in range(form.bins_per_word):
            first = field * groups
            for index in range(first, min(first + groups, length)):
                hist_bin, word = listed[np.uint64(index)], words[np.uint64(index)]
                if hist_bin == NOT_SENT:
                    continue
                multiplier = word & below_gradient
                if form.high_bits:
                    high = words[np.uint64(length + index - first)] >> field * form.high_bits & high_mask
                    multiplier += high << form.low_bits
                histogram[np.uint64(hist_bin), 0] = word >> form.gradient_shift
                histogram[np.uint64(hist_bin), 1] = multiplier * form.hessian_step
