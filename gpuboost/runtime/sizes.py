"""Numbers of bytes, for messages."""

from collections.abc import Callable


def in_words(size: float, rounded: Callable[[float], int] = round) -> str:
    """Round up what a user is told to provide."""
    for unit, tenth in (("GB", 10**8), ("MB", 10**5), ("kB", 100)):
        if size >= 10 * tenth:
            return f"{rounded(size / tenth) / 10:,.1f} {unit}"
    return f"{size:.0f} bytes"
