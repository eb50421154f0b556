"""What all plots share."""

from typing import Any

# Users' names are text: `$` and `_` in them must not start a formula.
AS_TEXT = {"parse_math": False, "usetex": False}


def axes_for(ax: Any, width: float, height: float) -> Any:
    """`ax`, or else those of a new figure of that many inches."""
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("Plots need matplotlib. Run `pip install matplotlib`.") from error
    return pyplot.subplots(figsize=(width, height), layout="constrained")[1]


def shortened(text: object, most: int) -> str:
    line = " ".join(str(text).splitlines())
    return line if len(line) <= most else f"{line[: most - 1]}\N{HORIZONTAL ELLIPSIS}"
