import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.error import HTTPError

import pytest
from distributed import Client, LocalCluster

import gpuboost as gb
from gpuboost.cli.tables import print_status
from gpuboost.cluster import ProgressUpdate, reporting_progress, reserve_for_job
from scheduler_plugins.monitoring.dashboard import MAX_WAITING
from tests.cluster.latch import Latch
from tests.clusters import IN_PROCESS, configure, eventually, http_root, start_cluster
from tests.scheduler_plugins.fake_nvml import GiB
from tests.scheduler_plugins.idling import make_overdue
from tests.scheduler_plugins.monitoring.browser import find_chromium, open_browser
from tests.scheduler_plugins.monitoring.fetching import fetch, open_url, snapshot
from tests.scheduler_plugins.monitoring.large_cluster import fill_cluster
from tests.scheduler_plugins.monitoring.names import EVALS, HOST, JOB, TEAM, USER


@pytest.fixture(scope="module")
def browser():
    pytest.importorskip("playwright")
    if not find_chromium():
        pytest.skip("Chromium is not installed")
    with open_browser() as browser:
        yield browser


@contextmanager
def visit(browser, root):
    """Afterwards, the page must have had no error, and have asked for nothing outside `root`."""
    page, trouble = browser.new_page(viewport={"width": 1400, "height": 900}), []
    page.set_default_timeout(60_000)
    page.on("pageerror", trouble.append)
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url.startswith(f"{root}/") or trouble.append(request.url))
    page.on("response", lambda response: response.status in (200, 304, 502) or trouble.append(response.url))
    page.goto(f"{root}/reservations")
    yield page
    page.close()
    assert trouble == []


@contextmanager
def proxy_to(root):
    """It puts the dashboard under a path that the scheduler does not know of, as JupyterHub's does."""

    class Forward(BaseHTTPRequestHandler):
        def do_GET(self):
            if server.is_cut:
                return self.send_error(502)
            with open_url(root + self.path.removeprefix("/user/proxy")) as answer:
                self.send_response(answer.status)
                for name in ("Content-Type", "Content-Security-Policy"):
                    self.send_header(name, answer.headers.get(name, ""))
                self.end_headers()
                return self.wfile.write(answer.read())

        def log_message(self, *line):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Forward) as server:
        server.is_cut, server.root = False, f"http://127.0.0.1:{server.server_port}/user/proxy"
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()


def wait_for(page, selector, text):
    page.locator(selector).filter(has_text=text).first.wait_for()


def cells(page, panel):
    return page.locator(f"#{panel} tbody tr").first.locator("td").all_text_contents()


def test_the_page_follows_the_cluster_and_keeps_names_as_text(browser, client, root, nvml):
    configure(client, teams={TEAM: {"weight": 3}, "maps": {}}, health_interval="100ms")
    advance = ProgressUpdate("training", 120, 500, "trees", {EVALS: 0.25})
    with visit(browser, root) as page, ThreadPoolExecutor(1) as pool:
        wait_for(page, "#running", "Nothing is reserved")
        assert page.locator(".card b").all_text_contents() == ["Free", "Free"]
        nvml.set("GPU-aaaa", utilisation=83, hidden_bytes=5 * GiB)
        with (
            gb.reserve(client, 2, name=JOB, user=USER, team=TEAM, time_limit="150m") as held,
            reporting_progress(held, lambda: advance),
        ):
            later = pool.submit(gb.reserve, client, 1, name="later", team="maps")
            wait_for(page, "#running", "120 of 500 trees")
            wait_for(page, "#waiting", "later")
            wait_for(page, ".card", "83%")
            assert page.locator(".card").first.text_content() == f"{JOB}0{USER}83% busy5/16 GiB"
            assert page.locator(".host-name b").text_content() == HOST
            assert cells(page, "running")[:5] == [JOB, held.id, USER, TEAM, "2 GPUs"]
            assert cells(page, "running")[-1] == r"<u>\n\x1b[31m\ud800 0.25"
            assert " in 2 h 2" in cells(page, "waiting")[-2]
            assert cells(page, "waiting")[-1] == f"0 of 2 are free, team {TEAM!r} holds 2"
            wait_for(page, ".standing", f"{TEAM}holds 2 GPUs")
            assert page.locator("main :is(img, script)").count() == 0

            canvas, now = page.locator("canvas").bounding_box(), page.locator("#axis .now").bounding_box()
            page.mouse.move(now["x"] + now["width"] + 20, canvas["y"] + 5)
            assert page.locator("#tip").text_content().startswith(f"{JOB} · {USER} · {TEAM}\n")
            page.fill("#filter", "maps")
            assert [page.locator(f"#{name} td.job").count() for name in ("running", "waiting")] == [0, 1]
        later.result().release()


def test_the_page_says_what_keeps_a_gpu_busy_and_a_job_waiting(browser, cluster, client, root, tmp_path):
    latch = Latch(tmp_path)
    with visit(browser, root) as page, cluster.client() as other:
        gb.reserve(other, 1, user=USER).release()
        task = other.submit(latch.hold, resources={"GPU": 1})
        wait_for(page, ".card.busy", f"unreserved tasks of user {USER!r}")
        with gb.reserve(client, 1):
            stuck = client.submit(abs, -1, resources={"TPU": 1})
            wait_for(page, "#running", f"No progress: it waits for a worker that may run task {stuck.key!r}")
            stuck.cancel()
        assert page.locator("main :is(img, script)").count() == 0
        latch.open()
        task.result()


