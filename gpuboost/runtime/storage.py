"""Paths and URLs: resolving them with fsspec, showing them without credentials, and writing atomically.

Models, checkpoints, predictions and compiled kernels are all written through this module.
"""

import os
import posixpath
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote
from uuid import uuid4

import fsspec
from fsspec.implementations.local import LocalFileSystem

from gpuboost.errors import DataError

# A password may hold a slash or an @. Over HTTP, a name alone is a token; elsewhere it may be a container.
_USER_INFO = re.compile(r"(?<=://)[^/\s:@]*:(?!:|\d+/).*@|(?:(?<=http://)|(?<=https://))[^/\s]+@")
# In other URLs, a question mark may belong to a glob.
_QUERY = re.compile(r"""(https?://[^\s?]*)\?[^\s'"]+|\?[\w.%-]+=[^\s'"]*""")
# The storage options whose values messages may show. Any other may be a secret.
_PUBLIC_OPTION = re.compile(r"region(_name)?$|^(host|protocol|target_protocol|fo)$|allow_http", re.IGNORECASE)
_WRITE_HINT = "Check the path and the permissions, or choose another place."


def redact(url: str | os.PathLike[str]) -> str:
    """Return a path, a URL or a text that quotes one, without passwords and signatures."""
    text = os.fspath(url)
    return _QUERY.sub(r"\1?***", _USER_INFO.sub("***@", text))


def is_http(path: str) -> bool:
    """Return whether a path is an HTTP or HTTPS URL."""
    return path.startswith(("http://", "https://"))


def without_query(path: str) -> str:
    """Return the part of a path that ends in the file's suffix."""
    return path.partition("?")[0] if is_http(path) else path


@contextmanager
def storage_errors(
    url: str | os.PathLike[str], problem: str, hint: str, options: Mapping[str, Any] | None = None
) -> Iterator[None]:
    """Turn the errors of a file system or a decompressor, which share no base class, into a DataError.

    The `{}` in `problem` stands for the URL. The values of the storage `options` are hidden.
    """
    try:
        yield
    except (DataError, MemoryError):
        raise
    except Exception as error:
        reason = _describe(error, url, options)
        # A traceback prints the whole chain of errors, and a remote file system's quote the URL.
        cause = error if os.path.isabs(url) and reason == _reason(error) else None
        refusal = DataError(f"{problem.format(redact(url))}: {reason}. {hint}")
        try:
            raise refusal from cause
        finally:
            refusal.__context__ = cause  # Or the hidden error would still be pickled with it.


def _reason(error: BaseException) -> str:
    if isinstance(error, FileNotFoundError) and error.__cause__:  # fsspec's wrapper of any HTTP error.
        error = error.__cause__
    return f"{type(error).__name__}: {error}".rstrip(".: ")


def _describe(error: BaseException, url: str | os.PathLike[str], options: Mapping[str, Any] | None) -> str:
    text = _reason(error)
    for secret in sorted(_secrets_in(options), key=len, reverse=True):
        text = text.replace(secret, "***")
    text = redact(text)
    # A library may quote the password apart from its URL.
    for user_info in _USER_INFO.findall(os.fspath(url)):
        for secret in re.findall("[^:/@]{4,}", user_info):
            text = text.replace(secret, "***")
    return text


def _secrets_in(value: Any) -> Iterator[str]:
    """Yield the strings within storage options, also as an error might quote them."""
    if isinstance(value, Mapping):
        yield from _secrets_in([one for name, one in value.items() if not _PUBLIC_OPTION.search(str(name))])
    elif isinstance(value, list | tuple):
        for one in value:
            yield from _secrets_in(one)
    elif isinstance(value, str | bytes) and len(value) >= 4:
        text = os.fsdecode(value)
        if not is_http(text):  # An endpoint helps to find the mistake, and `redact` hides its secrets.
            yield from (text, repr(text)[1:-1], quote(text, safe="", errors="replace"))
            yield from re.findall(r"\S{12,}", text)  # Such as the token in "Bearer token".


