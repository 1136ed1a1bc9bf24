"""The last cutter of a loader: runs into a consumer's steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, repeat
from typing import Any

import numpy as np

from raydata_feed.columns.column import offsets_of
from raydata_feed.columns.output import Stamp
from raydata_feed.engine.cursor import Cursor, Marks
from raydata_feed.engine.flow import Ahead, Cutter, EpochEnd, Pace, Pending
from raydata_feed.engine.gather import Gather
from raydata_feed.engine.holding import Holding
from raydata_feed.engine.jobs import Job
from raydata_feed.engine.tasks import Assemble
from raydata_feed.plan.batches import Batching, Layout
from raydata_feed.plan.keys import Use, key_of
from raydata_feed.plan.permutation import Ints
from raydata_feed.plan.position import Position
from raydata_feed.plan.runs import Run, passed, split_runs
from raydata_feed.plan.weights import Cut, bucket_span_rows, cut_buckets, cut_in_order


@dataclass(frozen=True)
class Delivery:
    """A finished block of a consumer's batches. The consumer fetches it by its handle."""

    handle: Any
    task: Assemble
    marks: Marks

    def stamps(self) -> list[Stamp]:
        return self.task.stamps()

    def positions(self) -> list[Position]:
        """The position after each of its steps."""
        epochs, steps = repeat(self.task.source.epoch), count(self.task.first_step + 1)
        return list(map(Position, epochs, steps, *self.marks))


def inputs_of(runs: Sequence[Run]) -> tuple[Job, ...]:
    return tuple(block for run in runs for block in run.blocks)


def priority_of(run: Run, stage: int) -> tuple[int, ...]:
    return run.window.epoch, run.window.number, int(run.places[0]), -stage


def cut_steps(cursor: Cursor, upstream: Ahead) -> Cutter:
    """Its epoch ends tell the number of steps."""
    recipe = cursor.program.recipe
    assert recipe.batching is not None
    return (_by_weight if recipe.scale else _by_count)(cursor, upstream, recipe.batching)


def _by_count(cursor: Cursor, upstream: Ahead, batching: Batching) -> Cutter:
    pace, size, step = cursor.pace(cursor.share, batching.size), batching.size, cursor.start.step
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
                marks = cursor.marks_after(runs, np.cumsum(sizes))
                yield _assembly(cursor, pace, runs, step, cursor.share.lay_out(sizes), marks)
            del runs
            step, count = step + len(sizes), count - rows
        if is_end:
            yield EpochEnd(piece.epoch, step)
            held, step, count = [], 0, 0


def _by_weight(cursor: Cursor, upstream: Ahead, batching: Batching) -> Cutter:
    held, epoch = Holding(cursor, upstream), cursor.start.epoch
    step, emitted = cursor.start.step, cursor.start.emitted
    while True:
        is_end = held.end is not None
        if batching.bucket:
            rows = bucket_span_rows(batching, held.totals, held.span_bytes)
            key = key_of(Use.BATCHES, cursor.program.seed, epoch, step - emitted)
            weights = held.weights(rows or is_end * held.rows)
            cut = cut_buckets(batching, weights, rows is None, key)
        else:
            cut = cut_in_order(batching, weights := held.weights(), is_end)
        if cut.rows:
            cursor.common.board.skipped[epoch] += cut.skipped
            runs, marks = _take(held, cut, batching.bucket)
            first_step, step = step - emitted, step - emitted + len(cut.sizes)
            skipped = max(emitted, cursor.first_step - first_step)
            yield from _assemblies(cursor, runs, cut, weights, marks, first_step, skipped)
            emitted = 0
            del runs
        elif is_end:
            yield EpochEnd(held.next_epoch().epoch, step)
            epoch, step, emitted = epoch + 1, 0, 0
            held.position = Position(epoch)
        else:
            yield from held.more()


def _take(held: Holding, cut: Cut, is_span: bool) -> tuple[list[Run], Marks]:
    """The cut's runs, and where reading goes on after each of its batches."""
    if not is_span:
        marks = held.marks_after(cut.order[cut.sizes.cumsum() - 1] + 1)
        return held.take(cut.rows), marks
    start, runs = held.position, held.take(cut.rows)
    within = (start._replace(emitted=emitted) for emitted in range(1, len(cut.sizes)))
    _, _, *columns = zip(*within, held.position, strict=True)
    return runs, columns


def _assemblies(
    cursor: Cursor,
    runs: list[Run],
    cut: Cut,
    weights: Ints,
    marks: Marks,
    first_step: int,
    skipped: int,
) -> Iterator[Pending]:
    """Of the cut's batches, without the first `skipped`."""
    pace, offsets, start = cursor.pace(cursor.share, 1), offsets_of(cut.sizes), skipped
    while start < len(cut.sizes):
        stop = max(int(offsets.searchsorted(offsets[start] + pace.rows, "right")) - 1, start + 1)
        rows = cut.order[offsets[start] : offsets[stop]]
        first, last = int(rows.min()), int(rows.max())
        needed = split_runs(split_runs(runs, last + 1)[0], first)[1]
        layout = cursor.share.lay_out(cut.sizes[start:stop], weights[rows])
        after = [column[start:stop] for column in marks]
        yield _assembly(cursor, pace, needed, first_step + start, layout, after, rows - first)
        start = stop


def _assembly(
    cursor: Cursor,
    pace: Pace,
    runs: list[Run],
    step: int,
    layout: Layout,
    marks: Marks,
    order: Ints | None = None,
) -> Pending:
    rows = int(layout.global_rows.sum())
    own = None if order is None else order[layout.rows()]
    task = Assemble(Gather.of(cursor.facts, runs), step, layout, cursor.share, own)
    priority = priority_of(runs[0], len(cursor.program.stages))
    if order is not None:  # The blocks of a span may all start with the same row.
        priority = (runs[0].window.epoch, -1, step)
    job = Job(task, priority, inputs_of(runs), estimate=pace.estimate(rows))
    job.on_done = partial(pace.record, rows)
    return Pending((cursor.post(job),), partial(_delivery, job, marks))


def _delivery(job: Job, marks: Marks) -> Delivery:
    assert isinstance(job.task, Assemble)
    return Delivery(job.handle, job.task, marks)
