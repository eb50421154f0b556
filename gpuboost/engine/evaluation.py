"""Takes an evaluation set's metrics."""

import numpy as np

from gpuboost.engine import exact, ordered
from gpuboost.engine.scores import total_weight
from gpuboost.engine.steps import Meter, Setting
from gpuboost.losses import Metric, metrics
from gpuboost.runtime.arrays import Array


def start_meters(setting: Setting) -> dict[str, Meter]:
    """By the name in the history."""
    meters: dict[str, Meter] = {}
    for metric in setting.problem.metrics:
        start = ordered.METERS.get(metric.name.partition("@")[0].removesuffix("-"))
        meters[metric.name] = start(setting, metric.name) if start else _MeanLoss(setting, metric)
    return meters


class _MeanLoss:
    is_recordable = True

    def __init__(self, setting: Setting, metric: Metric) -> None:
        self._setting, self._metric, device = setting, metric, setting.device
        self._weight = total_weight(setting.scored.data, device, setting.comm)
        rows = max((scored.page.rows for scored in setting.scored.pages), default=0)
        self._predictions = device.xp.empty((setting.problem.outputs, rows), np.float32)
        self._scratch = device.xp.empty((metrics.SCRATCH_ROWS, rows), np.float32)
        self._limbs = device.zeros((1, 1, exact.LIMBS), np.int64)
        self._kept: list[Array] = []

    def measure(self) -> None:
        device, metric = self._setting.device, self._metric
        self._limbs.fill(0)
        for scored in self._setting.scored.pages:
            page = scored.page
            predictions, scratch = self._predictions[:, : page.rows], self._scratch[:, : page.rows]
            self._setting.problem.objective.link.predict(
                device.apply, scored.margins, scored.scratch, predictions
            )
            reading, losses = metric.reading(device.apply, predictions, page.label, scratch), scratch[-1]
            device.apply(metric.weighted_loss, (reading, page.label, page.weight_or_one), (losses,))
            device.add_exactly(losses.reshape(1, -1, 1), self._limbs)

    def keep(self) -> None:
        self._kept.append(self._limbs[0].copy())

    def collect(self) -> list[float]:
        device = self._setting.device
        sums, self._kept = device.download(device.xp.concatenate(self._kept)), []
        self._setting.comm.reduce_in_place(sums)
        return [self._metric.finish(exact.total(limbs) / self._weight) for limbs in sums]
