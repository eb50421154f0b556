"""Drives the real policy with a simulated clock: 1,000 GPUs and 50 users who want more than there is.

python benchmarks/sharing_simulation.py [--jobs N] [--only shares|cost|elastic]

The last part instead loads a cluster to 60%, and compares fixed sizes with half of the jobs elastic.
Exits with 1 if a target is missed.
"""

import argparse
import heapq
import itertools
import math
import random
import statistics
import sys
import time
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

from scheduler_plugins import policy
from scheduler_plugins.policy import WHOLE_GPU, Request, Settings, Team

HOSTS, GPUS_PER_HOST = 125, 8
GPUS = HOSTS * GPUS_PER_HOST
WEIGHTS = {"a": 5, "b": 4, "c": 3, "d": 2, "e": 2}
USERS_PER_TEAM = 10
# The first users of a team submit a tenth as much as the others: less than their share.
LIGHT_USERS = 2
SIZES = {0.25: 6, 0.5: 4, 1: 36, 2: 16, 4: 15, 8: 14, 16: 5, 32: 3, 64: 1}
LARGE = 32
MEDIAN_SECONDS, SPREAD = 1200, 1.0
# Every team submits alike, and so much that even the one with the largest share wants more.
LOAD = 1.7
WAITING = 10_000

ELASTIC_LOAD, ELASTIC_JOBS = 0.6, 10_000
ELASTIC_HOSTS = (8, HOSTS)  # A job asks for at most a quarter of the cluster.
GROWTH = 4  # An elastic job's range is from its fixed size to this many times that.
SPEED_EXPONENT = 0.7  # Twice the GPUs make it 1.62 times as fast.
RESIZE_SECONDS = 20  # Without progress, after each resize.
STEP_SECONDS = 2  # From a notice to the end of the round, with the workers vacated.


@dataclass
class Job:
    request: Request
    gpus: float
    arrives: float
    lasts: float
    is_light: bool
    starts: float = math.inf


def make_jobs(seed, load=LOAD, cluster_gpus=GPUS):
    """Poisson arrivals. A time limit is one to three times what the job needs."""
    rng = random.Random(seed)
    sizes = {size: weight for size, weight in SIZES.items() if size <= cluster_gpus / 4}
    mean_gpus = statistics.fmean(sizes, weights=sizes.values())
    rate = load * cluster_gpus / (mean_gpus * MEDIAN_SECONDS * math.exp(SPREAD**2 / 2))
    eagerness = [0.1] * LIGHT_USERS + [1] * (USERS_PER_TEAM - LIGHT_USERS)
    now = 0.0
    for number in itertools.count():
        now += rng.expovariate(rate)
        team, (user,) = rng.choice(list(WEIGHTS)), rng.choices(range(USERS_PER_TEAM), eagerness)
        (gpus,) = rng.choices(list(sizes), sizes.values())
        lasts = rng.lognormvariate(math.log(MEDIAN_SECONDS), SPREAD)
        size = {"count": math.ceil(gpus), "fraction": int(min(gpus, 1) * WHOLE_GPU)}
        limit = lasts * rng.uniform(1, 3)
        request = Request(str(number), user=f"{team}{user}", team=team, time_limit=limit, **size)
        yield Job(request, gpus, now, lasts, user < LIGHT_USERS)


class Simulation:
    def __init__(self, settings, hosts=HOSTS):
        self.now = 0.0
        self.allocator = policy.Allocator(lambda: self.now, settings=settings)
        self.costs = []  # Seconds for each event.
        self.preemptions = 0
        self._jobs = {}
        self._agenda, self._order = [], itertools.count()
        for host, index in itertools.product(range(hosts), range(GPUS_PER_HOST)):
            peers = frozenset(f"{host}-{other}" for other in range(GPUS_PER_HOST) if other != index)
            gpu = policy.Gpu(f"{host}-{index}", "H100", 80 * 2**30, peers)
            self._tell(policy.WorkerJoined(policy.Worker(f"tcp://{host}:{index}", f"host-{host}", gpu=gpu)))

    @property
    def waiting(self):
        return len(self.allocator.cluster.queue.pending)

    def submit(self, job):
        self._jobs[job.request.id] = job
        self._tell(policy.Requested(job.request))

    def run_until(self, when):
        while self.step(when):
            pass
        self.now = max(self.now, when)

    def step(self, before=math.inf):
        """Let the next job end or the next deadline pass. False if nothing happens until then."""
        next_end = self._agenda[0][0] if self._agenda else math.inf
        deadline = self.allocator.next_deadline() or math.inf
        if min(next_end, deadline) >= before:
            return False
        self.now = min(next_end, deadline)
        if deadline < next_end:
            self._tell(policy.Tick())
        else:
            heapq.heappop(self._agenda)[-1]()
        return True

    def _after(self, seconds, action, *args):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), partial(action, *args)))

    def _end(self, id):
        if allocation := self.allocator.cluster.allocations.get(id):
            self._tell(policy.Ended(id))
            self._tell(policy.Vacated(id, [worker.address for worker in allocation.occupied.values()]))

    def _tell(self, event):
        start = time.perf_counter()
        decisions = self.allocator.handle(event)
        self.allocator.cluster.inventory.take_cordon_changes()  # As the plugin does after every event.
        self.costs.append(time.perf_counter() - start)
        for decision in decisions:
            self._execute(decision, self._jobs[decision.id])

    def _execute(self, decision, job):
        if isinstance(decision, policy.Allocate):
            job.starts = self.now
            self._after(job.lasts, self._end, decision.id)
        elif isinstance(decision, policy.Preempt):
            self.preemptions += 1
        elif isinstance(decision, policy.Revoke):
            self._after(0, self._end, decision.id)
        else:
            raise SystemExit(f"Job {decision.id} was dismissed: {decision.reason}")


