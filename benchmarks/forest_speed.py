"""Times a forest on one GPU beside scikit-learn's on all cores, and prints a Markdown table.

    python -m benchmarks.forest_speed [--trees 16] [--ours-only]

Each library has a process of its own and starts from the same float32 arrays on the host, and the whole `fit`
is timed. cuML's forest is timed too if it is installed, with no target. It exits with 1 if a target is
missed.
"""

import argparse
import statistics
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

from benchmarks.peaks import peak_of_cupy
from benchmarks.shapes import REPEATS, SHAPES, loss_of, make_rows, now
from benchmarks.speed.reporting import apart, beside, failed, is_as_good, print_header, print_row
from gpuboost.runtime.cpu.threads import available_cores

SHAPE, DEPTHS = SHAPES["year"], (16, 32)
MIN_SPEEDUP = 40
# Each library's module, and its fastest setting.
LIBRARIES: dict[str, tuple[str, dict[str, int]]] = {
    "gpuboost": ("gpuboost", {"n_gpus": 1}),
    "scikit-learn": ("sklearn.ensemble", {"n_jobs": -1}),
    "cuML": ("cuml.ensemble", {"n_streams": 16}),
}


class Result(NamedTuple):
    """One library's forest of one depth. The nodes and the peak are measured for gpuboost alone."""

    tree_ms: float
    test_rmse: float
    nodes_per_tree: int = 0
    peak_mb: float = 0


def measure(library: str, trees: int, depth: int) -> Result:
    values, label = (array.get() for array in make_rows(SHAPE))
    module, setting = LIBRARIES[library]
    forest = import_module(module).RandomForestRegressor(
        n_estimators=trees, max_depth=depth, max_features=1 / 3, random_state=0, **setting
    )
    rows = values[: SHAPE.rows], label[: SHAPE.rows]
    # The first fit on a GPU loads the kernels. scikit-learn needs no warm-up, and takes long.
    times = [seconds_to_fit(forest, rows) for _ in range(1 if library == "scikit-learn" else 1 + REPEATS)]
    result = Result(
        tree_ms=statistics.median(times[-REPEATS:]) / trees * 1e3,
        test_rmse=loss_of(forest.predict(values[SHAPE.rows :]), label[SHAPE.rows :], SHAPE.objective),
    )
    if library != "gpuboost":
        return result
    splits = int(sum(forest.model_.importance("weight").values()))
    peak, _ = peak_of_cupy(lambda: forest.fit(*rows))
    return result._replace(nodes_per_tree=2 * splits // trees + 1, peak_mb=peak / 1e6)


def seconds_to_fit(forest: Any, rows: tuple[Any, Any]) -> float:
    start = now()
    forest.fit(*rows)
    return now() - start


def compare(peer: str, trees: int, ours: dict[int, Result]) -> list[str]:
    """Print a table of the peer's forests beside gpuboost's, and return the targets that were missed."""
    print_header("Depth", f"Tree, ms: {peer}", "gpuboost", "Times as fast", f"Test RMSE: {peer}", "gpuboost")
    missed = []
    for depth, own in ours.items():
        other = apart(measure, peer, trees, depth)
        errors = f"{other.test_rmse:.4f}", f"{own.test_rmse:.4f}"
        print_row(str(depth), *beside(other.tree_ms, own.tree_ms), *errors)
        if peer == "scikit-learn":  # There is no target against cuML.
            checks = {
                "time": other.tree_ms >= MIN_SPEEDUP * own.tree_ms,
                "error": is_as_good(own.test_rmse, other.test_rmse),
            }
            missed += failed(f"depth {depth}", checks)
    return missed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--trees", type=int, default=available_cores(), help="By default, one for each core.")
    parser.add_argument("--ours-only", action="store_true")
    options = parser.parse_args()
    ours = {depth: apart(measure, "gpuboost", options.trees, depth) for depth in DEPTHS}
    print_header("Depth", "Nodes a tree", "Tree, ms", "Test RMSE", "Peak, MB")
    for depth, (ms, rmse, nodes, peak) in ours.items():
        print_row(str(depth), f"{nodes:,}", f"{ms:.1f}", f"{rmse:.4f}", f"{peak:,.0f}")
    if options.ours_only:
        return
    peers = ["cuML", "scikit-learn"] if find_spec("cuml") else ["scikit-learn"]
    if missed := [target for peer in peers for target in compare(peer, options.trees, ours)]:
        sys.exit(f"Missed: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
