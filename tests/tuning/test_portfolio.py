import math
from types import SimpleNamespace

import pytest

from gpuboost.engine.boosting.params import BoostingParams
from gpuboost.tuning.portfolio import Portfolio


@pytest.mark.parametrize(
    ("outputs", "max_trees", "rounds"),
    [(1, math.inf, 4096), (16, math.inf, 1024), (1000, math.inf, 512), (16, 170, 10)],
)
def test_many_outputs_and_max_trees_bound_a_fits_rounds(outputs, max_trees, rounds):
    data = SimpleNamespace(task=SimpleNamespace(outputs=outputs), rows=1000, mean_weight=1.0)
    assert Portfolio.for_data(data, BoostingParams(), set(), max_trees).max_rounds == rounds
