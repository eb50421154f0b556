"""Parsing and validating the scheduler's settings, which are under `gpuboost.` in Dask's config."""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import dask.config
from dask.utils import parse_bytes, parse_timedelta

from scheduler_plugins.policy import WHOLE_GPU, Settings, Team, UserLimits

Reader = Callable[[str, Any], Any]  # From a setting's full name and its value.

ROOT = "gpuboost"

_CLIENT_SETTINGS = ("checkpoint-interval", "max-restarts")
_TOO_LARGE = 1e12


class InvalidConfig(ValueError):
    """A setting or a settings file is invalid. The message names it."""


@dataclass(frozen=True)
class Config:
    """All the scheduler's settings: those of the policy, and those of the plugin around it."""

    policy: Settings = field(default_factory=Settings)
    idle_timeout: float = 2 * 3600.0
    lease: float = 120.0
    worker_timeout: float = 10.0
    health_interval: float = 5.0
    state_path: Path | None = None
    operators: frozenset[str] = frozenset()
    job_storage: int = 20 * 2**30  # Bytes.
    job_retention: float = 30 * 24 * 3600.0


def parse_config(raw: object) -> Config:
    """Validate the `gpuboost` section of Dask's config, and return it as a `Config`."""
    values = _section(ROOT, raw, _SETTINGS, ignored=_CLIENT_SETTINGS)
    policy_values = {each.name: values.pop(each.name) for each in fields(Settings) if each.name in values}
    return Config(_policy_settings(**policy_values), **values)


def fallback_config(raw: object) -> Config:
    """Return the settings to use until there have been valid ones. `raw` is None if none could be read.

    No request is granted meanwhile, so only ordinary tasks and the state file need a decision.
    """
    if not isinstance(raw, Mapping):
        return Config(
            Settings(require_reservation=True), state_path=_state_path_in(dask.config.get(ROOT, None))
        )
    named = get_close_matches("require-reservation", [str(key) for key in raw])
    is_required = any(raw[key] is not False for key in named)
    return Config(Settings(require_reservation=is_required), state_path=_state_path_in(raw))


def changes_between(old: Config, new: Config) -> list[dict[str, Any]]:
    """List the settings whose effective values differ, as plain data."""
    before, after = _flattened(old), _flattened(new)
    return [
        {"setting": name, "old": before.get(name), "new": after.get(name)}
        for name in sorted(before.keys() | after.keys())
        if before.get(name) != after.get(name)
    ]


def _policy_settings(users: Mapping[str, Mapping[str, Any]] | None = None, **values: Any) -> Settings:
    """Combine the policy's settings. A limit that a user's entry leaves out is the one for everybody."""
    settings = Settings(**values)
    if settings.max_time_limit < settings.default_time_limit < math.inf:
        raise InvalidConfig(
            f"{ROOT}.default-time-limit, {settings.default_time_limit:.10g} s, is above max-time-limit, "
            f"{settings.max_time_limit:.10g} s. Lower the one or raise the other."
        )
    limits = {user: replace(settings.user_limits, **own) for user, own in (users or {}).items()}
    return replace(settings, users=limits)


def _state_path_in(raw: object) -> Path | None:
    """Salvage `state-path`: the file holds the drains, which a mistake in another setting must not lift."""
    with suppress(InvalidConfig):
        if isinstance(raw, Mapping):
            return _path("state-path", raw.get("state-path") or raw.get("state_path"))
    return None


def _flattened(config: Config) -> dict[str, Any]:
    values = {each.name: getattr(of, each.name) for of in (config, config.policy) for each in fields(of)}
    del values["policy"], values["teams"], values["user_limits"], values["users"]
    flat = {name.replace("_", "-"): value for name, value in values.items()}
    flat["operators"] = sorted(config.operators) or None
    flat["state-path"] = config.state_path and str(config.state_path)
    for name, team in config.policy.teams.items():
        own = {
            "weight": team.weight,
            "quota": team.quota / WHOLE_GPU,
            "limit": team.limit / WHOLE_GPU,
            "max-priority": team.max_priority,
            "members": None if team.members is None else dict(team.members),
        }
        flat |= {f"teams.{name}.{key}": value for key, value in own.items()}
    by_user = {f"users.{user}": limits for user, limits in config.policy.users.items()}
    for name, limits in {"user-limits": config.policy.user_limits, **by_user}.items():
        flat |= {f"{name}.gpus": limits.gpus / WHOLE_GPU, f"{name}.queued": limits.queued}
    return {name: None if value == math.inf else value for name, value in flat.items()}


def _section(
    name: str, raw: object, readers: Mapping[str, Reader], ignored: Collection[str] = ()
) -> dict[str, Any]:
    values = {}
    for given, value in _mapping(name, raw).items():
        key = given.replace("_", "-")  # Dask takes either.
        if key not in readers and key not in ignored:
            near = get_close_matches(key, [*readers, *ignored], 1)
            hint = f"Did you mean {near[0]}?" if near else f"There are {', '.join(readers)}."
            raise InvalidConfig(f"{name}.{given} is not a setting. {hint}")
        if key in readers and value is not None:
            values[key.replace("-", "_")] = readers[key](f"{name}.{key}", value)
    return values


def _mapping(name: str, raw: object) -> dict[str, Any]:
    if not isinstance(raw, Mapping | None):
        raise _wrong(name, "a mapping", raw)
    return {_name(f"A name under {name}", key): value for key, value in (raw or {}).items()}


