"""Lists the files that a path, a folder or a glob means, in natural order."""

import glob
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import IO, Any
from urllib.parse import unquote

import fsspec
import pyarrow.fs
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.local import LocalFileSystem

from gpuboost.data.io.table_formats import refuse_table_formats
from gpuboost.errors import DataError
from gpuboost.runtime.storage import is_http, redact, resolve, storage_errors, without_query

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")


@dataclass(frozen=True, repr=False)
class InputFile:
    """An input file. Messages show `str(file)`, since `path` may hold a password or a signature."""

    fs: fsspec.AbstractFileSystem
    path: str
    partition_values: tuple[tuple[str, str], ...] = ()  # From Hive folders, such as year=2024/.
    encoding: str | None = None  # Of text, if the user named one.

    def __repr__(self) -> str:
        return self.path if self.is_local else redact(self.path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def name(self) -> str:
        return posixpath.basename(without_query(self.path))

    def errors(
        self, hint: str = "Check that it is whole, and what its name says."
    ) -> AbstractContextManager[None]:
        """Turn any error into a DataError that names the file, and none of its storage's secrets."""
        return storage_errors(self.path, "{} cannot be read", hint, self.fs.storage_options)

    def contents_key(self) -> tuple[str, str]:
        """Return values that change whenever the file does."""
        with self.errors("Check that it still exists."):
            # Not `ukey`, which takes every file on a web server for unchanging.
            return self.path, str(self.fs.info(self.path))

    @contextmanager
    def open(self, compression: str | None = None) -> Iterator[IO[bytes]]:
        """Open the file; whatever stops it from being read becomes a DataError that names it."""
        with self.errors():
            self.fs.invalidate_cache(self.path)  # A worker may have listed an earlier file of this name.
            try:
                with fsspec.core.OpenFile(self.fs, self.path, compression=compression) as stream:
                    yield stream
            except FileNotFoundError as error:
                if error.__cause__ and is_http(self.path):  # Perhaps the signature has expired.
                    raise
                raise DataError(
                    f"{self} is not found here. Put it where every worker can read it, under the same path."
                ) from None

    def changed_error(self) -> DataError:
        """Return the error for a file that no longer holds what its scan found."""
        return DataError(f"{self} changed while it was read. Try again once it is written.")

    def is_parquet(self) -> bool:
        if self.name.lower().endswith(PARQUET_SUFFIXES):
            return True
        with self.open() as stream:
            return stream.read(5) == b"PAR1\x15"  # The magic, then the first byte of a page header.


class _ArrowFileSystem(ArrowFSWrapper):
    """One of Arrow's file systems. fsspec's cache would keep every copy that a worker unpickles."""

    cachable = False


def from_arrow(
    fs: pyarrow.fs.FileSystem, secrets: Mapping[str, Any] | None = None
) -> fsspec.AbstractFileSystem:
    """Return Arrow's file system as fsspec's. Its errors will not show the values of `secrets`."""
    if isinstance(fs, pyarrow.fs.LocalFileSystem):
        return LocalFileSystem()
    if isinstance(handler := getattr(fs, "handler", None), pyarrow.fs.FSSpecHandler):
        return handler.fs
    return _ArrowFileSystem(fs, secrets=secrets)


def list_files(source: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> list[InputFile]:
    """Return the data files in natural order, as they are now."""
    fs, path = resolve(source, options)
    with storage_errors(
        source, "{} cannot be read", "Check the path and the credentials.", fs.storage_options
    ):
        try:
            return _list_files(fs, path, redact(source) if "://" in os.fspath(source) else path)
        finally:
            fs.invalidate_cache()


def _list_files(fs: fsspec.AbstractFileSystem, path: str, shown: str) -> list[InputFile]:
    if path != without_query(path):
        fs.info(path)  # A signed URL is one file. This raises the server's answer if it has expired.
        return [InputFile(fs, path)]
    # An empty object may be the marker of a folder of the same name.
    if fs.isfile(path) and (fs.size(path) != 0 or not _find(fs, path)):
        return [InputFile(fs, path)]
    if fs.exists(path):
        root, found = path, _find(fs, path)
    elif glob.has_magic(path):
        root, found = glob_root(path), _expand(fs, path)
    else:
        raise DataError(f"{shown} does not exist. Give a Parquet, CSV or LIBSVM file, a folder or a glob.")

    files = []
    for each in sorted(_without_folder_markers(found), key=_natural_order):
        *folders, name = each.removeprefix(root).strip("/").split("/")
        skipped = [folder for folder in folders if "=" not in folder] + [name]
        if not any(step.startswith((".", "_")) for step in skipped):
            pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
            values = tuple((unquote(key), unquote(value)) for key, value in pairs)
            files.append(InputFile(fs, each, values))
    if not files:
        raise DataError(f"no data files are found at {shown}. Names that start with '.' or '_' are skipped.")
    refuse_table_formats(fs, root, [file.path for file in files])
    return files


def glob_root(pattern: str) -> str:
    """Return the deepest folder that holds all that a glob can match."""
    return posixpath.dirname(re.split(r"[*?\[]", pattern)[0])


def _find(fs: fsspec.AbstractFileSystem, folder: str) -> dict[str, Any]:
    """Return fsspec's details of every file below a folder, by path."""
    prefix = folder.rstrip("/") + "/"
    return {path: info for path, info in fs.find(prefix, detail=True).items() if path != folder}


def _expand(fs: fsspec.AbstractFileSystem, pattern: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for path, info in fs.glob(pattern, detail=True).items():
        may_be_folder = info["type"] == "directory" or info.get("size") == 0
        below = _find(fs, path) if may_be_folder else {}
        found.update(below if below or info["type"] == "directory" else {path: info})
    return found


def _without_folder_markers(found: Mapping[str, Any]) -> list[str]:
    """Drop the objects that stand for folders in an object store: `a/`, `a_$folder$` or just `a`."""
    folders = {path[: slash.start()] for path in found for slash in re.finditer("/", path)}
    return [path for path in found if not path.endswith(("/", "_$folder$")) and path not in folders]


def _natural_order(path: str) -> tuple[list[str | int], str]:
    runs = re.split(r"(\d+)", path)
    return [int(run) if i % 2 else run for i, run in enumerate(runs)], path
