"""A `DataLoader`'s workers, which are the readers of a feed that has no rows of its own."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, cast

from raydata_feed.dataloader.changes import checksum_of
from raydata_feed.dataloader.draws import Seeds
from raydata_feed.dataloader.fetching import EpochSetup, Failure, Fetched, Fetching, LookUp
from raydata_feed.dataloader.planner import EpochPlan, ReadyBatches
from raydata_feed.dataloader.sampling import SampledSteps
from raydata_feed.dataloader.sending import SentValue, shipment_of, with_library_settings
from raydata_feed.errors import DataError
from raydata_feed.loading.epoch_reader import EpochReader
from raydata_feed.loading.loaded_steps import LoadedStep
from raydata_feed.loading.monitor import watch
from raydata_feed.plan.batches import Share
from raydata_feed.plan.position import Position
from raydata_feed.recipe.recipe import Recipe
from raydata_feed.runtime.cluster.resources import PoolConfig, Resources
from raydata_feed.runtime.launch import host_starter
from raydata_feed.scheduler.block_sizer import BlockSizer
from raydata_feed.scheduler.client import SchedulerClient
from raydata_feed.scheduler.hosts import Host
from raydata_feed.scheduler.jobs import BEFORE_ALL_EPOCHS, Job
from raydata_feed.scheduler.scheduler import DEFAULT_BUDGET, PlannerChain
from raydata_feed.shipping.settings import Settings
from raydata_feed.sources.arrays import RowNumbers
from raydata_feed.worker.compiler import compile_recipe
from raydata_feed.worker.worker import Task

_BLOCK_BYTES, _MOST_BLOCK_BATCHES = 32 * 2**20, 1024
_STANDARD_STEPS = 256
"""Torch's own samplers are read this far ahead at least, since each reading costs time."""
_numbers = itertools.count()


@dataclass(frozen=True)
class Loop:
    """What the workers need to know for one loop over a loader."""

    fetching: Fetching
    seeds: Seeds
    sampled: SampledSteps | None
    has_standard_sampler: bool
    first_batches: dict[str, str]
    """For an iterable data set, this gathers a digest of each worker's first batch."""
    is_persistent: bool
    prefetch_factor: int
    timeout: float | None
    finish: Callable[[Any], Any] | None
    """It is applied to each batch, beside the trainer's step where that is possible."""


