"""Parquet and CSV files as Arrow tables, in parts that any worker can read."""

from gpuboost.data.files.pieces import Wanted
from gpuboost.data.files.table import FileTable, Part, open_table
from gpuboost.data.files.writing import check_writable, write_table

__all__ = ["FileTable", "Part", "Wanted", "check_writable", "open_table", "write_table"]
