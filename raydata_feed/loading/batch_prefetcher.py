"""`BatchPrefetcher`: a thread that cuts the next batches while the trainer is in its step.

After a step the CPU's caches are cold, and cutting a batch takes several times as long as in a loop
that does nothing else. So several are cut at once, and not in the time that the trainer waits.
"""

import queue
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from time import perf_counter

from raydata_feed.columns.batch import Batch
from raydata_feed.columns.ragged import PadHabit, Ragged
from raydata_feed.loading.loaded_steps import LoadedStep
from raydata_feed.primitives.waiting import start_thread

NextBlock = Callable[[], Iterator[LoadedStep] | None]
Clock = Callable[[], AbstractContextManager[None]]

_LEAST_STEP_SECONDS = 0.001
"""Beside a shorter step, the two threads would only contend for the interpreter."""
_MOST_SECONDS, _MOST_STEPS = 0.002, 16
"""Of cutting at once."""
_CLOSE_SECONDS = 1


class BatchPrefetcher:
    def __init__(self, held_up: Clock = nullcontext) -> None:
        """`held_up` times the caller while it waits for the other thread."""
        self._held_up = held_up
        self._orders: queue.SimpleQueue[_Stock | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._step_seconds = 0.0
        self._habits: defaultdict[str, PadHabit] = defaultdict(PadHabit)

    def steps(self, awaited: NextBlock, at_hand: NextBlock | None) -> Iterator[LoadedStep]:
        """The steps of each block, and any error in its turn.

        Only the caller's thread calls `awaited`, whose None is the end. The other one calls
        `at_hand`, whose None is "not yet". They never run at once. With no `at_hand`, the
        caller's thread does all the work.
        """
        stock = _Stock(awaited, at_hand or awaited, self._habits)
        while (step := stock.take(self._held_up)) is not None:
            if at_hand and self._step_seconds > _LEAST_STEP_SECONDS and len(stock.ready) < 2:
                self._thread = self._thread or start_thread("prefetcher", self._run)
                self._orders.put(stock)
            given = perf_counter()
            yield step
            self._step_seconds = perf_counter() - given

    def close(self) -> None:
        """Safe to call from a finaliser on any thread."""
        self._orders.put(None)
        if self._thread and threading.current_thread() is not self._thread:
            self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        while (stock := self._orders.get()) is not None:
            stock.fill(min(self._step_seconds / 2, _MOST_SECONDS))
            del stock  # It holds a block.
        self._orders.put(None)  # Ctrl-C during the start may have led to a second thread.


class _Stock:
    """Either thread may cut. The trainer's does so when it finds nothing ready."""

    def __init__(
        self, awaited: NextBlock, at_hand: NextBlock, habits: defaultdict[str, PadHabit]
    ) -> None:
        self.ready: deque[LoadedStep | BaseException] = deque()
        self._awaited, self._at_hand, self._habits = awaited, at_hand, habits
        self._block: Iterator[LoadedStep] = iter(())
        self._made: list[object] = []
        """What the last `fill` made. Freeing tensors takes time too, so the next one does it."""
        self._lock = threading.Lock()

    def take(self, held_up: Clock) -> LoadedStep | None:
        if not self.ready:
            if self._lock.locked():
                with held_up(), self._lock:
                    pass
            with self._lock:
                if not self.ready:
                    return self._cut(self._awaited)
        if isinstance(step := self.ready.popleft(), BaseException):
            raise step
        return step

    def fill(self, seconds: float) -> None:
        deadline = perf_counter() + seconds
        del self._made[: -len(self.ready) - 1]
        while len(self.ready) < _MOST_STEPS and perf_counter() < deadline:
            with self._lock:
                try:
                    if (step := self._cut(self._at_hand)) is None:
                        return
                    self._made.append((step, self._padded(step.value, step.info)))
                    self.ready.append(step)
                except BaseException as error:
                    self.ready.append(error)
                    return

    def _cut(self, next_block: NextBlock) -> LoadedStep | None:
        while (step := next(self._block, None)) is None:
            if (block := next_block()) is None:
                return None
            self._block = block
        return step

    def _padded(self, batch: object, info: object) -> list[object]:
        """Not what `collate` has made, whose fields may share arrays."""
        columns = batch.items() if batch is info and isinstance(batch, Batch) else ()
        return [self._habits[n].prepare(c) for n, c in columns if isinstance(c, Ragged)]
