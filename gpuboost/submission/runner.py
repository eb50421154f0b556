"""The process of a submitted function: `python -m gpuboost.submission.runner FILES`.

It takes over the job's reservation, calls the function, and leaves the result or the error in the folder
FILES, from which its worker sends them to the scheduler.
"""

import gc
import logging
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.machinery import (
    EXTENSION_SUFFIXES,
    SOURCE_SUFFIXES,
    ExtensionFileLoader,
    FileFinder,
    SourceFileLoader,
)
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import dask.config
from distributed import Client
from distributed.security import Security

import gpuboost
from gpuboost.cluster.client.reservation import ReservationOptions, acquire_reservation
from gpuboost.cluster.client.submitted import current_job
from gpuboost.cluster.worker.process import CONTEXT, ProcessContext
from gpuboost.runtime.storage import atomic_write
from gpuboost.submission.pickles import dump, dump_error
from scheduler_plugins.jobs import protocol

_LINGER_SECONDS = 10.0  # For a thread that is still writing a file.


class _Stopped(BaseException):
    """The job was told to stop."""


def main(files: Path) -> int:
    """Run the job, and return the process's exit status."""
    context: ProcessContext = pickle.loads((files / CONTEXT).read_bytes())
    sys.path[:] = [os.getcwd(), *context.import_path]
    current_job.files = files
    _log_to_stderr()
    signal.signal(signal.SIGTERM, _stop)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    try:
        try:
            _run(context, files)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
    except _Stopped:
        return 128 + signal.SIGTERM
    except BaseException as error:
        traceback.print_exception(error)
        with (files / protocol.ERROR).open("wb") as file:
            dump_error(error, file)
        return 1
    return 0


def _run(context: ProcessContext, files: Path) -> None:
    options = ReservationOptions(adopts=context.spec.token, on_wait=None)
    with (
        Client(context.scheduler, security=_as_client(context.security)) as client,
        acquire_reservation(client, dict(context.spec.request), options) as reservation,
    ):
        with _sending_own_modules() if (files / protocol.FOLDER).exists() else nullcontext():
            call = _load_call(files / protocol.CALL)
            function = call["function"]
            if isinstance(function, str):
                function = getattr(gpuboost, function)
            with dask.config.set(call["settings"]):
                value = function(reservation, *call["args"], **call["kwargs"])
        with atomic_write(files / protocol.RESULT) as temporary, temporary.open("wb") as file:
            dump(value, file, "The function's result")


def _as_client(security: Security) -> Security:
    """Return a worker's credentials as a client's. The job's token then tells the scheduler whose it is."""
    tls = security.get_tls_config_for_role("worker")
    for part in ("cert", "key"):
        setattr(security, f"tls_client_{part}", tls[part])
    return security


def _load_call(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            return pickle.load(file)
    except ImportError as error:
        error.add_note("Install it on the cluster, or send its folder along with `working_dir=`.")
        raise


class _ByValueLoader(SourceFileLoader):
    """Loads a module whose functions and classes are then pickled by value."""

    def exec_module(self, module: ModuleType) -> None:
        if sys.modules.get(module.__name__) is module:
            cloudpickle.register_pickle_by_value(module)
        super().exec_module(module)


@contextmanager
def _sending_own_modules() -> Iterator[None]:
    """Pickle the working directory's modules by value in this block, since the workers cannot import them."""
    folder = os.getcwd()

    def finder_for(path: str) -> FileFinder:
        if not (os.path.isdir(path) and Path(path).resolve().is_relative_to(folder)):
            raise ImportError
        return FileFinder(path, (ExtensionFileLoader, EXTENSION_SUFFIXES), (_ByValueLoader, SOURCE_SUFFIXES))

    sys.path_hooks.insert(0, finder_for)
    sys.path_importer_cache.pop(folder, None)
    try:
        yield
    finally:  # The result's classes must be the very ones that its client imports.
        for name in cloudpickle.list_registry_pickle_by_value() & sys.modules.keys():
            if isinstance(getattr(sys.modules[name], "__loader__", None), _ByValueLoader):
                cloudpickle.unregister_pickle_by_value(sys.modules[name])


def _log_to_stderr() -> None:
    handler, logger = logging.StreamHandler(), logging.getLogger("gpuboost")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False


def _stop(number: int, frame: object) -> None:
    # Training ends by itself with the reservation, and must not be interrupted as it saves its checkpoint.
    # The error that it then raises carries the finished rounds, and must not be replaced.
    if not (current_job.trainings or current_job.has_lost_reservation):
        raise _Stopped


def _exit(status: int) -> None:
    """Exit, even if the function has left a thread that Python would wait for."""

    def abandon() -> None:
        print("gpuboost: the function is over, so the threads that it left running are ended.", flush=True)
        os._exit(status)

    timer = threading.Timer(_LINGER_SECONDS, abandon)
    timer.daemon = True
    timer.start()
    sys.exit(status)


if __name__ == "__main__":
    gc.freeze()  # Or the exit would spend a fifth of a second on the imported modules' objects.
    _exit(main(Path(sys.argv.pop())))
