"""`Worker`, which runs tasks, and `Summary`, which is all that the scheduler learns from them."""

from dataclasses import dataclass, field
from functools import reduce
from typing import TYPE_CHECKING, Any

from raydata_feed.columns.types import Array
from raydata_feed.primitives.timing import GATHERING, Spent, meter
from raydata_feed.worker.compiler import Program
from raydata_feed.worker.context import Context, ProbeResult, WorkerCache

if TYPE_CHECKING:
    from raydata_feed.formats.manifest import Shard


@dataclass(frozen=True)
class RemoteCall:
    """A job for a backend's pool. It answers the backend's request in the job's only input."""

    backend: str
    """This is the backend's key."""
    calls: int
    name: str

    def activity(self, program: Program) -> str:
        return f"waiting for {self.calls:,} call(s) of {self.name}"


@dataclass
class Summary:
    """The small facts about a task's result. The result itself stays in the object store."""

    rows: int = 0
    nbytes: int = 0
    input_bytes: int = 0
    """This is the size of the rows that the task gathered."""
    seconds: float = 0.0
    remote_seconds: float = 0.0
    """This is the time that backends took for its remote calls."""
    reader_bytes: int = 0
    """A reader actor tells here how much memory of its own it has."""
    spent: Spent = field(default_factory=Spent)
    skipped: int = 0
    first_skip: str = ""
    warning: str = ""

    places: Array | None = None
    """A `Transform` gives the places of its rows here, unless they are those of its input."""
    siblings: Array | None = None
    """With `places`, it gives these numbers if several rows may share a place."""
    draw_numbers: Array | None = None
    """A task gives these for rows that have them, unless they are those of its input."""
    used: int = 0
    """An `Expand` tells here how many rows it has begun, and in `ended` whether it finished all."""
    row_bytes: Array | None = None
    """It gives the size of each row here, if the program asks for that and the sizes may differ."""
    sizes: Array | None = None
    """With a weigher it gives an array of shape (2, rows): the weights, and the sizes in bytes."""
    remote_calls: tuple[RemoteCall, ...] = ()
    """If it gives any, its result is their requests, and it runs again with their responses."""

    stream_bytes: int = 0
    """A `LoadShard` gives the size of its chunk before any step here."""
    ended: bool = False
    """It tells here whether its shard has no more chunks."""
    is_past_end: bool = False
    """It tells here whether the shard had ended before this chunk."""

    probe: ProbeResult | None = None
    """This is what a `Probe` has found."""
    replicas: int = 0
    """A remote call tells here how many replicas its backend has."""
    file: "Shard | None" = None
    """This describes the file that the task has written, if a planner needs to know."""


class Task:
    """A pure function from blocks to a result and a summary, which is always safe to run again.

    `str(task)` says what it was doing, in case it kills its reader.
    """

    def run(self, worker: "Worker", inputs: list[Any]) -> tuple[Any, Summary]:
        raise NotImplementedError

    def activity(self, program: Program) -> str:
        """Say what it is doing and with which code, for whoever is waiting for it."""
        return str(self)


@dataclass
class Worker:
    """It runs tasks. A reader actor is a shell around one, and `num_workers=0` uses one itself."""

    program: Program
    is_remote: bool = False
    cache: WorkerCache = field(default_factory=WorkerCache)
    parts: dict[int, "Worker"] = field(default_factory=dict)

    def run(self, task: Task, inputs: list[Any], path: tuple[int, ...] = ()) -> tuple[Any, Summary]:
        """Run and time a task of the part of the program to which `path` leads."""
        with meter().measuring(GATHERING) as spent:
            result, summary = task.run(reduce(Worker.part, path, self), inputs)
        summary.spent, summary.seconds = spent, sum(spent.seconds.values())
        return result, summary

    def context(self, probe: ProbeResult, epoch: int) -> Context:
        return self.program.context(self.cache, probe, epoch)

    def part(self, number: int) -> "Worker":
        """Return the worker for that part of a composed source."""
        if number not in self.parts:
            cache = self.cache if self.program.is_expanded else self.cache.part(number)
            self.parts[number] = Worker(self.program.parts[number], self.is_remote, cache)
        return self.parts[number]
