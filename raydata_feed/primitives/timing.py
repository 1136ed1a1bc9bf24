"""Timing of a thread's work by stage. Each moment counts for the innermost stage that is open."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

STORAGE, DECODING, GATHERING, TRANSFER = "storage", "decoding", "gathering", "transfer"
"""These stages are built in. The others are named after users' functions and teachers."""

_threads = threading.local()


@dataclass
class Spent:
    """The seconds spent in each stage, and named counts of events."""

    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    counts: Counter[str] = field(default_factory=Counter)

    def add(self, other: "Spent") -> None:
        self.counts.update(other.counts)
        for stage, seconds in other.seconds.items():
            self.seconds[stage] += seconds


class Meter:
    """The timer of one thread.

    Another thread may use it while its owner waits for that thread, as Arrow's threads do.
    """

    def __init__(self) -> None:
        self.stage, self.spent, self._since = "", Spent(), time.perf_counter()

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        """Count the time inside the `with` block for that stage."""
        outer = self._switch(stage)
        try:
            yield
        finally:
            self._switch(outer)

    @contextmanager
    def measuring(self, stage: str) -> Iterator[Spent]:
        """Yield a separate record of what is spent inside the `with` block.

        An enclosing measurement counts all of that time for its own current stage.
        """
        outer = self.stage, self.spent, self._since
        self.stage, self.spent, self._since = stage, Spent(), time.perf_counter()
        try:
            yield self.spent
        finally:
            self._switch("")
            self.stage, self.spent, self._since = outer

    @contextmanager
    def split(self, stage: str) -> Iterator[Spent]:
        """Divide the time inside the `with` block in proportion to the seconds in what it yields.

        If the caller adds none, all the time counts for `stage`. This suits work that is timed only
        in samples, or that runs on several threads at once.
        """
        sample = Spent()
        with self.measuring(stage) as whole:
            yield sample
        seconds, sampled = sum(whole.seconds.values()), sum(sample.seconds.values())
        for name, part in sample.seconds.items() if sampled else [(stage, 0.0)]:
            self.spent.seconds[name] += seconds * (part / sampled if sampled else 1)
        self.spent.counts.update(sample.counts + whole.counts)
        self._since += seconds

    def _switch(self, stage: str) -> str:
        now, outer = time.perf_counter(), self.stage
        self.spent.seconds[outer] += now - self._since
        self.stage, self._since = stage, now
        return outer


def meter() -> Meter:
    """Return the calling thread's meter."""
    if not hasattr(_threads, "meter"):
        _threads.meter = Meter()
    return _threads.meter  # type: ignore[no-any-return]


def count(name: str, amount: int = 1) -> None:
    """Add to a named counter of the calling thread."""
    meter().spent.counts[name] += amount