def test_the_page_flags_an_idle_holder_until_its_gpu_has_a_load(browser, client, root, nvml):
    with visit(browser, root) as page, gb.reserve(client, 2, user=USER):
        eventually(lambda: [gpu["utilisation"] for gpu in gb.status(client)["gpus"]] == [0, 0])
        make_overdue(client)
        wait_for(page, "#running", "idle for 2 h")
        assert page.locator(".card .line small").all_text_contents() == [f"idle · {USER}"] * 2
        assert "of 2 GPUs (2 idle)" in page.locator("#summary").text_content()
        assert cells(page, "running")[-2].endswith("ends if anybody waits")
        nvml.set("GPU-aaaa", utilisation=40)
        page.locator("#running .tag.warning").wait_for(state="detached")


def test_behind_a_proxy_the_page_says_when_the_scheduler_is_out_of_reach_and_recovers(browser, client, root):
    with proxy_to(root) as proxy, visit(browser, proxy.root) as page:
        wait_for(page, "#pulse", "Live")
        proxy.is_cut = True
        wait_for(page, "#pulse", "No answer from the scheduler since")
        assert page.locator(".card").count() == 2
        proxy.is_cut = False
        wait_for(page, "#pulse", "Live")


def test_dasks_pages_link_to_it_and_it_links_back(client, root):
    pytest.importorskip("bokeh")
    assert fetch(f"{root}/workers").count('<a href="reservations">Reservations</a>') == 1
    assert '<a href="workers">Workers</a>' in fetch(f"{root}/reservations/")


@pytest.mark.parametrize("path", ["", "/snapshot.json", "/page.js"])
def test_no_route_takes_an_order(client, root, path):
    with pytest.raises(HTTPError, match="405"):
        open_url(f"{root}/reservations{path}", data=b"{}")


def test_without_bokeh_and_prometheus_client_the_preloaded_plugin_still_has_its_page(tmp_path):
    for package in ("bokeh", "prometheus_client"):
        (tmp_path / f"{package}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    with start_cluster(
        0, dashboard="/dask", env={"PYTHONPATH": f"{tmp_path}:{':'.join(sys.path)}"}
    ) as cluster:
        with cluster.client() as client:
            root = f"{http_root(client)}/dask"
        assert 'href="workers"' not in fetch(f"{root}/reservations")
        assert snapshot(root)["gpus"] == []
        assert "not available" in fetch(f"{root}/metrics")
        assert "ERROR" not in cluster.log()


def test_a_scheduler_without_a_dashboard_serves_no_names():
    options = {**IN_PROCESS, "n_workers": 0, "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(**options) as local, Client(local, set_as_default=False) as client:
        gb.status(client)
        assert fetch(f"{http_root(client)}/health") == "ok"
        with pytest.raises(HTTPError, match="404"):
            snapshot(http_root(client))


def test_a_large_cluster_fits_the_page_and_one_bounded_snapshot_serves_all(browser):
    with LocalCluster(n_workers=0, **IN_PROCESS) as local, Client(local, set_as_default=False) as client:
        gb.status(client)
        client.run_on_scheduler(fill_cluster, finished=0)
        with visit(browser, root := http_root(client)) as page:
            wait_for(page, "#waiting", f"the first {MAX_WAITING} of 10,000")
            assert page.locator(".square").count() == 1000
            assert page.locator("#gpus .scroll").evaluate("all => all.scrollHeight <= all.clientHeight")
            page.fill("#filter", "node-007")
            assert page.locator(".card").filter(has_text="new fans").count() == 8
        with ThreadPoolExecutor(20) as viewers:
            seen = list(viewers.map(snapshot, [root] * 20))
    assert len({each["time"] for each in seen}) < 10
    assert len(seen[0]["pending"]) == MAX_WAITING


def test_the_page_the_timeline_and_the_table_follow_a_resize(browser, client, root, capsys):
    with visit(browser, root) as page, reserve_for_job(client, (1, 2), None, near=[], elastic=True) as held:
        wait_for(page, "#running", "2 GPUs")
        assert page.locator("#running .tag").all_text_contents() == ["elastic 1\N{EN DASH}2"]
        gpus = gb.status(client)["gpus"]
        assert [(gpu["state"], gpu["reservation"]) for gpu in gpus] == [("reserved", held.id)] * 2
        assert [gpu["reason"] for gpu in gpus].count("it is lent to an elastic job") == 1
        wait_for(page, ".standing", "holds 2 GPUs")
        with gb.reserve(client, 1, name="rigid"):
            wait_for(page, "#running", "rigid")
            before, after = (span for span in snapshot(root)["timeline"]["spans"] if span["id"] == held.id)
            assert (len(before["lanes"]), before["was_resized"], before["end"]) == (2, True, after["start"])
            assert (len(after["lanes"]), after["end"]) == (1, None)
            print_status(gb.status(client))
            assert "1 GPU (elastic 1-2, resized 1x)" in capsys.readouterr().out
