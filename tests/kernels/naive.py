"""Slow, plain versions of the kernels, and a fixture that runs the real ones on the same rows."""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from gpuboost.collective import Communicator, SingleRank
from gpuboost.data.adapters.columns import FeatureKind
from gpuboost.data.adapters.sparse import CsrMatrix
from gpuboost.data.binning.bin_columns import BinColumns, build_bin_columns
from gpuboost.data.ingest.blocks import EncodedBlock, EncodedRows
from gpuboost.data.schema import Feature, Schema
from gpuboost.engine.boosting.params import parse_params
from gpuboost.engine.boosting.quantize import GradientScaling
from gpuboost.engine.memory.plan import TreeBudget
from gpuboost.engine.tree.grower import StaticGrower, make_grower
from gpuboost.engine.tree.inputs import GrowerInputs
from gpuboost.engine.tree.level import LevelBuilder
from gpuboost.kernels.devices import open_backend
from gpuboost.kernels.layouts import SparseLayout
from gpuboost.kernels.structs import CATEGORICAL, MISSING_LEFT, RoundState
from gpuboost.objectives import objective_for
from tests.data.ranks import resident_pages


@dataclass(frozen=True)
class BinColumnsWithSchema(BinColumns):
    schema: Schema


def random_features(rows, features, seed, categories=6):
    """Values and their columns. Every third feature may be categorical, and every second has gaps."""
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(rows, features)).astype(np.float32)
    described, cuts = [], []
    for index in range(features):
        if categories and index % 3 == 2:
            values[:, index] = rng.integers(0, categories, rows)
            described.append(Feature(str(index), FeatureKind.CATEGORY, tuple(range(categories))))
        else:
            described.append(Feature(str(index)))
        cuts.append(
            np.unique(
                rng.normal(size=[254, 9, 0 if categories else 600, 1, 40][index % 5]).astype(np.float32)
            )
        )
        if index % 2:
            values[rng.random(rows) < 0.2, index] = np.nan
    schema = Schema(tuple(described), True)
    return values, BinColumnsWithSchema(**vars(build_bin_columns(schema, cuts)), schema=schema)


def bins_of(values, bin_columns):
    bins = np.zeros((len(values), len(bin_columns)), np.int64)
    for column, (feature, first) in enumerate(
        zip(bin_columns.feature, bin_columns.first_category, strict=True)
    ):
        of_column = values[:, feature]
        if first < 0:
            found = 1 + (bin_columns.cuts[column] <= of_column[:, None]).sum(axis=1)
        else:
            found = np.where((of_column >= first) & (of_column < first + 254), of_column - first + 2, 1)
        bins[:, column] = np.where(np.isnan(of_column), 0, found)
    return bins


def fixed_point(gradients, units):
    scaled = gradients.astype(np.float64) / units
    return np.stack([np.rint(scaled[:, 0]), np.ceil(scaled[:, 1])], axis=1).astype(np.int64)


def histogram(bins, pairs, bin_columns):
    hist = np.zeros((bin_columns.total_bins, 2), np.int64)
    for column in range(len(bin_columns)):
        np.add.at(hist, bin_columns.first_bin[column] + bins[:, column], pairs)
    return hist


def score(gradient, hessian, params):
    pull, damping = max(abs(gradient) - params.reg_alpha, 0), hessian + params.reg_lambda
    step = min(pull / damping, params.loss.max_delta_step or np.inf)
    return 2 * pull * step - damping * step**2


def gain(pairs, goes_right, params):
    sides = [pairs[~goes_right].sum(axis=0), pairs[goes_right].sum(axis=0)]
    if any(hessian <= 0 or hessian < params.min_child_weight for _, hessian in sides):
        return 0
    return score(*sides[0], params) + score(*sides[1], params) - score(*pairs.sum(axis=0), params)


def best_gain(bins, pairs, bin_columns, params):
    """Tries every threshold and every subset of categories, with the missing values on either side."""
    best = 0
    for column, of_column in enumerate(bins.T):
        present = np.unique(of_column[of_column > 0])
        if bin_columns.first_category[column] < 0:
            choices = [present[first:] for first in range(len(present))]
        else:
            choices = [chosen for size in range(len(present)) for chosen in combinations(present, size + 1)]
        for chosen in choices:
            right = np.isin(of_column, chosen)
            best = max(best, gain(pairs, right, params), gain(pairs, right | (of_column == 0), params))
    return best


def best_gain_of_few_categories(codes, pairs, most, params):
    """Tries up to `most` from either end of their order by leaf weight; for 1, each alone."""
    sums = np.stack([np.bincount(codes, of_column) for of_column in pairs.T], axis=1)[np.unique(codes)]
    sums = sums[np.argsort(sums[:, 0] / (sums[:, 1] + params.reg_lambda))]
    sides = sums if most == 1 else [*sums.cumsum(axis=0)[:most], *sums[::-1].cumsum(axis=0)[:most]]
    total = sums.sum(axis=0)
    return max(gain(np.array([side, total - side]), np.array([True, False]), params) for side in sides)


