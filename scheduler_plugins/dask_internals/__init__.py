"""Every use of Dask's private interfaces, so that a new release of `distributed` can break only this.

`cordon`, `scheduler` and `tasks` run in the scheduler, `worker` on a worker, and `client` and
`reconnection` in a client. `hooks` and `connections` serve all three.
"""

import distributed

try:
    from scheduler_plugins.dask_internals.client import (
        adapt_client,
        is_lost_with_reservation,
        is_shared_by_tasks,
        until_done,
    )
    from scheduler_plugins.dask_internals.connections import (
        borrow_connection,
        disable_tcp_user_timeout,
        return_connection,
        send_on_stream,
        take_over_socket,
        warn_client,
    )
    from scheduler_plugins.dask_internals.cordon import Cordon, GraphOrigin, admit_scattered_data
    from scheduler_plugins.dask_internals.hooks import (
        check_compatible,
        guard_handler,
        is_own_retirement,
        wrap_handler,
        wrap_method_and_handler,
    )
    from scheduler_plugins.dask_internals.reconnection import is_connected, prolong_reconnection
    from scheduler_plugins.dask_internals.scheduler import (
        IdleGuard,
        dashboard_prefix,
        gateway_adapts,
        join_navigation,
        rule_served_by,
    )
    from scheduler_plugins.dask_internals.tasks import (
        SchedulerTasks,
        clients_behind,
        count_abandoned,
        is_shuffle_barrier,
        is_shuffle_output,
        next_run_id,
    )
    from scheduler_plugins.dask_internals.worker import (
        accept_evictions,
        bind_thread_to,
        current_task,
        leave_thread_pool,
        resources_of,
    )
except ImportError as error:
    raise ImportError(
        f"gpuboost does not work with distributed {distributed.__version__}: {error}"
    ) from error

__all__ = [
    "Cordon",
    "GraphOrigin",
    "IdleGuard",
    "SchedulerTasks",
    "accept_evictions",
    "adapt_client",
    "admit_scattered_data",
    "bind_thread_to",
    "borrow_connection",
    "check_compatible",
    "clients_behind",
    "count_abandoned",
    "current_task",
    "dashboard_prefix",
    "disable_tcp_user_timeout",
    "gateway_adapts",
    "guard_handler",
    "is_connected",
    "is_lost_with_reservation",
    "is_own_retirement",
    "is_shared_by_tasks",
    "is_shuffle_barrier",
    "is_shuffle_output",
    "join_navigation",
    "leave_thread_pool",
    "next_run_id",
    "prolong_reconnection",
    "resources_of",
    "return_connection",
    "rule_served_by",
    "send_on_stream",
    "take_over_socket",
    "until_done",
    "warn_client",
    "wrap_handler",
    "wrap_method_and_handler",
]
