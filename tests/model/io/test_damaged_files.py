"""Whatever a model file holds, it is refused, or gives a model that is safe to predict with."""

import json
import tracemalloc
from itertools import accumulate
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gpuboost as gb
from gpuboost.data.adapters.columns import FeatureKind
from gpuboost.model.predict.traverse import CATEGORICAL, MISSING_LEFT, pack
from gpuboost.model.trees import LEAF

VERSION_1 = Path(__file__).with_name("format_1.json").read_bytes()
BINARY = Path(__file__).with_name("format_1.ubj").read_bytes()
MOST_BYTES = 20 * 2**20
seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=400, suppress_health_check=list(HealthCheck)
)

EDGES = [-1, 0, 1, 2, 3, 14, 15, 4097, 2**28, 2**31 - 1, 2**31, -(2**31), 2**63, 10**400]
NUMBERS = st.sampled_from(EDGES) | st.integers(-3, 20) | st.floats()
WORDS = ["", "c", "float", "day", "city", "\udc80", "[]", "[0.5]", "[1e-45]", "[[1]]", "binary:logistic"]
SCALARS = NUMBERS | NUMBERS.map(str) | st.sampled_from([None, True, *WORDS])
VALUES = (
    SCALARS | st.lists(SCALARS, max_size=3) | st.dictionaries(st.sampled_from(WORDS), SCALARS, max_size=2)
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("damaged") / "model.json"


@pytest.fixture(scope="module")
def originals(path):
    """Files of three classes with categories and a date, of vector leaves, of two classes, and of arrays."""
    values = np.arange(40.0).reshape(20, 2)
    frame = pd.DataFrame({"size": values[:, 0], "notes": None, "sold": values[:, 0] > 9})
    files = [VERSION_1, Path(__file__).with_name("format_3_vectors.json").read_bytes()]
    for data in (gb.Dataset(frame, label="sold"), (values, values[:, 0])):
        gb.train(None, data, n_workers=1, params={"max_depth": 2}, num_boost_round=2).save(path)
        files.append(path.read_bytes())
    return files


def opened(data):
    document = json.loads(data)
    attributes = document["learner"]["attributes"]
    attributes["gpuboost"] = json.loads(attributes["gpuboost"])
    return document


def closed(document):
    document = json.loads(json.dumps(document))  # The caller may damage it again.
    try:
        attributes = document["learner"]["attributes"]
        attributes["gpuboost"] = json.dumps(attributes["gpuboost"])
    except (LookupError, TypeError):
        pass  # The damage took our attribute away.
    return json.dumps(document).encode()


def slots(holder):
    """Every (container, key), with only the ends of a list, lest the long lists take all the damage."""
    keys = list(holder) if isinstance(holder, dict) else sorted({0, len(holder) - 1}) if holder else []
    for key in keys:
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from slots(holder[key])


def load_or_refuse(data, path):
    path.write_bytes(data)
    tracemalloc.start()
    try:
        model = gb.load(path)
        pack(model._model_data.ensemble.trees)
    except gb.DataError:
        return None
    finally:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < MOST_BYTES + 40 * len(data)
    assert_kernels_stay_in_bounds(model)
    assert_usable(model, path)
    return model


def assert_kernels_stay_in_bounds(model):
    """Takes every path that `traverse.cu` and its CPU twin can, which check no index themselves."""
    ensemble, features = model._model_data.ensemble, model._model_data.schema.features
    starts, nodes, sets = pack(ensemble.trees)
    assert len(starts) == ensemble.rounds * ensemble.trees_per_round + 1
    for tree in np.split(nodes, starts[1:])[:-1]:
        reachable = [0]
        for node in reachable:
            assert 0 <= node < len(tree)
            assert len(reachable) <= len(tree)
            payload, word, left, right = tree[node].tolist()
            if left != LEAF:
                feature = features[word & (MISSING_LEFT - 1)]
                assert word & CATEGORICAL or feature.kind != FeatureKind.CATEGORY
                if word & CATEGORICAL:
                    assert 0 <= payload < payload + 2 + sets[payload + 1] <= len(sets)
                reachable += [left, right]


def assert_usable(model, path):
    samples = {
        FeatureKind.DATE: pd.to_datetime(["1700-01-01", "2024-04-10", None]),
        FeatureKind.EMPTY: ["a", "b", None],
    }
    columns = {
        feature.name: [feature.categories[0], feature.categories[-1], None]
        if feature.categories
        else samples.get(feature.kind, [-np.inf, 0.5, np.nan])
        for feature in model._model_data.schema.features
    }
    rows = pd.DataFrame(columns)
    for output in ("value", "margin", "leaf", *(() if model.classes is None else ("class",))):
        assert len(model.predict(rows, output)) == 3
    assert len(model.encode(rows)) == 3
    model.save(path)
    assert gb.load(path).fingerprint == model.fingerprint


def test_the_undamaged_files_pass(originals, path):
    assert all(load_or_refuse(closed(opened(data)), path) for data in originals)


@seeded
@given(st.integers(0, len(VERSION_1.rstrip()) - 1))
def test_a_file_cut_anywhere_is_refused(path, length):
    assert load_or_refuse(VERSION_1[:length], path) is None


@pytest.mark.slow
@seeded
@given(st.data())
def test_changed_bytes_are_refused_or_harmless(originals, path, data):
    damaged = bytearray(data.draw(st.sampled_from(originals)))
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.randoms(use_true_random=True)).randrange(len(damaged))
        patch = st.binary(max_size=2) | st.text("0123456789-.,e", max_size=3).map(str.encode)
        damaged[start : start + data.draw(st.integers(0, 2))] = data.draw(patch)
    load_or_refuse(bytes(damaged), path)


