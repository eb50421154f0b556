"""The key by which workers recognize the rows that they have kept binned."""

import hashlib
import pickle
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import cloudpickle
import dask
from dask.tokenize import tokenize

from gpuboost.data import Dataset
from gpuboost.data.io import file_source, is_files
from gpuboost.data.io.libsvm import LibsvmTable
from gpuboost.runtime.cpu.threads import Threads, available_cores

_HASH_CHUNK_BYTES = 1 << 24


def cache_key(datasets: Sequence[Dataset]) -> str:
    """Return a key for the datasets' contents, so that workers reuse binned data only for the same rows.

    Values count by their bytes, files by their size and time, tables by their version, and a Dask collection
    by its name.
    """
    described = [
        [
            type(one).__name__,
            _describe_source(one.source),
            *(_describe_value(getattr(one, f.name)) for f in fields(one)[1:]),
        ]
        for one in datasets
    ]
    buffers: list[pickle.PickleBuffer] = []
    head = cloudpickle.dumps(described, protocol=5, buffer_callback=buffers.append)
    views = [memoryview(head), *(buffer.raw() for buffer in buffers)]
    chunks = [
        one[at : at + _HASH_CHUNK_BYTES] for one in views for at in range(0, len(one), _HASH_CHUNK_BYTES)
    ]
    digests = [b""] * len(chunks)

    def hash_range(begin: int, end: int) -> None:
        digests[begin:end] = [hashlib.sha256(chunk).digest() for chunk in chunks[begin:end]]

    Threads(available_cores()).parallel_for(len(chunks), sum(map(len, chunks)) // len(chunks), hash_range)
    return hashlib.sha256(b"".join(digests)).hexdigest()


def _describe_source(source: Any) -> Any:
    if is_files(source):
        files = file_source(source)
        return files.origin.contents_key(), files.filter
    if isinstance(source, LibsvmTable):
        return source.width, [file.contents_key() for file, _ in source.files]
    return _describe_value(source)


def _describe_value(value: Any) -> Any:
    return tokenize(value) if dask.is_dask_collection(value) else value
