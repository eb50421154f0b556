"""Weighs a formula's results by the row."""

from dataclasses import dataclass

from gpuboost.runtime.arrays import Array
from gpuboost.runtime.formulas import Formula
from gpuboost.runtime.tracing import as_tuple


@dataclass(frozen=True)
class Weighted:
    """Takes the weight first. Numbers are inputs, so only another choice needs another kernel."""

    formula: Formula
    choices: tuple[str, ...] = ()

    def __call__(self, weight: Array, *inputs: Array) -> tuple[Array, ...]:
        return tuple(result * weight for result in as_tuple(self.formula(*inputs, *self.choices)))
