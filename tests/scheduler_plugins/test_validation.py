import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scheduler_plugins.validation import MAX_COUNT, Application, InvalidRequest, parse_request


@pytest.mark.parametrize(
    ("raw", "kind", "count"),
    [
        ({}, "default", 1),
        ({"n_gpus": 3}, "gpu", 3),
        ({"n_workers": 2}, "cpu", 2),
        ({"workers": ["a", "b", "a"]}, "any", 2),
        ({"workers": ["a", "b"], "n_gpus": 1}, "gpu", 1),
    ],
)
def test_what_is_asked_for(raw, kind, count):
    request = parse_request("id", raw)
    assert (request.kind, request.count) == (kind, count)


@pytest.mark.parametrize(
    ("raw", "complaint"),
    [
        ({"n_gpus": (2, 8)}, "ranges are not supported"),
        ({"n_gpus": 0.25}, "fractions are not supported"),
        ({"n_gpus": 0}, "whole number"),
        ({"n_gpus": True}, "whole number"),
        ({"n_gpus": 1, "n_workers": 1}, "not both"),
        ({"n_workers": 1, "min_gpu_memory": 5}, "applies to n_gpus"),
        ({"workers": []}, "is empty"),
        ({"timeout": float("nan")}, "finite"),
        ({"name": "x" * 1000}, "printable"),
        ({"team": "vision"}, "keys among"),
    ],
)
def test_a_bad_request_is_refused_with_its_fault(raw, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        parse_request("id", raw)


def test_an_adaptive_cluster_changes_only_the_default():
    assert parse_request("id", {}, adaptive=True).wait_for_workers
    assert not parse_request("id", {"wait_for_workers": False}, adaptive=True).wait_for_workers


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.binary()
anything = scalars | st.lists(scalars, max_size=2)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(anything | st.dictionaries(st.sampled_from(list(Application.__annotations__)), anything, max_size=3))
def test_any_input_gives_a_sound_request_or_a_refusal(raw):
    try:
        request = parse_request("id", raw)
    except InvalidRequest:
        return
    assert 1 <= request.count <= MAX_COUNT
    assert request.timeout is None or request.timeout >= 0
    assert all(isinstance(text, str) for text in (request.user, *request.workers, *request.labels))
