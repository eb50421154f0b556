"""The keywords that the boosting estimators pass on to `train`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(kw_only=True, eq=False, repr=False)
class BoostingKeywords:
    """The constructor's parameters that become the `params` of `train`. None leaves the default."""

    objective: str | Callable[..., Any] | None = None
    eval_metric: Any = None
    disable_default_eval_metric: bool | None = None
    base_score: float | Sequence[float] | None = None
    boost_from_average: bool | None = None
    learning_rate: float | Sequence[float] | Callable[[int], float] | None = None
    random_state: int | np.random.RandomState | np.random.Generator | None = None
    max_depth: int | None = None
    max_leaves: int | None = None
    max_bin: int | None = None
    grow_policy: str | None = None
    gamma: float | None = None
    min_child_weight: float | None = None
    min_child_samples: int | None = None
    max_delta_step: float | None = None
    reg_alpha: float | None = None
    reg_lambda: float | None = None
    subsample: float | None = None
    sampling_method: str | None = None
    colsample_bytree: float | None = None
    colsample_bylevel: float | None = None
    colsample_bynode: float | None = None
    feature_weights: Any = None
    num_parallel_tree: int | None = None
    multi_strategy: str | None = None
    sketch_size: int | None = None
    monotone_constraints: Any = None
    interaction_constraints: Any = None
    max_cat_to_onehot: int | None = None
    max_cat_threshold: int | None = None
    category_statistics: bool | None = None
    category_smoothing: float | None = None
    category_pairs: Any = None
    device: str | None = None
    n_jobs: int | None = None
    memory_limit: int | str | None = None
    # For refreshing the leaves of an initial model.
    process_type: str | None = None
    updater: str | None = None
    refresh_leaf: bool | None = None
    # DART's.
    booster: str | None = None
    rate_drop: float | None = None
    skip_drop: float | None = None
    one_drop: bool | None = None
    sample_type: str | None = None
    normalize_type: str | None = None
    # Those of single objectives and metrics.
    num_class: int | None = None
    class_weight: Mapping[Any, float] | str | None = None  # LightGBM's regressor and ranker have it too.
    scale_pos_weight: float | None = None
    huber_slope: float | None = None
    quantile_alpha: float | Sequence[float] | None = None
    expectile_alpha: float | Sequence[float] | None = None
    tweedie_variance_power: float | None = None
    aft_loss_distribution: str | None = None
    aft_loss_distribution_scale: float | None = None
    lambdarank_pair_method: str | None = None
    lambdarank_num_pair_per_sample: int | None = None
    lambdarank_unbiased: bool | None = None
    lambdarank_bias_norm: float | None = None
    lambdarank_normalization: bool | None = None
    lambdarank_score_normalization: bool | None = None
    ndcg_exp_gain: bool | None = None
    # Other names for some of the above.
    eta: float | Sequence[float] | Callable[[int], float] | None = None
    alpha: float | None = None
    seed: int | None = None
    nthread: int | None = None
    # XGBoost's own. `train` accepts the values that describe what it does.
    tree_method: str | None = None
    verbosity: int | None = None
    validate_parameters: bool | None = None
    # LightGBM's: those of its estimators, and the main name of each other one that `train` translates.
    boosting_type: str | None = None
    num_leaves: int | None = None
    min_split_gain: float | None = None
    subsample_freq: int | None = None
    boosting: str | None = None
    metric: Any = None
    min_data_in_leaf: int | None = None
    min_sum_hessian_in_leaf: float | None = None
    min_gain_to_split: float | None = None
    lambda_l1: float | None = None
    lambda_l2: float | None = None
    feature_fraction: float | None = None
    feature_fraction_bynode: float | None = None
    bagging_fraction: float | None = None
    bagging_freq: int | None = None
    num_threads: int | None = None
    device_type: str | None = None
    verbose: int | None = None
    force_col_wise: bool | None = None
    force_row_wise: bool | None = None
    deterministic: bool | None = None
