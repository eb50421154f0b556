"""Model files."""

import json
import os

from gpuboost.data.files.atomic import check_destination, draft_of
from gpuboost.data.files.listing import resolve
from gpuboost.errors import DataError
from gpuboost.model.contents import Contents
from gpuboost.model.from_xgboost import from_document
from gpuboost.model.to_xgboost import to_document

_HEAD_BYTES = 64


def check_model_path(path: str | os.PathLike[str]) -> None:
    if not os.fspath(path).lower().endswith(".json"):  # XGBoost picks its parser by the suffix.
        raise DataError(f"A model file's name must end in .json; got {os.fspath(path)!r}.")
    check_destination(path)


def write_model(contents: Contents, path: str | os.PathLike[str]) -> None:
    """A failure leaves an earlier file at `path` whole."""
    check_model_path(path)
    # XGBoost's reader does not undo \u escapes.
    text = json.dumps(to_document(contents), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    with draft_of(path) as draft:
        draft.write_text(text, encoding="utf-8")


def read_model(path: str | os.PathLike[str]) -> Contents:
    fs, target = resolve(path)
    with fs.open(target) as stream:
        data = stream.read(_HEAD_BYTES)
        if b"{" in data:  # Spares reading a data set given by mistake.
            data += stream.read()
    try:
        return from_document(json.loads(data))
    except DataError as error:
        fault = str(error)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        fault = f"it is cut short, or is not JSON ({error})"
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        fault = f"a part of it is absent or malformed ({repr(error)[:200]})"
    raise DataError(f"Cannot load the model {os.fspath(path)!r}: {fault}.")
