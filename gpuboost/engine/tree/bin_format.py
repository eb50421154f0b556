"""Chooses the fewest bits in which a histogram bin can travel, from exact bounds on its sums.

A bin's hessian sum travels as a multiplier of a step, in the bits that its gradient sum leaves free. If every
hessian is 1, the multiplier is the count of rows. A multiplier that does not fit there leaves room for the
carries of the sum over ranks, and puts its high bits in a word that several bins share.
"""

from gpuboost.engine.boosting.quantize import GradientScaling
from gpuboost.engine.tree.row_counts import dropped_bits, largest_sum
from gpuboost.kernels.exact_sum import TYPICAL_BITS
from gpuboost.kernels.message_structs import BinFormat

_UNIT_HESSIAN_BITS = TYPICAL_BITS - 1  # If every hessian is 1, `choose_units` makes it this power of two.
_SHARED_BITS = 63  # Of a shared word, without its sign.
_MIN_HIGH_BITS = 7  # Fewer would save little, and leave a GPU's threads long groups.


def choose_bin_format(
    rows: int, scaling: GradientScaling, ranks: int, *, has_unit_hessians: bool, counts_rows: bool = False
) -> BinFormat:
    """Return the format for trees that learn from `rows` on all ranks. No hessian may be negative.

    `counts_rows` says that a `RowCounter` keeps counts in the low bits of the hessian sums.
    """
    largest = largest_sum(rows, scaling)
    count_bits, dropped = (rows.bit_length(), dropped_bits(rows, scaling)) if counts_rows else (0, 0)
    if has_unit_hessians and counts_rows:  # A row adds its hessian above the count, and 1 to the count.
        step, shift, bits = (1 << _UNIT_HESSIAN_BITS - dropped + count_bits) + 1, 0, count_bits
    elif has_unit_hessians:
        step, shift, bits = 1 << _UNIT_HESSIAN_BITS, _UNIT_HESSIAN_BITS, rows.bit_length()
    else:  # In a coarser fixed point, each row may round up once more.
        step, shift, bits = 1, 0, ((largest >> dropped) + (rows if dropped else 0)).bit_length() + count_bits

    room = 63 - largest.bit_length()  # Below the gradient sum and its sign.
    low_bits = bits if bits <= room else max(room - (ranks - 1).bit_length(), 0)
    high_bits = max(bits - low_bits, _MIN_HIGH_BITS) if bits > low_bits else 0
    return BinFormat(
        hessian_step=step,
        multiplier_shift=shift,
        multiplier_bits=bits,
        gradient_shift=room,
        low_bits=low_bits,
        high_bits=high_bits,
        bins_per_word=_SHARED_BITS // high_bits if high_bits else 1,
    )


# Two whole words, which hold any bin.
WIDEST_FORMAT = BinFormat(1, 0, 63, 0, 0, 63, 1)
