"""Reading Parquet, CSV and LIBSVM files and the tables that are made of them, and writing predictions.

The client recognizes a source (`file_source`), lists and scans its files (`open_table`, `libsvm.open_libsvm`)
and divides their rows into splits. A split is small and can be pickled, and the worker that gets it reads its
rows.
"""

from gpuboost.data.io.sources import FileSource, file_source, is_files
from gpuboost.data.io.splits import ColumnRequest
from gpuboost.data.io.table import FileTable, TableSplit, open_table
from gpuboost.data.io.write import check_writable, write_table

__all__ = [
    "ColumnRequest",
    "FileSource",
    "FileTable",
    "TableSplit",
    "check_writable",
    "file_source",
    "is_files",
    "open_table",
    "write_table",
]
