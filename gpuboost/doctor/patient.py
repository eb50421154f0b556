"""All that is known of one worker."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gpuboost.doctor.findings import Finding


@dataclass(eq=False)
class Patient:
    address: str
    name: str
    facts: Mapping[str, Any] | None = None  # The probe's, if it answered.
    entry: Mapping[str, Any] = field(default_factory=dict)  # In the scheduler's census, if there was one.
    findings: list[Finding] = field(default_factory=list)

    @property
    def title(self) -> str:
        name = "" if self.name == self.address else f" ({self.name})"
        return f"Worker {self.address}{name}" + (f" on {self.machine}" if self.machine else "")

    @property
    def machine(self) -> str | None:
        return self.facts["machine"] if self.facts else self.entry.get("host")

    @property
    def gpu(self) -> Mapping[str, Any] | None:
        return self.entry.get("gpu")

    @property
    def uuid(self) -> str | None:
        return self.gpu["uuid"] if self.gpu else None
