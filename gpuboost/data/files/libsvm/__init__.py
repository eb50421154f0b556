"""LIBSVM files as sparse rows, in parts that any worker can read."""

from gpuboost.data.files.libsvm.table import InFile, LibsvmPart, LibsvmTable, libsvm_files, open_libsvm

__all__ = ["InFile", "LibsvmPart", "LibsvmTable", "libsvm_files", "open_libsvm"]
