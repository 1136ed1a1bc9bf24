"""`LoaderStats`: what one trainer has got from its loader, and how long it waited for that."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter

BLOCKS, CUTTING, DEVICE = "waiting for blocks", "cutting batches", "device copy"


@dataclass(slots=True)
class LoaderStats:
    """The counters of one loader. The clocks run from the first step on, and only inside loops."""

    steps: int = 0
    rows: int = 0
    start_seconds: float = 0.0
    """This is the time until the first step."""
    wait_seconds: float = 0.0
    """This is the time spent inside the loader's `next`."""
    train_seconds: float = 0.0
    waiting_since: float | None = None
    parts: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """They divide `wait_seconds` by stage. The remainder went into slicing batches."""
    part: str = ""
    """This is the stage that is being timed now."""
    fetched_rows: int = 0
    fetched_bytes: int = 0
    lost_blocks: int = 0

    @contextmanager
    def timed(self, part: str) -> Iterator[None]:
        began, self.part = perf_counter(), part
        try:
            yield
        finally:
            self.part = ""
            if self.steps:
                self.parts[part] += perf_counter() - began

    def waits(self) -> dict[str, float]:
        """Return the seconds waited in each stage, including the wait that is under way."""
        parts, since = dict(self.parts), self.waiting_since
        parts[CUTTING] = max(self.wait_seconds - sum(parts.values()), 0.0)
        if since is not None and self.steps:
            part = self.part or CUTTING
            parts[part] = parts.get(part, 0.0) + perf_counter() - since
        return parts
