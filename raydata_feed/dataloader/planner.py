"""The planner of a `DataLoader`'s epoch, which gives each worker a few batches at a time."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from raydata_feed.dataloader.fetching import EpochSetup, FetchSummary, FetchTask, Iterate, LookUp
from raydata_feed.dataloader.sampling import SampledSteps
from raydata_feed.plan.position import Position
from raydata_feed.scheduler.block_sizer import BlockSizer
from raydata_feed.scheduler.cursor import Cursor
from raydata_feed.scheduler.jobs import Job
from raydata_feed.scheduler.prefetch import EpochEnd, PendingResult, Planner
from raydata_feed.usercode.pickling import dumps
from raydata_feed.worker.worker import Summary

_LONGER = 2.5
"""Blocks may take this many times as long as a feed's, since one batch often takes as long."""
_SHORTEST = 8
"""At an epoch's start and end, blocks are up to this many times shorter than usual."""


@dataclass(frozen=True)
class ReadyBatches:
    """Finished tasks with the handles of their results. Their batches are taken in turns."""

    tasks: list[Any]
    handles: list[Any]
    nbytes: int
    consumer: int


@dataclass(frozen=True)
class EpochPlan:
    """All that the planner needs for one loop."""

    setup: EpochSetup
    fetching: Job
    """The result of this job is the input of every task."""
    sampled: SampledSteps | None
    """It is None for an iterable data set."""
    sizer: BlockSizer
    """Its rows are batches."""
    blocks_ahead: int
    """Each worker may have this many blocks that the trainer has not yet taken."""

    @property
    def workers(self) -> int:
        return self.setup.num_workers

    def planner(self, cursor: Cursor) -> Planner:
        planner = _EpochPlanner(self, cursor)
        if self.sampled is None:
            return planner.run(planner.iterated(cursor.start), self.blocks_ahead)
        blocks = planner.looked_up(self.sampled, cursor.start)
        return planner.run(blocks, self.blocks_ahead * self.workers)


class _EpochPlanner:
    def __init__(self, plan: EpochPlan, cursor: Cursor) -> None:
        self._plan, self._cursor = plan, cursor
        self._untaken: deque[tuple[Job, ...]] = deque()

    def run(self, blocks: Iterator[tuple[Job, ...]], most_ahead: int) -> Planner:
        """Keep `most_ahead` of the `blocks` under way. An empty one means that none is due yet.

        As in torch, their number is bounded and not their bytes, or large batches would leave
        workers idle.
        """
        unannounced: deque[tuple[Job, ...]] = deque()
        jobs: tuple[Job, ...] | None = ()
        while jobs is not None or unannounced:
            while len(self._untaken) < most_ahead and (jobs := next(blocks, None)):
                self._untaken.append(jobs)
                unannounced.append(jobs)
            if unannounced:
                yield PendingResult(unannounced.popleft(), self._take)
            elif jobs is not None:
                yield None
        yield EpochEnd(self._plan.setup.epoch)

    def looked_up(self, sampled: SampledSteps, start: Position) -> Iterator[tuple[Job, ...]]:
        """Post the sampler's steps in order, each block to the worker with the least to do."""
        plan, step = self._plan, start.step
        while True:
            has_ended, left, usual = sampled.has_ended, sampled.stop - step, plan.sizer.rows
            if has_ended and not left:
                return
            # The first batch must come soon, and the workers should end together.
            short = min(step - start.step, left // plan.workers if has_ended else usual)
            count = min(usual, left, max(short, usual // _SHORTEST, 1))
            if not count or (count == left < usual and self._untaken and not has_ended):
                yield ()
                continue
            indices = [tuple(sampled.steps[at]) for at in range(step, step + count)]
            steps = dumps(indices, "an index from the sampler")
            yield (self._post(LookUp(plan.setup, self._least_busy(), step, count, steps)),)
            step += count

    def iterated(self, start: Position) -> Iterator[tuple[Job, ...]]:
        """Post rounds in which each worker that has not ended makes equally many batches."""
        plan, first = self._plan, start.window
        live = set(range(plan.workers))

        def note_end(task: FetchTask, summary: Summary) -> None:
            if summary.rows < task.count:
                live.discard(task.worker)

        while live:
            usual = plan.sizer.rows
            count = min(usual, max(first - start.window, usual // _SHORTEST, 1))
            yield tuple(
                self._post(Iterate(plan.setup, worker, first, count), note_end)
                for worker in sorted(live)
            )
            first += count

    def _least_busy(self) -> int:
        due = [0] * self._plan.workers
        for job in itertools.chain.from_iterable(self._untaken):
            if isinstance(job.task, FetchTask) and not job.done:
                due[job.task.worker] += job.task.count
        return due.index(min(due))

    def _post(
        self, task: FetchTask, note_end: Callable[[FetchTask, Summary], None] | None = None
    ) -> Job:
        plan = self._plan
        job = Job(task, task.setup.epoch, (task.first,), (plan.fetching,), affinity=task.worker)
        job.is_exclusive, job.on_done = True, partial(_record, plan.sizer, task, note_end)
        return self._cursor.post(job)

    def _take(self) -> ReadyBatches:
        jobs = self._untaken.popleft()
        nbytes = sum(job.nbytes for job in jobs)
        tasks, handles = [job.task for job in jobs], [job.handle for job in jobs]
        return ReadyBatches(tasks, handles, nbytes, self._cursor.number)


def _record(
    sizer: BlockSizer,
    task: FetchTask,
    note_end: Callable[[FetchTask, Summary], None] | None,
    summary: Summary,
) -> None:
    if note_end:
        note_end(task, summary)
    if isinstance(summary, FetchSummary) and summary.rows:
        seconds = summary.fetching_seconds / _LONGER
        sizer.record(summary.rows, replace(summary, seconds=seconds))
