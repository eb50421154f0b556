"""Launches the kernels for what ranks send each other while they grow a tree."""

from pathlib import Path

from gpuboost.kernels.message_structs import NOT_SENT, BinFormat, SentBins
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cuda.launch import Kernel, blocks_for

_HERE = Path(__file__).parent
_PLACE_FEATURES = Kernel("place_features", _HERE / "messages.cu")
_LIST_SENT_BINS = Kernel("list_sent_bins", _HERE / "messages.cu")
_PACK_HISTOGRAMS = Kernel("pack_histograms", _HERE / "messages.cu")
_UNPACK_HISTOGRAMS = Kernel("unpack_histograms", _HERE / "messages.cu")
_PICK_BEST_SPLITS = Kernel("pick_best_splits", _HERE / "messages.cu")

# These follow the kernels' own constants.
_WARP, _THREADS, _PLACING_THREADS = 32, 256, 1024
_GROUPS_PER_BLOCK = 2 * _THREADS


class CudaMessageKernels:
    """The part of `CudaBackend` that only several ranks use."""

    def list_sent_bins(self, needed: Array, sent: SentBins) -> None:
        sent.bins.fill(NOT_SENT)
        _PLACE_FEATURES(1, _PLACING_THREADS, needed, *needed.shape, sent)
        _LIST_SENT_BINS(needed.shape[1], _THREADS, sent)

    def pack_histograms(
        self, histograms: Array, sent: SentBins, length: int, bin_format: BinFormat, message: Array
    ) -> None:
        slots, total_bins, _ = histograms.shape
        grid = sent.shards * slots, blocks_for(bin_format.groups(length), _GROUPS_PER_BLOCK)
        _PACK_HISTOGRAMS(grid, _THREADS, histograms, slots, total_bins, sent, length, bin_format, message)

    def unpack_histograms(
        self, shard: Array, sent: SentBins, length: int, bin_format: BinFormat, histograms: Array
    ) -> None:
        slots, total_bins, _ = histograms.shape
        grid = slots, blocks_for(bin_format.groups(length), _GROUPS_PER_BLOCK)
        _UNPACK_HISTOGRAMS(grid, _THREADS, shard, sent, length, bin_format, histograms, total_bins)

    def pick_best_splits(self, gathered: Array, best_split_keys: Array, best_splits: Array) -> None:
        arguments = (gathered, len(gathered), *best_splits.shape, best_split_keys, best_splits)
        _PICK_BEST_SPLITS(blocks_for(len(best_splits), _WARP), _WARP, *arguments)