@settings(seeded, max_examples=100)
@given(st.randoms(use_true_random=True))
def test_a_binary_file_that_is_cut_is_refused_and_one_that_is_changed_is_at_worst_harmless(path, random):
    start = random.randrange(len(BINARY))
    assert load_or_refuse(BINARY[:start], path) is None
    patch = random.choice([random.randbytes(1), b"\x7f", b"\xff", b"[", b"d"])
    load_or_refuse(BINARY[:start] + patch + BINARY[start + 1 :], path)


@pytest.mark.parametrize("opening", [b"[$d#", b"[#", b"[$Z#", b"S"])
@pytest.mark.parametrize("length", [2**62, 2**28, -1])
def test_a_binary_file_cannot_ask_for_memory_by_stating_a_length(opening, length, path):
    assert load_or_refuse(b"{i\1a" + opening + b"L" + length.to_bytes(8, signed=True) + b"}", path) is None


@pytest.mark.slow
@seeded
@given(st.data())
def test_changed_values_are_refused_or_harmless(originals, path, data):
    document = opened(data.draw(st.sampled_from(originals)))
    for _ in range(data.draw(st.integers(1, 2))):
        places = list(slots(document))
        (holder, key), (other, other_key) = (data.draw(st.sampled_from(places)) for _ in range(2))
        match data.draw(st.sampled_from(["replace", "replace", "remove", "copy"])):
            case "replace":
                holder[key] = data.draw(VALUES)
            case "remove":
                del holder[key]
            case "copy":
                holder[key] = json.loads(json.dumps(other[other_key]))
    load_or_refuse(closed(document), path)


@pytest.mark.slow
@seeded
@given(st.data())
def test_rewired_trees_are_refused_or_harmless(path, data):
    document = opened(VERSION_1)
    tree = data.draw(st.sampled_from(document["learner"]["gradient_booster"]["model"]["trees"]))
    keys = [
        key for key in tree if key.startswith(("left", "right", "split_i", "split_t", "cat")) and tree[key]
    ]
    for _ in range(data.draw(st.integers(1, 3))):
        numbers = tree[data.draw(st.sampled_from(keys))]
        first, second = (data.draw(st.integers(0, len(numbers) - 1)) for _ in range(2))
        if data.draw(st.booleans()):
            numbers[first], numbers[second] = numbers[second], numbers[first]
        else:
            numbers[first] = data.draw(st.integers(-2, 16) | st.sampled_from(EDGES))
    load_or_refuse(closed(document), path)


def test_every_list_of_integers_survives_a_slip_at_either_end(path):
    """Chance alone seldom finds the one value, such as -1, that a check lets through."""
    document = opened(VERSION_1)
    booster = document["learner"]["gradient_booster"]["model"]
    outcomes = set()
    for holder, key in list(slots({"tree": booster["trees"][0], **dict(enumerate(booster["cats"]["enc"]))})):
        if isinstance(holder, list) and type(sound := holder[key]) is int:
            for slip in (-2, -1, sound - 1, sound + 1, len(holder), holder[1]):
                holder[key] = slip
                outcomes.add(load_or_refuse(closed(document), path) is None)
            holder[key] = sound
    assert outcomes == {True, False}


