"""`Job`, which is a task together with all that the scheduler tracks about it."""

import itertools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from raydata_feed.plan.runs import Run
from raydata_feed.worker.worker import RemoteCall, Summary, Task

READERS = "readers"
"""This is the name of the readers' pool. A backend's pool is named by the backend's key."""
BEFORE_ALL_EPOCHS = -1
"""This is the epoch of a job that prepares a run, such as the probe."""


@dataclass(eq=False)
class Job:
    """A task and, in time, a handle to its result. The result lives as long as the job does."""

    task: Task | RemoteCall
    epoch: int
    """The rows that it skips are counted for this epoch of the consumer."""
    priority: tuple[int, ...] = ()
    """Lower values run first. A planner gives the order within the epoch, and `post` the rest."""
    inputs: tuple["Job", ...] = ()
    pool: str = READERS
    estimate: int = 0
    """These bytes count against the budget until the job is done."""
    affinity: Hashable = None
    """Jobs with equal values go to one worker, which keeps something that helps the next."""
    is_exclusive: bool = False
    """Whether its affinity should have a worker to itself."""
    path: tuple[int, ...] = ()
    """It leads to the part of the program to which the task belongs."""
    on_done: Callable[[Summary], None] | None = None
    consumers: set[int] = field(default_factory=set)
    """These are the numbers of the cursors that want its result."""
    number: int = field(default_factory=itertools.count().__next__)
    remote_calls: tuple["Job", ...] = ()
    """These inputs are jobs of backends, for which it waits in the queue."""
    deaths: int = 0
    submitted: float = 0.0
    node: str = ""
    """Its result lies on this node, once a reader actor has taken it on."""
    handle: Any = None
    done: bool = False
    summary: Summary = field(default_factory=Summary)
    error: BaseException | None = None

    @property
    def nbytes(self) -> int:
        return self.summary.nbytes if self.done else self.estimate


@dataclass(frozen=True)
class WorkerDeath:
    """The outcome of a job whose worker died before it answered."""

    reason: str
    """This is a sentence about the cause."""


Outcome = Summary | BaseException | WorkerDeath


def inputs_of(runs: Iterable[Run]) -> tuple[Job, ...]:
    """Return the jobs whose blocks hold the rows of these runs."""
    return tuple(block for run in runs for block in run.blocks)


def priority_of(run: Run, phase: int) -> tuple[int, int, int]:
    """Return the priority of a job on that run: earlier rows first, and then later phases."""
    return run.window.number, int(run.places[0]), -phase
