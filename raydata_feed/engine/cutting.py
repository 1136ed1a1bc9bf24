"""The cutters after the first: runs into tasks of a stage, and runs into a consumer's steps."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from raydata_feed.columns.output import Stamp
from raydata_feed.columns.types import Array
from raydata_feed.engine.cursor import Cursor
from raydata_feed.engine.flow import Ahead, Cutter, EpochEnd, Pending
from raydata_feed.engine.jobs import Job
from raydata_feed.engine.tasks import Assemble, Gather, Transform
from raydata_feed.plan.position import Position
from raydata_feed.plan.runs import Run, places_after, split_runs

_FIRST_STAGE_ROWS = 16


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


def passed(run: Run, start: Position, span: int = 1) -> int:
    """How many of the run's rows come before the span that the cursor starts in."""
    is_start = (run.window.epoch, run.window.number) == (start.epoch, start.window)
    return run.count_before(start.place // span * span) if is_start else 0


def inputs_of(runs: list[Run]) -> tuple[Job, ...]:
    return tuple(block for run in runs for block in run.blocks)


def priority_of(run: Run, stage: int) -> tuple[int, ...]:
    return run.window.epoch, run.window.number, int(run.places[0]), -stage


def cut_stage(cursor: Cursor, stage: int, upstream: Ahead) -> Cutter:
    program, start, share = cursor.program, cursor.start, cursor.share
    batching, total = program.recipe.batching, program.recipe.num_rows
    pool = program.stages[stage].pool
    # Where no step drops rows, the spans that only other ranks need can be told, and left out.
    sharer = share if share.world_size > 1 and total is not None else None
    pace = cursor.pace((stage, sharer), _FIRST_STAGE_ROWS, pool)
    row = start.step * batching.size if batching else 0
    while True:
        run = yield from upstream.pop()
        if isinstance(run, EpochEnd):
            row = 0
            yield run
            continue
        run = run[passed(run, start, program.span) :]
        row -= passed(run, start)
        while len(run):
            key = (stage, sharer, *priority_of(run, stage))
            count = run.whole_spans(pace.rows, program.span)
            # Another consumer may have cut here already; its block serves if it ends within reach.
            if (known := cursor.common.board.find(key)) and isinstance(known.task, Transform):
                theirs = len(known.task.source.runs[0])
                count, key = (theirs, key) if theirs <= len(run) else (count, None)  # type: ignore[assignment]
            head, run, wanted = run[:count], run[count:], None
            if sharer and batching and total is not None:
                wanted = _whole_spans(
                    sharer.needs(batching, total, row, row + count), head, program.span
                )
            job = Job(
                Transform(stage, Gather.of(cursor.facts, [head]), wanted),
                priority_of(head, stage),
                inputs_of([head]),
                pool,
                estimate=pace.estimate(count),
                on_done=partial(pace.record, count) if wanted is None or wanted.any() else None,
            )
            job, row = cursor.post(job, key), row + count
            yield Pending((job,), partial(_staged, job))


def _whole_spans(needed: Array, run: Run, span: int) -> Array:
    spans = run.places_of(np.arange(len(run))) // span
    return np.isin(spans, spans[needed])


def _staged(job: Job) -> Run:
    task, summary = job.task, job.summary
    assert isinstance(task, Transform)
    run = task.source.runs[0]
    places = run.places if summary.places is None else summary.places
    index = range(len(places)) if task.wanted is None else np.cumsum(task.wanted) - 1
    return Run(run.window, places, index, (job,), np.array([0, summary.rows]))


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
