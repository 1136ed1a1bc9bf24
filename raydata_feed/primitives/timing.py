"""Where a thread's time goes. Each moment counts for one stage: the innermost that is open."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

STORAGE, DECODING, GATHERING, TRANSFER = "storage", "decoding", "gathering", "transfer"
"""The other stages are users' functions and teachers, by name."""

_threads = threading.local()


@dataclass
class Spent:
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    counts: Counter[str] = field(default_factory=Counter)

    def add(self, other: "Spent") -> None:
        self.counts.update(other.counts)
        for stage, seconds in other.seconds.items():
            self.seconds[stage] += seconds


class Meter:
    """One thread's. Another may use it while that one waits for it, as Arrow's threads do."""

    def __init__(self) -> None:
        self.stage, self.spent, self._since = "", Spent(), time.perf_counter()

    @contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        outer = self._switch(stage)
        try:
            yield
        finally:
            self._switch(outer)

    @contextmanager
    def measuring(self, stage: str) -> Iterator[Spent]:
        """What is spent inside, apart. To whatever measures outside, it is all of one stage."""
        outer = self.stage, self.spent, self._since
        self.stage, self.spent, self._since = stage, Spent(), time.perf_counter()
        try:
            yield self.spent
        finally:
            self._switch("")
            self.stage, self.spent, self._since = outer

    @contextmanager
    def split(self, stage: str) -> Iterator[Spent]:
        """Divides the time inside as the result's seconds are divided, or gives it to `stage`.

        For work that is timed only in samples, or that runs on several threads at once.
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
    """The calling thread's."""
    if not hasattr(_threads, "meter"):
        _threads.meter = Meter()
    return _threads.meter  # type: ignore[no-any-return]


def count(name: str, amount: int = 1) -> None:
    meter().spent.counts[name] += amount
