"""`gpuboost status --watch`, as a process of its own."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager
from io import StringIO

import pytest
from rich.console import Console

import gpuboost as gb
from gpuboost.cli.watch import render_snapshot
from tests.clusters import configure, eventually, start_cluster
from tests.scheduler_plugins.monitoring.fetching import snapshot
from tests.scheduler_plugins.monitoring.names import HOST, JOB, TEAM, USER
from tests.scheduler_plugins.sharing.test_commands import command


@contextmanager
def watching(cluster, *options, output=subprocess.PIPE):
    words = ["status", "--watch", "--interval", "100ms", "--scheduler", cluster.address, *options]
    env = cluster.env | {"TERM": "xterm", "COLUMNS": "160", "LINES": "24"}
    streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.PIPE, "text": True}
    # A test run in the background would otherwise hand down an ignored SIGINT.
    program = ["env", "--default-signal=INT", sys.executable, "-m", "gpuboost"]
    with subprocess.Popen([*program, *words], env=env, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(stream, text):
    """The line that has it."""
    return next(line for line in stream if text in line)


def test_a_terminal_is_redrawn_with_names_as_text_and_given_back_on_ctrl_c(cluster, client):
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as terminal, watching(cluster, output=theirs) as process:
        os.close(theirs)

        def until(text, seen=b""):
            while text.encode() not in seen:
                seen += terminal.read(2**16)
            return seen.decode(errors="replace")

        assert "\x1b[?1049h" in until("Running: none")
        with gb.reserve(client, 1, name=JOB, user=USER, team=TEAM):
            shown = until(f"{USER}  {TEAM}")
        process.send_signal(signal.SIGINT)
        until("\x1b[?1049l")
        assert (process.wait(), process.stderr.read()) == (0, "")
    assert repr(HOST)[1:-1] in shown
    assert "\x1b[2J" not in shown


def test_json_comes_a_line_at_a_time_until_its_reader_leaves(cluster, client):
    with watching(cluster, "--json") as process:
        assert [len(json.loads(process.stdout.readline())["gpus"]) for _ in range(2)] == [2, 2]
        process.stdout.close()
        process.wait(timeout=60)
        assert process.stderr.read() == ""


def test_in_a_pipe_it_appends_plain_text_and_outlasts_its_scheduler():
    with start_cluster(0) as cluster, watching(cluster) as process:
        assert process.stdout.readline().endswith("GPUs: none.  Jobs: 0 running, 0 waiting.\n")
        cluster.processes[0].kill()
        assert "No status from the scheduler since" in process.stderr.readline()
        cluster.spawn("dask_scheduler", ["--port", cluster.address.rpartition(":")[2]])
        with cluster.client() as client:
            configure(client, lease="soon")
        read_until(process.stdout, "settings were not applied")
        process.send_signal(signal.SIGINT)
        rest, complaints = process.communicate(timeout=60)
    assert (process.returncode, "\x1b" in rest) == (0, False)
    assert all(line.startswith("Warning: No status") for line in complaints.splitlines())


@pytest.mark.parametrize("screen", [(80, 24), (200, 50)])
def test_a_large_cluster_is_cut_to_the_screen(client, root, screen):
    with gb.reserve(client, 1, name="n" * 200, user="pipeline"):
        seen = eventually(lambda: (now := snapshot(root))["running"] and now)
    job, gpu = seen["running"][0], seen["gpus"][0]
    seen["gpus"] = [gpu | {"host": f"node-{index}"} for index in range(125)]
    seen["pending"], seen["n_waiting"] = [job | {"expected_start": None, "reason": "why " * 99}] * 200, 10_000
    console = Console(file=StringIO(), width=screen[0])
    console.print(render_snapshot(seen, screen))
    text = console.file.getvalue()
    assert len(text.splitlines()) == screen[1]
    assert all(part in text for part in (" of 125)", " of 10,000)", "pipeline  ", "why why"))


@pytest.mark.parametrize(
    ("words", "complaint"),
    [(["--interval", "1s"], "needs --watch"), (["--watch", "--interval", "0"], "from 0.1s")],
)
def test_a_wrong_interval_is_named(cluster, words, complaint):
    assert complaint in command(cluster, "status", *words, exit_code=2)
