"""What the plugin costs on a real cluster of separate processes: a reservation, and ordinary tasks.

    python -m benchmarks.sharing_live [--tasks N] [--repeats N]

Exits with 1 if a target is missed.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial

import psutil

import gpuboost as gb
from tests.clusters import start_cluster


def reserve_and_release_ms(repeats=2000):
    with start_cluster(4) as cluster, cluster.client() as client:
        times = []
        for _ in range(200 + repeats):
            start = time.perf_counter()
            gb.reserve(client, 1).release()
            times.append(1000 * (time.perf_counter() - start))
    percentiles = statistics.quantiles(times[200:], n=100)
    return percentiles[49], percentiles[98]


def time_tasks(count, mode):
    """Seconds on the clock, and of the scheduler's CPU. Two workers take the tasks; a third never does."""
    with start_cluster(1, 2, preload=mode != "no plugin") as cluster, cluster.client() as client:
        if mode != "one reserved":
            client.retire_workers(cluster.labelled)
        scheduler = psutil.Process(cluster.processes[0].pid)
        graph = {f"task-{index}": (abs, index) for index in range(count)}
        with cluster.client() as holder, gb.reserve(holder, 1) if mode == "one reserved" else nullcontext():
            start, cpu = time.perf_counter(), sum(scheduler.cpu_times()[:2])
            assert client.get(graph, list(graph))[-1] == count - 1
            return time.perf_counter() - start, sum(scheduler.cpu_times()[:2]) - cpu


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    median, worst = reserve_and_release_ms()
    print(f"Reserve and release: median {median:.2f} ms, 99% {worst:.2f} ms", flush=True)

    runs = {mode: [] for mode in ("no plugin", "plugin", "one reserved")}
    # Side by side where there are cores for it, else in turns: a drift in speed must fall on all alike.
    at_once = len(runs) if os.cpu_count() >= 4 * len(runs) else 1
    with ProcessPoolExecutor(at_once, multiprocessing.get_context("spawn")) as pool:
        for _ in range(args.repeats):
            for mode, times in zip(runs, pool.map(partial(time_tasks, args.tasks), runs), strict=True):
                runs[mode].append(times)
                print(f"  {mode}: {times[0]:.1f} s, scheduler {times[1]:.1f} s", flush=True)
    print(f"{args.tasks:,} tasks:")
    slowdowns = []
    for mode, times in runs.items():
        (clock, cpu), (base, _) = (
            map(statistics.median, zip(*each, strict=True)) for each in (times, runs["no plugin"])
        )
        slowdowns.append(clock / base - 1)
        print(f"{mode}: {clock:.1f} s ({slowdowns[-1]:+.1%}), scheduler {cpu:.1f} s")
    sys.exit(0 if median < 5 and max(slowdowns) < 0.03 else 1)


if __name__ == "__main__":
    main()
