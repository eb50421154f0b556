"""Following Dask's config while the scheduler runs."""

import asyncio
import logging
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import dask.config

from scheduler_plugins.config import Config, InvalidConfig, parse_config

logger = logging.getLogger(__name__)

_ROOT = "gpuboost"


class ConfigWatch:
    """Bad settings never replace good ones."""

    def __init__(self, apply: Callable[[Config], None]) -> None:
        self.config = Config()
        self.problem: str | None = None
        self.was_ever_valid = False
        self._apply = apply
        self._seen: object = object()
        self._from_files: set[str] = set()

    async def note_files(self) -> None:
        """So that `reload` can tell a setting that has left them from one that was set in code."""
        try:
            self._from_files = set(await _collect())
        except InvalidConfig as error:  # Edited since Dask read it; `reload` will say so again.
            logger.warning("%s", error)

    def check(self) -> None:
        """Take up what `dask.config.set` or `dask.config.refresh` has changed."""
        raw = dask.config.config.get(_ROOT)
        if raw == self._seen:
            return
        self._seen = deepcopy(raw)
        try:
            self.config = parse_config(raw)
        except InvalidConfig as error:
            self.problem = f"The scheduler's settings were not applied: {error}"
            logger.error("%s", self.problem)
        else:
            self.problem, self.was_ever_valid = None, True
            self._apply(self.config)

    async def reload(self) -> None:
        """Read the YAML files and the environment again. What was set only in code stays."""
        collected, live = await _collect(), dask.config.config.get(_ROOT)
        replaced = {key.replace("_", "-") for key in (*self._from_files, *collected)}
        kept = live.items() if isinstance(live, dict) else ()
        merged = {key: value for key, value in kept if key.replace("_", "-") not in replaced} | collected
        parse_config(merged)
        dask.config.config[_ROOT], self._from_files = merged, set(collected)
        self.check()


async def _collect() -> dict[str, Any]:
    try:
        section = (await asyncio.to_thread(dask.config.collect)).get(_ROOT) or {}
    except ValueError as error:
        raise InvalidConfig(str(error)) from error
    if not isinstance(section, dict):
        raise InvalidConfig(f"{_ROOT} must be a mapping; got {section!r:.80}.")
    return {str(key): value for key, value in section.items()}
