"""What shows the reservations to an operator: the dashboard's page, metrics and the event log.

Nothing here changes them, and nothing that goes wrong here may stop them.
"""

import logging
from collections.abc import Callable
from functools import partial

from scheduler_plugins.accounts import Accounts
from scheduler_plugins.desk import Desk
from scheduler_plugins.watching.chronicle import Chronicle
from scheduler_plugins.watching.metrics import serve_metrics
from scheduler_plugins.watching.page import serve_page
from scheduler_plugins.watching.snapshot import Snapshots

__all__ = ["Snapshots", "watch"]

logger = logging.getLogger(__name__)


def watch(desk: Desk, accounts: Accounts, problems: Callable[[], list[str]]) -> Snapshots:
    """`problems` says what is amiss on the scheduler."""
    chronicle = Chronicle(desk)
    desk.on_decided, accounts.on_collected = chronicle.record, chronicle.totals.charge
    snapshots = Snapshots(desk, chronicle, problems)
    servers = {
        "dashboard page": partial(serve_page, desk.scheduler, snapshots),
        "metrics": partial(serve_metrics, desk, chronicle.totals, problems),
    }
    for name, serve in servers.items():
        try:
            serve()
        except Exception:
            logger.exception("gpuboost cannot serve its %s with this release of distributed", name)
    return snapshots
