"""Vector leaves beside XGBoost's: the time until a model has XGBoost's held-out loss."""

from dataclasses import replace

import numpy as np

from benchmarks.speed import jobs
from benchmarks.speed.reporting import apart, beside, failed, print_header, print_row

MIN_SPEEDUP = 8  # On a GPU.
MAX_ROUNDS = 3  # Times XGBoost's. A sketch may need more rounds for the same loss.
JOBS = {
    name: replace(jobs.JOBS[name], params=jobs.JOBS[name].params | jobs.VECTOR_LEAVES)
    for name in ("targets", "classes")
}


def compare(run: jobs.Run) -> list[str]:
    """Print the table, and return the targets that were missed."""
    figures = "XGBoost, seconds", "gpuboost", "Times as fast", "Held-out loss: XGBoost", "gpuboost"
    print_header("Job", "Rounds: XGBoost", "gpuboost", *figures)
    missed, run = [], run._replace(seeds=1)
    for name, job in JOBS.items():
        other = apart(jobs.measure, "xgboost", job, run)
        rounds = apart(rounds_to_reach, other.losses[0], job, run)
        own = apart(jobs.measure, "gpuboost", replace(job, rounds=rounds), run)
        losses = f"{other.losses[0]:.4f}", f"{own.losses[0]:.4f}"
        print_row(name, str(job.rounds), str(rounds), *beside(other.seconds, own.seconds), *losses)
        is_fast = (run.device, run.scale) != ("cuda", 1) or other.seconds / own.seconds >= MIN_SPEEDUP
        missed += failed(f"vector leaves on {name}", {"time": is_fast, "loss": own.losses <= other.losses})
    return missed


def rounds_to_reach(loss: float, job: jobs.Job, run: jobs.Run) -> int:
    """Return the fewest rounds that give that held-out loss, or the most that were tried."""
    params, rounds = job.params | {"device": run.device}, MAX_ROUNDS * job.rounds
    scores = jobs.train_gpuboost(job, params, *jobs.draw(job, run, seed=0), rounds)()
    return int(np.append(np.less_equal(scores[:-1], loss), True).argmax()) + 1
