"""Jobs, and the pools that run them."""

import itertools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from raydata_feed.engine.collating import Collation
from raydata_feed.engine.compiler import Program
from raydata_feed.engine.tasks import Errand, Summary, Task, Worker
from raydata_feed.errors import ArgumentError, ReaderError

READERS = "readers"
"""The name of their pool. A service's pool is named by its key."""


@dataclass(eq=False)
class Job:
    """A task and, in time, a handle to its result. The result lives as long as the job does."""

    task: Task | Errand
    priority: tuple[int, ...]
    """Epoch, window and place of its first row, then later stages first."""
    inputs: tuple["Job", ...] = ()
    pool: str = READERS
    estimate: int = 0
    """The bytes to count for it until it is done."""
    affinity: Hashable = None
    """Jobs with equal values go to one worker, which keeps something that helps the next."""
    path: tuple[int, ...] = ()
    """To the part of the program that the task belongs to."""
    on_done: Callable[[Summary], None] | None = None
    consumers: set[int] = field(default_factory=set)
    number: int = field(default_factory=itertools.count().__next__)
    errands: tuple["Job", ...] = ()
    """Those of its inputs that were not done when it was put on the board again."""
    deaths: int = 0
    submitted: float = 0.0
    node: str = ""
    """Where its result lies, once a reader actor has taken it on."""
    handle: Any = None
    done: bool = False
    summary: Summary = field(default_factory=Summary)
    error: BaseException | None = None

    @property
    def nbytes(self) -> int:
        return self.summary.nbytes if self.done else self.estimate


@dataclass(frozen=True)
class Died:
    """The worker died before it answered."""

    reason: str
    """A sentence about the cause."""


class BlockLostError(ReaderError):
    """A finished block went down with its node. Reading again from the position makes it anew."""


class LapsedError(BlockLostError):
    """A service has heard nothing from a consumer for long, and has let its blocks go."""


MOST_LOSSES = 3
"""How often in a row a consumer reads again after those, before it gives up."""

Outcome = Summary | BaseException | Died


class Pool(Protocol):
    """Whatever runs jobs."""

    @property
    def depth(self) -> int:
        """How many blocks of a stage to keep under way for each consumer."""

    def idle(self) -> list[int]: ...

    def submit(self, worker: int, job: Job) -> None:
        """Start the job's task on the results of its inputs, and set its handle."""

    def finished(self) -> list[tuple[Job, Outcome]]:
        """What has ended since the last call. Raises if the pool cannot go on."""

    def close(self) -> None: ...


class Readers(Pool, Protocol):
    """Workers that each hold the program. A consumer's thread may `fetch` and `refresh`."""

    size: int
    is_remote: bool
    block_bytes: int
    """The size of block that costs least for each row."""
    warning: str

    def has(self, worker: int) -> bool:
        """A worker's number is not used again once it has died or left."""

    def resize(self, size: int) -> None: ...

    def refresh(self, collation: Collation | None) -> bool:
        """Pass on the globals and variables that the program has changed, and say if it has."""

    def dead_nodes(self) -> set[str]: ...

    def fetch(self, handle: Any, timeout: float | None) -> Any: ...


Pools = tuple[Readers, Mapping[str, Pool]]
"""The readers, and the services by key."""


class InlinePool:
    """One worker, on the caller's thread."""

    size = depth = 1
    is_remote = False
    block_bytes = 4 * 2**20
    warning = ""

    def __init__(self, program: Program) -> None:
        self._worker = Worker(program)
        self._finished: list[tuple[Job, Outcome]] = []

    def idle(self) -> list[int]:
        return [] if self._finished else [0]

    def has(self, worker: int) -> bool:
        return True

    def resize(self, size: int) -> None:
        raise ArgumentError("a loader with num_workers=0 has no pool to resize")

    def refresh(self, collation: Collation | None) -> bool:
        return False

    def dead_nodes(self) -> set[str]:
        return set()

    def submit(self, worker: int, job: Job) -> None:
        outcome: Outcome
        assert not isinstance(job.task, Errand)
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
        self._worker.memory.open_shards.clear()
        self._worker.memory.instances.clear()
        self._worker.memory.parts.clear()