def goes_right(bins, bin_columns, condition, mask):
    of_column = bins[:, condition["column"]]
    present_right = of_column >= condition["bin"]
    if condition["flags"] & CATEGORICAL:
        own = bins[:, bin_columns.feature == bin_columns.feature[condition["column"]]]
        bits = np.unpackbits(mask.view(np.uint8), bitorder="little")
        present_right = bits[own.argmax(axis=1) * 256 + own.max(axis=1)] > 0
    return np.where(of_column == 0, not condition["flags"] & MISSING_LEFT, present_right)


def rows_by_node(bins, bin_columns, tree):
    rows = {0: np.arange(len(bins))}
    for node, condition in enumerate(tree.conditions):
        if condition["left"]:
            right = goes_right(bins[rows[node]], bin_columns, condition, tree.masks[node])
            rows[condition["left"]], rows[condition["left"] + 1] = rows[node][~right], rows[node][right]
    return rows


def depths(tree):
    found = np.zeros(len(tree.conditions), int)
    for node in np.flatnonzero(tree.conditions["left"]):
        found[tree.conditions["left"][node] + np.arange(2)] = found[node] + 1
    return found


def binned(values, bin_columns, device, sparse=False, layout=None, cut=0):
    """In one page, from two blocks if `cut`."""
    blocks = []
    for first, part in [(0, values[:cut]), (cut, values[cut:])][not cut :]:
        is_stored = ~np.isnan(part)
        is_stored[::9] = True  # A stored NaN is missing too.
        stored = CsrMatrix(
            np.r_[0, is_stored.sum(axis=1).cumsum()], is_stored.nonzero()[1], part[is_stored], part.shape[1]
        )
        blocks.append(EncodedBlock(first, stored if sparse else part, np.zeros(len(part), np.float32), None))
    if sparse:
        layout = SparseLayout(
            device.upload(bin_columns.feature), device.upload(bin_columns.first_bin_columns)
        )
    return resident_pages(EncodedRows(blocks, len(values), False), bin_columns, device, layout)


class TreeFixture:
    """Grows one tree on one page, from given gradients."""

    def __init__(
        self,
        device,
        values,
        bin_columns,
        gradients,
        units=(2.0**-18, 2.0**-18),
        key=0,
        pool_bytes=1 << 30,
        sparse=False,
        comm=None,
        layout=None,
        is_wide=False,
        spare_bytes=0,
        **params,
    ):
        self.device, self.bin_columns = device, bin_columns
        self.params = parse_params({"min_child_weight": 1} | params)
        if self.params.reg_lambda is None:
            self.params = replace(self.params, reg_lambda=1.0)
        self.bins, self.units = bins_of(values, bin_columns), np.array(units)
        self.pairs, self.gradients = fixed_point(gradients, self.units), device.upload(gradients)
        self.margins = device.upload(np.zeros(len(values), np.float32))
        data, tables = (
            binned(values, bin_columns, device, sparse, layout=layout),
            bin_columns.tables(device.upload),
        )
        if comm:
            data = replace(data, total_rows=sum(comm.allgather(len(values))))
        (self.page,) = data.bins
        clock = RoundState(device.upload(np.array([key])), device.upload(np.array([self.params.eta])))
        # The objective computes nothing here, but squared error would promise hessians of 1.
        objective = objective_for(self.params.objective or "reg:pseudohubererror", self.params.loss)
        scaling = GradientScaling(1.0, is_wide)
        budget = TreeBudget(pool_bytes, 1 << 28, True, spare_bytes=spare_bytes)
        inputs = GrowerInputs(
            data, bin_columns.schema, bin_columns, tables, budget, self.params, objective, scaling, clock
        )
        self.grower = make_grower(inputs, 1, device, comm or Communicator(SingleRank()))
        is_static = isinstance(self.grower, StaticGrower)
        self.builder = self.grower._builders[0] if is_static else self.grower._levels

    def grow(self):
        self.on_device = self.grower.grow(0, [self.gradients], self.device.upload(self.units), [self.margins])
        self.grower.keep()
        return next(self.grower.collect(1))

    def grow_noting_histograms(self, monkeypatch):
        """Returns the tree, and each level with its histograms."""
        noted, evaluate_splits = [], LevelBuilder.evaluate_splits

        def noting(*arguments, **keywords):
            found = evaluate_splits(*arguments, **keywords)
            noted.append((found.level, self.device.download(found.buffers.histograms).copy()))
            return found

        monkeypatch.setattr(LevelBuilder, "evaluate_splits", noting)
        return self.grow(), noted

    def rows_by_node(self, tree):
        return rows_by_node(self.bins, self.bin_columns, tree)


def fixtures_on_both_devices(comm, values, bin_columns, gradients, **options):
    """Yield a fixture on the CPU and then one on the GPU. Each is valid until the next is asked for."""
    for name in ("cpu", "cuda"):
        with open_backend(name, comm, threads=2) as device:
            yield TreeFixture(device, values, bin_columns, gradients, **options)


def random_gradients(rows, seed):
    rng = np.random.default_rng(seed)
    return np.stack([rng.normal(size=rows), rng.random(rows)], axis=1).astype(np.float32)
