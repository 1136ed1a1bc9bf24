"""How cutters are chained without ever blocking.

A cutter is a generator. It yields a `Pending` for each piece of work that it has asked for, or
None when it needs a summary that has not come. An `Ahead` runs one cutter ahead of the next.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from raydata_feed.engine.jobs import Job
from raydata_feed.engine.tasks import Summary

_BLOCK_SECONDS = 0.2
_ERRAND_SECONDS = 1.0
"""Longer, since a block with errands costs several calls, and holds no reader meanwhile."""
_GROWTH = 8


@dataclass(frozen=True)
class EpochEnd:
    epoch: int
    steps: int = 0


class Failed(Exception):
    """Carries an error down the chain, so that the consumer meets it at its place in the order."""

    def __init__(self, error: BaseException) -> None:
        super().__init__()
        self.error = error


@dataclass(frozen=True)
class Pending:
    jobs: tuple[Job, ...]
    result: Callable[[], Any]
    """Called once the jobs are done."""
    alone: bool = False
    """A whole shuffled window, which has its own allowance: one in use, and one being loaded."""


Cutter = Iterator[Pending | EpochEnd | None]


def wait_for(jobs: Iterable[Job]) -> Generator[None, None, None]:
    for job in jobs:
        while not job.done:
            yield None
        if job.error is not None:
            raise Failed(job.error)


class Ahead:
    """Keeps as many pieces under way as `depth()` and `budget` bytes allow, and always one."""

    def __init__(
        self, cutter: Cutter, depth: Callable[[], int], budget: int, on_demand: bool = False
    ) -> None:
        """A cutter that starts no work runs `on_demand`, or it would only hold blocks longer."""
        self._cutter, self._depth, self._budget = cutter, depth, budget
        self.on_demand = on_demand
        self._queue: deque[Pending | EpochEnd | Failed] = deque()

    @property
    def nbytes(self) -> int:
        return sum(job.nbytes for job in self.jobs())

    def jobs(self) -> Iterator[Job]:
        return (job for piece in self._pending() for job in piece.jobs)

    def _pending(self) -> list[Pending]:
        return [piece for piece in self._queue if isinstance(piece, Pending)]

    def _has_room(self) -> bool:
        pending = self._pending()
        if not pending:
            return True
        next_bytes = sum(job.nbytes for job in pending[-1].jobs)
        is_full = len(pending) >= self._depth() or self.nbytes + next_bytes > self._budget
        return not is_full and not pending[-1].alone

    def fill(self) -> None:
        try:
            while self._has_room() and (piece := next(self._cutter, None)) is not None:
                self._queue.append(piece)
        except Exception as error:
            self._queue.append(error if isinstance(error, Failed) else Failed(error))

    def poll(self) -> Any:
        """The next result or `EpochEnd`; or None if it is not there yet."""
        self.fill()
        if not self._queue:
            return None
        head = self._queue[0]
        if isinstance(head, Failed):
            raise Failed(head.error)
        if isinstance(head, Pending):
            for _ in wait_for(head.jobs):
                return None
        self._queue.popleft()
        return head.result() if isinstance(head, Pending) else head

    def pop(self) -> Generator[None, None, Any]:
        """`poll` for the next cutter, as `piece = yield from upstream.pop()`."""
        while (result := self.poll()) is None:
            yield None
        return result


class Pace:
    """How many rows to put in a block: few at first and where code is slow, else several MB.

    This follows timing, so it may decide where blocks end but never what rows become.
    """

    def __init__(self, rows: int, most_rows: int, block_bytes: int, ranks: int = 1) -> None:
        """With more `ranks` to serve blocks take longer, or the tasks would multiply."""
        self._seconds = min(_BLOCK_SECONDS * ranks, _ERRAND_SECONDS)
        self.rows, self._most_rows, self._block_bytes = rows, most_rows, block_bytes
        self._row_bytes: float | None = None

    def estimate(self, rows: int) -> int:
        return 2 * self._block_bytes if self._row_bytes is None else int(rows * self._row_bytes)

    def record(self, rows: int, summary: Summary) -> None:
        self._row_bytes = summary.nbytes / rows
        by_size = rows * self._block_bytes / max(summary.nbytes, summary.input_bytes, 1)
        blocks = summary.seconds / self._seconds + summary.errand_seconds / _ERRAND_SECONDS
        if rows * _GROWTH < self.rows <= by_size and blocks < 1 / _GROWTH:
            return  # A rest, whose time went into what every block costs.
        by_time = rows / max(blocks, 1e-5)
        most = min(max(rows * _GROWTH, self.rows), self._most_rows)
        self.rows = max(1, int(min(most, by_size, by_time)))
