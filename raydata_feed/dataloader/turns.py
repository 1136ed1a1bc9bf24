"""The order in which the workers' batches become the steps of a loop."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from raydata_feed.dataloader.draws import Seeds
from raydata_feed.dataloader.fetching import Failure, Fetched, Fetching
from raydata_feed.dataloader.sampling import SampledSteps
from raydata_feed.errors import DataError
from raydata_feed.loading.loaded_steps import LoadedStep
from raydata_feed.plan.position import Position
from raydata_feed.usercode.pickling import PickledValue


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


@dataclass
class Turns:
    """It gives each batch its position.

    For a map-style data set, a position's place is the checksum of the indices so far. For an
    iterable one, its window is a round of the workers, and its place is whose turn comes next.
    """

    loop: Loop
    position: Position
    """This is the position after the blocks so far."""
    consumer: int = -1

    def steps(self, tasks: list[Any], results: list[Fetched]) -> Iterator[LoadedStep]:
        """Return the steps of the next block, each of which is unpickled when it is taken."""
        if sampled := self.loop.sampled:
            made = list(self._in_order(sampled, results[0]))
        else:
            made = list(self._in_turns(tasks, results))
        if made:
            self.position = made[-1][0]
        return itertools.starmap(self._loaded, made)

    def _in_order(
        self, sampled: SampledSteps, result: Fetched
    ) -> Iterator[tuple[Position, Any, int]]:
        epoch, steps = self.position.epoch, itertools.count(self.position.step)
        for step, batch, rows in zip(steps, result.batches, result.rows, strict=False):
            yield Position(epoch, step + 1, 0, sampled.steps[step].checksum), batch, rows

    def _in_turns(
        self, tasks: list[Any], results: list[Fetched]
    ) -> Iterator[tuple[Position, Any, int]]:
        now, by_worker = self.position, list(zip(tasks, results, strict=True))
        for task, result in by_worker:
            self._require_same_start(task.worker, result.first_batch)
        for at in range(tasks[0].count):
            for task, result in by_worker:
                is_due = (task.first + at, task.worker) >= (now.window, now.place)
                if is_due and at < len(result.batches):
                    now = Position(now.epoch, now.step + 1, task.first + at, task.worker + 1)
                    yield now, result.batches[at], result.rows[at]

    def _loaded(self, position: Position, batch: Any, rows: int) -> LoadedStep:
        if isinstance(batch, Failure):
            return LoadedStep(None, batch, position, 0)
        value = batch.load() if isinstance(batch, PickledValue) else batch
        finish = self.loop.finish
        return LoadedStep(finish(value) if finish else value, False, position, rows)

    def _require_same_start(self, worker: int, digest: str) -> None:
        if digest and self.loop.first_batches.setdefault(str(worker), digest) != digest:
            raise DataError(
                f"worker {worker} of {self.loop.fetching} began with another batch when it was "
                "read again, after a crash or to resume, so rows would be lost or repeated. An "
                "iterable data set must draw only from the global generators, or from the seed in "
                "get_worker_info(). To go on from the start of an epoch, call set_epoch"
            )
