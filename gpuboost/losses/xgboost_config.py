"""An objective as XGBoost's model file spells it."""

from typing import Any

from gpuboost.losses.objectives import Objective, Task
from gpuboost.losses.settings import LossSettings


def to_config(objective: Objective, outputs: int) -> dict[str, Any]:
    """The file's `learner.objective`."""
    if objective.task == Task.MULTICLASS:
        return {"name": objective.name, "softmax_multiclass_param": {"num_class": str(outputs)}}
    return {"name": objective.name, "reg_loss_param": {"scale_pos_weight": "1"}}


def from_config(config: Any) -> tuple[str, LossSettings]:
    return config["name"], LossSettings()
