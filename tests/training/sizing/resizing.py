"""Making an elastic job grow and shrink, and seeing on how many ranks each of its rounds was grown."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import gpuboost as gb
from gpuboost.collective.link import Link
from gpuboost.engine.cost_model import Work
from gpuboost.training import costs
from tests.clusters import eventually

FAST, SLOW = Link(1e-6, 1e12), Link(0.05, 1e6)
ENDLESS = 1_000_000  # Rounds, for a job that a callback stops.


def set_link(client, link, device="cpu"):
    """As if an earlier job had measured it."""
    for across_hosts in (False, True):
        costs.Links(client, device).record(across_hosts, link)


def make_rows_costly(setattr):
    """Have this process's cost model take a few rows for much work, so that more workers seem to pay."""
    for name in ("CPU", "GPU"):
        work = Work(rows=1e-3)
        setattr(costs, name, replace(getattr(costs, name), boosting=work, forest=work))


@contextmanager
def logging_rounds(client, path):
    """Yield a function that returns the number of ranks and the number of each round that was grown."""
    path.touch()
    client.run(_log_rounds, str(path))
    try:
        yield lambda: [tuple(map(int, line.split())) for line in path.read_text().split("\n")[:-1]]
    finally:
        client.run(_log_rounds, None)


def _log_rounds(path):
    from gpuboost.engine import fit

    usual = getattr(fit._grow, "usual", fit._grow)

    def grow(job, rank, trainer):
        def logged(*arguments, rounds=trainer.grow):
            for grown in rounds(*arguments):
                with open(path, "a") as log:
                    log.write("".join(f"{rank.comm.size} {number}\n" for number in grown.rounds))
                yield grown

        if rank.comm.rank == 0:
            trainer.grow = logged
        return usual(job, rank, trainer)

    grow.usual = usual
    fit._grow = grow if path else usual


def train_on_1_then_3_then_1(client, other, kind, path, data, **options):
    """Train on a cluster of three, of which `other` holds two at first and at last. `kind` is the keyword.

    Returns the model, and the log of its rounds.
    """
    enough = threading.Event()
    options |= {kind: (1, 3), "elastic": True, "callbacks": [lambda *_: enough.is_set()]}

    def await_rounds_on(ranks):
        eventually(lambda: training.done() or [size for size, _ in rounds()[-2:]] == [ranks] * 2, seconds=120)
        assert not training.done(), training.result()

    with logging_rounds(client, path) as rounds, ThreadPoolExecutor(1) as pool:
        try:
            with gb.reserve(other, **{kind: 2}):
                training = pool.submit(gb.train, client, data, num_boost_round=ENDLESS, **options)
                await_rounds_on(1)
            await_rounds_on(3)
            with gb.reserve(other, **{kind: 2}, timeout=20):  # Sooner than a shrink by force.
                await_rounds_on(1)
                enough.set()
                return training.result(), rounds()
        finally:
            enough.set()
