"""Measuring the link between ranks."""

import math
from functools import partial
from types import SimpleNamespace

import pytest

from gpuboost.collective import Communicator, SingleRank, link
from gpuboost.collective.link import Link, measure_link
from tests.collective.test_host import gang, on_each


def test_all_ranks_measure_the_same_link():
    with gang(3) as transports:
        (found,) = set(on_each(transports, lambda transport: measure_link(Communicator(transport))))
    assert 0 < found.latency < math.inf
    assert 0 < found.bytes_per_second < math.inf


@pytest.mark.parametrize("ranks", [2, 8])
def test_a_link_of_known_speed_is_found_on_any_number_of_ranks(monkeypatch, ranks):
    known, spent = Link(latency=2e-4, bytes_per_second=1.25e9), []
    monkeypatch.setattr(link, "time", SimpleNamespace(perf_counter=partial(sum, spent)))
    comm = SimpleNamespace(
        size=ranks,
        reduce_in_place=lambda array: spent.append(known.all_reduce(array.nbytes, ranks, on_host=True)),
        allreduce=lambda array, op: array,
    )
    assert vars(measure_link(comm)) == pytest.approx(vars(known), rel=0.01)


def test_one_rank_has_no_link():
    with pytest.raises(ValueError, match="at least two ranks"):
        measure_link(Communicator(SingleRank()))
