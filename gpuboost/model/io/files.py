"""Saving and loading of model files, and import of XGBoost's boosters and estimators."""

import json
import os
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from gpuboost.errors import DataError
from gpuboost.model.io import ubjson
from gpuboost.model.io.xgboost_reader import from_document
from gpuboost.model.io.xgboost_writer import to_document, to_typed_document
from gpuboost.model.model_data import ModelData
from gpuboost.runtime.storage import atomic_write, check_destination, redact, resolve, storage_errors

_HEAD_BYTES = 64
_CHECKPOINT_MARK = b"gpuboost checkpoint "


def check_model_path(path: str | os.PathLike[str]) -> None:
    """Raise `DataError` for a path that a model cannot be saved to."""
    if not os.fspath(path).lower().endswith((".json", ".ubj")):  # XGBoost picks its parser by the suffix.
        raise DataError(f"A model file's name must end in .json or .ubj; got {redact(path)!r}.")
    check_destination(path)


def write_model(model_data: ModelData, path: str | os.PathLike[str], xgboost_recodes: bool = True) -> None:
    """Write a model file atomically: a failure leaves an earlier file at `path` intact."""
    check_model_path(path)
    encode = to_ubjson if os.fspath(path).lower().endswith(".ubj") else _to_json
    data = encode(model_data, xgboost_recodes)
    with atomic_write(path) as temporary:
        temporary.write_bytes(data)


def to_ubjson(model_data: ModelData, xgboost_recodes: bool = True, restates: bool = True) -> bytes:
    """Return the bytes of the model's `.ubj` file."""
    return ubjson.dumps(to_typed_document(model_data, xgboost_recodes, restates))


def _to_json(model_data: ModelData, xgboost_recodes: bool) -> bytes:
    document = to_document(model_data, xgboost_recodes)
    # XGBoost's reader does not undo \u escapes.
    return json.dumps(document, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()


def read_model(path: str | os.PathLike[str]) -> ModelData:
    """Read a model file from a path or an fsspec URL."""
    fs, target = resolve(path)
    # A file system's own errors quote the URL, so they cannot be passed on if it holds a secret.
    has_secret = redact(path) != os.fspath(path)
    guard = (
        storage_errors(path, "{} cannot be read", "Check the URL and the credentials.")
        if has_secret
        else nullcontext()
    )
    with guard, fs.open(target) as stream:
        data = stream.read(_HEAD_BYTES)
        if data.startswith(_CHECKPOINT_MARK):
            raise DataError(
                f"{redact(path)!r} is a checkpoint, not a model. "
                "Pass it to train as checkpoint=, and save the model that comes back."
            )
        if b"{" in data:  # Spares reading a data set given by mistake.
            data += stream.read()
    return from_bytes(data, f"the model {redact(path)!r}")


def from_bytes(data: bytes, name: str) -> ModelData:
    """Parse a model in JSON or UBJSON. `name` says in an error message what it is."""
    try:
        return from_document(ubjson.loads(data) if ubjson.is_ubjson(data) else json.loads(data))
    except DataError as error:
        problem = str(error)
    except (json.JSONDecodeError, ubjson.MalformedDocument, UnicodeDecodeError, RecursionError) as error:
        problem = f"it is cut short, or is not JSON or UBJSON ({error})"
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        problem = f"a part of it is absent or malformed ({repr(error)[:200]})"
    raise DataError(f"Cannot load {name}: {problem}.")


def model_data_of(source: Any) -> ModelData:
    """Return the data of a `Model`, a model file, an `xgboost.Booster` or a fitted estimator."""
    source = getattr(source, "_model", source)  # Our estimators have `get_booster` too, but need no XGBoost.
    if isinstance(source, str | os.PathLike):
        return read_model(source)
    if isinstance(model_data := getattr(source, "_model_data", None), ModelData):
        return model_data
    booster = _booster_of(source) if hasattr(source, "get_booster") else source
    if not hasattr(booster, "save_raw"):
        raise DataError(
            "A model must be a gpuboost.Model, the path of a .json or .ubj file, or XGBoost's Booster or "
            f"estimator; got a {type(source).__name__}."
        )
    model_data = from_bytes(bytes(booster.save_raw("ubj")), "XGBoost's model")
    model_data = replace(model_data, constraints=_constraints_of(booster) or model_data.constraints)
    return with_missing(model_data, getattr(source, "missing", None))


def with_missing(model_data: ModelData, missing: float | None) -> ModelData:
    """Return the same model, which reads `missing` as NaN unless that is None or NaN itself."""
    if missing is None or missing != missing or missing == model_data.schema.missing:
        return model_data
    return replace(model_data, schema=replace(model_data.schema, missing=float(missing)))


def _constraints_of(booster: Any) -> dict[str, list[Any]]:
    """Return a Booster's constraints. One that has trained knows them, although its file does not."""
    config = json.loads(booster.save_config())["learner"]["gradient_booster"]
    settings = config.get("gbtree", config).get("tree_train_param", {})
    signs = [int(sign) for sign in settings.get("monotone_constraints", "").strip("()").split(",") if sign]
    found = {
        "monotone_constraints": signs + [0] * (booster.num_features() - len(signs)) if any(signs) else [],
        "interaction_constraints": json.loads(settings.get("interaction_constraints") or "[]"),
    }
    return {name: value for name, value in found.items() if value}


def _booster_of(estimator: Any) -> Any:
    try:
        booster = estimator.get_booster().copy()
    except (ValueError, AttributeError) as error:  # scikit-learn's NotFittedError is both.
        raise DataError(f"This {type(estimator).__name__} has no model yet. Fit it first.") from error
    booster.set_attr(scikit_learn="{}")  # As in its file. It too predicts from the round that is marked best.
    return booster
