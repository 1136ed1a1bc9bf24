"""The session of a process that is attached to Ray itself, as an actor or by `ray.init`."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

from raydata_feed.primitives.waiting import TICK_SECONDS, Promise, Stopwatch, in_thread
from raydata_feed.runtime import ray_internals
from raydata_feed.runtime.cluster import driver
from raydata_feed.runtime.cluster.calls import ClusterLostError
from raydata_feed.runtime.cluster.protocol import Session, block_too_late

T = TypeVar("T")
_is_in_callback = ContextVar("is_in_callback", default=False)


class DirectSession(Session):
    def __init__(self) -> None:
        super().__init__()
        self.identity, self.cluster = driver.identity(), driver.cluster()
        self._may_shut_down = ray_internals.is_driver()
        self._start_watching()

    @property
    def is_alive(self) -> bool:
        if not self.failure and self._may_shut_down and driver.identity() != self.identity:
            self.failure = "Ray was shut down while it was in use; make a new loader"
        return not self.failure

    def submit(self, function: str, *arguments: Any) -> Promise:
        def run() -> Any:
            self.check()
            with driver.translating():
                if function == "start_actor" and "name" not in arguments[1]:  # It cannot block.
                    return self._guarded(driver.start_actor, *arguments)
                return getattr(driver, function)(*arguments)

        return in_thread(run)

    def call(self, handle: Any, method: str, returns: int, arguments: tuple[Any, ...]) -> list[Any]:
        return self._guarded(driver.call, handle, method, returns, *arguments)

    def kill(self, handle: Any) -> None:
        with suppress(ClusterLostError):
            self._guarded(driver.kill, handle)

    def fetch(self, reference: Any) -> Promise:
        def on_done(future: Future[Any]) -> None:
            token = _is_in_callback.set(True)
            if (error := future.exception()) is None:
                promise.set(future.result())
            else:
                promise.set(error=driver.translated(error))
            _is_in_callback.reset(token)

        def start() -> None:
            try:
                self._guarded(reference.future).add_done_callback(on_done)
            except ClusterLostError as error:
                promise.set(error=error)

        promise = Promise()
        if threading.current_thread() is threading.main_thread():  # Ctrl-C could jam the `Future`.
            in_thread(start).result()
        else:
            start()
        return promise

    def get(self, reference: Any, timeout: float | None = None) -> Any:
        stopwatch = Stopwatch()
        while True:
            self.check()
            if found := driver.get(reference, min(TICK_SECONDS, timeout or TICK_SECONDS)):
                return found[0]
            if timeout is not None and stopwatch.seconds() >= timeout:
                raise block_too_late(timeout)

    def _guarded(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call the function under the lock of `ray.shutdown()`, as an overlap ends the process.

        A callback takes no lock, since it runs on a thread that the shutdown waits for.
        """
        with nullcontext() if _is_in_callback.get() else ray_internals.shutdown_lock():
            self.check()
            return function(*arguments)