def chain_of_splits(splits, sets, categories):
    """A document whose first tree is a chain of splits on `shop`, each with the categories `sets`."""
    document = opened(VERSION_1)
    booster = document["learner"]["gradient_booster"]["model"]
    booster["cats"]["enc"][2]["values"] = list(range(categories))
    tree, nodes = booster["trees"][0], 2 * splits + 1
    tree["tree_param"]["num_nodes"] = str(nodes)
    tree |= {key: [0] * nodes for key, value in tree.items() if isinstance(value, list) and len(value) == 15}
    is_split = [node % 2 == 0 and node < nodes - 1 for node in range(nodes)]
    tree |= {
        "left_children": [node + 1 if split else LEAF for node, split in enumerate(is_split)],
        "right_children": [node + 2 if split else LEAF for node, split in enumerate(is_split)],
        "split_indices": [2] * nodes,
        "split_type": list(map(int, is_split)),
        "categories": sets * splits,
        "categories_nodes": list(range(0, nodes - 1, 2)),
        "categories_segments": [0, *accumulate([len(sets)] * (splits - 1))],
        "categories_sizes": [len(sets)] * splits,
    }
    return document, tree


def test_a_tree_of_any_depth_is_traversed_without_a_stack(path):
    document, _ = chain_of_splits(3000, [0, 40], categories=50)
    assert load_or_refuse(closed(document), path)


def test_a_small_file_cannot_ask_for_much_memory(path):
    far_apart, _ = chain_of_splits(6000, [0, 99_999], categories=100_000)
    overlapping, tree = chain_of_splits(3000, [0], categories=50)
    tree |= {"categories_segments": [0] * 3000, "categories_sizes": [3000] * 3000}
    repeated = opened(VERSION_1)
    names = repeated["learner"]["gradient_booster"]["model"]["cats"]["enc"][1]
    names |= {"offsets": [0, 9000] * 9000, "values": [65] * 9000}
    for document in (far_apart, overlapping, repeated):
        assert load_or_refuse(closed(document), path) is None


@pytest.mark.parametrize(
    ("ours", "message"),
    [
        ({"format_version": "1"}, "not a version"),
        ({"classes": ["low", "low", "top"]}, "a class twice"),
        ({"classes": ["low", 1, "top"]}, "not of one type"),
        ({"classes": [0, 1, 2**64]}, "not of one type"),
        ({"date_origins": {"day": 10**30}}, "origin is out of range"),
        ({"date_origins": {"night": 0}}, "a feature that it lacks"),
        ({"date_origins": {"city": 0}}, "two types"),
        ({"history": {"train": {"mlogloss": "low"}}}, "history"),
    ],
)
def test_inconsistent_metadata_is_refused(ours, message, path):
    document = opened(VERSION_1)
    document["learner"]["attributes"]["gpuboost"] |= ours
    path.write_bytes(closed(document))
    with pytest.raises(gb.DataError, match=message):
        gb.load(path)


def test_a_feature_that_a_tree_uses_is_read_even_if_it_was_once_empty(path):
    document = opened(VERSION_1)
    document["learner"]["attributes"]["gpuboost"]["empty_features"] = ["size"]
    assert load_or_refuse(closed(document), path)._model_data.schema.features[0].kind == FeatureKind.NUMBER


def test_deep_nesting_is_refused(path):
    assert load_or_refuse(b'{"a":' + b"[" * 100_000, path) is None
    assert load_or_refuse(b"{i\1a" + b"[" * 100_000, path) is None


def test_a_pickle_is_not_run(path):
    marker = path.with_name("ran")
    assert load_or_refuse(f"cos\nmkdir\n(V{marker}\ntR.".encode(), path) is None
    assert not marker.exists()


def test_a_large_file_of_another_kind_is_refused_unread(path):
    with path.open("wb") as file:
        file.truncate(2**28)
    tracemalloc.start()
    with pytest.raises(gb.DataError, match="not JSON"):
        gb.load(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    path.unlink()
    assert peak < MOST_BYTES
