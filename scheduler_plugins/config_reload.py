"""Reading the settings from Dask's configuration files and environment, and following their changes.

Dask's own reader skips whatever it cannot open, and keeps the last of two equal keys. Either would silently
drop rules, so here both are errors.
"""

import asyncio
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import dask.config
import yaml

from scheduler_plugins.config import ROOT, Config, InvalidConfig, fallback_config, parse_config
from scheduler_plugins.validation import InvalidRequest

_SUFFIXES = (".json", ".yaml", ".yml")
# At the top level these can only be settings that have lost their indentation.
_RULES = ("operators", "teams", "require-reservation")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ConfigSources:
    """The `gpuboost` sections of the configuration files and the environment, as read at one moment."""

    settings: dict[str, Any] = field(default_factory=dict)  # All of them, merged as Dask merges them.
    by_file: Mapping[Path, Mapping[str, Any]] = field(default_factory=dict)  # Files that have a section.


def read_sources(earlier: ConfigSources) -> ConfigSources:
    """Read all sources. It is an error if a file that gave settings `earlier` has vanished with them."""
    by_file = {path: section for path in _config_files() if (section := _read_section(path)) is not None}
    from_environment = _section_of(dask.config.collect_env(), "The scheduler's environment") or {}
    sources = ConfigSources(dask.config.merge(*by_file.values(), from_environment), by_file)
    remaining = set(_setting_names(sources.settings))
    for path, given in earlier.by_file.items():
        if path not in by_file and not remaining.issuperset(_setting_names(given)):
            raise InvalidConfig(
                f"{path} is gone, or has lost its {ROOT} section. Restore it. "
                f"To drop its settings on purpose, write `{ROOT}: {{}}` there."
            )
    return sources


def _config_files() -> Iterator[Path]:
    for place in dask.config.paths:
        # A default folder out of reach, such as another account's home, is not this scheduler's.
        if not os.path.lexists(place) and place != os.environ.get("DASK_CONFIG"):
            continue
        try:
            yield from sorted(path for path in Path(place).iterdir() if path.suffix.lower() in _SUFFIXES)
        except (NotADirectoryError, FileNotFoundError):
            if os.path.lexists(place):
                yield Path(place)
        except OSError as error:
            raise _unreadable(place, error) from error


def _read_section(path: Path) -> dict[str, Any] | None:
    try:
        # Given a stream, PyYAML quotes none of it in an error. These files may hold private keys.
        with path.open("rb") as stream:
            document = yaml.safe_load(stream)
            stream.seek(0)
            _refuse_repeated_keys(yaml.compose(stream, yaml.SafeLoader), path, only=ROOT)
    except OSError as error:
        raise _unreadable(path, error) from error
    except InvalidConfig:
        raise
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InvalidConfig(f"{path} is malformed: {' '.join(str(error).split())}.") from error
    if not isinstance(document, dict | None):
        raise InvalidConfig(f"{path} is malformed: its top level must be a mapping.")
    return _section_of(document or {}, str(path))


def _refuse_repeated_keys(node: yaml.Node | None, path: Path, only: str | None = None) -> None:
    seen = set()
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        if only not in (None, key.value):
            continue
        if (name := key.value.replace("_", "-")) in seen:  # Dask takes the two spellings for one key.
            line = key.start_mark.line + 1
            raise InvalidConfig(f"{path} gives {key.value!r} twice, again in line {line}. Join the two.")
        seen.add(name)
        _refuse_repeated_keys(value, path)


def _section_of(document: Mapping[Any, Any], where: str) -> dict[str, Any] | None:
    if stray := _stray_key(document):
        raise InvalidConfig(f"{where} has {stray!r} at the top level. Settings belong under {ROOT!r}.")
    if (section := document.get(ROOT)) is None:
        return None
    if not isinstance(section, dict):
        raise InvalidConfig(f"{ROOT} must be a mapping; got {section!r:.80}.")
    return {str(key): value for key, value in section.items()}


