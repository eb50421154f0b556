"""Times gpuboost beside its peers through the public API, and prints Markdown tables.

trees       binning, a round, prediction and memory on one GPU, beside XGBoost and Falcata
jobs        thirteen whole jobs with evaluation sets, categories and sampling, beside XGBoost
evaluation  a round with and without an evaluation set
vectors     vector leaves for 64 targets and for 100 classes, beside XGBoost's
prediction  deep and shallow trees, for many rows and for few, beside XGBoost
calls       whole calls on dask-cuda workers, beside xgboost.dask, which listens on all interfaces
first-job   the first call on new workers, with nothing compiled
cpu         the CPU engine beside XGBoost's hist
projection  a tree on 2 to 256 GPUs, as the cost model projects it; this part needs no GPU

Each system has a process of its own, and each time is a median of three. It exits with 1 if a target is
missed. The flights are read from the folder that GPUBOOST_TEST_DATA names, and are left out without it.
bonsai-gbt and nvForest are timed too if they are installed, with no target.
"""

import argparse
import sys

from benchmarks.shapes import SHAPES
from benchmarks.speed import calls, cpu, evaluation, jobs, prediction, projection, trees, vector_leaves

PARTS = {
    "trees": lambda options: trees.compare(options.shapes),
    "jobs": lambda options: jobs.compare(options.jobs, options.run),
    "evaluation": lambda options: evaluation.compare(options.run),
    "vectors": lambda options: vector_leaves.compare(options.run),
    "prediction": lambda options: [
        target for device in dict.fromkeys([options.device, "cpu"]) for target in prediction.compare(device)
    ],
    "calls": lambda options: calls.compare(options.gpus),
    "first-job": lambda options: calls.time_first_job(options.gpus),
    "cpu": lambda options: cpu.compare(options.threads),
    "projection": lambda options: projection.project(),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.speed",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES), help="for trees")
    parser.add_argument("--jobs", nargs="+", choices=jobs.JOBS, default=list(jobs.JOBS))
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="for jobs, evaluation, vectors, prediction"
    )
    parser.add_argument("--scale", type=float, default=1, help="the part of their rows that the jobs take")
    parser.add_argument("--seeds", type=int, default=1, help="how many draws of the data each job runs on")
    parser.add_argument("--gpus", type=int, default=1, help="how many of this host's GPUs the calls use")
    parser.add_argument("--threads", nargs="+", type=int, default=[2, 16], help="for cpu")
    options = parser.parse_args()
    options.run = jobs.Run(options.device, options.scale, options.seeds)
    if missed := [target for part in options.parts for target in PARTS[part](options)]:
        sys.exit(f"Missed: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
