import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuboost.cluster.placement import Piece, place


def on(rank, weight=10):
    return Piece(weight, {rank: weight})


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ([Piece()] * 5, [[0, 2, 4], [1, 3]]),
        ([Piece()], [[0], []]),
        ([on(1), on(1), on(0)], [[2], [0, 1]]),
        ([on(1)], [[], [0]]),
        ([on(0)] * 4, [[2, 3], [0, 1]]),
        ([on(0), on(0), Piece(10), Piece(10)], [[0, 1], [2, 3]]),
    ],
)
def test_rows_stay_unless_the_ranks_are_badly_uneven(pieces, expected):
    assert place(pieces, 2) == expected


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.builds(on, st.integers(0, 5), st.integers(1, 100)), max_size=30), st.integers(1, 4))
def test_each_partition_has_one_rank(pieces, n_ranks):
    shares = place(pieces, n_ranks)
    assert sorted(index for share in shares for index in share) == list(range(len(pieces)))
    assert all(share == sorted(share) for share in shares)
