"""Examining this host alone."""

import os
from collections.abc import Iterator
from functools import partial

from gpuboost.doctor import probe, software
from gpuboost.doctor.asking import one_within
from gpuboost.doctor.findings import Finding, Report, any_failed, described, failed, skipped
from gpuboost.doctor.gpus import gpu_finding
from gpuboost.doctor.trials import TRIAL_SECONDS, try_kernels
from scheduler_plugins.gpu_health import gpu_fault
from scheduler_plugins.nvml import list_gpus, open_nvml


def examine_host(seconds: float) -> Report:
    facts = one_within(seconds, probe.facts)
    if isinstance(facts, Exception):
        return {"This host": [_stuck(facts)]}
    findings = one_within(TRIAL_SECONDS, partial(_examine, facts))
    return {
        f"This host, {facts['machine']}": [_stuck(findings)] if isinstance(findings, Exception) else findings
    }


def _examine(facts: software.Facts) -> list[Finding]:
    findings = software.versions(facts, facts)
    if facts["driver"] is None or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        why = "CUDA_VISIBLE_DEVICES hides every GPU" if facts["driver"] else "There is no NVIDIA driver"
        return [
            *findings,
            skipped("GPU", f"{why}, so training here uses the CPU."),
            *try_kernels(on_gpu=False),
        ]
    stack = software.gpu_stack(facts)
    findings += [*stack, *_gpus(), *try_kernels(on_gpu=not any_failed(stack))]
    rest = (
        "Kernels are tried on the first visible GPU only. To join GPUs, start workers and pass --scheduler."
    )
    return [*findings, skipped("all-reduce", rest)]


def _gpus() -> Iterator[Finding]:
    with open_nvml() as nvml:
        if nvml is not None:
            for uuid, handle in list_gpus(nvml).handles.items():
                yield gpu_finding({"uuid": uuid, "model": nvml.nvmlDeviceGetName(handle)}, gpu_fault(uuid))


def _stuck(error: Exception) -> Finding:
    return failed("answer", described(error), "If nvidia-smi hangs too, reboot the host.")
