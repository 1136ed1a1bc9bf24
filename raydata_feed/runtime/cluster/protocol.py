"""`Session`, a process's connection to a Ray cluster. Importing this does not import Ray."""

import os
import shutil
from collections.abc import Callable
from functools import partial
from typing import Any

from raydata_feed.errors import FeedTimeoutError
from raydata_feed.primitives.waiting import TICK_SECONDS, Promise, Stopwatch, start_thread
from raydata_feed.runtime import ray_internals
from raydata_feed.runtime.cluster.calls import Cluster, ClusterLostError
from raydata_feed.runtime.cluster.watchdog import PortCheck, Watch, Watchdog

_HEAD_SECONDS = 45.0
_SHARED_MEMORY, _LEAST_FREE_BYTES = "/dev/shm", 2**20


class Session:
    """All that the rest of the package asks of Ray.

    References to objects and handles of actors are opaque, and are valid only in their session.
    """

    cluster: Cluster

    def __init__(self) -> None:
        self.failure = ""
        """Once the session has ended, this says why."""
        self.watchdog = Watchdog()
        self._watches: list[Watch] = []

    @property
    def is_alive(self) -> bool:
        return not self.failure

    def submit(self, function: str, *arguments: Any) -> Promise:
        """Start a function of `driver` on another thread, since it may wait for the cluster."""
        raise NotImplementedError

    def call(self, handle: Any, method: str, returns: int, arguments: tuple[Any, ...]) -> list[Any]:
        """Start a method of an actor, and return references to its results."""
        raise NotImplementedError

    def kill(self, handle: Any) -> None:
        raise NotImplementedError

    def fetch(self, reference: Any) -> Promise:
        """Start to bring a value to this process. The promise's error is a `CallError`."""
        raise NotImplementedError

    def prefetch(self, reference: Any) -> None:
        """Start to fetch a value that will be needed, if that saves a wait in this session."""

    def put(self, value: Any, is_kept: bool = False) -> Any:
        """Store a value, and return a reference to it.

        With `is_kept`, the caller keeps that reference for as long as any actor may fetch the
        value, which saves a copy of it.
        """
        return self.ask("put", value)

    def get(self, reference: Any, timeout: float | None = None) -> Any:
        return self.wait(self.fetch(reference), timeout)

    def ask(self, function: str, *arguments: Any) -> Any:
        """Return the result of a function of `driver`."""
        self.check()
        return self.wait(self.submit(function, *arguments))

    def wait(
        self,
        promise: Promise,
        timeout: float | None = None,
        check: Callable[[], None] | None = None,
    ) -> Any:
        """Return the promise's result. `check` is called meanwhile, and raises to end the wait."""
        stopwatch = Stopwatch()
        while not promise.wait(min(TICK_SECONDS, timeout or TICK_SECONDS)):
            (check or self.check)()
            if timeout is not None and stopwatch.seconds() >= timeout:
                raise block_too_late(timeout)
        return promise.result()

    def check(self) -> None:
        if not self.is_alive:
            raise ClusterLostError(self.failure)

    def advertise(self) -> Callable[[], None]:
        """Set RAY_ADDRESS to this cluster if it is embedded, until the result is called."""
        return lambda: None

    def fail(self, event: str) -> None:
        """End the session. `event` says what has happened, as in "its head has died"."""
        whose = "the embedded" if self.cluster.is_embedded else "the"
        self.failure = self.failure or (
            f"{whose} Ray cluster has failed: {event}.{full_shared_memory()} A loader's "
            "state_dict() still works, and resumes on a new loader"
        )

    def _watch(self, name: str, health_check: Callable[[], Any], **limits: Any) -> Watch:
        watch = Watch(health_check, lambda event: self.fail(f"{name} {event}"), **limits)
        self._watches.append(self.watchdog.add(watch))
        return watch

    def _start_watching(self) -> None:
        if raylet := self.cluster.raylet:
            self._watch("this machine's raylet", partial(PortCheck, raylet), may_return=False)
            head = partial(PortCheck, self.cluster.head)
            if self.cluster.is_embedded:
                self._watch("its GCS server", head, may_return=False)
            else:  # A head with fault tolerance may come back, within the time that is set for it.
                seconds = os.environ.get(ray_internals.HEAD_RECONNECT_SECONDS, _HEAD_SECONDS)
                self._watch("its head", head, seconds=float(seconds))
        start_thread("watchdog", self.watchdog.run, lambda: self.is_alive)


def block_too_late(timeout: float) -> FeedTimeoutError:
    return FeedTimeoutError(f"a block did not arrive within timeout={timeout} s")


def full_shared_memory() -> str:
    """Return a sentence about /dev/shm if it is full, which kills whoever writes a block."""
    if os.path.isdir(_SHARED_MEMORY) and shutil.disk_usage(_SHARED_MEMORY).free < _LEAST_FREE_BYTES:
        return (
            f" {_SHARED_MEMORY}, where Ray keeps blocks, is full; free some of it, enlarge it "
            "(--shm-size in Docker), or lower prefetch_bytes."
        )
    return ""