def _teams(name: str, raw: object) -> dict[str, Team]:
    sections = _mapping(name, raw).items()
    teams = {key: Team(**_section(f"{name}.{key}", section, _TEAM)) for key, section in sections}
    for key, team in teams.items():
        if team.quota > team.limit:
            sizes = f"{team.quota / WHOLE_GPU:g}, is above its limit, {team.limit / WHOLE_GPU:g}"
            raise InvalidConfig(f"{name}.{key}.quota, {sizes}. Lower the one or raise the other.")
    return teams


def _user_limits(name: str, raw: object) -> UserLimits:
    return UserLimits(**_section(name, raw, _USER))


def _limits_by_user(name: str, raw: object) -> dict[str, dict[str, Any]]:
    return {user: _section(f"{name}.{user}", own, _USER) for user, own in _mapping(name, raw).items()}


def _members(name: str, raw: object) -> dict[str, float]:
    if isinstance(raw, Mapping):
        weights = _mapping(name, raw).items()
        return {user: 1.0 if of is None else _weight(f"{name}.{user}", of) for user, of in weights}
    if not isinstance(raw, list | tuple | set):
        raise _wrong(name, "a list of users, or a mapping from users to weights", raw)
    return {_name(f"Each of {name}", user): 1.0 for user in raw}


def _users(name: str, raw: object) -> frozenset[str]:
    if not isinstance(raw, list | tuple | set):
        raise _wrong(name, "a list of users", raw)
    return frozenset(_name(f"Each of {name}", user) for user in raw)


def _name(name: str, value: object) -> str:
    # YAML reads a name of digits as a number, and `no` as a bool.
    text = str(value) if type(value) is int else value
    if not isinstance(text, str) or not text or not text.isprintable():
        raise _wrong(name, "printable text (quote it)", value)
    return text


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _TOO_LARGE


def _weight(name: str, value: Any) -> float:
    if not _is_number(value) or value <= 0:
        raise _wrong(name, "a number above 0", value)
    return float(value)


def _gpus(name: str, value: Any) -> int:
    if not _is_number(value) or value < 0:
        raise _wrong(name, "a number of GPUs, 0 or more", value)
    return round(value * WHOLE_GPU)


def _integer(name: str, value: object) -> int:
    if type(value) is not int or not _is_number(value):
        raise _wrong(name, "an integer of at most 12 digits", value)
    return value


def _count(name: str, value: object) -> int:
    if type(value) is not int or not 1 <= value < _TOO_LARGE:
        raise _wrong(name, "an integer, 1 or more", value)
    return value


def _bytes(name: str, value: Any) -> int:
    size = value if type(value) in (int, float) else math.nan
    if isinstance(value, str) and any(map(str.isdigit, value)):  # Dask reads a bare unit as one of it.
        with suppress(ValueError, OverflowError):
            size = parse_bytes(value)
    if not 1 <= size < 2**63:
        raise _wrong(name, "a size such as 500MB or 20GiB, above 0", value)
    return int(size)


def _seconds(minimum: float) -> Reader:
    def read(name: str, value: Any) -> float:
        seconds = value if _is_number(value) else math.nan
        if isinstance(value, str):
            with suppress(ValueError, KeyError, IndexError, OverflowError):
                seconds = parse_timedelta(value)
        if not minimum <= seconds < _TOO_LARGE:
            raise _wrong(name, f"a duration such as 90s or 2h, of {minimum:g} s or more", value)
        return float(seconds)

    return read


def _seconds_or_never(name: str, value: object) -> float:
    try:
        return math.inf if value == "never" else _seconds(1)(name, value)
    except InvalidConfig:
        raise _wrong(name, "a duration such as 90s or 2h, of 1 s or more, or never", value) from None


def _flag(name: str, value: object) -> bool:
    # Dask leaves an environment variable's `false` as text.
    flag = {"true": True, "false": False}.get(value.lower()) if isinstance(value, str) else value
    if not isinstance(flag, bool):
        raise _wrong(name, "true or false", value)
    return flag


def _path(name: str, value: object) -> Path:
    if not isinstance(value, str | Path) or not value:
        raise _wrong(name, "a file's path", value)
    try:
        return Path(value).expanduser()
    except RuntimeError:
        raise _wrong(name, "a path whose home directory is known", value) from None


def _wrong(name: str, wanted: str, value: object) -> InvalidConfig:
    return InvalidConfig(f"{name} must be {wanted}; got {value!r:.80}.")


_TEAM: dict[str, Reader] = {
    "weight": _weight,
    "quota": _gpus,
    "limit": _gpus,
    "members": _members,
    "max-priority": _integer,
}
_USER: dict[str, Reader] = {"gpus": _gpus, "queued": _count}
_SETTINGS: dict[str, Reader] = {
    "teams": _teams,
    "user-limits": _user_limits,
    "users": _limits_by_user,
    "default-time-limit": _seconds(1),
    "max-time-limit": _seconds(1),
    "idle-timeout": _seconds_or_never,
    "half-life": _seconds(1),
    "strict-quotas": _flag,
    "require-reservation": _flag,
    "least-run-time": _seconds(0),
    "preemption-grace": _seconds(0),
    "stop-grace": _seconds(0),
    "resize-interval": _seconds(0),
    "lease": _seconds(2),
    "worker-timeout": _seconds(1),
    "health-interval": _seconds(0.05),
    "state-path": _path,
    "operators": _users,
    "job-storage": _bytes,
    "job-retention": _seconds(1),
}
