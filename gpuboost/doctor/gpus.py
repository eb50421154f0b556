"""Which worker has which GPU, and whether that makes sense."""

from collections.abc import Iterator, Mapping
from typing import Any

from gpuboost.doctor.findings import Finding, failed, ok, warning
from gpuboost.doctor.patient import Patient


def gpu_finding(gpu: Mapping[str, Any], fault: str | None) -> Finding:
    if gpu["uuid"] is None:
        cure = "Set its CUDA_VISIBLE_DEVICES to a GPU that `nvidia-smi -L` lists, or start it without GPU=1."
        return failed("GPU", "It is a GPU worker, but has no device.", cure)
    memory = f", {gpu['memory'] / 2**30:.0f} GiB" if gpu.get("memory") else ""
    detail = f"{gpu['model']}{memory}, {gpu['uuid']}"
    if fault:
        cure = "End that process, reset the GPU (`nvidia-smi --gpu-reset`) or reboot, as the fault calls for."
        return failed("GPU", f"{detail}: {fault}.", cure)
    return ok("GPU", detail)


def labels(patient: Patient, everyone: list[Patient]) -> Finding:
    named = ", ".join(patient.entry["labels"])
    detail = f"A {'GPU' if patient.gpu else 'CPU'} worker, " + (
        f"labelled {named}." if named else "without labels."
    )
    misspelt = [label for label in patient.entry["labels"] if label.upper() in ("GPU", "GPUS")]
    if misspelt and not patient.gpu:
        return warning("labels", f"{detail} {misspelt[0]} is not GPU.", 'Write `--resources "GPU=1"`.')
    has_gpu = patient.facts and (patient.facts["driver"] or {}).get("gpus")
    if has_gpu and not any(other.gpu for other in everyone if other.machine == patient.machine):
        cure = 'To use it, start a worker there with dask-cuda-worker, or with `--resources "GPU=1"`.'
        return warning("labels", f"{detail} Its host has a GPU, and no GPU worker.", cure)
    return ok("labels", detail)


def duplicates(patient: Patient, everyone: list[Patient]) -> Iterator[Finding]:
    twins = [
        other for other in everyone if other is not patient and patient.uuid and other.uuid == patient.uuid
    ]
    own_gpu = "Give each worker a GPU of its own, in CUDA_VISIBLE_DEVICES."
    if same_host := [other.address for other in twins if other.entry["host"] == patient.entry["host"]]:
        detail = f"It shares its GPU with {', '.join(same_host)}. They count as one GPU."
        yield warning("duplicate", detail, own_gpu)
    if other_host := [other.address for other in twins if other.entry["host"] != patient.entry["host"]]:
        detail = (
            f"It shares its GPU with {', '.join(other_host)}, under another host name or NCCL_HOSTID. "
            "The GPU counts more than once, and jobs may contend for it."
        )
        yield warning("duplicate", detail, f"Unless this is a test: {own_gpu[0].lower()}{own_gpu[1:]}")