def _stray_key(keys: Iterable[Any]) -> str | None:
    for key in map(str, keys):
        name = key.lower().replace("_", "-")
        is_misspelt = name.startswith(ROOT) or get_close_matches(name, [ROOT], cutoff=0.85)  # Not `xgboost`.
        if key != ROOT and (is_misspelt or name in _RULES):
            return key
    return None


def _setting_names(section: Mapping[Any, Any]) -> Iterator[str]:
    for key, value in section.items():
        yield (name := str(key).replace("_", "-"))
        if isinstance(value, Mapping):
            yield from (f"{name}.{inner}" for inner in _setting_names(value))


def _unreadable(path: object, error: OSError) -> InvalidConfig:
    return InvalidConfig(
        f"{path} cannot be read ({error.strerror}), and may hold settings. "
        "Let the scheduler's account read it, or remove it."
    )


@dataclass(frozen=True)
class CandidateConfig:
    """Valid settings that have been read from the files, but not yet applied."""

    config: Config
    raw: dict[str, Any]
    sources: ConfigSources


class ConfigWatcher:
    """Holds the settings in force, and applies changes to them. Invalid settings never replace valid ones."""

    def __init__(self, apply: Callable[[Config], None]) -> None:
        self.config = Config()
        self.problem: str | None = None
        self.was_ever_valid = False
        self._apply = apply
        self._seen: object = object()
        self._sources = ConfigSources()
        # Whether Dask may have read the files at a moment when some could not be read.
        self._may_lack_files = True

    def check(self) -> None:
        """Apply what `dask.config.set` or `dask.config.refresh` has changed."""
        if dask.config.config.get(ROOT) == self._seen:
            return
        raw = self._seen = deepcopy(dask.config.config.get(ROOT))
        try:
            sources = read_sources(self._sources)
        except InvalidConfig as error:
            self._may_lack_files = True
            self._refuse(error, raw=None)
            return
        if self._may_lack_files and sources.by_file and isinstance(raw, dict | None):
            raw = dask.config.merge(deepcopy(sources.settings), raw or {})
        # Needless writing would undo what another thread has set meanwhile, as it can in a `LocalCluster`.
        put_into_force = self._enforce if raw == self._seen else self.adopt
        try:
            put_into_force(CandidateConfig(parse_config(raw), raw or {}, sources))
        except InvalidConfig as error:
            self._sources = self._sources if self.was_ever_valid else sources
            self._refuse(error, raw)

    def require_valid(self) -> None:
        """Refuse a request if there have never been valid settings to judge it by."""
        self.check()
        if not self.was_ever_valid:
            raise InvalidRequest(f"{self.problem} Correct that, then run `gpuboost reload`.")

    async def read_candidate(self) -> CandidateConfig:
        """Read the files and the environment again. What was set only in code stays."""
        sources = await asyncio.to_thread(read_sources, self._sources)
        replaced = {key.replace("_", "-") for key in (*self._sources.settings, *sources.settings)}
        live = dask.config.config.get(ROOT)
        kept = live.items() if isinstance(live, dict) else ()
        raw = {key: value for key, value in kept if str(key).replace("_", "-") not in replaced}
        raw |= deepcopy(sources.settings)
        return CandidateConfig(parse_config(raw), raw, sources)

    def adopt(self, candidate: CandidateConfig) -> None:
        """Put the candidate's settings into force, and into Dask's configuration."""
        if candidate.raw != (dask.config.config.get(ROOT) or {}):
            dask.config.config[ROOT] = candidate.raw
        self._seen = deepcopy(dask.config.config.get(ROOT))
        self._enforce(candidate)

    def _enforce(self, candidate: CandidateConfig) -> None:
        self.config, self._sources = candidate.config, candidate.sources
        self.problem, self.was_ever_valid, self._may_lack_files = None, True, False
        self._apply(self.config)

    def report(self, error: InvalidConfig) -> None:
        """Log the error, and have `status` warn of it until valid settings are applied."""
        self.problem = f"The scheduler's settings were not applied: {error}"
        logger.error("%s", self.problem)

    def _refuse(self, error: InvalidConfig, raw: object) -> None:
        self.report(error)
        if not self.was_ever_valid:
            self.config = fallback_config(raw)
            self._apply(self.config)
