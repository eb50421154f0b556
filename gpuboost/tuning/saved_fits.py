"""The finished fits of a submitted `tune`, each in a checkpoint of its own, which outlive an interruption."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpuboost.data.diagnostics import warn
from gpuboost.engine.job import Job
from gpuboost.errors import DataError
from gpuboost.runtime.storage import storage_errors, write_atomically
from gpuboost.search.coordinator import SearchCoordinator
from gpuboost.search.trial import Trial, TrialResult, TrialSnapshot
from gpuboost.search.worker import DataSummary
from gpuboost.training.checkpoint.format import Checkpoint, from_bytes, to_bytes
from gpuboost.training.checkpoint.settings import function_hashes, settings_of


class SavedFits:
    """Stores trials' results, and finds them again for the same trial on the same data."""

    def __init__(self, prefix: Path | None, coordinator: SearchCoordinator, data: DataSummary) -> None:
        """Files are named `prefix` and a hash. Without a prefix, nothing is stored."""
        self._prefix, self._spec, self._data = prefix, coordinator.spec, data

    def find(self, trial: Trial) -> TrialResult | None:
        """Return the trial's result, unless it has none that is whole and from these rows."""
        if self._prefix is None:
            return None
        with suppress(OSError, DataError):
            saved, data = from_bytes(self._path(trial).read_bytes()), self._data
            header = saved.batch.header
            assert header is not None
            model = header.empty_model
            was = header.checksums, model.schema.features, repr(model.classes), saved.functions
            if was == (data.checksums, data.schema.features, repr(data.task.classes), self._functions(trial)):
                margins = dict.fromkeys(trial.margins, saved.margins.reshape(data.task.outputs, -1))
                # What a stored model lacks, such as the objective's other settings, is as it would be now.
                ensemble = replace(model.ensemble, settings=data.task.objective.settings)
                header = replace(header, empty_model=replace(model, ensemble=ensemble, schema=data.schema))
                snapshot = TrialSnapshot(saved.settings["seconds"], margins)
                return TrialResult(trial.id, replace(saved.batch, header=header), [snapshot])
        return None

    def save(self, trial: Trial, result: TrialResult) -> None:
        """Store a result. A failure costs only that fit, and only after an interruption."""
        if self._prefix is None:
            return
        snapshot, path = result.snapshots[0], self._path(trial)
        settings = self._settings(trial) | {"seconds": snapshot.seconds}
        margins = snapshot.margins.get("test", np.empty(0, np.float32)).ravel()
        saved = Checkpoint(settings, replace(result.rounds, history={}), self._functions(trial), margins)
        try:
            with storage_errors(path, "Cannot write the checkpoint {}", "Free some space there."):
                write_atomically(path, to_bytes(saved))
        except DataError as error:
            warn(f"A fit is not saved. {error}")

    def _path(self, trial: Trial) -> Path:
        checksum = hashlib.sha256(repr((self._settings(trial), trial.stops)).encode())
        for mask in (trial.fold.train, trial.fold.test) if trial.fold else ():
            checksum.update(mask.bits.data)
        return Path(f"{self._prefix}-{checksum.hexdigest()[:32]}")

    def _settings(self, trial: Trial) -> dict[str, Any]:
        return settings_of(Job(trial.learner, self._spec))

    def _functions(self, trial: Trial) -> dict[str, dict[str, str]]:
        return function_hashes(Job(trial.learner, self._spec))
