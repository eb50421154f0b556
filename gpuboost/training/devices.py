"""Chooses between the GPU and the CPU engine."""

import warnings
from pathlib import Path

from gpuboost.errors import ReservationError, TrainingError
from gpuboost.runtime.cuda import why_no_gpu


def device_on_workers(asked: str | None, holds_gpus: bool) -> str:
    if asked == "cuda" and not holds_gpus:
        raise TrainingError(
            'device="cuda" needs GPU workers, but the reserved ones are CPU workers. Pass `n_gpus=`.'
        )
    return asked or ("cuda" if holds_gpus else "cpu")


def device_in_process(asked: str | None, n_gpus: object, n_workers: object) -> str:
    if n_gpus not in (None, 1) or n_workers not in (None, 1) or (n_gpus and n_workers):
        raise ReservationError(
            "Without a client there is one process, so one GPU or one CPU worker. Pass a Client."
        )
    if asked or n_gpus or n_workers:
        return device_on_workers(asked, holds_gpus=not n_workers)
    obstacle = why_no_gpu()
    if obstacle and Path("/dev/nvidiactl").exists():
        warnings.warn(
            f'Using the CPU, though this host has a GPU: {obstacle}. device="cpu" says so.', stacklevel=4
        )
    return "cpu" if obstacle else "cuda"
