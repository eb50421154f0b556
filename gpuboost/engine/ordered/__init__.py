"""Objectives and metrics that depend on the order of rows by score or by time, and so are no formulas."""

from collections.abc import Callable
from functools import partial

from gpuboost.engine.ordered import cox, curves, kernels, list_metrics
from gpuboost.engine.ordered.lambdarank import LambdaRank
from gpuboost.engine.steps import Gradients, Meter, Setting

GRADIENTS: dict[str, Callable[[Setting], Gradients]] = {
    "rank:ndcg": partial(LambdaRank, kind=kernels.NDCG),
    "rank:map": partial(LambdaRank, kind=kernels.MAP),
    "rank:pairwise": partial(LambdaRank, kind=kernels.PAIRWISE),
    cox.NAME: cox.Cox,
}
# By a metric's name without its `@` and `-` parts. The factory is given the whole name.
METERS: dict[str, Callable[[Setting, str], Meter]] = {
    "auc": curves.start_auc,
    "aucpr": curves.start_aucpr,
    "ams": curves.start_ams,
    "ndcg": list_metrics.start_ndcg,
    "map": list_metrics.start_map,
    "pre": list_metrics.start_precision,
    "cox-nloglik": cox.start_cox_loss,
}
