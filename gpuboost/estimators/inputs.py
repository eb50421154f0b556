"""Adaptation of an estimator's `X` and `y` to `train`, which reads and checks them like any other data.

Nothing here converts what `train` can read: a plain array would lose masks, names and indexes.
"""

from numbers import Real
from typing import Any

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
from narwhals.dependencies import is_pandas_dataframe
from sklearn.utils import check_array

from gpuboost.data.adapters.frames import as_dense_array, is_frame
from gpuboost.runtime.arrays import to_host


def is_dask_or_gpu(given: Any) -> bool:
    """Return whether the values are on the cluster or on a GPU, where only `train` checks them."""
    return dask.is_dask_collection(given) or type(given).__module__.startswith(("cupy", "cudf"))


def checked_features(X: Any, estimator: Any) -> Any:
    """Apply scikit-learn's checks to a plain array. A frame keeps its strings, categories and dates."""
    if is_dask_or_gpu(X) or is_frame(X) or isinstance(X, np.ma.MaskedArray):
        return X
    return check_array(
        X, accept_sparse=["csr", "csc"], ensure_all_finite=False, estimator=estimator, input_name="X"
    )


def as_numpy(values: Any) -> Any:
    """Return a NumPy array, with NaN for what is masked. scikit-learn's checks and metrics need one."""
    values = computed(values)
    if is_dask_or_gpu(values):
        values = values.to_pandas() if hasattr(values, "to_pandas") else to_host(values)
    return None if values is None else as_dense_array(values)


def aligned_with(X: Any, values: Any) -> Any:
    """Return a label, a weight or the like, ready to be paired with the rows of `X`.

    The result is lazy exactly if `X` is: a transformer may have computed `X` alone, or an encoder `y`.
    """
    if values is None or isinstance(values, Real):
        return values
    if dask.is_dask_collection(X):
        if is_dask_or_gpu(values):
            return values
        if _is_out_of_order(X, values):  # For `train` to refuse.
            return dd.from_pandas(values, npartitions=1, sort=False)
        return da.from_array(as_numpy(values), chunks=-1)
    values = computed(values)
    if not hasattr(values, "__len__"):  # It has only `__array__`.
        return as_numpy(values)
    return values.set_axis(X.index) if _is_renumbered(X, values) else values


def _is_out_of_order(X: Any, values: Any) -> bool:
    """Whether a Dask frame's index is known to be sorted, and `values` have its range in another order."""
    if not (getattr(X, "known_divisions", False) and hasattr(values, "iloc")):
        return False
    index = values.index
    return not index.is_monotonic_increasing and (index.min(), index.max()) == (
        X.divisions[0],
        X.divisions[-1],
    )


def _is_renumbered(X: Any, values: Any) -> bool:
    """Whether a transformer has given `X` another index. The same index in another order is a mistake."""
    if not is_pandas_dataframe(X) or not hasattr(values, "iloc") or is_dask_or_gpu(values):
        return False
    if len(X) != len(values) or X.index.equals(values.index):
        return False
    return len(X.index.to_flat_index().symmetric_difference(values.index.to_flat_index(), sort=False)) > 0


def plain_seed(random_state: Any) -> Any:
    """Return a seed for `random_state`, which is drawn from it if it is one of NumPy's generators."""
    is_generator = isinstance(random_state, np.random.RandomState | np.random.Generator)
    return int.from_bytes(random_state.bytes(4)) if is_generator else random_state


def computed(values: Any) -> Any:
    """Return a Dask collection's values, and anything else as it is."""
    return values.compute() if dask.is_dask_collection(values) else values
