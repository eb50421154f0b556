"""Submitted jobs in `status`, on the dashboard's page and in the metrics."""

import json
import re
from io import StringIO

import pytest
from distributed import Client, LocalCluster
from rich.console import Console

import gpuboost as gb
from gpuboost.cli.tables import print_status
from gpuboost.cli.watch import render_snapshot
from gpuboost.submission.submit import submit_command
from scheduler_plugins.protocol import PLUGIN_NAME
from tests.cluster.latch import Latch
from tests.clusters import IN_PROCESS, eventually, http_root
from tests.docs.test_reference import names_under
from tests.scheduler_plugins.idling import make_overdue
from tests.scheduler_plugins.monitoring.fetching import Scrape, fetch, snapshot
from tests.scheduler_plugins.monitoring.names import JOB, USER
from tests.scheduler_plugins.monitoring.test_dashboard import browser, visit, wait_for  # noqa: F401
from tests.submission.helpers import held_by, shell

pytestmark = pytest.mark.filterwarnings("ignore:.*state-path")

_SECRET = "hunter2"
_PROGRAM = "<img>"
_HOST = "node\x1b[2J<i>1"  # A job's history names it. Unlike a job's own names, it is not validated.


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_HOSTID", _HOST)
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.chdir(tmp_path_factory.mktemp("work"))
        options = {**IN_PROCESS, "n_workers": 1, "resources": {"GPU": 1}, "protocol": "tcp://"}
        with (
            LocalCluster(host="127.0.0.1", **options) as local,
            Client(local, set_as_default=False) as client,
        ):
            yield client


@pytest.fixture(scope="module")
def jobs(client, tmp_path_factory):
    """A job in each state, by state. The running one has restarted, and the finished ones have secrets."""

    def fail(reservation, secret):
        print(secret)
        raise KeyError(secret)

    def interrupt(id, dask_scheduler):
        controller = dask_scheduler.plugins[PLUGIN_NAME]._controller
        controller.interrupt([controller.leases[id]], "the cluster was restarted")

    latch = Latch(tmp_path_factory.mktemp("latch"))
    jobs = {"failed": gb.submit(client, fail, _SECRET), "done": shell(client, 'echo "$1"', _SECRET)}
    for job in jobs.values():
        job.wait(timeout=120)
    jobs["running"] = held_by(client, latch, name=JOB, user=USER, requeue=True)
    latch.await_arrivals(1)
    client.run_on_scheduler(interrupt, jobs["running"].id)
    latch.await_arrivals(2)
    programs = {"queued": f"/bin/login {_SECRET}", "held": f"login\t{_SECRET}", "cancelled": _PROGRAM}
    jobs |= {state: submit_command(client, [program, _SECRET]) for state, program in programs.items()}
    jobs["held"].hold()
    jobs["cancelled"].cancel()
    yield jobs
    latch.open()


def test_status_has_every_job_with_the_fields_of_the_reference(client, jobs):
    status = gb.status(client)
    order = ["running", "queued", "held", "cancelled"]
    assert [job["id"] for job in status["jobs"][:4]] == [jobs[state].id for state in order]
    assert {job["state"]: job["id"] for job in status["jobs"]} == {state: jobs[state].id for state in jobs}
    assert status["job_counts"] == dict.fromkeys(jobs, 1)
    assert status["jobs"][0] == jobs["running"].status()
    assert set(status["jobs"][0]) == names_under("status.md", "Submitted jobs")


def test_a_submitted_job_is_never_idle(client, jobs):
    make_overdue(client)  # Its command runs no task, and another job waits.
    assert [(row["state"], row["idle_seconds"]) for row in gb.status(client)["running"]] == [
        ("reserved", None)
    ]


