"""An objective as XGBoost's model file spells it."""

from typing import Any

from gpuboost.losses.objectives import ALIASES, OBJECTIVES, Objective, Task
from gpuboost.losses.settings import CHECKS, LossSettings

# By an objective's first setting.
_SECTIONS = {
    "scale_pos_weight": "reg_loss_param",
    "huber_slope": "pseudo_huber_param",
    "quantile_alpha": "quantile_loss_param",
    "expectile_alpha": "expectile_loss_param",
    "tweedie_variance_power": "tweedie_regression_param",
    "max_delta_step": "poisson_regression_param",
    "aft_loss_distribution": "aft_loss_param",
    "lambdarank_pair_method": "lambdarank_param",
}
_NOT_SET = str(2**32 - 1)


def to_config(objective: Objective, outputs: int) -> dict[str, Any]:
    """The file's `learner.objective`."""
    config: dict[str, Any] = {"name": objective.name}
    if objective.task == Task.MULTICLASS:
        config["softmax_multiclass_param"] = {"num_class": str(outputs)}
    elif objective.reads:
        values = {name: _spelled(getattr(objective.settings, name)) for name in objective.reads}
        config[_SECTIONS[objective.reads[0]]] = values
    if objective.task == Task.RANKING and objective.settings.lambdarank_unbiased:
        config |= {"ti+": [], "tj-": []}  # The biases of positions, which XGBoost then estimates afresh.
    return config


def from_config(config: Any) -> tuple[str, LossSettings]:
    """The name may be one that `OBJECTIVES` lacks. A bad setting raises `ValueError`."""
    name = ALIASES.get(config["name"], config["name"])
    reads = OBJECTIVES[name].reads if name in OBJECTIVES else ()
    stored = config.get(_SECTIONS[reads[0]], {}) if reads else {}
    values = {key: _read(key, stored[key]) for key in reads if key in stored}
    return name, LossSettings(**{key: CHECKS[key](key, v) for key, v in values.items() if v is not None})


def _spelled(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{','.join(map(repr, value))}]"
    if isinstance(value, str):
        return value
    return _NOT_SET if value is None else repr(float(value)).removesuffix(".0")


def _read(name: str, text: Any) -> Any:
    default = getattr(LossSettings(), name)
    if isinstance(default, str):
        return text
    if isinstance(default, tuple):
        return [float(part) for part in str(text).strip("[(,)]").split(",")]
    if isinstance(default, bool):
        return int(text)
    return None if default is None and text == _NOT_SET else float(text)