@dataclass
class Stretch:
    """The time for which an elastic job keeps the same workers."""

    ranks: tuple
    speed: float  # Compared with its fixed size.
    work: float  # What is left at its start, in seconds at its fixed size.
    works_from: float

    def work_left(self, now):
        return self.work - max(0, now - self.works_from) * self.speed


class ElasticSimulation(Simulation):
    """Elastic jobs pay for each resize, and wish to grow only while the rest of the job would repay it."""

    def __init__(self, settings, hosts):
        self.resizes = self.out_of_time = 0
        self.ends = {}
        self._stretches = {}
        super().__init__(settings, hosts)

    def _execute(self, decision, job):
        id = decision.id
        if not job.request.elastic:
            super()._execute(decision, job)
            self.ends[id] = job.starts + job.lasts
        elif isinstance(decision, policy.Allocate):
            job.starts, earlier = min(job.starts, self.now), self._stretches.get(id)
            self._begin(
                job, decision.ranks, earlier.work if earlier else job.lasts, RESIZE_SECONDS if earlier else 0
            )
        elif isinstance(decision, policy.ResizeNotice):
            if decision.joining or decision.leaving:
                self._after(STEP_SECONDS, self._if_unchanged(id, self._tell), policy.Paused(id))
        elif isinstance(decision, policy.Resize):
            earlier, self.resizes = self._stretches[id], self.resizes + 1
            self._after(0, self._tell, policy.Vacated(id, [worker.address for worker in earlier.ranks]))
            self._begin(job, decision.ranks, earlier.work_left(self.now), RESIZE_SECONDS)
        else:  # Resizes have cost it its time limit. It queues again, and resumes from a checkpoint.
            earlier, self.out_of_time = self._stretches[id], self.out_of_time + 1
            self._stretches[id] = replace(earlier, work=earlier.work_left(self.now))
            self._after(0, self._end, id)
            self._after(0, self.submit, job)

    def _begin(self, job, ranks, work, pause):
        id, request = job.request.id, job.request
        speed = (len(ranks) / request.count) ** SPEED_EXPONENT
        self._stretches[id] = Stretch(ranks, speed, work, self.now + pause)
        self._after(pause + work / speed, self._if_unchanged(id, self._finish), id)
        # Growing repays while doubling its size would save more than two resizes cost.
        repaying = 2 * RESIZE_SECONDS / (1 - 2**-SPEED_EXPONENT)
        wish, seconds = self._if_unchanged(id, self._wish), work / speed - repaying
        if seconds > 0:
            self._after(0, wish, id, request.count + request.extra)
        self._after(pause + seconds if seconds > 0 else 0, wish, id, len(ranks))

    def _if_unchanged(self, id, action):
        stretch = self._stretches[id]
        return lambda *args: self._stretches.get(id) is stretch and action(*args)

    def _wish(self, id, workers):
        self._tell(policy.Wished(id, policy.SizeWish(workers, resize_seconds=RESIZE_SECONDS)))

    def _finish(self, id):
        self.ends[id] = self.now
        del self._stretches[id]
        self._end(id)


def simulate(jobs, simulation):
    for job in jobs:
        simulation.run_until(job.arrives)
        simulation.submit(job)
    simulation.run_until(math.inf)
    return jobs


def in_arrival_order(jobs):
    """To the policy, one user without time limits is a plain queue."""
    plain = [
        replace(job, request=replace(job.request, user="", team="", time_limit=math.inf)) for job in jobs
    ]
    simulation = Simulation(Settings())
    for job in plain:
        simulation.run_until(job.arrives)
        while simulation.waiting >= 100:  # The rest can wait outside, since none may overtake.
            simulation.step()
        simulation.submit(job)
    simulation.run_until(math.inf)
    return [replace(job, starts=ran.starts) for job, ran in zip(jobs, plain, strict=True)]


def gpu_seconds_by_team(jobs):
    """From the first arrival to the last, while there is overload."""
    used = Counter()
    for job in jobs:
        used[job.request.team] += job.gpus * max(0, min(job.lasts, jobs[-1].arrives - job.starts))
    return used


