"""`Staffing`: what a teacher asks of the cluster. Importing this does not import Ray."""

from dataclasses import dataclass

TIMEOUT, LOAD_TIMEOUT = 600.0, 1800.0
"""For replicas, where the user has set none."""


@dataclass(frozen=True)
class Staffing:
    name: str
    replicas: int
    resources: dict[str, float]
    """What each replica holds, under Ray's names. "CPU" and "GPU" are always there."""
    timeout: float | None
    load_timeout: float | None

    def too_late(self, seconds: float) -> str:
        return f"{self.name} did not answer a call within timeout={seconds:g} s"

    def loads_too_late(self, seconds: float) -> str:
        return f"{self.name} did not load within load_timeout={seconds:g} s"
