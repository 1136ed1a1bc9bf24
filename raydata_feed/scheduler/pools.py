"""What the scheduler needs of whatever runs its jobs, and the pool that needs no Ray."""

from collections.abc import Mapping
from typing import Any, Protocol

from raydata_feed.errors import ArgumentError
from raydata_feed.primitives.memory import Memory, process_memory
from raydata_feed.scheduler.jobs import Job, Outcome
from raydata_feed.worker.collate import CollateFunction
from raydata_feed.worker.compiler import Program
from raydata_feed.worker.worker import RemoteCall, Worker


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


class InlinePool:
    """One worker, which runs each task on the thread that submits it."""

    size = depth = 1
    is_remote = False
    block_bytes = 4 * 2**20
    warning = ""

    def __init__(self, program: Program, holds_rows: bool = True) -> None:
        """Without `holds_rows` the program is a stand-in, far smaller than its metadata says."""
        self._worker, self._holds_rows = Worker(program), holds_rows
        self._finished: list[tuple[Job, Outcome]] = []

    def idle(self) -> list[int]:
        return [] if self._finished else [0]

    def has(self, worker: int) -> bool:
        return True

    def resize(self, size: int) -> None:
        raise ArgumentError("a loader with num_workers=0 has no pool to resize")

    def refresh(self, collate: CollateFunction | None) -> bool:
        return False

    def dead_nodes(self) -> set[str]:
        return set()

    def memory(self, loaders: int) -> Memory | None:
        return process_memory(loaders) if self._holds_rows else None

    def submit(self, worker: int, job: Job) -> None:
        outcome: Outcome
        assert not isinstance(job.task, RemoteCall)
        try:
            job.handle, outcome = self._worker.run(
                job.task, [given.handle for given in job.inputs], job.path
            )
        except Exception as error:  # Ctrl-C must not wait for the turn of this job.
            outcome = error
        self._finished.append((job, outcome))

    def finished(self) -> list[tuple[Job, Outcome]]:
        finished, self._finished = self._finished, []
        return finished

    def fetch(self, handle: Any, timeout: float | None) -> Any:
        return handle

    def close(self) -> None:
        cache = self._worker.cache
        for held in (cache.open_shards, cache.instances, cache.parts, self._worker.parts):
            held.clear()
