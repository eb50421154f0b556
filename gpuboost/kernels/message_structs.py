"""The records of the kernels that pack histograms into messages. `cuda/messages.cu` has the same layouts.

A message is an int64 array that ranks add up. It has a shard for each rank that evaluates features of its
own, or one shard for all. For each built node, a shard has a word for each bin that is sent, and then the
words that those bins share.
"""

from typing import NamedTuple

from gpuboost.runtime.arrays import Array

NOT_SENT = -1


class BinFormat(NamedTuple):
    """The bit fields in which a bin travels. They are so wide that no sum over the ranks overflows one.

    A hessian sum is a multiple of `hessian_step`, and only the multiplier is sent. The bin's own word has the
    gradient sum at the top, and the multiplier's low bits below it. Any high bits go into a shared word.
    """

    hessian_step: int
    multiplier_shift: int  # The multiplier is this field of the hessian sum, which saves a division.
    multiplier_bits: int
    gradient_shift: int
    low_bits: int  # Up to `gradient_shift`, the bits above these take the carries between ranks.
    high_bits: int  # 0 if the bin's own word holds all.
    bins_per_word: int  # That share a word; 1 if none is needed.

    def groups(self, bins: int) -> int:
        """Return the number of groups that share a word. Of `n` groups, bin `i` is in group `i % n`."""
        return -(-bins // self.bins_per_word)

    def words(self, bins: int) -> int:
        """Return the words that so many bins take."""
        return bins + (self.groups(bins) if self.high_bits else 0)


class SentBins(NamedTuple):
    """The histogram bins that a tree sends, listed for each shard.

    The features that the deepest level needs come first, so each level sends a prefix of the lists. Those
    that are last needed at one level are dealt to the shards in equal runs of bins, and none is divided.
    """

    shards: int
    own_shard: int
    capacity: int  # Of a shard's list.
    padding: int  # After each run: room for a feature that starts at the run's last place.
    first_bins: Array  # int32 [features + 1]: where each feature starts in a histogram
    bins: Array  # int32 [shards, capacity]; `NOT_SENT` in the gaps
    places: Array  # int32 [features]: where each starts in the flattened `bins`, or `NOT_SENT`
    lengths: Array  # int32 [levels]: the prefix that each level needs
    is_owned: Array  # uint8 [features]: whether it is in this rank's shard
