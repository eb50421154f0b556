"""Cuts rows where one rank's share ends and the next one's begins."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import TypeVar

from gpuboost.data.files import Part
from gpuboost.data.files.libsvm import LibsvmPart
from gpuboost.data.files.pieces import Span

P = TypeVar("P", Part, LibsvmPart)


def spans_for(rows: int, capacities: Sequence[int]) -> list[tuple[int, int]]:
    """Each rank's first row, and the row after its last."""
    total = sum(capacities)
    return list(pairwise(rows * before // total for before in accumulate(capacities, initial=0)))


def cut_parts(parts: Sequence[P], capacities: Sequence[int]) -> tuple[list[P], list[int]]:
    """The same rows in parts that each lie within one share, and each part's rank."""
    edges: list[int] = list(accumulate((part.span.rows for part in parts), initial=0))
    if not edges[-1]:
        return list(parts), [0] * len(parts)
    ends: list[int] = [end for _, end in spans_for(edges[-1], capacities)]
    smaller, ranks = [], []
    for begin, end in pairwise(sorted({*edges, *ends})):
        index = bisect_right(edges, begin) - 1
        smaller.append(_rows_of(parts[index], begin - edges[index], end - edges[index]))
        ranks.append(bisect_right(ends, begin))
    return smaller, ranks


def _rows_of(part: P, begin: int, end: int) -> P:
    """It keeps only the pieces that hold those rows, so the others are not read."""
    pieces, start, stop = part.span.pieces, part.span.start + begin, part.span.start + end
    edges = list(accumulate((piece.rows for piece in pieces), initial=0))
    first, last = bisect_right(edges, start) - 1, bisect_right(edges, stop - 1) - 1
    span = Span(pieces[first : last + 1], start - edges[first], stop - edges[first])
    return replace(part, span=span, first_row=part.first_row + begin)
