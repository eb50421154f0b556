"""The static grower's trees on their way to the host."""

import gpuboost as gb
from gpuboost.engine.tree import grower
from gpuboost.kernels.cpu.backend import CpuBackend
from tests.samples import FEATURES, mixed_frame


def test_trimming_the_unused_room_of_deep_trees_changes_nothing(device_name, monkeypatch):
    data = gb.Dataset(mixed_frame(2000), label="grade", features=FEATURES)
    params = {"max_depth": 8, "min_child_weight": 20, "category_statistics": False}
    due = gb.train(None, data, params=params | {"device": "cpu"}, num_boost_round=3)

    kept_nodes, trim = [], grower._TreeLayout.trimmed

    def trimmed(*arguments):
        layout, trees = trim(*arguments)
        kept_nodes.append(layout.nodes)
        return layout, trees

    monkeypatch.setattr(CpuBackend, "is_async", True)  # The CPU then takes a GPU's steps.
    monkeypatch.setattr(grower, "_MIN_TRIMMED_BYTES", 0)
    monkeypatch.setattr(grower._TreeLayout, "trimmed", trimmed)
    found = gb.train(None, data, params=params | {"device": device_name}, num_boost_round=3)
    assert found.fingerprint == due.fingerprint
    assert 0 < max(kept_nodes) < 2**7
