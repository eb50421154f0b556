"""From a user's frames, arrays and files to binned pages."""

from gpuboost.data.dataset import Dataset

__all__ = ["Dataset"]
