import numpy as np
import pytest
from scipy.special import expit, log_softmax

from gpuboost.losses import OBJECTIVES
from gpuboost.losses.elementary import exp, log
from gpuboost.losses.objectives import Task

RNG = np.random.default_rng(0)
EXP_INPUTS = np.concatenate([RNG.uniform(-87, 88, 50_000), RNG.normal(size=50_000), [0]]).astype(np.float32)
LOG_INPUTS = np.concatenate([np.exp(EXP_INPUTS), 1 + RNG.normal(size=1000) * 1e-4]).astype(np.float32)


def applied(device, formula, values):
    results = device.xp.empty(len(values), np.float32)
    device.apply(formula, (device.upload(values),), (results,))
    return device.download(results)


@pytest.mark.parametrize(("ours", "theirs", "inputs"), [(exp, np.exp, EXP_INPUTS), (log, np.log, LOG_INPUTS)])
def test_exp_and_log_are_accurate_and_the_same_on_every_device(device, ours, theirs, inputs):
    results = applied(device, ours, inputs)
    np.testing.assert_allclose(results, theirs(inputs.astype(np.float64)), rtol=3e-7)
    np.testing.assert_array_equal(results, ours(inputs))


def test_exp_saturates_instead_of_overflowing(device):
    low, high = applied(device, exp, np.float32([-1e30, np.inf]))
    assert 0 < low < 1e-37
    assert 1e38 < high < np.inf


def loss_of(task, margins, label):
    if task == Task.REGRESSION:
        return (margins[0] - label) ** 2 / 2
    if task == Task.MULTICLASS:
        return -log_softmax(margins, axis=0)[label.astype(int), np.arange(len(label))]
    return -label * np.log(expit(margins[0])) - (1 - label) * np.log(expit(-margins[0]))


@pytest.mark.parametrize("objective", OBJECTIVES.values(), ids=OBJECTIVES)
def test_derivatives_match_finite_differences(device, objective):
    rng = np.random.default_rng(1)
    outputs = 4 if objective.task == Task.MULTICLASS else 1
    margins, weight = rng.normal(0, 2, (outputs, 500)).astype(np.float32), rng.random(500, np.float32)
    label = np.float32(rng.integers(0, outputs, 500) if outputs > 1 else rng.random(500))
    on_device, scratch = device.upload(margins), device.xp.empty((2, 500), np.float32)
    context = objective.link.row_context(device.apply, on_device, scratch)

    for output in range(outputs):
        pairs = device.xp.empty((500, 2), np.float32)
        inputs = (on_device[output], device.upload(label), device.upload(weight), float(output), *context)
        device.apply(objective.gradient_pair, inputs, (pairs[:, 0], pairs[:, 1]))
        step = 1e-3 * (np.arange(outputs) == output)[:, None]
        below, at, above = (weight * loss_of(objective.task, margins + k * step, label) for k in (-1, 0, 1))
        gradient, hessian = device.download(pairs).T
        np.testing.assert_allclose(gradient, (above - below) / 2e-3, atol=1e-5)
        # Softmax doubles its hessian, as XGBoost does.
        np.testing.assert_allclose(hessian, (above - 2 * at + below) / 1e-6 * min(outputs, 2), atol=1e-5)
