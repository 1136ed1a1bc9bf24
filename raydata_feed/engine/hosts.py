"""Where a scheduler runs: on its consumer's thread, or on one of its own."""

import atexit
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Protocol

from raydata_feed.engine.activity import doing
from raydata_feed.engine.collating import Collation
from raydata_feed.engine.compiler import Program
from raydata_feed.engine.cursor import Cursor
from raydata_feed.engine.cutting import Delivery
from raydata_feed.engine.flow import EpochEnd
from raydata_feed.engine.jobs import InlinePool, Pools
from raydata_feed.engine.ledger import Report
from raydata_feed.engine.scheduler import DEFAULT_BUDGET, TO_STEPS, Route, Scheduler
from raydata_feed.engine.waiting import TICK_SECONDS, Stopwatch, start_thread
from raydata_feed.errors import FeedTimeoutError, ReaderError
from raydata_feed.plan.batches import Share
from raydata_feed.plan.position import Position

_COUNT_BYTES_SECONDS = 1.0


class Supplier(Protocol):
    """All that a loader asks of a scheduler, which may be in another process."""

    is_inline: bool = False
    """Whether the consumer's own thread runs the tasks."""

    def open(
        self,
        start: Position,
        share: Share,
        first_step: int,
        stop: int | None,
        *,
        collation: Collation | None,
    ) -> int:
        """A consumer's number. `stop` is the end of the feed's `take`, if saved state has it."""

    def next(self, consumer: int, last_epoch: int, timeout: float | None) -> Delivery | EpochEnd:
        """Wait for the consumer's next block. Work may run ahead as far as `last_epoch`."""

    def ready(self, consumer: int) -> Delivery | EpochEnd | None:
        """`next` from another thread, if that needs no wait. None is always a valid answer."""
        return None

    def fetch(self, handle: Any, timeout: float | None) -> Any: ...

    def leave(self, consumer: int) -> None:
        """It takes no lock, since a finaliser may call it from any thread."""

    def forget_results(self, losses: int) -> None:
        """After a block was lost, for that many times in a row."""

    def resize(self, readers: int) -> None: ...

    def refresh(self, collation: Collation | None) -> bool:
        """Let user code see the globals and variables that the program has changed.

        Return whether there were any. Open consumers then have stale blocks, and are closed.
        """
        return False

    def report(self, fresh: bool = False) -> Report:
        """Unless it is `fresh`, it costs little, and may be as old as the latest block."""

    def activity(self) -> str:
        """What the readers are doing. Any thread may ask, also while the consumer waits."""

    def close(self) -> None: ...


class Host(Supplier):
    """A scheduler of this process."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._lock = threading.RLock()
        self._cursors: dict[int, Cursor] = {}
        self._counted, self._nbytes = 0.0, 0

    def open(
        self,
        start: Position,
        share: Share,
        first_step: int,
        stop: int | None,
        route: Route = TO_STEPS,
        *,
        collation: Collation | None = None,
    ) -> int:
        with self._lock:
            common = self.scheduler.common
            common.stop = stop if common.stop is None else common.stop
            cursor = self.scheduler.open(start, share, first_step, route, collation)
            self._cursors[cursor.number] = cursor
            return cursor.number

    def next(self, consumer: int, last_epoch: int, timeout: float | None) -> Delivery | EpochEnd:
        cursor = self._cursors[consumer]
        cursor.last_epoch = last_epoch
        return self._wait(cursor, timeout)

    def fetch(self, handle: Any, timeout: float | None) -> Any:
        return self.scheduler.board.readers.fetch(handle, timeout)

    def leave(self, consumer: int) -> None:
        if (cursor := self._cursors.pop(consumer, None)) is not None:
            cursor.closed = True

    def forget_results(self, losses: int) -> None:
        """Those of dead nodes; and all, if that has not helped."""
        dead = self.scheduler.board.readers.dead_nodes()
        with self._lock:
            self.scheduler.board.forget(
                lambda job: losses > 1 or any(each.node in dead for each in (job, *job.inputs))
            )

    def resize(self, readers: int) -> None:
        self.scheduler.board.readers.resize(readers)

    def refresh(self, collation: Collation | None) -> bool:
        if not self.scheduler.board.readers.refresh(collation):
            return False
        with self._lock:
            for consumer in list(self._cursors):
                self.leave(consumer)
            self.scheduler.board.forget_all_but_cache()
        return True

    def report(self, fresh: bool = False) -> Report:
        with self._lock:
            common, board = self.scheduler.common, self.scheduler.board
            ledger, now = board.ledger, time.monotonic()
            if fresh or now > self._counted + _COUNT_BYTES_SECONDS:
                self._counted, self._nbytes = now, self.scheduler.nbytes
            return Report(
                stop=common.stop if common.program.recipe.limits else None,
                warnings=tuple(ledger.warnings),
                first_skip=ledger.first_skip,
                skipped=dict(+ledger.skipped),
                counts=dict(ledger.spent.counts),
                seconds=dict(ledger.spent.seconds),
                teachers=dict(ledger.teachers),
                active_seconds=ledger.active_seconds,
                readers=board.readers.size * board.readers.is_remote,
                loaders=len(self._cursors),
                bytes_ahead=self._nbytes,
            )

    def activity(self) -> str:
        program, jobs = self.scheduler.common.program, self.scheduler.board.running()
        return ", and ".join(doing(job, program) for job in jobs[:3]) or "starting"

    def close(self) -> None:
        self.scheduler.close()

    def _wait(self, cursor: Cursor, timeout: float | None) -> Delivery | EpochEnd:
        raise NotImplementedError


class InlineHost(Host):
    """Runs a task only when the consumer waits for it, on the consumer's own thread."""

    is_inline = True

    def __init__(self, program: Program, budget: int = DEFAULT_BUDGET) -> None:
        super().__init__(Scheduler(program, (InlinePool(program), {}), budget))
        self._was_interrupted = False

    def _wait(self, cursor: Cursor, timeout: float | None) -> Delivery | EpochEnd:
        with self._lock:
            # After Ctrl-C a job may be neither waiting nor done, and would be waited for in vain.
            if self._was_interrupted:
                self.scheduler.board.forget(lambda job: not job.done)
            self._was_interrupted = True
            while True:
                self.scheduler.collect()
                if (item := self.scheduler.poll(cursor)) is not None:
                    self._was_interrupted = False
                    return item
                self.scheduler.dispatch()


