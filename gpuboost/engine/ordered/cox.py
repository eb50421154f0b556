"""Cox's partial likelihood, with Breslow's rule for ties. A label is a time; a negative one is censored.

The ranks agree once on the distinct times of events, which cut time into periods. After that they exchange
only each period's highest margin and its sum of hazards.
"""

import numpy as np

from gpuboost.engine.ordered.kernels import kernels_for
from gpuboost.engine.ordered.lists import fixed
from gpuboost.engine.ordered.meter import SummingMeter, undefined
from gpuboost.engine.ordered.rows import widened
from gpuboost.engine.steps import Meter, Setting
from gpuboost.errors import DataError
from gpuboost.runtime.arrays import Array

NAME = "survival:cox"
_LARGEST_MARGIN = 300  # Keeps a squared hazard within float64.
_LARGEST_LOSS = 1024.0  # Of one event, given that.


class _RiskSets:
    """Period 0 lies before every event, and period `p` begins with the `p`th time of one."""

    def __init__(self, setting: Setting) -> None:
        self._setting, device, comm = setting, setting.device, setting.comm
        self.kernels = kernels_for(device)
        labels = [device.download(scored.page.label) for scored in setting.scored.pages]
        own = np.concatenate([np.empty(0, np.float32), *(label[label > 0] for label in labels)])
        own_times, own_counts = np.unique(own, return_counts=True)
        times = np.unique(np.concatenate(comm.allgather(own_times)))
        events = np.zeros(len(times) + 1, np.int64)
        events[np.searchsorted(times, own_times, side="right")] = own_counts
        comm.reduce_in_place(events)
        self.events, self.total_events = device.upload(events), int(events.sum())
        # By page. Positive floats sort as their bits do, which CuPy cannot flush.
        bits = device.upload(times.view(np.int32))
        self.periods = [
            device.xp.searchsorted(bits, device.upload(np.abs(label).view(np.int32)), side="right")
            for label in labels
        ]
        self.is_event = [device.upload(label > 0) for label in labels]

    def margins(self) -> list[Array]:
        """By page, in float64. They are rounded, since only one device would flush the tiny ones."""
        rint, pages = self._setting.device.xp.rint, self._setting.scored.pages
        clipped = (s.margins[0].astype(np.float64).clip(-_LARGEST_MARGIN, _LARGEST_MARGIN) for s in pages)
        return [rint(margins * 2.0**60) * 2.0**-60 for margins in clipped]

    def hazards_at_risk(self, margins: list[Array]) -> Array:
        """By period, the sum of exp(margin) over the rows that last until then.

        Each period has a fixed point of its own, since late ones may hold only rows of tiny hazard.
        """
        xp, comm, exp = self._setting.device.xp, self._setting.comm, self.kernels.exp
        ceilings = xp.full(len(self.events), -_LARGEST_MARGIN, np.int32)
        for periods, of_page in zip(self.periods, margins, strict=True):
            xp.maximum.at(ceilings, periods, xp.ceil(of_page).astype(np.int32))
        comm.reduce_in_place(ceilings, "max")
        scale, sums = 2.0**62 / self._setting.scored.data.total_rows, xp.zeros(len(self.events), np.int64)
        for periods, of_page in zip(self.periods, margins, strict=True):
            units = fixed(exp(of_page - ceilings[periods]), scale)
            xp.add.at(sums.view(np.uint64), periods, units.view(np.uint64))
        comm.reduce_in_place(sums)
        hazards = sums / scale * exp(ceilings.astype(np.float64))
        _accumulate(hazards[::-1])
        return hazards


def _accumulate(values: Array) -> None:
    """A cumulative sum along the last axis, in place, by a tree of additions that is the same everywhere."""
    steps = [1 << level for level in range(values.shape[-1].bit_length() - 1)]
    for first, step in [*((step, step) for step in steps), *((2 * step, step) for step in reversed(steps))]:
        targets = values[..., first + step - 1 :: 2 * step]
        targets += values[..., first - 1 :: 2 * step][..., : targets.shape[-1]]


class Cox:
    is_recordable = False

    def __init__(self, setting: Setting) -> None:
        self._xp, self._sets = setting.device.xp, _RiskSets(setting)
        if not self._sets.total_events:
            raise DataError(
                f"No label is positive, so {NAME} has no event to learn from. "
                "Give an event as its time, and a censored row as minus its time."
            )
        self._weights = [
            1.0 if page.weight is None else widened(page.weight, setting.device)
            for page in setting.scored.data.pages
        ]

    def compute(self, pairs: list[Array], round_key: Array) -> None:
        xp, sets = self._xp, self._sets
        margins = sets.margins()
        at_risk = sets.hazards_at_risk(margins)
        baselines = xp.stack([sets.events / at_risk, sets.events / (at_risk * at_risk)])
        _accumulate(baselines)
        for page, (periods, out) in enumerate(zip(sets.periods, pairs, strict=True)):
            hazard, weight = sets.kernels.exp(margins[page]), self._weights[page]
            expected = hazard * baselines[0][periods]
            hessian = xp.maximum(expected - hazard * hazard * baselines[1][periods], 0.0)
            for column, values in enumerate((expected - sets.is_event[page], hessian)):
                values *= weight
                # Only one device would flush what float32 cannot hold in full.
                out[0, :, column] = xp.where(abs(values) < float(np.finfo(np.float32).tiny), 0.0, values)


def start_cox_loss(setting: Setting, name: str) -> Meter:
    """The mean over events. As in XGBoost, weights play no part."""
    if setting.problem.objective.name != NAME:
        raise DataError(f"eval_metric {name} needs the objective {NAME}. Use another eval_metric.")
    sets = _RiskSets(setting)

    def terms() -> list[Array]:
        margins = sets.margins()
        logs = sets.kernels.log(sets.hazards_at_risk(margins))
        return [
            fixed((logs[periods] - of_page) * is_event / (_LARGEST_LOSS * sets.total_events))
            for periods, of_page, is_event in zip(sets.periods, margins, sets.is_event, strict=True)
        ]

    return SummingMeter(setting, terms, _LARGEST_LOSS) if sets.total_events else undefined(setting)
