"""Naming users and jobs."""

import secrets

from distributed.comm import Comm


def certified_user(comm: Comm) -> str | None:
    """The common name of the peer's TLS certificate."""
    subject = (comm.extra_info.get("peercert") or {}).get("subject", ())
    return next((value for part in reversed(subject) for key, value in part if key == "commonName"), None)


def new_id() -> str:
    return secrets.token_hex(6)


def next_id(id: str) -> str:
    """For the reservation that follows one that was lost: `3fa85f64c1d2.1`, then `3fa85f64c1d2.2`."""
    job, _, number = id.partition(".")
    return f"{job}.{int(number or 0) + 1}"


def job_of(id: str) -> str:
    return id.partition(".")[0]
