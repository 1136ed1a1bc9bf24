"""The last cutter of a loader: runs into a consumer's steps."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from raydata_feed.columns.output import Stamp
from raydata_feed.columns.types import Array
from raydata_feed.engine.cursor import Cursor
from raydata_feed.engine.flow import Ahead, Cutter, EpochEnd, Pending
from raydata_feed.engine.jobs import Job
from raydata_feed.engine.tasks import Assemble, Gather
from raydata_feed.plan.position import Position
from raydata_feed.plan.runs import Run, passed, places_after, split_runs


@dataclass(frozen=True)
class Delivery:
    """A finished block of a consumer's batches. The consumer fetches it by its handle."""

    handle: Any
    task: Assemble
    windows: Array
    places: Array

    def stamps(self) -> list[Stamp]:
        return self.task.stamps()

    def positions(self) -> list[Position]:
        """The position after each of its steps."""
        epoch, first = self.task.source.epoch, self.task.first_step
        after = zip(self.windows.tolist(), self.places.tolist(), strict=True)
        return [Position(epoch, step, *where) for step, where in enumerate(after, first + 1)]


def inputs_of(runs: list[Run]) -> tuple[Job, ...]:
    return tuple(block for run in runs for block in run.blocks)


def priority_of(run: Run, stage: int) -> tuple[int, ...]:
    return run.window.epoch, run.window.number, int(run.places[0]), -stage


def cut_steps(cursor: Cursor, upstream: Ahead) -> Cutter:
    batching, step = cursor.program.recipe.batching, cursor.start.step
    assert batching is not None
    pace, size = cursor.pace(cursor.share, batching.size), batching.size
    held: list[Run] = []
    count = 0
    while True:
        piece = yield from upstream.pop()
        is_end = isinstance(piece, EpochEnd)
        if not is_end and len(piece := piece[passed(piece, cursor.start) :]):
            held.append(piece)
            count += len(piece)
        while count >= size or (count and is_end and not batching.drop_last):
            is_skipped = step < cursor.first_step
            steps = cursor.first_step - step if is_skipped else max(1, pace.rows // size)
            rows = min(steps * size, count // size * size or count)
            runs, held = split_runs(held, rows)
            sizes = batching.sizes(rows)
            if not is_skipped:
                task = Assemble(
                    Gather.of(cursor.facts, runs), step, cursor.share.lay_out(sizes), cursor.share
                )
                priority = priority_of(runs[0], len(cursor.program.stages))
                job = Job(task, priority, inputs_of(runs), estimate=pace.estimate(rows))
                job.on_done = partial(pace.record, rows)
                after = places_after(runs, np.cumsum(sizes))
                yield Pending((cursor.post(job),), partial(_delivery, job, *after))
            del runs
            step, count = step + len(sizes), count - rows
        if is_end:
            held, step, count = [], 0, 0
            yield piece


def _delivery(job: Job, windows: Array, places: Array) -> Delivery:
    assert isinstance(job.task, Assemble)
    return Delivery(job.handle, job.task, windows, places)
