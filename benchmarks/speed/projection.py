"""Projects a tree's time on many GPUs with the product's cost model. Nothing here is measured."""

from dataclasses import replace

from benchmarks.shapes import PARAMS, PLAIN, Shape
from benchmarks.speed.reporting import gpu_count, print_header, print_row
from gpuboost.engine.boosting.params import BoostingParams
from gpuboost.engine.cost_model import GPU, NETWORK, NVLINK, CostModel, Workload

GPUS = (1, 2, 4, 8, 32, 256)
LINKS = {"NVLink": NVLINK, "100 Gb/s": NETWORK}
_ROWS = [digits * 10**power for power in range(3, 10) for digits in range(10, 100)]


def project() -> list[str]:
    print_header("Projected tree, ms", *map(gpu_count, GPUS), "Rows for a second GPU")
    for link_name, link in LINKS.items():
        for name, shape in PLAIN.items():
            model = CostModel(_workload(shape), GPU, link)
            times = (f"{model.round_seconds(gpus) * 1e3:.2f}" for gpus in GPUS)
            print_row(f"{name}, {link_name}", *times, f"{_rows_for_a_second_gpu(model):,}")
    return []


def _workload(shape: Shape) -> Workload:
    params = BoostingParams(objective=shape.objective, max_depth=PARAMS["max_depth"])
    return Workload.of(params, shape.rows, shape.features)


def _rows_for_a_second_gpu(model: CostModel) -> int:
    """Return the fewest rows, to two digits, with which two GPUs grow a tree faster than one."""
    sized = (replace(model, workload=replace(model.workload, rows=rows)) for rows in _ROWS)
    return next(one.workload.rows for one in sized if one.round_seconds(2) < one.round_seconds(1))