class Workers(EpochReader):
    """It serves one loop at a time, and keeps its readers from loop to loop."""

    _loop: Loop
    _plan: EpochPlan

    def __init__(self, size: int, tags: dict[str, str]) -> None:
        super().__init__(partial(_start_host, size), Share(), str)
        self.size = size
        self._sizer = BlockSizer(1, _MOST_BLOCK_BATCHES, _BLOCK_BYTES)
        self._sent = Job(Task(), BEFORE_ALL_EPOCHS)
        self._checksum: str | None = None
        self._settings = Settings()
        self._file: IO[bytes] | None = None
        self._start = Position()
        watch(self, {**tags, "loader": f"DataLoader {next(_numbers)}"})

    def begin(self, loop: Loop, epoch: int) -> None:
        """Send the data set as it is now, unless the readers have it already."""
        if self.size:
            self._send(loop)
        else:
            self._sent = Job(Task(), BEFORE_ALL_EPOCHS, handle=loop.fetching, done=True)
        setup = EpochSetup(
            epoch, loop.seeds, self.size, loop.is_persistent, next(_numbers), self._sent.number
        )
        self._loop, self._timeout = loop, loop.timeout
        self._plan = EpochPlan(setup, self._sent, loop.sampled, self._sizer, loop.prefetch_factor)

    def steps(self, start: Position) -> Iterator[LoadedStep]:
        """Yield the loop's steps from there on. A step's `info` is a `Failure`, or else False."""
        self._resting_at = None
        self._read_sampler(start.step)
        for step in self.epoch(start, repeats=False):
            yield step
            self._read_sampler(step.position.step)

    def close(self) -> None:
        super().close()
        if self._file is not None:
            self._file.close()

    def _send(self, loop: Loop) -> None:
        from raydata_feed.runtime.session import connect

        value = with_library_settings(loop.fetching)
        checksum = checksum_of(value, is_thorough=not loop.is_persistent)
        if checksum and checksum == self._checksum and not self._settings.changes(False):
            return
        if checksum:  # The readers start while the data set is pickled.
            self.host()
        shipment, session = shipment_of(value), connect()
        sent, file = SentValue.of(shipment, session.cluster.is_embedded)
        handle = session.put(sent, is_kept=True)
        if self._file is not None:
            self._file.close()
        self._sent = Job(Task(), BEFORE_ALL_EPOCHS, handle=handle, done=True)
        self._checksum, self._settings, self._file = checksum, shipment.settings, file

    def _read_sampler(self, step: int) -> None:
        """Keep the sampler ahead of the planner. With no reader, a user's is not read ahead."""
        if (sampled := self._loop.sampled) is None:
            return
        block, least = self._sizer.rows, _STANDARD_STEPS * self._loop.has_standard_sampler
        ahead = (self._loop.prefetch_factor * self.size + 2) * block if self.size else 1
        if sampled.stop < step + ahead:
            sampled.read_to(step + ahead + max(block - 1, least))

    def _open(self, start: Position, first_step: int) -> int:
        (host := cast(Host, self.host())).leave(self._consumer)
        chain, self._start = PlannerChain(self._plan.planner, last=None), start
        self._consumer = host.open(start, self._share, first_step, None, chain)
        return self._consumer

    def _fetch(
        self, host: SchedulerClient, ready: Any, timeout: float | None
    ) -> Iterator[LoadedStep]:
        self._is_fetching = True
        try:
            results = [host.fetch(handle, timeout) for handle in ready.handles]
        finally:
            self._is_fetching = False
        self.counters.fetched_rows += sum(sum(result.rows) for result in results)
        self.counters.fetched_bytes += ready.nbytes
        return self._sliced(ready, results, self._loop)

    def _sliced(
        self, ready: ReadyBatches, results: list[Fetched], loop: Loop
    ) -> Iterator[LoadedStep]:
        for position, batch, rows in self._in_turns(ready, results, loop):
            if isinstance(batch, Failure):
                yield LoadedStep(None, batch, position, 0)
            else:
                value = batch.load() if self.size else batch
                yield LoadedStep(
                    loop.finish(value) if loop.finish else value, False, position, rows
                )

    def _in_turns(
        self, ready: ReadyBatches, results: list[Fetched], loop: Loop
    ) -> Iterator[tuple[Position, Any, int]]:
        """Yield each batch with the position after it, and its number of rows.

        For a map-style data set, the position's place is the checksum of the indices so far. For an
        iterable one, the window is a round of the workers, and the place is whose turn it is.
        """
        first, start = ready.tasks[0].first, self._start
        if isinstance(ready.tasks[0], LookUp) and loop.sampled:
            batches, rows, _ = results[0]
            for step, batch, size in zip(itertools.count(first), batches, rows):
                checksum = loop.sampled.steps[step].checksum
                yield Position(start.epoch, step + 1, 0, checksum), batch, size
            return
        for task, result in zip(ready.tasks, results, strict=True):
            _require_same_start(loop, task.worker, result.first_batch)
        for at in range(ready.tasks[0].count):
            for task, result in zip(ready.tasks, results, strict=True):
                if at < len(result.batches) and (first + at, task.worker) >= start[2:4]:
                    start = Position(start.epoch, start.step + 1, first + at, task.worker + 1)
                    self._start = start
                    yield start, result.batches[at], result.rows[at]


def _require_same_start(loop: Loop, worker: int, first_batch: str) -> None:
    if first_batch and loop.first_batches.setdefault(str(worker), first_batch) != first_batch:
        raise DataError(
            f"worker {worker} of {loop.fetching} began with another batch when it was read again, "
            "after a crash or to resume, so rows would be lost or repeated. An iterable data set "
            "must draw only from the global generators, or from the seed in get_worker_info(). To "
            "go on from the start of an epoch, call set_epoch"
        )


def _start_host(size: int) -> Host:
    """Start readers that hold no CPU and run on this node, like the workers of torch's loader."""
    labels = {}
    if size:
        from raydata_feed.runtime.session import connect

        labels["ray.io/node-id"] = connect().cluster.node_id
    pool_config = PoolConfig(size, Resources({"CPU": 0}, labels))
    return host_starter(compile_recipe(Recipe(RowNumbers(0))), pool_config, DEFAULT_BUDGET)()
