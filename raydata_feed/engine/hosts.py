"""Where a scheduler runs: on its consumer's thread, or on one of its own."""

import atexit
import logging
import queue
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raydata_feed.engine.compiler import Program
from raydata_feed.engine.cursor import Cursor
from raydata_feed.engine.cutting import Delivery
from raydata_feed.engine.flow import EpochEnd
from raydata_feed.engine.jobs import InlinePool, Pools
from raydata_feed.engine.scheduler import DEFAULT_BUDGET, TO_STEPS, Route, Scheduler
from raydata_feed.errors import FeedTimeoutError, FeedWarning, ReaderError
from raydata_feed.plan.batches import Share
from raydata_feed.plan.position import Position

_TICK_SECONDS = 0.5
_log = logging.getLogger("raydata_feed")


@dataclass(frozen=True)
class Report:
    """What a scheduler has learnt that its consumers want to know."""

    stop: int | None
    warnings: tuple[str, ...]
    first_skip: str
    skipped: dict[int, int]
    deaths: int
    counts: dict[str, int]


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


class Host:
    """All that a consumer may ask of a scheduler. Only plain values and handles pass."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._lock = threading.Condition()
        self._cursors: dict[int, Cursor] = {}

    def open(
        self,
        start: Position,
        share: Share,
        first_step: int,
        stop: int | None,
        route: Route = TO_STEPS,
    ) -> int:
        """A consumer's number. `stop` is the end of the feed's `take`, if saved state has it."""
        with self._lock:
            common = self.scheduler.common
            common.stop = stop if common.stop is None else common.stop
            cursor = self.scheduler.open(start, share, first_step, route)
            self._cursors[cursor.number] = cursor
            return cursor.number

    def next(self, consumer: int, last_epoch: int, timeout: float | None) -> Delivery | EpochEnd:
        """Wait for the consumer's next block. Work may run ahead as far as `last_epoch`."""
        with self._lock:
            cursor = self._cursors[consumer]
            cursor.last_epoch = last_epoch
            return self._wait(cursor, timeout)

    def fetch(self, handle: Any, timeout: float | None) -> Any:
        return self.scheduler.board.readers.fetch(handle, timeout)

    def leave(self, consumer: int) -> None:
        """It takes no lock, since a finaliser may call it from any thread."""
        if (cursor := self._cursors.pop(consumer, None)) is not None:
            cursor.closed = True

    def forget_results(self) -> None:
        """After a node has died, since nothing tells which other blocks went with it."""
        with self._lock:
            self.scheduler.board.forget_results()

    def report(self) -> Report:
        with self._lock:
            common, board = self.scheduler.common, self.scheduler.board
            stop = common.stop if common.program.recipe.limits else None
            warnings, skipped = tuple(board.warnings), dict(+board.skipped)
            return Report(
                stop, warnings, board.first_skip, skipped, board.deaths, dict(board.counts)
            )

    def bytes_ahead(self) -> int:
        with self._lock:
            return self.scheduler.nbytes

    def close(self) -> None:
        self.scheduler.close()

    def _wait(self, cursor: Cursor, timeout: float | None) -> Delivery | EpochEnd:
        raise NotImplementedError


class InlineHost(Host):
    """Runs a task only when the consumer waits for it, on the consumer's own thread."""

    def __init__(self, program: Program, budget: int = DEFAULT_BUDGET) -> None:
        super().__init__(Scheduler(program, (InlinePool(program), {}), budget))

    def _wait(self, cursor: Cursor, timeout: float | None) -> Delivery | EpochEnd:
        while True:
            self.scheduler.collect()
            if (item := self.scheduler.poll(cursor)) is not None:
                return item
            self.scheduler.dispatch()


class ThreadHost(Host):
    """Keeps the pools busy while the consumer trains."""

    def __init__(
        self,
        program: Program,
        make_pools: Callable[[Callable[[], None]], Pools],
        budget: int = DEFAULT_BUDGET,
    ) -> None:
        """`make_pools` gets a function for the pools to call, from any thread, with news."""
        self._alarms: queue.SimpleQueue[None] = queue.SimpleQueue()
        super().__init__(Scheduler(program, make_pools(self._wake), budget))
        self._closing = False
        self._failure: BaseException | None = None
        self._thread = threading.Thread(
            target=self._run, name="raydata_feed scheduler", daemon=True
        )
        self._thread.start()
        # After the pools, so that it runs before the exit handler of whatever they run on.
        atexit.register(self.close)

    def _wait(self, cursor: Cursor, timeout: float | None) -> Delivery | EpochEnd:
        deadline = None if timeout is None else time.monotonic() + timeout
        self._wake()
        while self._failure is None:
            if (item := self.scheduler.poll(cursor)) is not None:
                self._wake()
                return item
            if deadline is not None and time.monotonic() > deadline:
                raise FeedTimeoutError(
                    f"no batch came within timeout={timeout} seconds; the readers are "
                    + (self.scheduler.board.activity() or "starting")
                )
            self._lock.wait(_TICK_SECONDS)
        raise self._failure

    def close(self) -> None:
        """Safe to call twice, and from a finaliser on any thread."""
        self._closing = True
        self._wake()
        if threading.current_thread() is not self._thread:
            self._thread.join(10)
        atexit.unregister(self.close)

    def _wake(self) -> None:
        self._alarms.put(None)

    def _run(self) -> None:
        failure: BaseException = ReaderError("the loader is closed")
        try:
            while not self._closing:
                with self._lock:
                    self.scheduler.collect()
                    self.scheduler.dispatch()
                    self._lock.notify_all()
                self._sleep()
        except BaseException as error:
            failure = error
        with self._lock:
            self._failure = failure
            self._lock.notify_all()
            self.scheduler.close()

    def _sleep(self) -> None:
        try:
            self._alarms.get(timeout=_TICK_SECONDS)
            while True:
                self._alarms.get_nowait()
        except queue.Empty:
            pass
