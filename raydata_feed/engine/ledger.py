"""`Ledger`: what a scheduler's jobs have cost. `Report`: what its consumers are told."""

import logging
import time
import warnings
from collections import Counter
from dataclasses import dataclass, field

from raydata_feed.engine.jobs import Job
from raydata_feed.engine.tasks import Errand, Probe, Summary
from raydata_feed.errors import FeedWarning
from raydata_feed.timing import TRANSFER, Spent

_log = logging.getLogger("raydata_feed")


@dataclass(frozen=True)
class Report:
    stop: int | None = None
    warnings: tuple[str, ...] = ()
    first_skip: str = ""
    skipped: dict[int, int] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    """Of the readers, by stage."""
    teachers: dict[str, tuple[float, int]] = field(default_factory=dict)
    """The seconds of each one's replicas, and their number."""
    active_seconds: float = 0.0
    """During which any job was running."""
    readers: int = 0
    loaders: int = 0
    bytes_ahead: int = 0


class Ledger:
    def __init__(self, is_remote: bool) -> None:
        self.spent, self._is_remote = Spent(), is_remote
        self.teachers: dict[str, tuple[float, int]] = {}
        self.skipped: Counter[int] = Counter()
        """The rows that were dropped for an error or their weight, by epoch."""
        self.first_skip = ""
        self.warnings: list[str] = []
        self.active_seconds = self._counted_to = 0.0

    def count(self, name: str) -> None:
        self.spent.counts[name] += 1

    def warn(self, text: str | None) -> None:
        if text and text not in self.warnings:
            self.warnings.append(text)

    def enter(self, job: Job, summary: Summary) -> None:
        self.skipped[job.priority[0]] += summary.skipped
        self.first_skip = self.first_skip or summary.first_skip
        self.warn(summary.warning)
        if isinstance(job.task, Probe):  # It is start-up: imports, and the loading of models.
            self.spent.counts.update(summary.spent.counts)
            return
        self.spent.add(summary.spent)
        now = time.perf_counter()
        self.active_seconds += now - max(job.submitted, self._counted_to)
        self._counted_to = now
        if isinstance(job.task, Errand):
            seconds, _ = self.teachers.get(job.task.name, (0.0, 0))
            self.teachers[job.task.name] = seconds + summary.seconds, summary.found
        elif self._is_remote:
            self.spent.seconds[TRANSFER] += max(now - job.submitted - summary.seconds, 0)


class Notices:
    """Tells the user once of each warning in the reports, and of the first row that was skipped."""

    def __init__(self, counted: str, stacklevel: int) -> None:
        """`counted` says where skipped rows are counted, as the end of a sentence."""
        self._counted, self._stacklevel = counted, stacklevel
        self._told: set[str] = set()

    def pass_on(self, report: Report) -> None:
        for text in report.warnings:
            if text not in self._told:
                self._told.add(text)
                warnings.warn(text, FeedWarning, stacklevel=self._stacklevel)
        if report.first_skip and report.first_skip not in self._told:
            self._told.add(report.first_skip)
            _log.warning("%s. Such rows are skipped, and %s.", report.first_skip, self._counted)
