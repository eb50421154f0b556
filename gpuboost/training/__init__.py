"""Joins a gang of reserved workers to the engine."""

from gpuboost.training.train import train

__all__ = ["train"]
