"""Trained models: the `Model` class, prediction (`predict/`) and model files (`io/`).

This package runs wherever a model is used: on the client, on a worker, or in a process with neither Dask nor
a GPU.
"""

from typing import TYPE_CHECKING

from gpuboost.lazy import lazy_names

# Imported on first use: a rank that trains needs the trees, but not the readers and writers of files.
_MODULES = {"Model": "model", "load": "model"}

if TYPE_CHECKING:
    from gpuboost.model.model import Model, load
else:
    __getattr__ = lazy_names(__name__, _MODULES)

__all__ = ["Model", "load"]
