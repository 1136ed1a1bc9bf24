"""`BatchPrefetcher`, whose thread slices the next batches while the trainer is in its step.

After a step the CPU's caches are cold, and slicing a batch takes several times as long as in a loop
that does nothing else. So several are sliced at once, at a time when the trainer is not waiting.
Slicing includes the copy out of a reader's block, and the loader's padding.
"""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from time import perf_counter

from raydata_feed.loading.loaded_steps import LoadedStep
from raydata_feed.primitives.waiting import start_thread

NextBlock = Callable[[], Iterator[LoadedStep] | None]
Clock = Callable[[], AbstractContextManager[None]]

_LEAST_STEP_SECONDS = 0.001
"""If training steps are shorter than this, the two threads would only contend for the GIL."""
_MOST_SECONDS, _MOST_STEPS = 0.002, 16
"""The thread slices for at most this long at a time, and keeps at most this many steps ready."""
_CLOSE_SECONDS = 1


class BatchPrefetcher:
    def __init__(self, held_up: Clock = nullcontext) -> None:
        """Take `held_up`, a timer for the caller's waits for the prefetching thread."""
        self._held_up = held_up
        self._to_fill: queue.SimpleQueue[_StepBuffer | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._step_seconds = 0.0

    def steps(
        self, wait_for_block: NextBlock, poll_block: NextBlock | None
    ) -> Iterator[LoadedStep]:
        """Yield the steps of each block, and raise any error after the steps that came before it.

        Only the caller's thread calls `wait_for_block`, which returns None at the end. The
        prefetching thread calls `poll_block`, which returns None if no block is ready. The two
        never run at once. Without `poll_block`, the caller's thread does all the work.
        """
        buffer = _StepBuffer(wait_for_block, poll_block or wait_for_block)
        while (step := buffer.take(self._held_up)) is not None:
            if poll_block and self._step_seconds > _LEAST_STEP_SECONDS and len(buffer.ready) < 2:
                self._thread = self._thread or start_thread("prefetcher", self._run)
                self._to_fill.put(buffer)
            given = perf_counter()
            yield step
            self._step_seconds = perf_counter() - given

    def close(self) -> None:
        """Stop the thread. This is safe to call from a finaliser on any thread."""
        self._to_fill.put(None)
        if self._thread and threading.current_thread() is not self._thread:
            self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        while (buffer := self._to_fill.get()) is not None:
            buffer.fill(min(self._step_seconds / 2, _MOST_SECONDS))
            # The buffer holds a block, which must not stay alive while this thread waits.
            del buffer
        self._to_fill.put(None)  # Ctrl-C during the start may have led to a second thread.


class _StepBuffer:
    """The steps that are sliced and ready. The trainer's thread slices one itself if none is."""

    def __init__(self, wait_for_block: NextBlock, poll_block: NextBlock) -> None:
        self.ready: deque[LoadedStep | BaseException] = deque()
        self._wait_for_block, self._poll_block = wait_for_block, poll_block
        self._block: Iterator[LoadedStep] = iter(())
        self._made: list[object] = []
        """It holds what `fill` has made.

        Freeing tensors takes time too, so the next `fill` does it.
        """
        self._lock = threading.Lock()

    def take(self, held_up: Clock) -> LoadedStep | None:
        if not self.ready:
            if self._lock.locked():
                with held_up(), self._lock:
                    pass
            with self._lock:
                if not self.ready:
                    return self._slice(self._wait_for_block)
        if isinstance(step := self.ready.popleft(), BaseException):
            raise step
        return step

    def fill(self, seconds: float) -> None:
        deadline = perf_counter() + seconds
        del self._made[: -len(self.ready) - 1]
        while len(self.ready) < _MOST_STEPS and perf_counter() < deadline:
            with self._lock:
                try:
                    if (step := self._slice(self._poll_block)) is None:
                        return
                    self._made.append(step)
                    self.ready.append(step)
                except BaseException as error:
                    self.ready.append(error)
                    return

    def _slice(self, next_block: NextBlock) -> LoadedStep | None:
        while (step := next(self._block, None)) is None:
            if (block := next_block()) is None:
                return None
            self._block = block
        return step
