"""Refuses to read a table format's folder as plain files, since it keeps dead files among live ones."""

import json
import os
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import NoReturn

import fsspec
from fsspec.implementations.local import LocalFileSystem

from gpuboost.errors import DataError
from gpuboost.runtime.storage import is_http, redact

_CONCURRENT_REQUESTS = 16


@dataclass(frozen=True)
class _TableFormat:
    """A format that keeps its log in a folder at the table's root."""

    name: str
    log_folder: str
    log_file: str | None  # A pattern, where other tools have folders of that name too.
    reader: str | None  # `None` if gpuboost reads it, when it is given as a whole.


_FORMATS = (
    _TableFormat("a Delta table", "_delta_log", None, None),
    _TableFormat("a Hudi table", ".hoodie", None, "Spark or the hudi package"),
    _TableFormat("the output of a Spark stream", "_spark_metadata", None, "Spark"),
    _TableFormat("an Iceberg table", "metadata", r"(v\d+|\d+-.+)(\.gz)?\.metadata\.json(\.gz)?", None),
    _TableFormat("a Paimon table", "snapshot", r"snapshot-\d+", "PyPaimon"),
    _TableFormat("a Lance table", "_versions", r".+\.manifest", "the pylance package"),
)
# These keep their log in a database, so only the names of the data's files and folders tell.
_HIVE_FOLDER = re.compile(r"/(base_\d{7,}|(delete_)?delta_\d{7,}_\d{7,})(_v?\d+)*/")
_DUCKLAKE_FILE = re.compile(r"/ducklake-[0-9a-f]{8}-[^/]*\.parquet$")


def refuse_table_formats(fs: fsspec.AbstractFileSystem, root: str, paths: Sequence[str]) -> None:
    """Raise if any of the files that were found below `root` belongs to a table, wherever that starts."""
    for path in paths:
        if found := _HIVE_FOLDER.search(path):
            _refuse(path[: found.start()], "a transactional Hive table", "Hive or Trino")
        if found := _DUCKLAKE_FILE.search(path):
            _refuse(path[: found.start()], "a DuckLake table", "DuckDB")

    @cache
    def names_in(folder: str) -> set[str]:
        try:
            return {posixpath.basename(path.rstrip("/")) for path in fs.ls(folder, detail=False)}
        except Exception:  # Above the data, a user may not be allowed to look. Each store has its own error.
            return set()

    def check(folder: str) -> None:
        # The folders above the root may be huge, so they are probed and not listed.
        is_listed = folder in inside
        for table in _FORMATS:
            if not is_listed or table.log_folder in names_in(folder):
                logs = names_in(posixpath.join(folder, table.log_folder))
                if table.log_file is None and (logs or is_listed):
                    _refuse(folder, table.name, table.reader)
                if table.log_file and any(re.fullmatch(table.log_file, name) for name in logs):
                    _refuse(folder, table.name, table.reader)
        if is_listed and not _dead_databricks_files(fs, folder, names_in(folder)).isdisjoint(chosen):
            _refuse(folder, "the output of several Databricks jobs", "Databricks")

    chosen, root = set(paths), root.rstrip("/")
    folders = {folder for parent in set(map(posixpath.dirname, paths)) for folder in _upwards(parent)}
    inside = {folder for folder in folders if len(folder) >= len(root)}
    if isinstance(fs, LocalFileSystem):
        folders.update(_upwards(os.path.realpath(root)))  # It may be a link into a table.
    # Only asynchronous file systems are safe to share among threads.
    with ThreadPoolExecutor(_CONCURRENT_REQUESTS if fs.async_impl else 1) as pool:
        list(pool.map(check, sorted(folders)))


def _upwards(folder: str) -> Iterator[str]:
    """Yield a folder and those above it, up to the bucket, the server or the last one below `/`."""
    steps = folder.split("/")
    for count in range(len(steps), 2 if is_http(folder) else 0, -1):
        if above := "/".join(steps[:count]):
            yield above


def _dead_databricks_files(fs: fsspec.AbstractFileSystem, folder: str, names: Collection[str]) -> set[str]:
    """Return the replaced and uncommitted files, which Databricks marks and then leaves for two days."""
    dead = set()
    for name in names:
        if re.fullmatch(r"_committed_\d+", name):
            dead.update(json.loads(fs.cat_file(f"{folder}/{name}") or "{}").get("removed", ()))
        write = re.search(r"-tid-(\d+)-", name)
        if write and f"_started_{write[1]}" in names and f"_committed_{write[1]}" not in names:
            dead.add(name)
    return {f"{folder}/{name}" for name in dead}


def _refuse(folder: str, table: str, reader: str | None) -> NoReturn:
    if reader:
        advice = f"Read its live rows with {reader}, and pass those or write them to another folder."
    elif "Iceberg" in table:
        advice = (
            "Only its catalog knows the live rows, so pass `catalog.load_table(name)`, or the path of the "
            "current .metadata.json file. Choose among them with `filters=`."
        )
    else:
        advice = "For its live rows, pass the table's own path by itself. Choose among them with `filters=`."
    raise DataError(
        f"{redact(folder)} is {table}, whose files may hold rows that were overwritten, deleted or never "
        f"committed. {advice}"
    )
