"""Which files a path, a folder or a glob means, and in which order."""

import glob
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO
from urllib.parse import unquote

import fsspec
from fsspec.implementations.local import LocalFileSystem

from gpuboost.errors import DataError

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")


@dataclass(frozen=True)
class File:
    fs: fsspec.AbstractFileSystem
    path: str
    folder_values: tuple[tuple[str, str], ...] = ()  # From hive folders, such as year=2024/.

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @contextmanager
    def open(self, compression: str | None = None) -> Iterator[IO[bytes]]:
        """Open the file; whatever stops it from being read becomes a DataError that names it."""
        try:
            with fsspec.core.OpenFile(self.fs, self.path, compression=compression) as stream:
                yield stream
        except (DataError, MemoryError):
            raise
        except FileNotFoundError as error:
            raise DataError(
                f"{self.path} is not found here. Put it where every worker can read it, under the same path."
            ) from error
        except Exception as error:  # Each file system and each decompressor has errors of its own.
            raise DataError(
                f"{self.path} cannot be read: {error}. Check that it is whole, and what its name says."
            ) from error

    def is_parquet(self) -> bool:
        if self.path.lower().endswith(PARQUET_SUFFIXES):
            return True
        with self.open() as stream:
            return stream.read(5) == b"PAR1\x15"  # The magic, then the first byte of a page header.


def resolve(url: str | os.PathLike[str]) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return the file system and the path in it; a local path is made absolute."""
    try:
        return fsspec.core.url_to_fs(os.fspath(url))
    except (ImportError, ValueError) as error:
        raise DataError(f"{url} cannot be opened: {error}") from error


def list_files(source: str | os.PathLike[str]) -> list[File]:
    fs, path = resolve(source)
    if fs.isfile(path):
        return [File(fs, path)]
    if fs.isdir(path):
        root, paths = path, fs.find(path)
    elif glob.has_magic(path):
        root, paths = posixpath.dirname(re.split(r"[*?\[]", path)[0]), _expand(fs, path)
    else:
        raise DataError(f"{path} does not exist. Give a Parquet, CSV or LIBSVM file, a folder or a glob.")

    files = []
    for found in sorted(paths, key=_natural_order):
        *folders, name = found.removeprefix(root).strip("/").split("/")
        skipped = [folder for folder in folders if "=" not in folder] + [name]
        if not any(step.startswith((".", "_")) for step in skipped):
            pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
            files.append(File(fs, found, tuple((unquote(key), unquote(value)) for key, value in pairs)))
    if not files:
        raise DataError(f"no data files are found at {path}. Names that start with '.' or '_' are skipped.")
    return files


def _expand(fs: fsspec.AbstractFileSystem, pattern: str) -> set[str]:
    paths: set[str] = set()
    for path, info in fs.glob(pattern, detail=True).items():
        paths.update(fs.find(path) if info["type"] == "directory" else [path])
    return paths


def _natural_order(path: str) -> tuple[list[str | int], str]:
    pieces = re.split(r"(\d+)", path)
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], path
