"""Out-of-bag predictions: each row is predicted by the trees that did not draw it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gpuboost.data.binning.pages import Page
from gpuboost.data.ingest.blocks import EncodedBlock
from gpuboost.engine.boosting.margins import prediction_chunks
from gpuboost.engine.forest.bootstrap import BootstrapSampler
from gpuboost.engine.tree_batches import TreeBatch, slice_trees
from gpuboost.kernels.backend import Backend
from gpuboost.model.ensemble import FOREST_OBJECTIVE, Ensemble
from gpuboost.model.predict.batches import Encoded, shape_of
from gpuboost.runtime.arrays import Array, to_host
from gpuboost.runtime.cpu.threads import Threads

_TRAVERSED_NODE_BYTES = 80  # At the peak, which is in packing.


@dataclass(frozen=True)
class OutOfBagPredictions:
    """The out-of-bag predictions for a run of adjacent rows, with what is needed to score them."""

    first_row: int
    predictions: np.ndarray  # float64 [rows, outputs]; NaN for a row that every tree drew
    labels: np.ndarray  # float32 [rows, targets]; a class is its position
    has_weight: np.ndarray  # bool [rows]

    @classmethod
    def concatenate(cls, parts: Sequence["OutOfBagPredictions"]) -> "OutOfBagPredictions":
        """Join the parts from all ranks, in the order of the rows."""
        parts = sorted(parts, key=lambda part: part.first_row)
        return cls(
            first_row=0,
            predictions=np.concatenate([part.predictions for part in parts]),
            labels=np.concatenate([part.labels for part in parts]),
            has_weight=np.concatenate([part.has_weight for part in parts]),
        )

    @property
    def has_prediction(self) -> np.ndarray:
        return ~np.isnan(self.predictions[:, 0])

    @property
    def is_scored(self) -> np.ndarray:
        return self.has_prediction & self.has_weight

    def class_probabilities(self) -> np.ndarray:
        """Return the predictions with a column for each class, also if there are only two."""
        predictions = self.predictions
        return (
            predictions
            if predictions.shape[1] > 1
            else np.concatenate([1 - predictions, predictions], axis=1)
        )

    def scores(self, has_classes: bool) -> dict[str, list[float]]:
        """Return the score as a model's history holds it."""
        return {"accuracy" if has_classes else "r2": [self._score(has_classes)]}

    def _score(self, has_classes: bool) -> float:
        """Return the accuracy or R², unweighted as in scikit-learn, of the rows that are scored."""
        is_scored = self.is_scored
        if not is_scored.any():
            return np.nan
        labels = self.labels[is_scored].astype(np.float64)
        if has_classes:
            return float((self.class_probabilities()[is_scored].argmax(axis=1) == labels[:, 0]).mean())
        error, spread = ((self.predictions[is_scored] - labels) ** 2).mean(axis=0), labels.var(axis=0)
        return float(np.where(spread > 0, 1 - error / np.where(spread > 0, spread, 1), error == 0).mean())


def predict_out_of_bag(
    blocks: Sequence[EncodedBlock],
    grown: Sequence[TreeBatch],
    sampler: BootstrapSampler,
    backend: Backend,
    threads: Threads,
    chunk_bytes: int,
) -> list[OutOfBagPredictions]:
    """Return the out-of-bag predictions for each of this rank's blocks.

    It reads the rows that are not binned, since the trees of earlier attempts know no bins.
    """
    if not blocks:
        return []
    trees = grown[0].trees
    outputs = trees.value.shape[1] if trees.has_vector_leaves else len(trees) // len(grown[0].rounds)
    totals = [(block, np.zeros((outputs, block.rows)), np.zeros(block.rows, np.int64)) for block in blocks]
    for numbers, ensemble in _tree_groups(grown, outputs, chunk_bytes // 2):
        for block, sums, counts in totals:
            for rows, values in prediction_chunks(
                block, ensemble, 3 * ensemble.rounds * outputs, backend, chunk_bytes // 2
            ):
                is_out = sampler.counts_in(_page_of(block, rows, backend), numbers) == 0
                added = _add_leaves(backend.upload(sums[:, rows]), ensemble, values, is_out, backend, threads)
                sums[:, rows] = backend.download(added)
                counts[rows] += backend.download(is_out.sum(axis=0))
    return [
        OutOfBagPredictions(
            first_row=block.first_row,
            predictions=(sums / np.where(counts, counts, np.nan)).T,
            labels=to_host(_labels_of(block)).T,
            has_weight=_has_weight(block),
        )
        for block, sums, counts in totals
    ]


def _tree_groups(grown: Sequence[TreeBatch], outputs: int, size: int) -> Iterator[tuple[range, Ensemble]]:
    """Yield trees that can be traversed in about `size` bytes. After a fault, one batch has all so far."""
    for batch in grown:
        copies = len(batch.trees) // len(batch.rounds)
        largest = int(np.diff(batch.trees.starts[::copies]).max())
        vector_bytes = batch.trees.value[0].nbytes if batch.trees.has_vector_leaves else 0
        step = max(1, size // ((_TRAVERSED_NODE_BYTES + vector_bytes) * largest))
        for first in range(0, len(batch.rounds), step):
            numbers = batch.rounds[first : first + step]
            trees = slice_trees(batch.trees, first * copies, (first + len(numbers)) * copies)
            yield numbers, Ensemble(trees, FOREST_OBJECTIVE, np.zeros(outputs, np.float32))


def _labels_of(block: EncodedBlock) -> Array:
    return block.label.reshape(-1, block.rows)


def _has_weight(block: EncodedBlock) -> np.ndarray:
    return np.ones(block.rows, bool) if block.weight is None else to_host(block.weight) > 0


def _page_of(block: EncodedBlock, rows: slice, backend: Backend) -> Page:
    weight = None if block.weight is None else backend.upload(block.weight[rows].copy())
    runs = np.array([[0, block.first_row + rows.start]])
    return Page(backend.upload(_labels_of(block)[:, rows].copy()), weight, runs)


def _add_leaves(
    sums: Array, ensemble: Ensemble, values: Encoded, is_out: Array, backend: Backend, threads: Threads
) -> Array:
    """Add the leaves of the out-of-bag rows tree by tree, so that the bits do not depend on the batches."""
    trees = ensemble.trees
    roots = backend.upload(trees.starts[:-1, None])
    nodes = ensemble.leaves(values, range(ensemble.rounds), threads).T + roots
    leaves = backend.upload(trees.value)[nodes]
    if trees.has_vector_leaves:
        leaves = leaves.swapaxes(1, 2)
    for of_tree, mask in zip(leaves.reshape(ensemble.rounds, -1, shape_of(values)[0]), is_out, strict=True):
        sums += of_tree * mask
    return sums