class ThreadHost(Host):
    """Keeps the pools busy while the consumer trains."""

    def __init__(
        self,
        program: Program,
        make_pools: Callable[[Callable[[], None]], Pools],
        budget: int = DEFAULT_BUDGET,
        ranks: int = 1,
    ) -> None:
        """`make_pools` gets a function for the pools to call, from any thread, with news."""
        self._alarms: queue.SimpleQueue[None] = queue.SimpleQueue()
        super().__init__(Scheduler(program, make_pools(self._wake), budget, ranks))
        self._closing = False
        self._failure: BaseException | None = None
        self._waiters: list[queue.SimpleQueue[None]] = []
        self._thread = start_thread("scheduler", self._run)
        # After the pools, so that it runs before the exit handler of whatever they run on.
        atexit.register(self.close)

    def _wait(self, cursor: Cursor, timeout: float | None) -> Delivery | EpochEnd:
        stopwatch = Stopwatch()
        news: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._wake()
        while True:
            with self._lock:
                if self._failure is not None:
                    raise self._failure
                if (item := self.scheduler.poll(cursor)) is not None:
                    self._wake()
                    return item
                self._waiters.append(news)
            if timeout is not None and stopwatch.seconds() > timeout:
                raise too_late(timeout, self.activity())
            with suppress(queue.Empty):
                news.get(timeout=TICK_SECONDS)

    def ready(self, consumer: int) -> Delivery | EpochEnd | None:
        with self._lock:
            if self._failure or (cursor := self._cursors.get(consumer)) is None:
                return None
            self._wake()
            return self.scheduler.poll(cursor)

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
                    self._answer()
                    self.scheduler.dispatch()
                self._sleep()
        except BaseException as error:
            failure = error
        with self._lock:
            self._failure = failure
            self._answer()
            self.scheduler.close()

    def _answer(self) -> None:
        while self._waiters:
            self._waiters.pop().put(None)

    def _sleep(self) -> None:
        try:
            self._alarms.get(timeout=TICK_SECONDS)
            while True:
                self._alarms.get_nowait()
        except queue.Empty:
            pass


class SharedHost(ThreadHost):
    """For the ranks of a service, which are too many to wait on a thread each."""

    def __init__(self, *settings: Any) -> None:
        self._questions: queue.SimpleQueue[tuple[int, int, Future[Any]]] = queue.SimpleQueue()
        self._asking: dict[int, Future[Any]] = {}
        super().__init__(*settings)

    def ask(self, consumer: int, last_epoch: int) -> Future[Any]:
        """`next`, whose result or error is the future's result; None if the consumer has left."""
        answer: Future[Any] = Future()
        self._questions.put((consumer, last_epoch, answer))
        self._wake()
        if self._failure is not None:
            with self._lock:
                self._answer()
        return answer

    def leave(self, consumer: int) -> None:
        super().leave(consumer)
        self.ask(consumer, 0)

    def _answer(self) -> None:
        stirred = self.scheduler.board.stirred
        while not self._questions.empty():
            consumer, last_epoch, answer = self._questions.get()
            if earlier := self._asking.pop(consumer, None):
                earlier.set_result(None)
            if cursor := self._cursors.get(consumer):
                self._asking[consumer], cursor.last_epoch = answer, last_epoch
                stirred.add(consumer)
            else:
                answer.set_result(None)
        for consumer in list(self._asking) if self._failure else stirred & self._asking.keys():
            try:
                cursor = self._cursors.get(consumer)
                item = self._failure or (cursor and self.scheduler.poll(cursor))
            except BaseException as error:
                item = error
            if item is not None:
                self._asking.pop(consumer).set_result(item)


def too_late(timeout: float | None, activity: str) -> FeedTimeoutError:
    return FeedTimeoutError(
        f"no batch came within timeout={timeout} seconds; the readers are {activity}"
    )
