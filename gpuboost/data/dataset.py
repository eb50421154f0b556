"""`Dataset`, with which a user names the label, the weights and the other roles of their data."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from gpuboost.runtime.storage import redact


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Rows to train or evaluate on.

    Parameters
    ----------
    source
        A frame, a 2-D array, a sparse matrix, a Parquet, CSV or LIBSVM path or glob, or a list of those; a
        Delta or Iceberg table, by its path or as its library's object; or a PyArrow dataset.
    label
        The name of a column, or a value for each row. For several targets, or the two bounds of an
        interval: a list of names, a frame or a 2-D array.
    weight
        The name of a column, or a value for each row. With groups, it is the same throughout a group.
    group
        The name of a column, or each row's query id. A group's rows must be adjacent.
    base_margin
        The margins that boosting starts from, given like `label`, with a column for each output.
    features
        The columns to learn from; by default, all that have no other role.
    encoding
        The encoding of CSV files that are not Unicode, such as `"cp1252"`.
    filters
        The rows to use, of Parquet files or a table: PyArrow's list of conditions, such as
        `[("year", ">=", 2024)]`, a list of such lists of which any must hold, or a PyArrow expression.
    storage_options
        The options of fsspec's file system for the paths, such as credentials.
    """

    source: Any
    _: KW_ONLY
    label: Any = None
    weight: Any = None
    group: Any = None
    base_margin: Any = None
    features: Sequence[Hashable] | None = None
    encoding: str | None = None
    filters: Any = None
    storage_options: Mapping[str, Any] | None = None

    def __repr__(self) -> str:
        """Leave out the storage options, and the secrets in URLs."""
        shown = {
            name: one for name, one in vars(self).items() if one is not None and name != "storage_options"
        }
        return redact(f"{type(self).__name__}({', '.join(f'{name}={one!r}' for name, one in shown.items())})")
