"""Asking many processes at once, of which some may never answer."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")


def within(seconds: float, calls: Mapping[str, Callable[[], T]]) -> dict[str, T | Exception]:
    """Each call's result or error. One that is late gives `TimeoutError`, and is left behind."""
    futures: dict[str, Future[T | Exception]] = {name: Future() for name in calls}
    for name, call in calls.items():
        # A pool's threads would hold up the process's exit.
        threading.Thread(target=_settle, args=(futures[name], call), daemon=True).start()
    wait(futures.values(), seconds)
    late = TimeoutError(f"No answer came within {seconds:g} s.")
    return {name: future.result() if future.done() else late for name, future in futures.items()}


def one_within(seconds: float, call: Callable[[], T]) -> T | Exception:
    return within(seconds, {"": call})[""]


def _settle(future: Future[T | Exception], call: Callable[[], T]) -> None:
    try:
        future.set_result(call())
    except Exception as error:
        future.set_result(error)
