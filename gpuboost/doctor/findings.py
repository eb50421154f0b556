"""What one check says."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TypeAlias


class Outcome(StrEnum):
    OK = "ok"
    SKIPPED = "skipped"
    WARNING = "warning"
    FAILED = "failed"


@dataclass(frozen=True)
class Finding:
    check: str
    outcome: Outcome
    detail: str
    cure: str | None = None
    figures: Mapping[str, float] = field(default_factory=dict)


# By subject: the client, the scheduler, a worker, or a set of workers.
Report: TypeAlias = dict[str, list[Finding]]


def ok(check: str, detail: str, **figures: float) -> Finding:
    return Finding(check, Outcome.OK, detail, figures=figures)


def skipped(check: str, detail: str) -> Finding:
    return Finding(check, Outcome.SKIPPED, detail)


def warning(check: str, detail: str, cure: str) -> Finding:
    return Finding(check, Outcome.WARNING, detail, cure)


def failed(check: str, detail: str, cure: str) -> Finding:
    return Finding(check, Outcome.FAILED, detail, cure)


def any_failed(findings: list[Finding]) -> bool:
    return any(finding.outcome is Outcome.FAILED for finding in findings)


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.600}"