def resolve(
    url: str | os.PathLike[str], options: Mapping[str, Any] | None = None
) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return the file system, with no cached listings, and the path in it. A local path is made absolute."""
    with storage_errors(url, "Cannot reach {}", "Check the URL and the credentials.", options):
        fs, path = fsspec.core.url_to_fs(os.fspath(url), **(options or {}))
    # fsspec shares one instance within the process, and keeps its listings for ever.
    fs.invalidate_cache()
    return fs, path


def check_destination(path: str | os.PathLike[str]) -> None:
    """Raise a DataError if the path is a folder, an HTTP URL, or in a local folder that does not exist."""
    fs, target = resolve(path)
    if is_http(target):
        raise DataError(
            f"Cannot write {redact(path)}: HTTP is only read. Give a path, or a URL such as s3://."
        )
    if isinstance(fs, LocalFileSystem) and not (folder := Path(target).resolve().parent).is_dir():
        raise DataError(f"Cannot write {path}: the folder {folder} does not exist. Create it first.")
    with storage_errors(path, "Cannot write {}", _WRITE_HINT):
        if fs.isdir(target):
            raise DataError(f"Cannot write {redact(path)}: it is a folder. Give the name of a file.")


def probe_destination(path: str | os.PathLike[str], problem: str = "Cannot write {}") -> None:
    """Raise a DataError now if the path cannot be written, by writing and removing a file beside it."""
    check_destination(path)
    fs, target = resolve(path)
    with storage_errors(path, problem, _WRITE_HINT):
        if isinstance(fs, LocalFileSystem):
            target = os.path.realpath(target)
            with suppress(FileNotFoundError):
                os.stat(target)  # It raises if the name is too long.
        probe = _hidden_name_beside(target)
        fs.pipe_file(probe, b"gpuboost")
    with suppress(Exception):  # The right to write need not include the right to delete.
        fs.rm_file(probe)


def _hidden_name_beside(path: str) -> str:
    """Return a new name in the path's folder, which listings of data files skip."""
    return posixpath.join(posixpath.dirname(path), f".gpuboost-{uuid4().hex}.tmp")


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a local temporary file to write. Unless the block raises, it then replaces `path`.

    A local file is replaced by a rename. A URL gets one upload, which is atomic on object stores.
    """
    fs, target = resolve(path)
    is_local = isinstance(fs, LocalFileSystem)
    if is_local:
        target = os.path.realpath(target)
    # Beside the target, because a rename is atomic only within a file system.
    with storage_errors(path, "Cannot write {}", _WRITE_HINT):
        scratch = tempfile.TemporaryDirectory(prefix=".", dir=os.path.dirname(target) if is_local else None)
    with scratch as folder:
        temporary = Path(folder, "temporary")
        yield temporary
        if not is_local:
            with storage_errors(path, "Cannot write {}", _WRITE_HINT):
                fs.put_file(str(temporary), target)
            return
        # Without this, a power cut could leave the new name without its contents.
        with temporary.open("r+b") as written:
            os.fsync(written.fileno())
        if os.path.exists(target):
            shutil.copymode(target, temporary)
        temporary.replace(target)


def write_atomically(url: str | os.PathLike[str], data: bytes) -> None:
    """Replace a file by `data`, atomically even where an upload overwrites as it goes, as with SFTP.

    A remote file is uploaded under another name and then renamed, which takes the right to delete.
    The file system's errors are left to the caller's `storage_errors`.
    """
    fs, target = resolve(url)
    if isinstance(fs, LocalFileSystem):
        with atomic_write(target) as temporary:
            temporary.write_bytes(data)
        return
    uploaded = _hidden_name_beside(target)
    try:
        fs.pipe_file(uploaded, data)
        _rename(fs, uploaded, target)
    except BaseException:
        with suppress(Exception):
            fs.rm_file(uploaded)
        raise


def _rename(fs: fsspec.AbstractFileSystem, source: str, target: str) -> None:
    if type(fs).mv is fsspec.AbstractFileSystem.mv:  # It would take a folder such as run[1] for a pattern.
        fs.cp_file(source, target)
        fs.rm_file(source)
        return
    fs.mv(source, target)
    fs.invalidate_cache()
    if fs.exists(source):  # fsspec does not pass on WebHDFS's answer.
        raise OSError("its file system does not rename one file over another")
