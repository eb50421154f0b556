"""Launches the kernels that pass over the rows for a tree with vector leaves."""

from pathlib import Path

from gpuboost.kernels.structs import HISTOGRAM_BIN_BYTES
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cuda.launch import Kernel, blocks_for, filling_grid

_HERE = Path(__file__).parent
_SKETCH_GRADIENTS = Kernel("sketch_gradients", _HERE / "vector_leaves.cu")
_SUM_BY_LEAF = Kernel("sum_by_leaf", _HERE / "vector_leaves.cu")
_ADD_LEAF_VECTORS = Kernel("add_leaf_vectors", _HERE / "vector_leaves.cu")

_THREADS = 256
_MAX_STAGED_BYTES = 48 * 1024


class CudaVectorLeafKernels:
    """The part of `CudaBackend` that only trees with vector leaves use, but for their splits."""

    def sketch_gradients(self, gradients: Array, members: Array, chosen: Array | None, sketch: Array) -> None:
        outputs, rows, _ = gradients.shape
        grid = blocks_for(rows, _THREADS), len(sketch)
        _SKETCH_GRADIENTS(grid, _THREADS, gradients, rows, members, outputs, chosen, sketch, sketch.shape[1])

    def sum_by_leaf(self, gradients: Array, units: Array, leaves: Array, sums: Array) -> None:
        outputs, nodes, _ = sums.shape
        staged_bytes = nodes * HISTOGRAM_BIN_BYTES
        is_staged = staged_bytes <= _MAX_STAGED_BYTES
        grid = filling_grid(blocks_for(len(leaves), 16 * _THREADS), outputs, 8)
        arguments = (gradients, len(leaves), units, leaves, nodes, int(is_staged), sums)
        _SUM_BY_LEAF(grid, _THREADS, *arguments, shared_bytes=staged_bytes if is_staged else 0)

    def add_leaf_vectors(self, leaves: Array, values: Array, margins: Array, scale: float = 1.0) -> None:
        arguments = (leaves, len(leaves), values, *values.shape, scale, margins)
        _ADD_LEAF_VECTORS(blocks_for(len(leaves), _THREADS), _THREADS, *arguments)
