"""The dashboard's page. It is drawn in the browser, so it needs no bokeh and costs the scheduler little.

Dask's HTTP port asks for no certificate, so every route here only reads.
"""

import gzip
from pathlib import Path

import distributed.http
import jinja2
from distributed import Scheduler
from tornado import web

from scheduler_plugins.internals import dashboard_prefix, join_navigation
from scheduler_plugins.watching.snapshot import Snapshots

PAGE = "reservations"

_HERE = Path(__file__).parent
# Dask's navigation has a script of its own, inline.
_POLICY = "default-src 'self' 'unsafe-inline'; base-uri 'none'; form-action 'none'"


def serve_page(scheduler: Scheduler, snapshots: Snapshots) -> None:
    if (prefix := dashboard_prefix(scheduler)) is None:
        return
    folders = [_HERE, Path(distributed.http.__file__).parent / "templates"]
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(folders), autoescape=True)
    template = templates.get_template("page.html")
    routes = [
        (f"{prefix}{PAGE}", _Page, {"html": template.render(join_navigation(scheduler, PAGE))}),
        (f"{prefix}{PAGE}/", web.RedirectHandler, {"url": f"../{PAGE}"}),
        (rf"{prefix}{PAGE}/snapshot\.json", _Snapshot, {"snapshots": snapshots}),
        (rf"{prefix}{PAGE}/(\w+\.(?:js|css))", _Static, {"path": _HERE / "static"}),
    ]
    scheduler.http_application.add_handlers(".*", routes)


class _Reader(web.RequestHandler):
    def set_default_headers(self) -> None:
        self.set_header("Cache-Control", "no-cache")
        self.set_header("Content-Security-Policy", _POLICY)
        self.set_header("X-Content-Type-Options", "nosniff")


class _Page(_Reader):
    def initialize(self, html: str) -> None:
        self._html = html

    def get(self) -> None:
        self.write(self._html)


class _Snapshot(_Reader):
    def initialize(self, snapshots: Snapshots) -> None:
        self._snapshots = snapshots

    def get(self) -> None:
        self.set_header("Content-Type", "application/json")
        self.set_header("Vary", "Accept-Encoding")
        if "gzip" in self.request.headers.get("Accept-Encoding", ""):
            self.set_header("Content-Encoding", "gzip")
            self.write(self._snapshots.latest())
        else:
            self.write(gzip.decompress(self._snapshots.latest()))


class _Static(_Reader, web.StaticFileHandler):
    def get_content_type(self) -> str:
        # A browser runs a module only under the right type, which a system's own table may lack.
        return f"text/{'css' if self.path.endswith('.css') else 'javascript'}; charset=utf-8"
