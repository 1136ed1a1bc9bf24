"""The hosts, which run a scheduler on its consumer's thread or on a thread of its own."""

import atexit
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any

from raydata_feed.errors import ReaderError
from raydata_feed.plan.batches import Share
from raydata_feed.plan.position import Position
from raydata_feed.primitives.batch_memory import BatchMemory
from raydata_feed.primitives.waiting import TICK_SECONDS, Stopwatch, start_thread
from raydata_feed.scheduler.client import SchedulerClient, too_late
from raydata_feed.scheduler.cursor import Cursor
from raydata_feed.scheduler.planners.batch import ReadyBlock
from raydata_feed.scheduler.pools import InlinePool, LocalPool, Pools, ThreadPool
from raydata_feed.scheduler.prefetch import EpochEnd
from raydata_feed.scheduler.scheduler import DEFAULT_BUDGET, TO_BATCHES, PlannerChain, Scheduler
from raydata_feed.scheduler.stats import StatsReport
from raydata_feed.worker.collate import CollateFunction
from raydata_feed.worker.compiler import Program
from raydata_feed.worker.context import ProbeResult

_COUNT_BYTES_SECONDS = 1.0


class Host(SchedulerClient):
    """The client of a scheduler in this process. It makes the calls safe for several threads."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._lock = threading.RLock()
        self._cursors: dict[int, Cursor] = {}
        self._counted, self._nbytes = 0.0, 0

    def open(
        self,
        start: Position,
        share: Share,
        first_step: int,
        stop: int | None,
        chain: PlannerChain = TO_BATCHES,
        *,
        collate: CollateFunction | None = None,
    ) -> int:
        with self._lock:
            cursor = self._scheduler.open(start, share, first_step, stop, chain, collate)
            self._cursors[cursor.number] = cursor
            return cursor.number

    def next(self, consumer: int, last_epoch: int, timeout: float | None) -> ReadyBlock | EpochEnd:
        cursor = self._cursors[consumer]
        cursor.last_epoch = last_epoch
        return self._wait(cursor, timeout)

    def fetch(self, handle: Any, timeout: float | None) -> Any:
        return self._scheduler.readers.fetch(handle, timeout)

    def gather_into(self, memory: BatchMemory) -> None:
        if isinstance(pool := self._scheduler.readers, LocalPool):
            pool.batch_memory = memory

    def leave(self, consumer: int) -> None:
        if (cursor := self._cursors.pop(consumer, None)) is not None:
            cursor.closed = True

    def forget_results(self, losses: int) -> None:
        """Drop the results on dead nodes, or all results if that has not helped."""
        dead = self._scheduler.readers.dead_nodes()
        with self._lock:
            self._scheduler.forget(
                lambda job: losses > 1 or any(each.node in dead for each in (job, *job.inputs))
            )

    def resize(self, readers: int) -> None:
        self._scheduler.readers.resize(readers)

    def refresh(self, collate: CollateFunction | None) -> bool:
        if not self._scheduler.readers.refresh(collate):
            return False
        with self._lock:
            for consumer in list(self._cursors):
                self.leave(consumer)
            self._scheduler.forget_all_but_cache()
        return True

    def report(self, fresh: bool = False) -> StatsReport:
        with self._lock:
            now = time.monotonic()
            if fresh or now > self._counted + _COUNT_BYTES_SECONDS:
                self._counted, self._nbytes = now, self._scheduler.nbytes
            return self._scheduler.report(len(self._cursors), self._nbytes)

    def activity(self) -> str:
        return self._scheduler.activity()

    def close(self) -> None:
        self._scheduler.close()

    def _wait(self, cursor: Cursor, timeout: float | None) -> ReadyBlock | EpochEnd:
        raise NotImplementedError


class InlineHost(Host):
    """It runs a task only when the consumer waits for it, on the consumer's own thread."""

    is_inline = True

    def __init__(
        self,
        program: Program,
        budget: int = DEFAULT_BUDGET,
        probe: ProbeResult | None = None,
        holds_rows: bool = True,
    ) -> None:
        pool = InlinePool(program, holds_rows)
        super().__init__(Scheduler(program, (pool, {}), budget, probe=probe))
        self._was_interrupted = False

    def _wait(self, cursor: Cursor, timeout: float | None) -> ReadyBlock | EpochEnd:
        with self._lock:
            # After Ctrl-C a job may be neither waiting nor done, and would be waited for in vain.
            if self._was_interrupted:
                self._scheduler.forget(lambda job: not job.done)
            self._was_interrupted = True
            while True:
                self._scheduler.collect()
                if (item := self._scheduler.poll(cursor)) is not None:
                    self._was_interrupted = False
                    return item
                self._scheduler.dispatch()


