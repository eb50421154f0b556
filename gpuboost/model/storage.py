"""Model files."""

import json
import os
import uuid
from pathlib import Path

from gpuboost.errors import DataError
from gpuboost.model.contents import Contents
from gpuboost.model.from_xgboost import from_document
from gpuboost.model.to_xgboost import to_document


def check_model_path(path: str | os.PathLike[str]) -> Path:
    path = Path(path).expanduser()
    if path.suffix.lower() != ".json":  # XGBoost picks its parser by the suffix.
        raise DataError(f"A model file's name must end in .json; got {str(path)!r}.")
    if not path.parent.is_dir():
        raise DataError(f"Cannot write {str(path)!r}: the folder {str(path.parent)!r} does not exist.")
    return path


def write_model(contents: Contents, path: str | os.PathLike[str]) -> None:
    """A failure leaves an earlier file at `path` whole."""
    path = check_model_path(path)
    # XGBoost's reader does not undo \u escapes.
    text = json.dumps(to_document(contents), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_model(path: str | os.PathLike[str]) -> Contents:
    data = Path(path).expanduser().read_bytes()
    try:
        return from_document(json.loads(data))
    except DataError as error:
        fault = str(error)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        fault = f"it is cut short, or is not JSON ({error})"
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        fault = f"a part of it is absent or malformed ({error!r})"
    raise DataError(f"Cannot load the model {os.fspath(path)!r}: {fault}.")
