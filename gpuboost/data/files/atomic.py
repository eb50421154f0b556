"""Writing a file so that it appears whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fsspec.implementations.local import LocalFileSystem

from gpuboost.data.files.listing import resolve
from gpuboost.errors import DataError


def check_destination(path: str | os.PathLike[str]) -> None:
    """Refuse now a local path that could not be written once the work is done."""
    fs, target = resolve(path)
    if not isinstance(fs, LocalFileSystem):
        return
    folder = Path(target).resolve().parent
    if not folder.is_dir():
        raise DataError(f"Cannot write {path}: the folder {folder} does not exist. Create it first.")
    if Path(target).is_dir():
        raise DataError(f"Cannot write {path}: it is a folder. Give the name of a file.")
    if not os.access(folder, os.W_OK):
        raise DataError(f"Cannot write {path}: the folder {folder} is read-only. Choose another.")


@contextmanager
def draft_of(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a local file to write. Unless the block raises, it then replaces `path`, which may be a URL."""
    fs, target = resolve(path)
    is_local = isinstance(fs, LocalFileSystem)
    if is_local:
        target = os.path.realpath(target)
    # Beside the target, because a rename is atomic only within a file system.
    with tempfile.TemporaryDirectory(prefix=".", dir=os.path.dirname(target) if is_local else None) as folder:
        draft = Path(folder, "draft")
        yield draft
        if not is_local:
            fs.put_file(str(draft), target)
            return
        with draft.open("r+b") as written:  # Or a power cut could leave the new name without its contents.
            os.fsync(written.fileno())
        if os.path.exists(target):
            shutil.copymode(target, draft)
        draft.replace(target)