class ThreadHost(Host):
    """It keeps the pools busy while the consumer trains."""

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
        # This comes after the pools, so that it runs before the exit handler of their cluster.
        atexit.register(self.close)

    def _wait(self, cursor: Cursor, timeout: float | None) -> ReadyBlock | EpochEnd:
        stopwatch = Stopwatch()
        news: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._wake()
        while True:
            with self._lock:
                if self._failure is not None:
                    raise self._failure
                if (item := self._scheduler.poll(cursor)) is not None:
                    self._wake()
                    return item
                self._waiters.append(news)
            if timeout is not None and stopwatch.seconds() > timeout:
                raise too_late(timeout, self.activity())
            with suppress(queue.Empty):
                news.get(timeout=TICK_SECONDS)

    def ready(self, consumer: int) -> ReadyBlock | EpochEnd | None:
        with self._lock:
            if self._failure or (cursor := self._cursors.get(consumer)) is None:
                return None
            self._wake()
            return self._scheduler.poll(cursor)

    def close(self) -> None:
        """Stop the thread. It is safe to call twice, and from a finaliser on any thread."""
        self._closing = True
        self._wake()
        if self._may_wait():
            self._thread.join(10)
        atexit.unregister(self.close)

    def _may_wait(self) -> bool:
        """Tell whether the host's thread can end while the calling one waits for it."""
        return threading.current_thread() is not self._thread

    def _wake(self) -> None:
        self._alarms.put(None)

    def _run(self) -> None:
        failure: BaseException = ReaderError("the loader is closed")
        try:
            while not self._closing:
                with self._lock:
                    self._scheduler.collect()
                    self._answer()
                    self._scheduler.dispatch()
                self._sleep()
        except BaseException as error:
            failure = error
        with self._lock:
            self._failure = failure
            self._answer()
            self._scheduler.close()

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


class LocalHost(ThreadHost):
    """It runs the tasks on threads of this process, and needs no Ray."""

    is_threaded = True

    def __init__(self, program: Program, budget: int = DEFAULT_BUDGET) -> None:
        def make_pools(wake: Callable[[], None]) -> Pools:
            self._pool = ThreadPool(program, wake)
            return self._pool, {}

        super().__init__(program, make_pools, budget)

    def report(self, fresh: bool = False) -> StatsReport:
        return replace(super().report(fresh), threads=self._pool.size)

    def _may_wait(self) -> bool:
        return super()._may_wait() and not self._pool.is_own_thread()


class SharedHost(ThreadHost):
    """The host for the ranks of a service, which are too many to wait on a thread each."""

    def __init__(self, *settings: Any) -> None:
        self._requests: queue.SimpleQueue[tuple[int, int, Future[Any]]] = queue.SimpleQueue()
        self._asking: dict[int, Future[Any]] = {}
        super().__init__(*settings)

    def ask(self, consumer: int, last_epoch: int) -> Future[Any]:
        """Return a future of the result or error of `next`, or of None if the consumer has left."""
        answer: Future[Any] = Future()
        self._requests.put((consumer, last_epoch, answer))
        self._wake()
        if self._failure is not None:
            with self._lock:
                self._answer()
        return answer

    def leave(self, consumer: int) -> None:
        super().leave(consumer)
        self.ask(consumer, 0)

    def _answer(self) -> None:
        runnable = self._scheduler.runnable
        while not self._requests.empty():
            consumer, last_epoch, answer = self._requests.get()
            if earlier := self._asking.pop(consumer, None):
                earlier.set_result(None)
            if cursor := self._cursors.get(consumer):
                self._asking[consumer], cursor.last_epoch = answer, last_epoch
                runnable.add(consumer)
            else:
                answer.set_result(None)
        for consumer in list(self._asking) if self._failure else runnable & self._asking.keys():
            try:
                cursor = self._cursors.get(consumer)
                item = self._failure or (cursor and self._scheduler.poll(cursor))
            except BaseException as error:
                item = error
            if item is not None:
                self._asking.pop(consumer).set_result(item)
