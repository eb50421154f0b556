"""The parameters that every learner has, and the validators of those that users can set for all."""

from dataclasses import dataclass, field
from typing import Any

from gpuboost.engine.class_weights import ClassWeight
from gpuboost.objectives import ObjectiveParams
from gpuboost.validation import Validator, byte_count, integer, one_of

_MAX_BINS = 65_536
_MAX_THREADS = 4096


@dataclass(frozen=True, kw_only=True)
class CommonParams:
    """Parameters that say what is learned, how the rows are binned, and what a rank may use."""

    objective: Any = None  # A name, or a custom function. By default the label decides.
    num_class: int | None = None
    num_target: int | None = None
    eval_metric: tuple[Any, ...] = ()  # Names, or custom functions.
    disable_default_eval_metric: bool = False
    base_score: float | tuple[float, ...] | None = None  # A tuple has one for each output.
    loss: ObjectiveParams = field(default_factory=ObjectiveParams)
    seed: int = 0
    max_depth: int | None = None
    missing: float | None = None  # A number that stands for a missing value, as NaN does.
    max_bin: int = 256
    device: str | None = None
    memory_limit: int | None = None  # Bytes.
    nthread: int = 0  # All that the process may use, unless positive.

    @property
    def loaded_class_weight(self) -> ClassWeight:
        """The `class_weight` that loading multiplies the rows' weights by, unless the trainer applies it."""
        return None


def _device(name: str, value: Any) -> str:
    return "cpu" if one_of("cpu", "cuda", "cuda:0", "gpu")(name, value) == "cpu" else "cuda"


COMMON_VALIDATORS: dict[str, Validator] = {
    "seed": integer(-(2**63), 2**64 - 1),
    "max_bin": integer(2, _MAX_BINS),
    "device": _device,
    "memory_limit": byte_count,
    "nthread": integer(-_MAX_THREADS, _MAX_THREADS),
}
COMMON_ALIASES = {"random_state": "seed", "n_jobs": "nthread"}  # scikit-learn's names.
