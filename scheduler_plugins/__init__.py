"""What gpuboost runs inside the Dask scheduler: `dask scheduler --preload scheduler_plugins`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distributed import Scheduler


async def dask_setup(scheduler: "Scheduler") -> None:
    # Imported late, so that the policy package can be used without Dask.
    from scheduler_plugins.plugin import ReservationPlugin

    await scheduler.register_scheduler_plugin(ReservationPlugin(), idempotent=True)
