"""`EarlyCutter`: a thread that cuts the next batches while the trainer is in its step.

After a step the CPU's caches are cold, and cutting a batch takes several times as long as in a loop
that does nothing else. So several are cut at once, and not in the time that the trainer waits.
"""

import queue
import threading
from collections import defaultdict, deque
from collections.abc import Iterator
from time import perf_counter

from raydata_feed.columns.batch import Batch
from raydata_feed.columns.ragged import PadHabit, Ragged
from raydata_feed.loading.steps import Step

_LEAST_STEP_SECONDS = 0.001
"""Beside a shorter step, the two threads would only contend for the interpreter."""
_MOST_SECONDS, _MOST_STEPS = 0.002, 16
"""Of cutting at once."""


class EarlyCutter:
    def __init__(self) -> None:
        self._orders: queue.SimpleQueue[_Stock | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="raydata_feed cutter", daemon=True)
        self._step_seconds = 0.0
        self._habits: defaultdict[str, PadHabit] = defaultdict(PadHabit)

    def ahead_of(self, steps: Iterator[Step]) -> Iterator[Step]:
        """The same steps of one block, and the same error in its turn."""
        stock = _Stock(steps, self._habits)
        while (step := stock.take()) is not None:
            if self._step_seconds > _LEAST_STEP_SECONDS and not stock.ready:
                if self._thread.ident is None:
                    self._thread.start()
                self._orders.put(stock)
            given = perf_counter()
            yield step
            self._step_seconds = perf_counter() - given

    def close(self) -> None:
        self._orders.put(None)

    def _run(self) -> None:
        while (stock := self._orders.get()) is not None:
            stock.fill(min(self._step_seconds / 2, _MOST_SECONDS))
            del stock  # It holds its block.


class _Stock:
    """Either thread may cut. The trainer's does so when it finds nothing ready."""

    def __init__(self, steps: Iterator[Step], habits: defaultdict[str, PadHabit]) -> None:
        self.ready: deque[Step | Exception | None] = deque()
        self._steps, self._habits, self._lock = steps, habits, threading.Lock()

    def take(self) -> Step | None:
        if not self.ready:
            with self._lock:
                if not self.ready:
                    return next(self._steps, None)
        if isinstance(step := self.ready.popleft(), Exception):
            raise step
        return step

    def fill(self, seconds: float) -> None:
        deadline = perf_counter() + seconds
        while len(self.ready) < _MOST_STEPS and perf_counter() < deadline:
            with self._lock:
                try:
                    self.ready.append(step := self._padded(next(self._steps, None)))
                except Exception as error:
                    self.ready.append(error)
                    return
            if step is None:
                return

    def _padded(self, step: Step | None) -> Step | None:
        if step and isinstance(step[0], Batch):
            for name, column in step[0].items():
                if isinstance(column, Ragged):
                    self._habits[name].prepare(column)
        return step
