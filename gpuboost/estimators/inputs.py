"""scikit-learn's rules for `X` and `y`, applied without computing a Dask collection or leaving a GPU."""

from typing import Any

import dask
import dask.array as da
import numpy as np
from scipy.sparse import issparse
from sklearn.utils import check_array

from gpuboost.data.tables import is_frame
from gpuboost.errors import DataError
from gpuboost.runtime.arrays import to_host


def is_elsewhere(given: Any) -> bool:
    """Whether its values are on the cluster or on a GPU, where `train` checks them."""
    return dask.is_dask_collection(given) or type(given).__module__.startswith(("cupy", "cudf"))


def checked_features(X: Any, estimator: Any) -> Any:
    """A frame keeps its text, categories and dates."""
    if is_elsewhere(X) or is_frame(X) or isinstance(X, np.ma.MaskedArray):
        return X
    return check_array(
        X, accept_sparse=["csr", "csc"], ensure_all_finite=False, estimator=estimator, input_name="X"
    )


def by_position(values: Any) -> Any:
    """Without an index: scikit-learn pairs rows by position, and a transformer may have renumbered `X`."""
    if values is None or is_elsewhere(values):
        return values
    return values.toarray() if issparse(values) else np.asarray(values)


def in_memory(values: Any) -> Any:
    """For scikit-learn's metrics, which take neither a GPU's values nor lazy ones of unknown length."""
    values = _computed(values)
    if is_elsewhere(values):
        values = values.to_pandas() if hasattr(values, "to_pandas") else to_host(values)
    return by_position(values)


def beside(X: Any, values: Any) -> Any:
    """Lazy if `X` is, and else not: a transformer may have computed `X` alone, or an encoder `y`."""
    if not dask.is_dask_collection(X):
        return by_position(_computed(values))
    values = by_position(values)
    return da.from_array(values, chunks=-1) if isinstance(values, np.ndarray) else values


def with_nan_for(missing: float | None, X: Any) -> Any:
    if missing is None or missing != missing:
        return X
    missing = float(missing)  # Unlike NumPy's float64, this is compared in the precision of `X`.
    if hasattr(X, "iloc"):
        return X.mask(missing == X)
    if issparse(X):
        return type(X)((with_nan_for(missing, X.data), X.indices, X.indptr), X.shape)
    if is_frame(X) or isinstance(X, np.ma.MaskedArray):
        raise DataError(f"missing={missing!r} does not work with a {type(X).__name__}. Replace it by NaN.")
    return np.where(missing == X, np.nan, X)


def plain_seed(random_state: Any) -> Any:
    is_generator = isinstance(random_state, np.random.RandomState | np.random.Generator)
    return int.from_bytes(random_state.bytes(4)) if is_generator else random_state


def _computed(values: Any) -> Any:
    return values.compute() if dask.is_dask_collection(values) else values
