"""The prediction cache, which holds a dataset's margins under the trees so far.

It also has the two summaries of a dataset that objectives and metrics share: the total weight and the range
of the labels.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from gpuboost.collective import Communicator
from gpuboost.data.adapters.sparse import CsrMatrix
from gpuboost.data.binning.pages import BinnedMatrix, Page
from gpuboost.data.ingest.blocks import EncodedBlock, EncodedRows
from gpuboost.engine.task import LearningTask
from gpuboost.errors import DataError
from gpuboost.kernels import exact_sum
from gpuboost.kernels.backend import Backend
from gpuboost.model.derived import DerivedFeatures
from gpuboost.model.ensemble import Ensemble
from gpuboost.runtime.arrays import Array
from gpuboost.runtime.cpu.threads import Threads

# Rows times trees. A GPU traverses so many in well under a second, and cannot be stopped meanwhile.
_MAX_TRAVERSALS = 1 << 31


@dataclass(frozen=True)
class CachedPage:
    """One page of rows, with their margins."""

    page: Page
    margins: Array  # float32 [outputs, rows]
    scratch: Array  # For the link.


@dataclass(eq=False)
class PredictionCache:
    """The margins of one rank's rows of a dataset, which each new tree updates in place."""

    data: BinnedMatrix
    pages: list[CachedPage]


def require_margin_width(rows: EncodedRows, outputs: int) -> None:
    """Raise unless `base_margin` is absent or has a column for each output."""
    if (columns := rows.margin_columns) not in (0, outputs):
        given = "1 column" if columns == 1 else f"{columns} columns"
        expected = "1 output" if outputs == 1 else f"{outputs} outputs"
        raise DataError(
            f"base_margin has {given}, but the model has {expected}. "
            "Give a column for each class, target or quantile."
        )


def predict_margins(
    ensemble: Ensemble,
    rows: EncodedRows,
    backend: Backend,
    threads: Threads,
    chunk_bytes: int,
    append_derived: Callable[[DerivedFeatures, Array, slice], Array] | None = None,
) -> Array:
    """Return the margins of this rank's rows, as float32 `[outputs, rows]`.

    The rows are not yet binned, so any trees will do. The predictor adds the same leaves in the same order as
    training did, so it gives the same bits. `append_derived` replaces the model's own look-up of its derived
    features, for a range of the rank's rows.
    """
    results, derived = ensemble.outputs + ensemble.derived.row_bytes // 4, ensemble.derived
    # Always a copy, so that the trees leave the GPU with it.
    ensemble = replace(ensemble, derived=DerivedFeatures() if append_derived else derived)
    margins, filled = backend.row_array((ensemble.outputs, rows.local_rows), np.float32), 0
    for block in rows.blocks:
        base, of_block = block.base_margin, margins[:, filled : filled + block.rows]
        for span, values in prediction_chunks(block, ensemble, results, backend, chunk_bytes):
            if append_derived:
                values = append_derived(derived, values, slice(filled + span.start, filled + span.stop))
            start = None if base is None else backend.upload(base[:, span])
            of_block[:, span] = ensemble.margins(values, range(ensemble.rounds), threads, start)
        filled += block.rows
    return margins


def prediction_chunks(
    block: EncodedBlock, ensemble: Ensemble, results: int, backend: Backend, chunk_bytes: int
) -> Iterator[tuple[slice, Array | CsrMatrix]]:
    """Yield a block's rows on the device, in chunks that leave room for `results` numbers a row."""
    features = block.values
    if isinstance(features, CsrMatrix):
        width = 4 * ((block.entries or 0) // block.rows + 1)
    else:
        width = features.shape[1]
    step = min(_MAX_TRAVERSALS // max(len(ensemble.trees), 1), chunk_bytes // (8 * (width + results))) + 1
    for begin in range(0, block.rows, step):
        end = min(begin + step, block.rows)
        yield slice(begin, end), _upload_rows(features, begin, end, backend)
        backend.wait()


def _upload_rows(features: Array | CsrMatrix, begin: int, end: int, backend: Backend) -> Array | CsrMatrix:
    if not isinstance(features, CsrMatrix):
        return backend.upload(features[begin:end])
    indptr = features.indptr[begin : end + 1]
    part = slice(int(indptr[0]), int(indptr[-1]))
    indptr, indices, data = map(
        backend.upload, (indptr - part.start, features.indices[part], features.data[part])
    )
    return CsrMatrix(indptr, indices, data, features.width)


def init_prediction_cache(
    data: BinnedMatrix, task: LearningTask, empty_model: Ensemble, initial: Array | None, backend: Backend
) -> PredictionCache:
    """Start a cache from `initial`, the margins under earlier trees, or else from the base margins."""
    base = np.broadcast_to(task.objective.link.base_margin(empty_model.base_score), task.outputs).tolist()
    pages, first = [], 0
    for page in data.pages:
        margins = backend.row_array((task.outputs, page.rows), np.float32)
        if initial is not None:
            margins[:] = initial[:, first : first + page.rows]
        elif page.base_margin is not None:
            margins[:] = page.base_margin
        else:  # This compiles faster than CuPy's assignment.
            for of_output, value in zip(margins, base, strict=True):
                backend.apply(_unchanged, (float(value),), (of_output,))
        scratch = backend.row_array((task.objective.link.scratch_rows, page.rows), np.float32)
        pages.append(CachedPage(page, margins, scratch))
        first += page.rows
    return PredictionCache(data, pages)


def _unchanged(value: Array) -> Array:
    return value


def total_weight(
    data: BinnedMatrix, backend: Backend, comm: Communicator, max_weight: float | None = None
) -> float:
    """Return the exact sum of the weights on all ranks, each clipped to `max_weight`."""
    limbs = backend.zeros((1, 1, exact_sum.LIMBS), np.int64)
    unweighted = 0
    for page in data.pages:
        if page.weight is None:
            unweighted += page.rows
            continue
        weight = page.weight
        if max_weight is not None:
            weight = backend.xp.minimum(weight, np.float32(max_weight))
        backend.add_exactly(weight.reshape(1, -1, 1), limbs)
    total = exact_sum.to_float(comm.allreduce(backend.download(limbs))[0, 0])
    total += sum(comm.allgather(unweighted))
    if not 0 < total < np.inf:
        raise DataError(
            f"The weights add up to {total:g}. Their sum must be above zero, and each below 1e37."
        )
    return total


def label_range(data: BinnedMatrix, comm: Communicator) -> tuple[float, float]:
    """Return the minimum and maximum label, over all ranks' rows that have any weight."""
    extremes = []
    for page in data.pages:
        # Each result is a round trip to the device, so columns are taken together where they can be.
        for labels in [page.labels.ravel()] if page.weight is None else page.labels:
            counted = labels if page.weight is None else labels[page.has_weight]
            if len(counted):
                extremes += [float(counted.min()), float(counted.max())]
    extremes = [end for of_rank in comm.allgather(extremes) for end in of_rank]
    return min(extremes), max(extremes)
