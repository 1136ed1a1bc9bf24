"""The calls that `Teacher.submit` has accepted, which threads take to the replicas.

The model never runs on those threads. It would share the global random generators with the student,
whose draws would then depend on timing.
"""

import math
import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import ExitStack, suppress
from typing import Any

from raydata_feed.columns.block import Block
from raydata_feed.errors import TeacherError
from raydata_feed.primitives.waiting import TICK_SECONDS, Promise, in_thread
from raydata_feed.runtime.replicas.handle import RouterHandle
from raydata_feed.worker.remote_step import PendingResponse, Request

Work = Callable[[Callable[[Request], PendingResponse]], Any]
"""It makes one request with the function that it gets, and returns the result of the call."""

_MOST_AT_ONCE = 256
"""Each call that is with the replicas takes a thread. Further calls wait here for their turn."""


class _CallFuture(Future[Any]):
    """A future that stays pending until it has its outcome, so it can be cancelled until then.

    It waits on a `Promise`, since Ctrl-C could jam the lock that a plain `Future` waits with.
    """

    def __init__(self, label: str) -> None:
        super().__init__()
        self._label, self._pid, self._ended = label, os.getpid(), Promise()
        self.add_done_callback(_CallFuture._on_done)  # type: ignore[arg-type]

    def result(self, timeout: float | None = None) -> Any:
        self._wait(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception(0)

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.set_exception(error)

    def _on_done(self) -> None:
        self._ended.set()
        if self.cancelled():
            self.set_running_or_notify_cancel()  # Only this wakes `wait` and `as_completed`.

    def _wait(self, timeout: float | None) -> None:
        if not self._ended.done and os.getpid() != self._pid:
            raise TeacherError(
                f"this call of {self._label} was submitted before this process was forked, and "
                "its result goes to the parent; submit the batch again here"
            )
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self._ended.done and (left := deadline - time.monotonic()) > 0:
            self._ended.wait(min(left, TICK_SECONDS))


class SubmittedCalls:
    """One teacher's submitted calls, from the first until the teacher is closed.

    They are sent to the router in order and as one student. Ray may swap those sent together.
    """

    def __init__(self, label: str, handle: Callable[["SubmittedCalls"], RouterHandle]) -> None:
        """`handle` starts the teacher's router, unless the calls that it is given are closed."""
        self._label, self._handle = label, handle
        self._student = secrets.token_hex(8)
        self._waiting: deque[tuple[_CallFuture, Work]] = deque()
        self._pending: set[_CallFuture] = set()
        self._turn, self._threads = threading.Lock(), threading.Semaphore(_MOST_AT_ONCE)
        self._is_closed = False

    def add(self, work: Work) -> Future[Any]:
        """Return the future of the work, with no wait for anything."""
        future = _CallFuture(self._label)
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        self._waiting.append((future, work))
        in_thread(self._run_waiting)
        if self._is_closed:  # Another thread has closed the teacher meanwhile.
            self.close()
        return future

    def close(self) -> None:
        """Fail the calls that have no result yet."""
        self._is_closed = True
        for future in list(self._pending):
            future.fail(TeacherError(f"{self._label} was closed before it had answered this call"))

    def _run_waiting(self) -> None:
        while self._waiting and self._threads.acquire(blocking=False):
            with ExitStack() as turn:
                turn.enter_context(self._turn)
                if self._waiting:
                    self._run(*self._waiting.popleft(), turn.close)
            self._threads.release()

    def _run(self, future: _CallFuture, work: Work, end_turn: Callable[[], None]) -> None:
        def ask(request: Request) -> PendingResponse:
            def wait() -> list[Block]:
                try:
                    return response()
                finally:
                    unanswered.clear()

            def withdraw(_: object) -> None:
                for router in unanswered:
                    router.withdraw(self._student, key)

            handle, key = self._started(), secrets.token_hex(8)
            response, unanswered = handle.ask(request, self._student, key), [handle]
            future.add_done_callback(withdraw)
            end_turn()
            return wait

        if future.done():
            return
        outcome = Promise()
        outcome.set_by(work, ask)
        end_turn()  # The future's callbacks run on this thread, and may wait for later calls.
        if outcome.error is not None:
            future.fail(outcome.error)
        else:
            with suppress(InvalidStateError):
                future.set_result(outcome.result())

    def _started(self) -> RouterHandle:
        """Return the router's handle. If it cannot start, the waiting calls do not try again."""
        try:
            return self._handle(self)
        except Exception as error:
            while self._waiting:
                in_thread(self._waiting.popleft()[0].fail, error)
            raise
