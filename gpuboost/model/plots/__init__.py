"""Plots of a model. matplotlib is imported only when one is drawn."""

from gpuboost.model.plots.charts import plot_history, plot_importance
from gpuboost.model.plots.tree import plot_tree

__all__ = ["plot_history", "plot_importance", "plot_tree"]
