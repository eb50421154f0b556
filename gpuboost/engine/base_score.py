"""The prediction before the first tree."""

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.pages import Binned
from gpuboost.engine import exact
from gpuboost.engine.device import Device
from gpuboost.engine.params import Params
from gpuboost.engine.problem import Problem
from gpuboost.engine.scores import total_weight


def find_base_score(
    data: Binned, problem: Problem, params: Params, device: Device, comm: Communicator
) -> np.ndarray:
    means = _mean_targets(data, problem, device, comm)
    return (
        problem.objective.link.base_score(means)
        if params.base_score is None
        else np.full_like(means, params.base_score)
    )


def _mean_targets(data: Binned, problem: Problem, device: Device, comm: Communicator) -> np.ndarray:
    limbs = device.zeros((problem.outputs, 1, exact.LIMBS), np.int64)
    for page in data.pages:
        weighted = device.xp.empty(page.rows, np.float32)
        for output in range(problem.outputs):
            device.apply(
                problem.objective.weighted_target,
                (page.label, page.weight_or_one, float(output)),
                (weighted,),
            )
            device.add_exactly(weighted.reshape(1, -1, 1), limbs[output : output + 1])
    sums = [exact.total(one[0]) for one in comm.allreduce(device.download(limbs))]
    return (np.array(sums) / total_weight(data, device, comm)).astype(np.float32)
