"""The parameters of objectives and metrics, under XGBoost's names and with its defaults."""

from dataclasses import dataclass

from gpuboost.checks import Check, flag, number, one_of, whole_number


@dataclass(frozen=True)
class LossSettings:
    scale_pos_weight: float = 1.0
    max_delta_step: float | None = None  # 0.7 for Poisson, and else no limit.
    huber_slope: float = 1.0
    quantile_alpha: tuple[float, ...] = ()
    expectile_alpha: tuple[float, ...] = ()
    tweedie_variance_power: float = 1.5
    aft_loss_distribution: str = "normal"
    aft_loss_distribution_scale: float = 1.0
    lambdarank_pair_method: str = "topk"
    lambdarank_num_pair_per_sample: int | None = None  # 32 for topk, and 1 for mean.
    lambdarank_unbiased: bool = False
    lambdarank_bias_norm: float = 1.0
    lambdarank_normalization: bool = True
    lambdarank_score_normalization: bool = True
    ndcg_exp_gain: bool = True


CHECKS: dict[str, Check] = {
    "scale_pos_weight": number(0),
    "max_delta_step": number(0),
    "lambdarank_pair_method": one_of("topk", "mean"),
    "lambdarank_num_pair_per_sample": whole_number(1, 2**31 - 1),
    "lambdarank_unbiased": flag,
    "lambdarank_bias_norm": number(0),
    "lambdarank_normalization": flag,
    "lambdarank_score_normalization": flag,
    "ndcg_exp_gain": flag,
}
