"""`ReadAhead`: an iterator that a thread runs ahead of its consumer."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from raydata_feed.errors import ReaderError


class ReadAhead:
    """The consumer meets an exception at its place in the order. Closing ends the thread."""

    def __init__(
        self, make: Callable[[], Iterable[Any]], most: int, closed: threading.Event | None = None
    ) -> None:
        """Items that take long to come may watch `closed`."""
        self.closed = closed or threading.Event()
        self._most, self._changed = most, threading.Condition()
        self._items: deque[Any] = deque()
        self._error: BaseException | None = None
        self._is_done = False
        self._thread = threading.Thread(
            target=self._fill, args=(make,), name="raydata_feed read-ahead", daemon=True
        )
        self._thread.start()

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Any]:
        try:
            while True:
                with self._changed:
                    self._changed.wait_for(lambda: self._items or self._is_done)
                    if not self._items:
                        break
                    item = self._items.popleft()
                    self._changed.notify_all()
                yield item
            if self.closed.is_set():
                raise ReaderError("the reader was closed in the middle of its pass")
            if self._error is not None:
                raise self._error
        finally:
            self.close()

    def close(self) -> None:
        """It does not wait, since nothing can interrupt the making of an item."""
        self.closed.set()
        with self._changed:
            self._items.clear()
            self._changed.notify_all()

    def _fill(self, make: Callable[[], Iterable[Any]]) -> None:
        try:
            for item in make():
                with self._changed:
                    if not self.closed.is_set():
                        self._items.append(item)
                        self._changed.notify_all()
                    self._changed.wait_for(lambda: len(self._items) < self._most)
                if self.closed.is_set():
                    break
        except BaseException as error:
            self._error = error
        with self._changed:
            self._is_done = True
            self._changed.notify_all()
