"""The checkpoint format.

The first line holds a magic string, the format version and the SHA-256 of all that follows. The second is
JSON: the settings, the data's checksums, and the model without its trees. The trees' arrays follow,
little-endian; as JSON they would take longer to write than a GPU takes to grow them. A fold's fit ends with
its test rows' margins.
"""

import hashlib
import json
import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from gpuboost.data.ingest.checksum import DataChecksum
from gpuboost.engine.folds import VALIDATION_SET
from gpuboost.engine.model_header import DatasetChecksums, ModelHeader
from gpuboost.engine.tree_batches import TreeBatch
from gpuboost.errors import DataError
from gpuboost.model.io.xgboost_reader import from_document
from gpuboost.model.io.xgboost_writer import to_document
from gpuboost.model.model_data import History
from gpuboost.model.trees import Trees, require

MAGIC = b"gpuboost checkpoint "
# Each version holds a model of its own version. 1 lacks the hashes of functions, and 2 category statistics.
FORMAT_VERSION = 3

# By the position of a dataset and the id of its Delta or Iceberg table.
TableVersions: TypeAlias = dict[str, list[int | None]]

_ARRAYS = {
    "starts": "<i8",
    "left": "<i4",
    "right": "<i4",
    "feature": "<i4",
    "threshold": "<f4",
    "missing_left": "?",
    "value": "<f4",
    "gain": "<f4",
    "cover": "<f4",
    "category_starts": "<i8",
    "categories": "<i4",
}


@dataclass(frozen=True)
class Checkpoint:
    """The contents of a checkpoint file."""

    settings: dict[str, Any]
    batch: TreeBatch  # From round 0 on.
    functions: dict[str, dict[str, str]] = field(default_factory=dict)  # The hashes of custom functions.
    margins: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))  # Flat, if it is a fold's.
    tables: TableVersions = field(default_factory=dict)


def to_bytes(saved: Checkpoint) -> bytes:
    """Encode a checkpoint in the current format version."""
    trees, model_header = saved.batch.trees, saved.batch.header
    assert model_header is not None
    assert model_header.checksums is not None
    assert trees.value.shape[1:] == model_header.empty_model.ensemble.trees.value.shape[1:]
    header = {
        "settings": saved.settings,
        "functions": saved.functions,
        "digests": asdict(model_header.checksums),
        "model": to_document(model_header.empty_model, xgboost_recodes=False),
        "history": {name: saved.batch.history.get(name, {}) for name in _evaluation_sets(saved.settings)},
        "sizes": {"trees": len(trees), "nodes": len(trees.left), "categories": len(trees.categories)},
        "margins": len(saved.margins),
    } | ({"tables": saved.tables} if saved.tables else {})
    arrays = (np.ascontiguousarray(getattr(trees, name), dtype).data for name, dtype in _ARRAYS.items())
    body = b"".join([json.dumps(header).encode(), b"\n", *arrays, saved.margins.astype("<f4").data])
    return b"%b%d %b\n%b" % (MAGIC, FORMAT_VERSION, _checksum(FORMAT_VERSION, body), body)


def from_bytes(data: bytes) -> Checkpoint:
    """Decode a checkpoint of any format version. The message of a `DataError` is just what is wrong."""
    first_line, _, body = data.partition(b"\n")
    version, _, checksum = first_line.removeprefix(MAGIC).partition(b" ")
    if version.isdigit() and len(version) < 10 and int(version) > FORMAT_VERSION:
        raise DataError(
            f"it has format version {int(version)}, and this release reads up to {FORMAT_VERSION}; "
            "a newer gpuboost is needed"
        )
    is_whole = version in (b"1", b"2", b"3") and checksum == _checksum(int(version), body)
    require(is_whole, "it is cut short or damaged")
    try:
        return _parse(body)
    except DataError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise DataError(f"a part of it is absent or malformed ({error!r})") from error


def _checksum(version: int, body: bytes) -> bytes:
    """From version 3 on it covers the version too, so that one flipped bit cannot make it another."""
    checksum = hashlib.sha256(b"%d" % version if version >= 3 else b"")
    checksum.update(body)
    return checksum.hexdigest().encode()


def _parse(body: bytes) -> Checkpoint:
    line, _, arrays = body.partition(b"\n")
    header = json.loads(line)
    trees_end = len(arrays) - 4 * header.get("margins", 0)
    require(0 <= trees_end <= len(arrays), "its sizes disagree")
    margins = np.frombuffer(arrays[trees_end:], "<f4").astype(np.float32)
    empty_model = from_document(header["model"])
    trees = _trees(header["sizes"], empty_model.ensemble.trees.value.shape[1:], arrays[:trees_end])
    categories = [len(one.categories) if one.is_split_by_sets else 0 for one in empty_model.schema.features]
    trees.check(np.array(categories + [0] * len(empty_model.ensemble.derived)))
    rounds, odd_trees = divmod(len(trees), empty_model.ensemble.trees_per_round)
    require(rounds > 0 and not odd_trees, "its rounds are incomplete")
    evals = {name: DataChecksum(**digest) for name, digest in header["digests"]["evals"].items()}
    checksums = DatasetChecksums(DataChecksum(**header["digests"]["training"]), evals)
    history = _history(header["history"], rounds)
    settings = header["settings"]
    is_consistent = list(evals) == settings["evals"] and list(history) == _evaluation_sets(settings)
    require(is_consistent, "its evaluation sets disagree")
    history = history if all(history.values()) else {}  # A job may have no metric.
    model_header = ModelHeader(replace(empty_model, history={}), checksums)
    functions = {name: dict(digests) for name, digests in header.get("functions", {}).items()}
    tables = {name: list(version) for name, version in header.get("tables", {}).items()}
    batch = TreeBatch(range(rounds), trees, history, model_header)
    return Checkpoint(settings, batch, functions, margins, tables)


def _evaluation_sets(settings: dict[str, Any]) -> list[str]:
    return settings["evals"] + ([VALIDATION_SET] if settings.get("validation_fraction") else [])


def _trees(sizes: dict[str, int], leaf_shape: tuple[int, ...], data: bytes) -> Trees:
    """Read the trees' arrays. `leaf_shape` is `(outputs,)` for vector leaves, and otherwise empty."""
    nodes, categories = sizes["nodes"], sizes["categories"]
    counts = {"starts": sizes["trees"] + 1, "category_starts": nodes + 1, "categories": categories}
    counts["value"] = nodes * math.prod(leaf_shape)
    require(min(sizes.values()) >= 0, "a size is negative")
    arrays, offset = {}, 0
    for name, dtype in _ARRAYS.items():
        stored = np.frombuffer(data, dtype, counts.get(name, nodes), offset)
        arrays[name], offset = stored.astype(stored.dtype.newbyteorder("=")), offset + stored.nbytes
    require(offset == len(data), "it has bytes to spare")
    require(arrays["missing_left"].view(np.uint8) <= 1, "a flag is neither 0 nor 1")
    for starts, total in ((arrays["starts"], nodes), (arrays["category_starts"], categories)):
        is_rising = bool((starts[1:] >= starts[:-1]).all())
        require(starts[0] == 0 and starts[-1] == total and is_rising, "its sizes disagree")
    arrays["value"] = arrays["value"].reshape(nodes, *leaf_shape)
    return Trees(**arrays)


def _history(stored: Any, rounds: int) -> History:
    for metrics in stored.values():
        for values in metrics.values():
            require([type(value) for value in values] == [float] * rounds, "its history and trees disagree")
    return stored
