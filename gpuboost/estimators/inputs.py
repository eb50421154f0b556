"""scikit-learn's rules for `X` and `y`, applied without computing a Dask collection or leaving a GPU."""

from typing import Any

import dask
import numpy as np
from scipy.sparse import issparse
from sklearn.utils import check_array

from gpuboost.data.tables import is_frame
from gpuboost.errors import DataError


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


def with_nan_for(missing: float | None, X: Any) -> Any:
    if missing is None or missing != missing:
        return X
    if hasattr(X, "iloc"):
        return X.mask(missing == X)
    if is_frame(X) or issparse(X) or isinstance(X, np.ma.MaskedArray):
        raise DataError(f"missing={missing!r} does not work with a {type(X).__name__}. Replace it by NaN.")
    return np.where(missing == X, np.nan, X)
