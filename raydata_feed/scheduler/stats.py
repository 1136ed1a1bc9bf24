"""What a scheduler's jobs have cost, and how its consumers are told."""

import logging
import warnings
from collections import Counter
from dataclasses import dataclass, field

from raydata_feed.errors import FeedWarning
from raydata_feed.primitives.timing import TRANSFER, Spent
from raydata_feed.scheduler.jobs import Job
from raydata_feed.worker.worker import RemoteCall, Summary

_log = logging.getLogger("raydata_feed")


@dataclass(frozen=True)
class StatsReport:
    """A copy of a scheduler's totals, which travels to a consumer with each block."""

    stop: int | None = None
    """This is the row id at which the feed's `take` ends, once that is known."""
    warnings: tuple[str, ...] = ()
    first_skip: str = ""
    skipped: dict[int, int] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    """These are the readers' seconds in each stage."""
    teachers: dict[str, tuple[float, int]] = field(default_factory=dict)
    """For each teacher, this has the seconds of its replicas and their number."""
    active_seconds: float = 0.0
    """This is the time during which any job was running."""
    readers: int = 0
    loaders: int = 0
    bytes_ahead: int = 0
    threads: int = 0
    """This many threads of the trainer's process do the work, in place of readers."""


class SchedulerStats:
    """The running totals of one scheduler."""

    def __init__(self, is_remote: bool) -> None:
        self._spent, self._is_remote = Spent(), is_remote
        self._teachers: dict[str, tuple[float, int]] = {}
        self._skipped: Counter[int] = Counter()
        self._first_skip = ""
        self._warnings: list[str] = []
        self._active_seconds = self._counted_to = 0.0

    def count(self, name: str) -> None:
        self._spent.counts[name] += 1

    def skip(self, epoch: int, rows: int) -> None:
        """Count rows that were dropped for an error or for their weight."""
        self._skipped[epoch] += rows

    def warn(self, text: str | None) -> None:
        if text and text not in self._warnings:
            self._warnings.append(text)

    def record(self, job: Job, summary: Summary, now: float) -> None:
        """Add a job that has ended `now`."""
        self.skip(job.epoch, summary.skipped)
        self._first_skip = self._first_skip or summary.first_skip
        self.warn(summary.warning)
        if summary.probe:  # Its time is start-up, which goes into imports and loading models.
            self._spent.counts.update(summary.spent.counts)
            return
        self._spent.add(summary.spent)
        self._active_seconds += now - max(job.submitted, self._counted_to)
        self._counted_to = now
        if isinstance(job.task, RemoteCall):
            seconds, _ = self._teachers.get(job.task.name, (0.0, 0))
            self._teachers[job.task.name] = seconds + summary.seconds, summary.replicas
        elif self._is_remote:
            self._spent.seconds[TRANSFER] += max(now - job.submitted - summary.seconds, 0)

    def report(self, stop: int | None, readers: int, loaders: int, bytes_ahead: int) -> StatsReport:
        """Return the totals, together with these facts about the scheduler."""
        return StatsReport(
            stop=stop,
            warnings=tuple(self._warnings),
            first_skip=self._first_skip,
            skipped=dict(+self._skipped),
            counts=dict(self._spent.counts),
            seconds=dict(self._spent.seconds),
            teachers=dict(self._teachers),
            active_seconds=self._active_seconds,
            readers=readers,
            loaders=loaders,
            bytes_ahead=bytes_ahead,
        )


class Notifier:
    """It tells the user once of each warning in the reports, and of the first skipped row."""

    def __init__(self, counted: str, stacklevel: int) -> None:
        """`counted` says where skipped rows are counted, as the end of a sentence."""
        self._counted, self._stacklevel = counted, stacklevel
        self._told: set[str] = set()

    def pass_on(self, report: StatsReport) -> None:
        for text in report.warnings:
            if text not in self._told:
                self._told.add(text)
                warnings.warn(text, FeedWarning, stacklevel=self._stacklevel)
        if report.first_skip and report.first_skip not in self._told:
            self._told.add(report.first_skip)
            _log.warning("%s. Such rows are skipped, and %s.", report.first_skip, self._counted)
