"""Slow, plain versions of the kernels, and a bench that runs the real ones on the same rows."""

from itertools import combinations

import numpy as np

from gpuboost.data.columns import Kind
from gpuboost.data.lanes import lay_out
from gpuboost.data.schema import Feature, Schema
from gpuboost.engine.device import as_records
from gpuboost.engine.params import Params
from gpuboost.engine.structures import (
    CANDIDATE,
    CATEGORICAL,
    MASK_WORDS,
    MISSING_LEFT,
    NODE,
    RULE,
    Search,
    Tree,
    TreeShape,
)


def random_features(rows, features, seed, categories=6):
    """Values, and lanes for them. Every third feature is categorical, and every second has missing values."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(rows, features)).astype(np.float32)
    described, cuts = [], []
    for index in range(features):
        if index % 3 == 2:
            values[:, index] = rng.integers(0, categories, rows)
            described.append(Feature(str(index), Kind.CATEGORY, tuple(range(categories))))
        else:
            described.append(Feature(str(index)))
        cuts.append(np.unique(rng.normal(size=[254, 9, 0, 1, 40][index % 5]).astype(np.float32)))
        if index % 2:
            values[rng.random(rows) < 0.2, index] = np.nan
    return values, lay_out(Schema(tuple(described), True), cuts)


def bins_of(values, lanes):
    bins = np.zeros((len(values), len(lanes)), np.int64)
    for lane, (feature, first) in enumerate(zip(lanes.feature, lanes.first_category, strict=True)):
        column = values[:, feature]
        if first < 0:
            found = 1 + (lanes.cuts[lane] <= column[:, None]).sum(axis=1)
        else:
            found = np.where((column >= first) & (column < first + 254), column - first + 2, 1)
        bins[:, lane] = np.where(np.isnan(column), 0, found)
    return bins


def fixed_point(gradients, units):
    scaled = gradients.astype(np.float64) / units
    return np.stack([np.rint(scaled[:, 0]), np.ceil(scaled[:, 1])], axis=1).astype(np.int64)


def histogram(bins, pairs, lanes):
    cells = np.zeros((lanes.cells, 2), np.int64)
    for lane in range(len(lanes)):
        np.add.at(cells, lanes.first_cell[lane] + bins[:, lane], pairs)
    return cells


def score(gradient, hessian, params):
    return max(abs(gradient) - params.reg_alpha, 0) ** 2 / (hessian + params.reg_lambda)


def gain(pairs, goes_right, params):
    sides = [pairs[~goes_right].sum(axis=0), pairs[goes_right].sum(axis=0)]
    if any(hessian <= 0 or hessian < params.min_child_weight for _, hessian in sides):
        return 0
    return score(*sides[0], params) + score(*sides[1], params) - score(*pairs.sum(axis=0), params)


def best_gain(bins, pairs, lanes, params):
    """Tries every threshold and every subset of categories, with the missing values on either side."""
    best = 0
    for lane, column in enumerate(bins.T):
        present = np.unique(column[column > 0])
        if lanes.first_category[lane] < 0:
            choices = [present[first:] for first in range(len(present))]
        else:
            choices = [chosen for size in range(len(present)) for chosen in combinations(present, size + 1)]
        for chosen in choices:
            right = np.isin(column, chosen)
            best = max(best, gain(pairs, right, params), gain(pairs, right | (column == 0), params))
    return best


def goes_right(bins, rule, mask):
    column = bins[:, rule["lane"]]
    in_mask = np.unpackbits(mask.view(np.uint8), bitorder="little")[column] > 0
    present_right = in_mask if rule["flags"] & CATEGORICAL else column >= rule["bin"]
    return np.where(column == 0, not rule["flags"] & MISSING_LEFT, present_right)


def rows_by_node(bins, tree):
    rows = {0: np.arange(len(bins))}
    for node, rule in enumerate(tree.rules):
        if rule["left"]:
            right = goes_right(bins[rows[node]], rule, tree.masks[node])
            rows[rule["left"]], rows[rule["left"] + 1] = rows[node][~right], rows[node][right]
    return rows


class Bench:
    """One page and one tree on a device, stepped a kernel at a time."""

    def __init__(self, device, values, lanes, gradients, units=(2.0**-18, 2.0**-18), **params):
        self.device, self.lanes, self.params = device, lanes, Params(**params)
        self.bins, self.units = bins_of(values, lanes), np.array(units)
        self.pairs = fixed_point(gradients, self.units)
        self.shape = TreeShape(self.params.max_depth, len(values))
        self.tables, self.gradients = lanes.tables(device.upload), device.upload(gradients)
        self.page = device.new_bins(len(values), len(lanes), True)
        device.bin_rows(device.upload(values), self.tables, self.page, 0)
        self.routes = device.new_routes(len(values), self.shape)
        nodes, widest = self.shape.nodes, self.shape.widest_split_level
        starts = np.array([0, 1] + [0] * self.params.max_depth, np.int32)
        self.tree = Tree(
            device.zeros((nodes,), NODE),
            device.zeros((nodes,), RULE),
            device.zeros((nodes, MASK_WORDS), np.uint32),
            device.upload(starts),
        )
        self.search = Search(
            device.zeros((self.shape.slots, lanes.cells, 2), np.int64),
            device.zeros((widest, len(lanes)), CANDIDATE),
            device.zeros((widest,), np.int64),
            device.upload(self.units),
        )

    def build(self, depth):
        if depth:
            self.device.route_rows(self.page, self.routes, self.tree, self.shape.level(depth - 1))
        level = self.device.narrow(self.tree, self.shape.level(depth))
        if level.pairs:
            arguments = (self.page, self.gradients, self.routes, self.tree, level, self.tables, self.search)
            self.device.build_histograms(*arguments)

    def split(self, depth):
        for step in (self.device.find_splits, self.device.apply_splits):
            step(self.tree, self.shape.level(depth), self.tables, self.search, self.params.for_splits)

    def grow(self):
        for depth in range(self.params.max_depth):
            self.build(depth)
            self.split(depth)
        return self.grown()

    def grown(self):
        nodes, rules, masks, starts = (self.device.download(array) for array in self.tree)
        size = starts.max()
        return Tree(as_records(nodes, NODE)[:size], as_records(rules, RULE)[:size], masks[:size], starts)

    def histograms(self):
        return self.device.download(self.search.histograms)


def random_gradients(rows, seed):
    rng = np.random.default_rng(seed)
    return np.stack([rng.normal(size=rows), rng.random(rows)], axis=1).astype(np.float32)
