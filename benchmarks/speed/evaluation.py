"""What scoring an evaluation set adds to a round."""

import statistics
from dataclasses import replace

from benchmarks.shapes import REPEATS, now
from benchmarks.speed import jobs
from benchmarks.speed.reporting import apart, failed, print_header, print_row

# On a GPU: a round with AUC over one without, and a small job's round with its evaluation set.
MAX_AUC_FACTOR, MAX_SMALL_ROUND_MS = 4 / 3, 0.2


def compare(run: jobs.Run) -> list[str]:
    """Print the table, and return the targets that were missed."""
    print_header("Job", "Round, ms: without an evaluation set", "With one")
    times = {}
    for name in ("auc", "small"):
        both = (replace(jobs.JOBS[name], watches=watches) for watches in (False, True))
        times[name] = [apart(round_ms, job, run) for job in both]
        print_row(name, *(f"{one:.2f}" for one in times[name]))
    checks = {
        "AUC": times["auc"][1] <= MAX_AUC_FACTOR * times["auc"][0],
        "small job": times["small"][1] <= MAX_SMALL_ROUND_MS,
    }
    return failed("evaluation", checks) if (run.device, run.scale) == ("cuda", 1) else []


def round_ms(job: jobs.Job, run: jobs.Run) -> float:
    """Return what a further round costs, from calls of two lengths."""
    params, data = job.params | {"device": run.device}, jobs.draw(job, run, seed=0)

    def seconds(rounds: int) -> float:
        start = now(run.device)
        jobs.train_gpuboost(job, params, *data, rounds)
        return now(run.device) - start

    seconds(job.rounds)  # Loads the kernels.
    few, all_rounds = (statistics.median(seconds(n) for _ in range(REPEATS)) for n in (2, job.rounds))
    return 1e3 * (all_rounds - few) / (job.rounds - 2)
