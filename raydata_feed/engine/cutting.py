"""The last cutter of a loader: runs into a consumer's steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count, repeat
from typing import Any

import numpy as np

from raydata_feed.columns.column import offsets_of
from raydata_feed.engine.collating import Batches
from raydata_feed.engine.cursor import Cursor, Marks
from raydata_feed.engine.flow import Ahead, Cutter, EpochEnd, Pace, Pending, wait_for
from raydata_feed.engine.gather import Gather
from raydata_feed.engine.holding import Holding
from raydata_feed.engine.jobs import Job
from raydata_feed.engine.tasks import Assemble, Install
from raydata_feed.errors import ArgumentError, StateError
from raydata_feed.plan.batches import Batching, Layout
from raydata_feed.plan.keys import Use, key_of
from raydata_feed.plan.permutation import Ints
from raydata_feed.plan.position import Position
from raydata_feed.plan.runs import Run, passed, split_runs
from raydata_feed.plan.weights import Cut, bucket_span_rows, cut_buckets, cut_in_order

_REST = 8
"""A block grows by one part in this many, if that saves another for the rest."""


@dataclass(frozen=True)
class Delivery:
    """A finished block of a consumer's batches. The consumer fetches it by its handle."""

    handle: Any
    batches: Batches
    marks: Marks
    nbytes: int

    def positions(self) -> list[Position]:
        """The position after each of its steps."""
        epochs, steps = repeat(self.batches.epoch), count(self.batches.first_step + 1)
        return list(map(Position, epochs, steps, *self.marks))


def inputs_of(runs: Sequence[Run]) -> tuple[Job, ...]:
    return tuple(block for run in runs for block in run.blocks)


def priority_of(run: Run, stage: int) -> tuple[int, ...]:
    return run.window.epoch, run.window.number, int(run.places[0]), -stage


def cut_steps(cursor: Cursor, upstream: Ahead) -> Cutter:
    """Its epoch ends tell the number of steps."""
    recipe = cursor.program.recipe
    assert recipe.batching is not None
    if collation := cursor.collation:
        cursor.installed = (
            cursor.post(Job(Install(collation), (-1,)), ("collate", collation.key)),
        )
        yield from wait_for(cursor.installed)
    yield from (_by_weight if recipe.scale else _by_count)(cursor, upstream, recipe.batching)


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
            steps = max(1, min(pace.rows // size, cursor.most_block_steps))
            if count // size <= min(steps + steps // _REST, cursor.most_block_steps):
                steps = max(1, count // size)
            steps = cursor.first_step - step if is_skipped else steps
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


@dataclass
class _Planned:
    """Batches that are cut and not yet made. `order` and `weights` have their rows in turn."""

    runs: list[Run] = field(default_factory=list)
    order: list[Ints] = field(default_factory=list)
    weights: list[Ints] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    marks: list[tuple[Any, ...]] = field(default_factory=list)

    def add(self, held: Holding, cut: Cut, is_span: bool) -> None:
        """Moves the cut's rows out of `held`."""
        self.order.append(cut.order + sum(map(len, self.runs)))
        self.weights.append(held.weights(cut.rows)[cut.order])
        self.sizes += cut.sizes.tolist()
        _, _, window, place, _, bookmark = held.position
        if not is_span:
            self.marks += zip(*held.marks_after(cut.order[cut.sizes.cumsum() - 1] + 1), strict=True)
        self.runs += held.take(cut.rows)
        if is_span and len(cut.sizes):
            self.marks += [(window, place, done, bookmark) for done in range(1, len(cut.sizes))]
            self.marks.append(held.position[2:])


def _by_weight(cursor: Cursor, upstream: Ahead, batching: Batching) -> Cutter:
    held, epoch, pace = Holding(cursor, upstream), cursor.start.epoch, cursor.pace(cursor.share, 1)
    step, first_made = (
        cursor.start.step - cursor.start.emitted,
        max(cursor.start.step, cursor.first_step),
    )
    board = cursor.common.board
    is_all_heavy = None if not cursor.start.step else False
    while True:
        # Spans that are there already go together, since each block costs milliseconds.
        planned = _Planned()
        while sum(planned.sizes) < pace.rows:
            key = key_of(Use.BATCHES, cursor.program.seed, epoch, step + len(planned.sizes))
            if not (cut := _next_cut(held, batching, key)).rows:
                break
            if cursor.share.rank % board.ranks == 0:  # Each rank of a service cuts the same rows.
                board.ledger.skipped[epoch] += cut.skipped
            planned.add(held, cut, batching.bucket)
            is_all_heavy = cut.skipped == cut.rows and is_all_heavy is not False
        if planned.runs:
            yield from _assemblies(cursor, pace, planned, step, max(first_made - step, 0))
            step += len(planned.sizes)
        elif held.end:
            if epoch == cursor.start.epoch and step < cursor.start.step:
                raise StateError.past_the_end(cursor.program.recipe.source)
            if is_all_heavy:
                raise ArgumentError(
                    f"no row is left, since each weighs more than budget={batching.budget} and "
                    'heavy="skip" drops those; raise the budget'
                )
            yield EpochEnd(held.next_epoch().epoch, step)
            is_all_heavy = None
            epoch, step, first_made = epoch + 1, 0, cursor.first_step
            held.position = held.position.start_of(epoch)
        else:
            yield from held.more()


def _next_cut(held: Holding, batching: Batching, key: int) -> Cut:
    is_end = held.end is not None
    if not batching.bucket:
        return cut_in_order(batching, held.weights(), is_end)
    rows = bucket_span_rows(batching, held.totals, held.span_bytes)
    return cut_buckets(batching, held.weights(rows or is_end * held.rows), rows is None, key)


def _assemblies(
    cursor: Cursor, pace: Pace, planned: _Planned, first_step: int, start: int
) -> Iterator[Pending]:
    """Of the batches from number `start` on."""
    order, weights = np.concatenate(planned.order), np.concatenate(planned.weights)
    sizes = np.array(planned.sizes, np.int64)
    offsets = offsets_of(sizes)
    while start < len(sizes):
        stop = max(int(offsets.searchsorted(offsets[start] + pace.rows, "right")) - 1, start + 1)
        if offsets[-1] - offsets[stop] < pace.rows // 2:  # No block for a small rest.
            stop = len(sizes)
        stop = min(stop, start + cursor.most_block_steps)
        rows = slice(offsets[start], offsets[stop])
        first, last = int(order[rows].min()), int(order[rows].max())
        runs = split_runs(split_runs(planned.runs, last + 1)[0], first)[1]
        layout = cursor.share.lay_out(sizes[start:stop], weights[rows])
        marks = list(zip(*planned.marks[start:stop], strict=True))
        yield _assembly(cursor, pace, runs, first_step + start, layout, marks, order[rows] - first)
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
    job = Job(task, priority, inputs_of(runs) + cursor.installed, estimate=pace.estimate(rows))
    job.on_done = partial(pace.record, rows)
    return Pending((cursor.post(job),), partial(_delivery, job, marks))


def _delivery(job: Job, marks: Marks) -> Delivery:
    assert isinstance(job.task, Assemble)
    return Delivery(job.handle, job.task.batches, marks, job.nbytes)
