"""Restates a grown batch as the model's trees, on the device: a deep tree has too many nodes for the host.

A leaf of the model holds one number, so a tree is written once for each output. A class's copy ends wherever
the class has no rows, which keeps most copies small.
"""

import numpy as np

from gpuboost.data.lanes import BINS, FIRST_CATEGORY_BIN, NUMERIC, Lanes
from gpuboost.engine.device import Device
from gpuboost.engine.forest.grower import Growth
from gpuboost.engine.forest.searching import Batch
from gpuboost.engine.forest.structures import ANY_SPLIT, BIN, LANE, LEFT_SUMS, MASK, RANK
from gpuboost.model.trees import LEAF, LOWEST_VALUE, Trees
from gpuboost.runtime.arrays import Array

_FLOAT32 = np.finfo(np.float32)


class Assembler:
    def __init__(self, lanes: Lanes, device: Device) -> None:
        self._lanes, self._device, self._xp = lanes, device, device.xp
        thresholds = np.zeros((len(lanes), BINS), np.float32)
        thresholds[:, 1], thresholds[:, 2:] = LOWEST_VALUE, lanes.cuts[:, :-2]
        self._threshold_bits = device.upload(thresholds.view(np.int32).ravel())
        self._features = device.upload(lanes.feature)
        self._has_categories = bool((lanes.first_category != NUMERIC).any())

    def assemble(self, growth: Growth, batch: Batch) -> Trees:
        """Tree by tree, and within a tree output by output."""
        xp, roots = self._xp, len(growth.trees[0])
        tree, parents = self._joined(growth.trees), self._joined([xp.empty(0, np.int64), *growth.parents])
        amounts, cover = self._amounts(self._joined(growth.sums) * batch.criterion.factors[tree], batch)
        outputs = amounts.shape[1]
        is_split = self._is_split(parents, amounts, growth, batch)
        is_kept = xp.ones(is_split.shape, bool)
        is_kept[roots::2] = is_kept[roots + 1 :: 2] = is_split[parents]

        # A copy is a node in one output's tree.
        copies = xp.flatnonzero(is_kept)
        copy_tree = tree[copies // outputs] * outputs + copies % outputs
        order = xp.argsort(copy_tree, kind="stable")
        copies, copy_tree = copies[order], copy_tree[order]
        starts = xp.searchsorted(copy_tree, xp.arange(roots * outputs + 1))
        numbers = xp.empty(is_kept.size, np.int64)
        numbers[copies] = xp.arange(len(copies)) - starts[copy_tree]
        nodes = copies // outputs
        by_node = {
            "starts": starts,
            "value": self._float32(amounts.ravel()[copies] / cover[nodes]),
            "cover": self._float32(cover[nodes]),
        }

        split_of = xp.empty(len(tree), np.int64)
        split_of[parents] = xp.arange(len(parents))
        inner = xp.flatnonzero(is_split.ravel()[copies])
        splits = split_of[nodes[inner]]
        finds = self._joined(growth.finds or [xp.empty((0, LEFT_SUMS), np.int64)])[splits]
        left = numbers[(roots + 2 * splits) * outputs + copies[inner] % outputs]
        by_split = self._rules(finds, left, is_split.sum(axis=1)[nodes[inner]])
        for name, (values, in_leaves) in by_split.items():
            by_node[name] = xp.full(len(copies), in_leaves, values.dtype)
            by_node[name][inner] = values
        arrays = {name: self._device.download(array) for name, array in by_node.items()}
        arrays["threshold"] = arrays["threshold"].view(np.float32)
        return Trees(**arrays, **self._categories(finds, inner, len(copies)))

    def _joined(self, parts: list[Array]) -> Array:
        """It empties the list, to free the parts."""
        whole = self._xp.concatenate(parts)
        parts.clear()
        return whole

    def _amounts(self, sums: Array, batch: Batch) -> tuple[Array, Array]:
        """Each node's weighted sum for each output, and its weight."""
        if not batch.channels.has_classes:
            return sums[:, 2:].copy(), sums[:, 1].copy()
        weight = sums[:, 1].copy()
        for channel in range(2, sums.shape[1]):  # A reduction would add in each device's own order.
            weight += sums[:, channel]
        return sums[:, 2 if sums.shape[1] == 3 else 1 :].copy(), weight

    def _is_split(self, parents: Array, amounts: Array, growth: Growth, batch: Batch) -> Array:
        """bool `[nodes, outputs]`."""
        is_split = self._xp.zeros(amounts.shape, bool)
        is_split[parents] = True
        if growth.is_chosen is not None:
            is_split &= self._device.upload(growth.is_chosen)[:, None]
        if batch.channels.has_classes and amounts.shape[1] > 1:
            is_split &= amounts > 0
        return is_split

    def _rules(self, finds: Array, left: Array, copies: Array) -> dict[str, tuple[Array, int]]:
        """The fields of splits, each with its value in a leaf. A gain is shared among its copies."""
        return {
            "left": (left.astype(np.int32), LEAF),
            "right": ((left + 1).astype(np.int32), LEAF),
            "feature": (self._features[finds[:, LANE]], 0),
            "threshold": (self._threshold_bits[finds[:, LANE] * BINS + finds[:, BIN]], 0),
            "missing_left": (finds[:, MASK] & 1 == 0, 0),
            "gain": (self._float32((finds[:, RANK] - ANY_SPLIT).view(np.float64) / copies), 0),
        }

    def _float32(self, values: Array) -> Array:
        """Tiny values become zero on both devices, as CuPy would make them."""
        within = values.clip(float(_FLOAT32.min), float(_FLOAT32.max))
        return self._xp.where(abs(values) < float(_FLOAT32.tiny), 0.0, within).astype(np.float32)

    def _categories(self, finds: Array, inner: Array, nodes: int) -> dict[str, np.ndarray]:
        starts, categories = np.zeros(nodes + 1, np.int64), np.empty(0, np.int32)
        if self._has_categories:
            chosen = self._xp.flatnonzero(finds[:, BIN] == 0)
            own, places = self._device.download(finds[chosen]), self._device.download(inner[chosen])
            bits = np.unpackbits(own[:, MASK:].copy().view(np.uint8), axis=1, bitorder="little")
            split, category = np.nonzero(bits[:, FIRST_CATEGORY_BIN:])
            categories = (self._lanes.first_category[own[split, LANE]] + category).astype(np.int32)
            starts[places + 1] = np.bincount(split, minlength=len(own))
            np.cumsum(starts, out=starts)
        return {"category_starts": starts, "categories": categories}
