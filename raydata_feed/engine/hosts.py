"""Where a scheduler runs: on its consumer's thread, or on one of its own."""

import atexit
import queue
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from raydata_feed.engine.compiler import Program
from raydata_feed.engine.cursor import Cursor
from raydata_feed.engine.cutting import Delivery
from raydata_feed.engine.flow import EpochEnd
from raydata_feed.engine.jobs import InlinePool, Pool
from raydata_feed.engine.scheduler import DEFAULT_BUDGET, Scheduler
from raydata_feed.errors import FeedTimeoutError, ReaderError
from raydata_feed.steps.protocol import READERS

_TICK_SECONDS = 0.5


class InlineHost:
    """Runs a task only when the consumer waits for it, on the consumer's own thread."""

    def __init__(self, program: Program, budget: int = DEFAULT_BUDGET) -> None:
        names = [READERS, *(stage.pool for stage in program.stages)]
        self.scheduler = Scheduler(program, dict.fromkeys(names, InlinePool(program)), budget)
        self.lock: Any = threading.RLock()
        """Held by whoever touches the scheduler."""

    def next(self, cursor: Cursor, timeout: float | None = None) -> Delivery | EpochEnd:
        with self.lock:
            while True:
                self.scheduler.collect()
                if (item := self.scheduler.poll(cursor)) is not None:
                    return item
                self.scheduler.dispatch()

    def close(self) -> None:
        self.scheduler.close()


class ThreadHost:
    """Keeps the pools busy while the consumer trains."""

    def __init__(
        self,
        program: Program,
        make_pools: Callable[[Callable[[], None]], Mapping[str, Pool]],
        budget: int = DEFAULT_BUDGET,
    ) -> None:
        """`make_pools` gets a function for the pools to call, from any thread, with news."""
        self._alarms: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.scheduler = Scheduler(program, make_pools(self._wake), budget)
        self.lock: Any = threading.Condition()
        self._closing = False
        self._failure: BaseException | None = None
        self._thread = threading.Thread(
            target=self._run, name="raydata_feed scheduler", daemon=True
        )
        self._thread.start()
        # After the pools, so that it runs before the exit handler of whatever they run on.
        atexit.register(self.close)

    def next(self, cursor: Cursor, timeout: float | None = None) -> Delivery | EpochEnd:
        deadline = None if timeout is None else time.monotonic() + timeout
        with self.lock:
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
                self.lock.wait(_TICK_SECONDS)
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
                with self.lock:
                    self.scheduler.collect()
                    self.scheduler.dispatch()
                    self.lock.notify_all()
                self._sleep()
        except BaseException as error:
            failure = error
        with self.lock:
            self._failure = failure
            self.lock.notify_all()
            self.scheduler.close()

    def _sleep(self) -> None:
        try:
            self._alarms.get(timeout=_TICK_SECONDS)
            while True:
                self._alarms.get_nowait()
        except queue.Empty:
            pass


Host = InlineHost | ThreadHost
