"""Clusters that keep their jobs, and ways to follow a job. Jobs' processes import this module too."""

import psutil

import gpuboost as gb
from gpuboost.submission.submit import submit_command
from tests.clusters import eventually, start_cluster
from tests.samples import numeric_rows

ROWS = numeric_rows(600, 4)
TRAINING = {"params": {"device": "cpu", "nthread": 1, "subsample": 0.8}, "num_boost_round": 30}


def durable_cluster(folder, workers, **settings):
    settings["state_path"] = folder / "state.sqlite"
    env = {f"DASK_GPUBOOST__{name.upper()}": str(value) for name, value in settings.items()}
    return start_cluster(workers, env=env)


def shell(client, script, *arguments, **keywords):
    return submit_command(client, ["sh", "-c", script, "sh", *map(str, arguments)], **keywords)


def held_by(client, latch, **keywords):
    """A command that arrives at the latch, and ends once that is open."""
    script = 'touch "$1/arrived-$$"; until [ -e "$1/open" ]; do sleep 0.05; done'
    return shell(client, script, latch.directory, **keywords)


def cancel_all_jobs(client):
    for job in gb.jobs(client):
        gb.Job(client, job["id"]).cancel()


def await_log(job, text):
    return eventually(lambda: text in (log := job.logs()) and log, seconds=90)


def has_stored_checkpoint(client, job):
    def on_scheduler(dask_scheduler, id=job.id):
        return "checkpoint-0" in dask_scheduler.plugins["gpuboost"]._jobs.get(id).record.files

    return client.run_on_scheduler(on_scheduler)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def undisturbed(**changes):
    return gb.train(None, ROWS, **TRAINING | changes).fingerprint
