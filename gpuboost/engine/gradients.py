"""Computes a round's gradients."""

from gpuboost.engine import ordered
from gpuboost.engine.steps import Gradients, Setting
from gpuboost.runtime.arrays import Array


def start_gradients(setting: Setting) -> Gradients:
    return ordered.GRADIENTS.get(setting.problem.objective.name, _ByFormula)(setting)


class _ByFormula:
    is_recordable = True

    def __init__(self, setting: Setting) -> None:
        self._setting = setting

    def compute(self, pairs: list[Array], round_key: Array) -> None:
        apply, objective = self._setting.device.apply, self._setting.problem.objective
        for scored, of_page in zip(self._setting.scored.pages, pairs, strict=True):
            context = objective.link.row_context(apply, scored.margins, scored.scratch)
            for output, (margin, pair) in enumerate(zip(scored.margins, of_page, strict=True)):
                inputs = (margin, scored.page.label, scored.page.weight_or_one, float(output), *context)
                apply(objective.gradient_pair, inputs, (pair[:, 0], pair[:, 1]))
