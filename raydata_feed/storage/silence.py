"""A limit on the wait for a server that accepts connections and never answers.

The clients of GCS and Azure wait for minutes, and Arrow has no setting for that. So their calls run
in a thread that can be abandoned. A call that is merely long, such as a large read, is left to run
for as long as the server answers a small request beside it.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, Self, TypeVar

T = TypeVar("T")

SECONDS = 30.0
"""A call may take this long before the server is probed, and so may the probe."""


class SilentServer(TimeoutError):
    """The server has answered neither a call nor a probe, so a retry would only wait again."""


def answered(call: Callable[[], T], probe: Callable[[], object]) -> T:
    """Return the result of `call`, or raise if both it and `probe` stay silent."""
    result = _started(call)
    while wait([result], SECONDS).not_done:
        either: list[Future[Any]] = [result, _started(probe)]
        if not wait(either, SECONDS, "FIRST_COMPLETED").done:
            raise SilentServer(f"the server has not answered for {2 * SECONDS:.0f} seconds")
    return result.result()


class WatchedHandle:
    """An Arrow file whose reads raise if the server falls silent."""

    def __init__(self, handle: Any, probe: Callable[[], object]) -> None:
        self._handle, self._probe = handle, probe
        self._is_abandoned = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle, name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        # Closing would free the client under a read that is still waiting. That read's thread holds
        # the handle, and drops it when it ends.
        if not self._is_abandoned:
            self._handle.close()

    def read_at(self, size: int, offset: int) -> bytes:
        try:
            data: bytes = answered(partial(self._handle.read_at, size, offset), self._probe)
        except BaseException:  # An interrupt leaves the read running too.
            self._is_abandoned = True
            raise
        return data


def _started(call: Callable[[], T]) -> Future[T]:
    """Start the call in a daemon thread, since the process would wait for a pool's at its exit."""

    def run() -> None:
        try:
            result.set_result(call())
        except BaseException as error:
            result.set_exception(error)

    result: Future[T] = Future()
    threading.Thread(target=run, name="raydata_feed-request", daemon=True).start()
    return result