def report_shares(count):
    jobs = list(itertools.islice(make_jobs(seed=1), count))
    settings = Settings({name: Team(weight) for name, weight in WEIGHTS.items()})
    runs = {"arrival order": in_arrival_order(jobs), "gpuboost": simulate(jobs, Simulation(settings))}
    print(f"{count:,} jobs over {jobs[-1].arrives / 86400:.1f} days\n")
    print(f"{'':48}{''.join(f'{name:>16}' for name in runs)}")

    def row(title, figure):
        print(f"{title:48}{''.join(f'{figure(run):>16}' for run in runs.values())}")

    def allocated(run):
        return gpu_seconds_by_team(run).total() / (GPUS * run[-1].arrives)

    def off_share(run, team):
        used = gpu_seconds_by_team(run)
        return used[team] / used.total() / (WEIGHTS[team] / sum(WEIGHTS.values())) - 1

    def waits(run, wanted):
        hours = statistics.quantiles(((job.starts - job.arrives) / 3600 for job in run if wanted(job)), n=20)
        return f"{hours[9]:.2f} / {hours[18]:.1f}"

    row("GPU time allocated", lambda run: f"{allocated(run):.1%}")
    for team, weight in WEIGHTS.items():
        row(f"Team {team} (weight {weight}), off its share", lambda run, t=team: f"{off_share(run, t):+.1%}")
    for title, wanted in {
        "all jobs": lambda job: True,
        "light users": lambda job: job.is_light,
        f"{LARGE} GPUs or more": lambda job: job.gpus >= LARGE,
    }.items():
        row(f"Hours waited, median / 95%: {title}", lambda run, wanted=wanted: waits(run, wanted))
    return allocated(jobs) >= 0.9 and all(abs(off_share(jobs, team)) <= 0.05 for team in WEIGHTS)


def report_cost(events=20_000):
    """With quotas, limits, priorities and preemption all at work, and the queue kept full."""
    rng = random.Random(2)
    teams = {name: Team(weight, 40 * weight * WHOLE_GPU, 400 * WHOLE_GPU) for name, weight in WEIGHTS.items()}
    simulation, jobs = Simulation(Settings(teams)), make_jobs(seed=2)

    def top_up():
        while simulation.waiting < WAITING:
            job, (priority,) = next(jobs), rng.choices([-1, 0, 1], [20, 75, 5])
            job.request = replace(job.request, priority=priority, preemptible=rng.random() < 0.5)
            simulation.submit(job)

    top_up()
    simulation.costs.clear()
    while len(simulation.costs) < events:
        simulation.step()
        top_up()
    ms = [1000 * cost for cost in statistics.quantiles(simulation.costs, n=100)]
    print(
        f"\nOne event with {WAITING:,} waiting ({events:,} events, {simulation.preemptions} preemptions): "
        f"median {ms[49]:.2f} ms, 99% {ms[98]:.2f} ms, worst {1000 * max(simulation.costs):.1f} ms"
    )
    return ms[98] < 5


def report_elastic(hosts, seed):
    """Run the same jobs with fixed sizes, and with half of them elastic. Fractions of a GPU cannot be."""
    gpus, rng = hosts * GPUS_PER_HOST, random.Random(seed)
    fixed = list(itertools.islice(make_jobs(seed, ELASTIC_LOAD, gpus), ELASTIC_JOBS))
    chosen = set(rng.sample([job.request.id for job in fixed if job.gpus >= 1], len(fixed) // 2))
    mixed = [replace(job) for job in fixed]
    for job in (job for job in mixed if job.request.id in chosen):
        job.request = replace(job.request, elastic=True, extra=(GROWTH - 1) * job.request.count)
    settings = Settings({name: Team(weight) for name, weight in WEIGHTS.items()})
    completion, waits = [], []
    for jobs in (fixed, mixed):
        simulate(jobs, simulation := ElasticSimulation(settings, hosts))
        completion.append(statistics.fmean(simulation.ends[job.request.id] - job.arrives for job in jobs))
        waits.append(
            statistics.fmean(job.starts - job.arrives for job in jobs if job.request.id not in chosen)
        )
    met = completion[1] <= 0.75 * completion[0], waits[1] <= 1.05 * waits[0]
    print(f"\n{len(fixed):,} jobs on {gpus:,} GPUs at {ELASTIC_LOAD:.0%} load, fixed and then half elastic")
    for title, (before, after), is_met in zip(
        ("Mean time to completion", "Mean wait of rigid jobs"), (completion, waits), met, strict=True
    ):
        change = f" ({after / before - 1:+.1%})" if before else ""
        print(f"{title}: {before:,.2f} s, {after:,.2f} s{change}{'' if is_met else '; the target is missed'}")
    ms = 1000 * statistics.quantiles(simulation.costs, n=100)[98]
    print(
        f"{simulation.resizes / len(chosen):.2f} resizes an elastic job; {simulation.out_of_time} "
        f"ran out of time and queued again; 99% of events took under {ms:.2f} ms"
    )
    return all(met)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--only", choices=["shares", "cost", "elastic"])
    parser.add_argument("--seed", type=int, default=3, help="of the elastic part")
    args = parser.parse_args()
    parts = {
        "shares": partial(report_shares, args.jobs),
        "cost": report_cost,
        "elastic": lambda: min(report_elastic(hosts, args.seed) for hosts in ELASTIC_HOSTS),
    }
    met = [report() for name, report in parts.items() if args.only in (None, name)]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
