"""Trained models: prediction and files. Works without Dask or a GPU."""

from gpuboost.model.model import Model, load

__all__ = ["Model", "load"]
