"""What the scheduler needs of whatever runs its jobs, and the pools that need no Ray."""

import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Protocol

from raydata_feed.errors import ArgumentError
from raydata_feed.primitives.batch_memory import BatchMemory, gathering_into
from raydata_feed.primitives.memory import Memory, process_memory
from raydata_feed.primitives.waiting import start_thread
from raydata_feed.scheduler.jobs import Job, Outcome
from raydata_feed.worker.collate import CollateFunction
from raydata_feed.worker.compiler import Program
from raydata_feed.worker.operations import steps_in
from raydata_feed.worker.tasks import Assemble
from raydata_feed.worker.worker import RemoteCall, Worker

_MOST_DEFAULT_THREADS = 4
"""More threads would only wait for the memory or for the GIL."""
_CLOSE_SECONDS = 5


class Pool(Protocol):
    """Numbered workers that run jobs. No method blocks."""

    @property
    def depth(self) -> int:
        """How many blocks of a phase to keep under way for each consumer."""

    def idle(self) -> list[int]:
        """Return the workers that can take a job now."""

    def submit(self, worker: int, job: Job) -> None:
        """Start the job's task on the results of its inputs, and set the job's handle."""

    def finished(self) -> list[tuple[Job, Outcome]]:
        """Return the jobs that have ended since the last call, or raise if the pool has failed."""

    def close(self) -> None: ...


class ReaderPool(Pool, Protocol):
    """Workers that each hold the program. A consumer's thread may call `fetch` and `refresh`."""

    size: int
    is_remote: bool
    block_bytes: int
    """A block of this size costs least for each row."""
    warning: str

    def has(self, worker: int) -> bool:
        """Tell whether the worker still lives. Its number is not used again afterwards."""

    def resize(self, size: int) -> None: ...

    def refresh(self, collate: CollateFunction | None) -> bool:
        """Pass on the globals and variables that the program has changed, and say if it has."""

    def dead_nodes(self) -> set[str]: ...

    def memory(self, loaders: int) -> Memory | None:
        """Return the most memory that a worker's blocks can have, or None if that is not known.

        `loaders` is how many ranks each have such a pool, and hold the same blocks.
        """

    def fetch(self, handle: Any, timeout: float | None) -> Any:
        """Return the result of a finished job, or raise `BlockLostError`."""


Pools = tuple[ReaderPool, Mapping[str, Pool]]
"""These are the readers, and the pool of each remote backend by its key."""


class LocalPool:
    """What the pools have in common whose workers are in this process."""

    is_remote = False
    warning = ""

    def __init__(self, program: Program, holds_rows: bool = True) -> None:
        """Without `holds_rows` the program is a stand-in, far smaller than its metadata says."""
        self._program, self._holds_rows = program, holds_rows
        self._finished: deque[tuple[Job, Outcome]] = deque()
        self.batch_memory: BatchMemory | None = None
        """The rows of the consumer's batches are gathered into this."""

    def refresh(self, collate: CollateFunction | None) -> bool:
        return False

    def dead_nodes(self) -> set[str]:
        return set()

    def memory(self, loaders: int) -> Memory | None:
        return process_memory(loaders) if self._holds_rows else None

    def finished(self) -> list[tuple[Job, Outcome]]:
        return [self._finished.popleft() for _ in range(len(self._finished))]

    def fetch(self, handle: Any, timeout: float | None) -> Any:
        return handle

    def _run(self, worker: Worker, job: Job) -> Outcome:
        task = job.task
        assert not isinstance(task, RemoteCall)
        # Only these rows go to one consumer, and past no code that could keep them.
        is_final = isinstance(task, Assemble) and not task.collates and not self._assembles_by_code
        try:
            with gathering_into(self.batch_memory if is_final else None):
                inputs = [given.handle for given in job.inputs]
                job.handle, summary = worker.run(task, inputs, job.path)
        except Exception as error:  # Ctrl-C must not wait for the turn of this job.
            return error
        return summary

    @cached_property
    def _assembles_by_code(self) -> bool:
        programs = [self._program]
        for program in programs:
            programs += program.parts
        return any(step.runs_code for each in programs for step in steps_in(each.assemble))


class InlinePool(LocalPool):
    """One worker, which runs each task on the thread that submits it."""

    size = depth = 1
    block_bytes = 4 * 2**20

    def __init__(self, program: Program, holds_rows: bool = True) -> None:
        super().__init__(program, holds_rows)
        self._worker = Worker(program)

    def idle(self) -> list[int]:
        return [] if self._finished else [0]

    def has(self, worker: int) -> bool:
        return True

    def resize(self, size: int) -> None:
        raise ArgumentError("a loader with num_workers=0 has no pool to resize")

    def submit(self, worker: int, job: Job) -> None:
        self._finished.append((job, self._run(self._worker, job)))

    def close(self) -> None:
        cache = self._worker.cache
        for held in (cache.open_shards, cache.instances, cache.parts, self._worker.parts):
            held.clear()


class ThreadPool(LocalPool):
    """Threads for tasks that only copy rows, and so seldom hold the GIL.

    All threads take jobs from one queue, which is the scheduler's only worker. They start as jobs
    come, so small data needs only one.
    """

    block_bytes = 32 * 2**20

    def __init__(self, program: Program, wake: Callable[[], None]) -> None:
        """It calls `wake`, from any thread, when a job has ended."""
        super().__init__(program)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self.size, self._wake = min(cores or 1, _MOST_DEFAULT_THREADS), wake
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._num_threads = self._unfinished = 0
        self._is_closed = False

    @property
    def depth(self) -> int:
        return self.size + 2

    def idle(self) -> list[int]:
        while self._num_threads > self.size:
            self._jobs.put(None)
            self._num_threads -= 1
        # With jobs in the queue, a thread goes on without waiting for the scheduler.
        return [0] * (self.depth - self._unfinished)

    def has(self, worker: int) -> bool:
        return True

    def resize(self, size: int) -> None:
        self.size = size
        self._wake()

    def submit(self, worker: int, job: Job) -> None:
        self._unfinished += 1
        self._jobs.put(job)
        if self._num_threads < min(self.size, self._unfinished):
            self._threads = [*filter(threading.Thread.is_alive, self._threads)]
            self._threads.append(start_thread("gatherer", self._work))
            self._num_threads += 1

    def finished(self) -> list[tuple[Job, Outcome]]:
        finished = super().finished()
        self._unfinished -= len(finished)
        return finished

    def close(self) -> None:
        self._is_closed = True
        for _ in self._threads:
            self._jobs.put(None)
        stop = time.monotonic() + _CLOSE_SECONDS
        for thread in self._threads:
            thread.join(max(stop - time.monotonic(), 0))
        self._finished.clear()

    def is_own_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def _work(self) -> None:
        worker = Worker(self._program)
        while (job := self._jobs.get()) is not None:
            if not self._is_closed:
                self._finished.append((job, self._run(worker, job)))
            # The job holds its blocks, which must not stay alive while this thread waits.
            del job
            self._wake()
