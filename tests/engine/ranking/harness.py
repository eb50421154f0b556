"""Runs an objective or a metric on given margins, spread over ranks and pages."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np

from gpuboost.collective import Communicator, SingleRank
from gpuboost.collective.host import HostTransport
from gpuboost.data.binning.pages import BinnedMatrix, Page
from gpuboost.engine.boosting.interfaces import DatasetContext
from gpuboost.engine.boosting.margins import CachedPage, PredictionCache
from gpuboost.engine.ranking import GRADIENTS, METRICS
from gpuboost.kernels.devices import open_backend
from gpuboost.objectives import ObjectiveParams, objective_for
from gpuboost.objectives.metrics import metric_base_name


@dataclass(frozen=True)
class Case:
    margins: np.ndarray  # [rows] or [outputs, rows]
    labels: np.ndarray  # [rows] or [columns, rows]
    weight: np.ndarray | None = None  # By row, or by group if there are groups.
    sizes: np.ndarray | None = None  # Of the groups.
    objective: str = "reg:squarederror"
    settings: dict = field(default_factory=dict)

    def but(self, **changes):
        return replace(self, **changes)

    @property
    def rows(self):
        return self.margins.shape[-1]

    @property
    def starts(self):
        return np.arange(self.rows + 1) if self.sizes is None else np.r_[0, np.cumsum(self.sizes)]

    def matrix(self, features=None):
        import xgboost

        features = np.zeros((self.rows, 1)) if features is None else features
        return xgboost.DMatrix(
            features, self.labels.T, weight=self.weight, base_margin=self.margins.T, group=self.sizes
        )


def queries(groups=40, longest=60, grades=5, seed=0, **fields):
    """Some groups have one row, some one label, and some one score; scores tie in all."""
    random = np.random.default_rng(seed)
    sizes = np.r_[1, 2, 7, 9, longest, random.integers(1, longest, groups - 5)]
    labels = random.integers(0, grades, sizes.sum()) * (random.random(sizes.sum()) < 0.6)
    margins = np.round(random.normal(labels / grades), 1)
    labels[3:10], margins[10:19] = 0, 0.5
    return Case(np.float32(margins), np.float32(labels), sizes=sizes, **fields)


def gradients(case, device_name="cpu", ranks=1, round_key=1):
    """float32 `[rows, 2]`, from a second call, which must not depend on the first."""

    def compute(context):
        device, objective = context.backend, GRADIENTS[case.objective](context)
        pairs = [device.xp.empty((1, page.rows, 2), np.float32) for page in context.cache.data.pages]
        key = device.upload(np.array([round_key]))
        step = lambda: objective.compute(pairs, key)  # noqa: E731
        step = device.capture(step) if objective.is_capturable else step
        step()
        step()
        return [device.download(of_page)[0] for of_page in pairs]

    results = np.empty((case.rows, 2), np.float32)
    for pages, of_rank in zip(_layout(case, ranks), on_ranks(case, device_name, ranks, compute), strict=True):
        for units, pairs in zip(pages, of_rank, strict=True):
            results[_rows_of(case, units)] = pairs
    return results


def metric(case, name, device_name="cpu", ranks=1):
    """The value, which must be the same on every rank and in two rounds."""

    def measure(context):
        evaluator = METRICS[metric_base_name(name)](context, name)
        for _ in range(2):
            evaluator.measure()
            evaluator.keep()
        return evaluator.collect(2)

    values = np.ravel(on_ranks(case, device_name, ranks, measure))
    np.testing.assert_array_equal(values, np.full(2 * ranks, values[0]))
    return values[0]


def on_ranks(case, device_name, ranks, work):
    layout = _layout(case, ranks)

    def run(transport):
        comm = Communicator(transport)
        with open_backend(device_name, comm, threads=2) as device:
            return work(_setting(case, layout[comm.rank], device, comm))

    if ranks == 1:
        return [run(SingleRank())]
    transports = [HostTransport(rank, ranks, "secret") for rank in range(ranks)]
    addresses = [transport.listen("tcp://127.0.0.1") for transport in transports]

    def connected(transport):
        with closing(transport):
            transport.connect(addresses)
            result = run(transport)
            transport.allgather(None)
            return result

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(connected, transports))


def _layout(case, ranks):
    """The groups or rows of each page of each rank. Of three, the first is empty and the last has gaps."""
    units = np.arange(len(case.starts) - 1)
    if ranks == 1:
        return [[units]]
    a, b, c, d, e = np.array_split(units, 5)
    return [[], [b, d], [np.r_[a, c, e]]]


def _rows_of(case, units):
    chosen = np.zeros(len(case.starts) - 1, bool)
    chosen[units] = True
    return np.flatnonzero(np.repeat(chosen, np.diff(case.starts)))


def _setting(case, pages, device, comm):
    objective = objective_for(case.objective, ObjectiveParams(**case.settings))
    margins, labels, scored = np.atleast_2d(case.margins), np.atleast_2d(case.labels), []
    upload = lambda values: device.upload(np.ascontiguousarray(values, np.float32))  # noqa: E731
    for units in pages:
        rows, sizes = _rows_of(case, units), np.diff(case.starts)[units]
        firsts = np.flatnonzero(np.diff(rows, prepend=-2) > 1)
        page = Page(
            labels=upload(labels[:, rows]),
            weight=None if case.weight is None else upload(np.repeat(case.weight[units], sizes)),
            runs=np.c_[firsts, rows[firsts]],
            group_starts=None if case.sizes is None else np.r_[0, np.cumsum(sizes)],
        )
        scratch = device.xp.empty((objective.link.scratch_rows, len(rows)), np.float32)
        scored.append(CachedPage(page, upload(margins[:, rows]), scratch))
    task = SimpleNamespace(objective=objective, outputs=len(margins))
    return DatasetContext(
        PredictionCache(BinnedMatrix([one.page for one in scored], case.rows, None), scored),
        task,
        device,
        comm,
    )


def groups_of(case):
    return [slice(begin, end) for begin, end in pairwise(case.starts)]


def xgboost_metric(xgboost, case, name):
    params = {"objective": case.objective, "eval_metric": name, **case.settings}
    if case.objective.startswith("multi"):
        params["num_class"] = len(case.margins)
    matrix = case.matrix()
    return float(xgboost.Booster(params, [matrix]).eval(matrix).rpartition(":")[2])


def assert_xgboost_learns_the_same(xgboost, case):
    """XGBoost grows the same trees from our gradients as from its own."""
    matrix = case.matrix(np.random.default_rng(0).integers(0, 4, (case.rows, 3)))
    params = {
        "objective": case.objective,
        "max_depth": 3,
        "min_child_weight": 0,
        "nthread": 1,
        **case.settings,
    }
    ours = xgboost.train(params, matrix, 3, obj=lambda m, _: tuple(gradients(case.but(margins=m)).T.copy()))
    theirs = xgboost.train(params, matrix, 3)
    ours, theirs = (booster.predict(matrix, output_margin=True) - case.margins for booster in (ours, theirs))
    assert abs(theirs).max() > 1e-3
    np.testing.assert_allclose(ours, theirs, atol=2e-6)
