"""Keeps a job on the versions of Delta and Iceberg tables that it began with, however often it resumes."""

import json
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from gpuboost.cluster.client.submitted import current_job
from gpuboost.data import Dataset
from gpuboost.data.io import FileSource
from gpuboost.data.io.listing import Snapshot
from gpuboost.errors import DataError
from gpuboost.runtime.storage import write_atomically
from gpuboost.training.checkpoint.file import CheckpointFile
from gpuboost.training.checkpoint.format import TableVersions, from_bytes

logger = logging.getLogger("gpuboost")


def versions_of(datasets: Sequence[Dataset]) -> TableVersions:
    """Return the version of each dataset that is a table."""
    snapshots = [_snapshot_of(dataset) for dataset in datasets]
    return {_key(at, one): list(one.version) for at, one in enumerate(snapshots) if one}


def at_first_versions(
    datasets: Sequence[Dataset], checkpoint: str | os.PathLike[str] | None
) -> list[Dataset]:
    """Return the datasets with their tables as an earlier run of this job read them, if there was one."""
    if not (versions := versions_of(datasets)):
        return list(datasets)
    # A submitted job's are stored like a checkpoint of their own, so that they also serve `cv` and `tune`.
    with current_job.training() as stored:
        before = stored.read_bytes() if stored and stored.exists() else b"{}"
        with suppress(ValueError):  # It is a real checkpoint, so the job has taken another course.
            versions |= json.loads(before)
        if checkpoint is not None and (saved := CheckpointFile(checkpoint).read()):
            with suppress(DataError):  # Resuming will say what is wrong with it.
                versions |= from_bytes(saved).tables
        resumed = [_at_version(at, dataset, versions) for at, dataset in enumerate(datasets)]
        # Only a change is written, since a new checkpoint tells the scheduler that the job makes progress.
        if stored and (now := json.dumps(versions_of(resumed)).encode()) != before:
            write_atomically(stored, now)
    return resumed


def _at_version(position: int, dataset: Dataset, versions: TableVersions) -> Dataset:
    snapshot = _snapshot_of(dataset)
    if snapshot is None or snapshot.is_named:
        return dataset
    if (version := tuple(versions[_key(position, snapshot)])) == snapshot.version:
        return dataset
    logger.warning(
        "%s has changed since this job began, so the job resumes with its version %s.", snapshot, version[0]
    )
    return replace(dataset, source=replace(dataset.source, origin=replace(snapshot, version=version)))


def _snapshot_of(dataset: Dataset) -> Snapshot | None:
    source = dataset.source
    return source.origin if isinstance(source, FileSource) and isinstance(source.origin, Snapshot) else None


def _key(position: int, snapshot: Snapshot) -> str:
    return f"{position} {snapshot.table_id}"
