"""`train`'s keywords `filters` and `storage_options`, and what they mean for its evaluation sets."""

from dataclasses import dataclass, field, replace
from typing import Any

from gpuboost.data import Dataset
from gpuboost.data.io import is_files
from gpuboost.data.io.filters import parse_filters
from gpuboost.data.io.sources import paths_in
from gpuboost.errors import DataError


@dataclass(frozen=True)
class FileKeywords:
    """The keywords as they were given. They belong to the training data."""

    filters: Any = None
    storage_options: Any = field(default=None, repr=False)

    def for_training(self, dataset: Dataset) -> Dataset:
        given = {name: value for name, value in vars(self).items() if value is not None}
        for name in given:
            if getattr(dataset, name) is not None:
                raise DataError(f"{name} is given twice: by `{name}=`, and in the Dataset. Keep one.")
        return replace(dataset, **given)

    def options_for_evaluation(self, dataset: Dataset, training: Dataset) -> Any:
        """Return the storage options that an evaluation set inherits, or raise rather than guess."""
        if parse_filters(self.filters) is not None and is_files(dataset.source) and dataset.filters is None:
            raise DataError(
                "`filters=` chooses only the training rows, so an evaluation set in files must say which "
                "rows it has. Pass it as `Dataset(path, filters=...)`, with `filters=[]` for all of them."
            )
        stores = _stores_of(dataset)
        if not self.storage_options or not stores or dataset.storage_options is not None:
            return None
        if not stores <= _stores_of(training):
            raise DataError(
                "`storage_options=` is used only for the training data's own bucket or host. Pass an "
                "evaluation set elsewhere as `Dataset(path, storage_options=...)`, with `{}` for none."
            )
        return self.storage_options


def _stores_of(dataset: Dataset) -> set[tuple[str, str]]:
    """Return the protocol and the bucket or host of each remote path."""
    parts = (path.partition("://") for path in paths_in(dataset.source))
    return {
        (protocol, rest.partition("/")[0]) for protocol, mark, rest in parts if mark and protocol != "file"
    }
