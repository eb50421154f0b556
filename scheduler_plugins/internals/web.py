"""Finding a place among the scheduler's web pages. Dask keeps no record of their prefix."""

import sys
from typing import Any

from distributed import Scheduler
from tornado.routing import Rule


def dashboard_prefix(scheduler: Scheduler) -> str | None:
    """With a slash at each end; None if the scheduler was told to serve no dashboard."""
    if bokeh := _bokeh_application(scheduler):
        return f"{bokeh.prefix.rstrip('/')}/"
    rule: Any = rule_served_by(scheduler, "MissingBokeh")
    return rule and rule.matcher.regex.pattern.removesuffix("status$")


def join_navigation(scheduler: Scheduler, page: str) -> dict[str, Any]:
    """Add a link to every page of the dashboard. Returns what Dask's template needs to draw them all."""
    if not _bokeh_application(scheduler):
        return {"pages": [page, "info"], "plots": []}
    # It is memoised, and every page holds this very list.
    variables = sys.modules["distributed.dashboard.scheduler"].template_variables(scheduler)
    variables["pages"].insert(1, page)
    return variables


def rule_served_by(scheduler: Scheduler, handler: str) -> Rule | None:
    """By the handler's name, since its module can be imported only with optional packages."""
    rules = scheduler.http_application.wildcard_router.rules
    return next((rule for rule in rules if getattr(rule.target, "__name__", None) == handler), None)


def _bokeh_application(scheduler: Scheduler) -> Any:
    return next((app for app in scheduler.http_application.applications if hasattr(app, "app_paths")), None)
