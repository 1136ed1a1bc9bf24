"""How planners are chained without ever blocking.

A planner is a generator. It yields a `PendingResult` for each piece of work that it has posted, or
None when it needs a summary that has not come. A `PrefetchQueue` runs it ahead of the next planner.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from raydata_feed.scheduler.jobs import Job


@dataclass(frozen=True)
class EpochEnd:
    epoch: int
    steps: int = 0
    """The last planner of a loader tells here how many steps the epoch had."""


class PlanFailure(Exception):
    """It carries an error down the chain, so that the consumer meets it in the right order."""

    def __init__(self, error: BaseException) -> None:
        super().__init__()
        self.error = error


@dataclass(frozen=True)
class PendingResult:
    jobs: tuple[Job, ...]
    result: Callable[[], Any]
    """It is called once the jobs are done, and returns what the next planner gets."""
    is_window: bool = False
    """A whole shuffled window has an allowance of its own: one in use, and those being loaded."""


Planner = Iterator[PendingResult | EpochEnd | None]


def wait_for(jobs: Iterable[Job]) -> Generator[None, None, None]:
    """Yield None until the jobs are done, and raise `PlanFailure` if one has failed."""
    for job in jobs:
        while not job.done:
            yield None
        if job.error is not None:
            raise PlanFailure(job.error)


class PrefetchQueue:
    """It keeps as many results under way as `depth()` and `budget()` bytes allow, or else one."""

    def __init__(
        self,
        planner: Planner,
        depth: Callable[[], int],
        budget: Callable[[], int],
        on_demand: bool = False,
        windows: int = 1,
    ) -> None:
        """A planner that posts no job runs `on_demand`, or it would only hold blocks longer.

        Up to `windows` shuffled windows are under way at once.
        """
        self._planner, self._depth, self._budget = planner, depth, budget
        self.on_demand, self._windows = on_demand, windows
        self._queue: deque[PendingResult | EpochEnd | PlanFailure] = deque()

    @property
    def nbytes(self) -> int:
        return sum(job.nbytes for job in self.jobs())

    def jobs(self) -> Iterator[Job]:
        return (job for pending in self._pending() for job in pending.jobs)

    def _pending(self) -> list[PendingResult]:
        return [item for item in self._queue if isinstance(item, PendingResult)]

    def _has_room(self) -> bool:
        pending = self._pending()
        if not pending:
            return True
        next_bytes = sum(job.nbytes for job in pending[-1].jobs)
        is_full = len(pending) >= self._depth() or self.nbytes + next_bytes > self._budget()
        return not is_full and sum(item.is_window for item in pending) < self._windows

    def fill(self) -> None:
        """Run the planner until the queue is full or the planner must wait."""
        try:
            while self._has_room() and (item := next(self._planner, None)) is not None:
                self._queue.append(item)
        except Exception as error:
            self._queue.append(error if isinstance(error, PlanFailure) else PlanFailure(error))

    def poll(self) -> Any:
        """Return the next result or `EpochEnd`, or None if it is not there yet."""
        self.fill()
        if not self._queue:
            return None
        head = self._queue[0]
        if isinstance(head, PlanFailure):
            raise PlanFailure(head.error)
        if isinstance(head, PendingResult):
            for _ in wait_for(head.jobs):
                return None
        self._queue.popleft()
        return head.result() if isinstance(head, PendingResult) else head