def test_the_terminal_lists_each_job_once_with_its_restarts_and_events_as_text(client, jobs, capsys):
    print_status(gb.status(client))
    shown = capsys.readouterr().out
    tables = {table.split("\n")[0].strip(): table for table in shown.split("\n\n")}
    expected = {state: ["Other submitted jobs"] for state in jobs} | {
        "running": ["Running"],
        "queued": ["Waiting"],
    }
    assert {
        state: [title for title, table in tables.items() if re.search(f"^{job.id}", table, re.MULTILINE)]
        for state, job in jobs.items()
    } == expected
    headings, row = tables["Running"].splitlines()[1:]
    assert (headings.split()[-1], row.split()[-1], f"{JOB}  {USER}" in row) == ("Restarts", "1", True)
    assert "it was interrupted: the cluster was restarted" in tables["Latest events"]
    assert f"it started on {repr(_HOST)[1:-1]}" in tables["Latest events"]
    assert "\x1b" not in shown
    assert "Submitted jobs: 1 queued, 1 held, 1 running, 1 done, 1 failed, 1 cancelled." in shown


def test_the_live_view_lists_held_jobs_however_many_others_come_first(client, jobs, monkeypatch):
    monkeypatch.setattr("scheduler_plugins.admin.reports.MAX_JOBS", 1)
    seen = eventually(lambda: len((now := snapshot(http_root(client)))["jobs"]) == 1 and now)
    for screen in (None, (120, 24)):
        console = Console(file=StringIO(), width=120 if screen else 1000)
        console.print(render_snapshot(seen, screen))
        title, _, row = console.file.getvalue().rstrip().splitlines()[-3:]
        assert (title.strip(), row.split()[0], "it was held by" in row) == ("Held", jobs["held"].id, True)
    monkeypatch.undo()
    eventually(lambda: len(snapshot(http_root(client))["jobs"]) == len(jobs))  # Later tests share the cache.


def test_the_http_port_serves_no_argument_log_or_error(client, jobs):
    assert _SECRET in jobs["failed"].logs()
    assert _SECRET in jobs["done"].logs()
    seen = snapshot(http_root(client))
    assert {job["state"] for job in seen["jobs"]} == set(jobs)
    shown = {job["state"]: job["what"] for job in seen["jobs"]}
    assert [shown[state] for state in ("done", "queued", "held")] == ["sh", "login", "login"]
    assert _SECRET not in json.dumps(seen) + fetch(f"{http_root(client)}/metrics")


def test_the_metrics_count_jobs_by_state_and_name_none(client, jobs):
    pytest.importorskip("prometheus_client")
    scrape = Scrape(http_root(client))
    assert [scrape("jobs", state=state) for state in jobs] == [1] * 6
    assert not {JOB, USER} & {value for sample in scrape.samples for value in sample.labels.values()}


def test_the_page_shows_restarts_and_history_as_text(browser, client, jobs):  # noqa: F811
    with visit(browser, http_root(client)) as page:
        wait_for(page, "#submitted", "1 queued, 1 held, 1 running, 1 done, 1 failed, 1 cancelled")
        row = page.locator("#submitted tbody tr").first
        cells = row.locator("td").all_text_contents()
        assert cells[:3] + cells[5:7] == [JOB, jobs["running"].id, USER, "running", "sh"]
        assert (cells[-2], cells[-1].endswith(f"it started on {_HOST}")) == ("1", True)
        row.locator(".why").hover()
        assert [line.partition(" ")[2] for line in page.locator("#tip").text_content().split("\n")] == [
            event["event"] for event in reversed(jobs["running"].status()["history"])
        ]
        assert page.locator("#submitted").get_by_text(_PROGRAM, exact=True).count() == 1
        assert page.locator("main :is(img, script), #tip *, #submitted .why i").count() == 0
        page.fill("#filter", "failed")
        assert page.locator("#submitted td.id").all_text_contents() == [jobs["failed"].id]


def test_more_jobs_than_are_listed_are_still_counted(client, jobs, monkeypatch):
    monkeypatch.setattr("scheduler_plugins.admin.reports.MAX_JOBS", 2)
    status = gb.status(client)
    assert [job["state"] for job in status["jobs"]] == ["running", "queued"]
    assert status["job_counts"] == dict.fromkeys(jobs, 1)
