"""What the objectives and metrics ask of a data set's rows, once, before the first round."""

from collections.abc import Callable

import numpy as np

from gpuboost.data.pages import Page
from gpuboost.engine import exact
from gpuboost.engine.device import Device
from gpuboost.engine.steps import Setting
from gpuboost.errors import DataError
from gpuboost.runtime.arrays import Array


def positions_of(page: Page, device: Device) -> Array:
    """int64: where each of a page's rows stands among all ranks' rows."""
    xp, runs = device.xp, device.upload(page.runs)
    rows = xp.arange(page.rows)
    return rows + (runs[:, 1] - runs[:, 0])[xp.searchsorted(runs[:, 0].copy(), rows, side="right") - 1]


def has_groups(setting: Setting) -> bool:
    return any(setting.comm.allgather(any(p.group_starts is not None for p in setting.scored.data.pages)))


def has_weights(setting: Setting) -> bool:
    return any(setting.comm.allgather(any(p.weight is not None for p in setting.scored.data.pages)))


def require_labels(setting: Setting, is_valid: Callable[[np.ndarray], np.ndarray], need: str) -> None:
    """Raise on every rank if any has a label that is not valid. `need` begins the message."""
    device, wrong = setting.device, []
    for page in setting.scored.data.pages:
        labels = device.download(page.labels)
        rows, columns = np.nonzero(~is_valid(labels).T)
        if len(rows):
            position = device.download(positions_of(page, device))[rows[0]]
            wrong.append((int(position), float(labels[columns[0], rows[0]])))
    if found := [one for of_rank in setting.comm.allgather(wrong) for one in of_rank]:
        position, label = min(found)
        raise DataError(f"Row {position} has the label {label:g}, but {need}.")


def _total_of(weights: list[Array], setting: Setting) -> float:
    """The exact sum of every rank's float32 arrays."""
    device = setting.device
    limbs = device.zeros((1, 1, exact.LIMBS), np.int64)
    for values in weights:
        device.add_exactly(values.reshape(1, -1, 1), limbs)
    return exact.total(setting.comm.allreduce(device.download(limbs))[0, 0])


def group_shares(setting: Setting) -> list[Array]:
    """For each page, its query groups' shares of all groups' weight, in float64."""
    device, weights = setting.device, []
    for page in setting.scored.data.pages:
        firsts = group_starts(page)[:-1]
        weight = None if page.weight is None else device.download(page.weight[device.upload(firsts)])
        weights.append(np.ones(len(firsts), np.float32) if weight is None else weight)
    total = _total_of([device.upload(weight) for weight in weights], setting)
    if not 0 < total < np.inf:
        raise DataError(f"The groups' weights add up to {total:g}. Their sum must be positive and finite.")
    return [device.upload(weight.astype(np.float64) / total) for weight in weights]


def group_starts(page: Page) -> np.ndarray:
    assert page.group_starts is not None
    return page.group_starts


def widened(values: Array, device: Device) -> Array:
    """float32 as float64, by way of the host: CuPy's cast would flush tiny values to zero."""
    return device.upload(device.download(values).astype(np.float64))
