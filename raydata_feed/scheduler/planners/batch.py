"""The last planner of a loader, which cuts runs into a consumer's training steps."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from raydata_feed.columns.column import offsets_of
from raydata_feed.errors import ArgumentError, StateError
from raydata_feed.plan.batches import Layout
from raydata_feed.plan.keys import KeyPurpose, key_of
from raydata_feed.plan.ledger import Trace
from raydata_feed.plan.permutation import Ints
from raydata_feed.plan.position import Position, ResumePoints
from raydata_feed.plan.runs import Run, split_runs
from raydata_feed.plan.weights import BatchCut, bucket_span_rows, cut_buckets, cut_in_order
from raydata_feed.scheduler.block_sizer import BlockSizer
from raydata_feed.scheduler.cursor import Cursor
from raydata_feed.scheduler.jobs import BEFORE_ALL_EPOCHS, Job, inputs_of, priority_of
from raydata_feed.scheduler.pools import ThreadPool
from raydata_feed.scheduler.prefetch import (
    EpochEnd,
    PendingResult,
    Planner,
    PrefetchQueue,
    wait_for,
)
from raydata_feed.scheduler.row_buffer import RowBuffer
from raydata_feed.worker.collate import BlockBatches
from raydata_feed.worker.gather import Gather
from raydata_feed.worker.tasks import Assemble, SendCollate

_REST = 8
"""A block may be an eighth longer than planned, if it then takes all rows that are waiting."""
_CHANGED_SPAN_ROWS = 2**16
"""A changed run has shorter spans of buckets, since its state lists the used rows of two."""
_LOAD_SECONDS = 1.0
"""A block waits for no further window once those that it has took the readers this long."""


@dataclass(frozen=True)
class ReadyBlock:
    """A finished block of a consumer's batches. The consumer fetches it by its handle."""

    handle: Any
    batches: BlockBatches
    resume_points: ResumePoints
    nbytes: int

    def positions(self) -> list[Position]:
        """Return the position after each of its steps."""
        steps = itertools.count(self.batches.first_step + 1)
        return self.resume_points.positions(self.batches.epoch, steps)


def plan_batches(cursor: Cursor, upstream: PrefetchQueue) -> Planner:
    """Yield a `ReadyBlock` for each few steps, and the end of each epoch with its step count."""
    sent: tuple[Job, ...] = ()
    if collate := cursor.collate:
        job = Job(SendCollate(collate), BEFORE_ALL_EPOCHS)
        sent = (cursor.post(job, ("collate", collate.key)),)
        yield from wait_for(sent)
    yield from BatchPlanner(cursor, upstream, sent).plan()


@dataclass
class _Planned:
    """Batches that are cut and not yet made. `order` and `weights` have their rows in turn."""

    runs: list[Run] = field(default_factory=list)
    order: list[Ints] = field(default_factory=list)
    weights: list[Ints] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    positions: list[Position] = field(default_factory=list)
    """It has the position after each batch, with a step of 0."""
    floors: list[int] = field(default_factory=list)
    """It tells how many of the first rows are used up after each batch."""

    def add(self, buffer: RowBuffer, cut: BatchCut, is_span: bool) -> None:
        """Move the cut's rows here from the buffer. With `is_span` they are a span of buckets."""
        first = sum(map(len, self.runs))
        self.order.append(cut.order + first)
        self.weights.append(buffer.weights(cut.rows)[cut.order])
        self.sizes += cut.sizes.tolist()
        before = buffer.position
        if not is_span:
            ends = cut.order[cut.sizes.cumsum() - 1] + 1
            self.positions += buffer.positions(ends)
            self.floors += (ends + first).tolist()
        self.runs += buffer.advance(cut.rows)
        if is_span and len(cut.sizes):
            self.positions += [before._replace(emitted=done) for done in range(1, len(cut.sizes))]
            self.positions.append(buffer.position)
            self.floors += [first] * (len(cut.sizes) - 1) + [first + cut.rows]


class BatchPlanner:
    def __init__(
        self, cursor: Cursor, upstream: PrefetchQueue, collate: tuple[Job, ...] = ()
    ) -> None:
        """`collate` has the job whose result is the loader's collate function, if there is one."""
        assert cursor.recipe.batching is not None
        self._cursor, self._batching, self._collate = cursor, cursor.recipe.batching, collate
        self._buffer = RowBuffer(cursor, upstream)
        # Threads make no block ahead of an epoch, so its first ones should come soon.
        self._starts_small = isinstance(cursor.queue.readers, ThreadPool)
        self._sizer = self._new_sizer()
        self._ledger = cursor.ledger and replace(cursor.ledger, steps_to_skip=0)
        """Its counts are those of all steps that have been planned."""
        self._has_tokens = bool(cursor.recipe.weigher) or cursor.recipe.has_packed_rows

    def _new_sizer(self) -> BlockSizer:
        return self._cursor.batch_sizer(1 if self._cursor.recipe.weigher else self._batching.size)

    def plan(self) -> Planner:
        return self.by_weight() if self._cursor.recipe.weigher else self.by_count()

    def _trace(self, runs: list[Run], step: int, sizes: Ints, *by_weight: Ints) -> Trace | None:
        """Return the history of the steps from that one on, and count their rows and tokens."""
        if self._ledger is None:
            return None
        start, epoch, stop = self._cursor.start, runs[0].window.epoch, step + len(sizes)
        counted = min(max(step, start.step if epoch == start.epoch else 0), stop)
        rows, offsets = self._buffer.trace(runs), offsets_of(sizes)
        trace = Trace(
            self._ledger, rows, epoch, step, counted, offsets, self._has_tokens, *by_weight
        )
        self._ledger = trace.counts_at(stop)
        return trace

    def by_count(self) -> Planner:
        """Plan batches of a fixed number of rows, which the ranks share equally."""
        cursor, batching, buffer = self._cursor, self._batching, self._buffer
        size, step = batching.size, cursor.start.step
        while True:
            yield from buffer.more()
            while buffer.rows >= size or (buffer.rows and buffer.end and not batching.drop_last):
                is_skipped, whole = step < cursor.first_step, buffer.rows // size
                steps = max(1, min(self._sizer.rows // size, cursor.most_block_steps))
                if self._starts_small:
                    steps = min(steps, max(steps // 8, step, 1))
                if whole <= min(steps + steps // _REST, cursor.most_block_steps):
                    if whole < steps and not is_skipped and self._awaits_window():
                        break
                    steps = max(1, whole)
                steps = cursor.first_step - step if is_skipped else steps
                rows = min(steps * size, whole * size or buffer.rows)
                runs, sizes = buffer.take(rows), batching.sizes(rows)
                trace = self._trace(runs, step, sizes)
                if not is_skipped:
                    points = cursor.resume_points(runs, np.cumsum(sizes))._replace(history=trace)
                    yield self._post(runs, step, cursor.share.lay_out(sizes), points)
                del runs  # A suspended generator's variables would keep their blocks alive.
                step += len(sizes)
            if buffer.end:
                buffer.take(buffer.rows)
                yield EpochEnd(buffer.next_epoch().epoch, step)
                step = 0

    def _awaits_window(self) -> bool:
        """Tell whether a block that is not full should also take rows of the next window.

        In a service, a rank's part of one window is small, and each block costs the one scheduler
        some milliseconds. Windows that are slow to load are passed on at once.
        """
        cursor, buffer = self._cursor, self._buffer
        is_loaded = cursor.recipe.source.chunks is not None and not cursor.program.phases
        if cursor.served_ranks == 1 or buffer.end or not is_loaded:
            return False
        return sum(job.summary.seconds for job in inputs_of(buffer.runs)) < _LOAD_SECONDS

    def by_weight(self) -> Planner:
        """Plan batches that are cut, bucketed or shared by their rows' weights."""
        cursor, batching, buffer, start = (
            self._cursor,
            self._batching,
            self._buffer,
            self._cursor.start,
        )
        epoch, step = start.epoch, start.step - start.emitted
        first_made = max(start.step, cursor.first_step)
        is_all_heavy = None if not start.step else False
        while True:
            # Spans that are there already go together, since each block costs milliseconds.
            planned = _Planned()
            while sum(planned.sizes) < self._sizer.rows:
                if not (cut := self._next_cut(epoch, step + len(planned.sizes))).rows:
                    break
                # Each rank of a service cuts the same rows, so only one counts them.
                if cursor.share.rank % cursor.served_ranks == 0:
                    cursor.stats.skip(epoch, cut.skipped)
                planned.add(buffer, cut, batching.bucket)
                is_all_heavy = cut.skipped == cut.rows and is_all_heavy is not False
            if planned.runs:
                yield from self._post_planned(planned, step, max(first_made - step, 0))
                step += len(planned.sizes)
            elif buffer.end:
                if epoch == start.epoch and step < start.step:
                    raise StateError.past_the_end(cursor.recipe.source)
                if is_all_heavy:
                    raise ArgumentError(
                        f"no row is left, since each weighs more than budget={batching.budget} and "
                        'heavy="skip" drops those; raise the budget'
                    )
                yield EpochEnd(buffer.next_epoch().epoch, step)
                epoch, step, first_made, is_all_heavy = epoch + 1, 0, cursor.first_step, None
                buffer.position = buffer.position.start_of(epoch)
            else:
                yield from buffer.more()

    def _next_cut(self, epoch: int, step: int) -> BatchCut:
        batching, buffer, is_end = self._batching, self._buffer, self._buffer.end is not None
        if not batching.bucket:
            return cut_in_order(batching, buffer.weights(), is_end)
        rows = bucket_span_rows(batching, buffer.totals, buffer.span_bytes)
        if self._ledger and self._ledger.change:
            size = batching.size or 1
            most = max(_CHANGED_SPAN_ROWS // size, 1) * size
            rows = most if (rows or buffer.rows) > most else rows
        key = key_of(KeyPurpose.BATCHES, self._cursor.program.draws.seed, epoch, step)
        return cut_buckets(
            batching, buffer.weights(rows or is_end * buffer.rows), rows is None, key
        )

    def _post_planned(self, planned: _Planned, step: int, start: int) -> Iterator[PendingResult]:
        """Post the planned batches from number `start` on. Number 0 is that `step` of the epoch."""
        cursor, sizer = self._cursor, self._sizer
        order, weights = np.concatenate(planned.order), np.concatenate(planned.weights)
        sizes = np.array(planned.sizes, np.int64)
        offsets = offsets_of(sizes)
        trace = self._trace(planned.runs, step, sizes, order, weights, np.array(planned.floors))
        while start < len(sizes):
            stop = int(offsets.searchsorted(offsets[start] + sizer.rows, "right")) - 1
            stop = max(stop, start + 1)
            if offsets[-1] - offsets[stop] < sizer.rows // 2:  # A small rest gets no block.
                stop = len(sizes)
            stop = min(stop, start + cursor.most_block_steps)
            rows = slice(offsets[start], offsets[stop])
            first, last = int(order[rows].min()), int(order[rows].max())
            runs = split_runs(split_runs(planned.runs, last + 1)[0], first)[1]
            layout = cursor.share.lay_out(sizes[start:stop], weights[rows])
            points = ResumePoints.of(planned.positions[start:stop])._replace(history=trace)
            yield self._post(runs, step + start, layout, points, order[rows] - first)
            start = stop

    def _post(
        self,
        runs: list[Run],
        step: int,
        layout: Layout,
        points: ResumePoints,
        order: Ints | None = None,
    ) -> PendingResult:
        """Post the task that makes some steps, whose rows are those of `runs` in that `order`."""
        cursor, rows = self._cursor, int(layout.global_rows.sum())
        own = None if order is None else order[layout.rows()]
        gather = Gather.of(cursor.probe, runs)
        # The blocks of a span of buckets may all start with the same row.
        priority = priority_of(runs[0], len(cursor.program.phases)) if order is None else (-1, step)
        job = Job(
            Assemble(gather, step, layout, cursor.share, own, bool(self._collate)),
            gather.epoch,
            priority,
            inputs_of(runs) + self._collate,
            estimate=self._sizer.estimate(rows),
            on_done=partial(self._sizer.record, rows),
        )
        return PendingResult((cursor.post(job),), partial(_ready, job, points))


def _ready(job: Job, points: ResumePoints) -> ReadyBlock:
    assert isinstance(job.task, Assemble)
    return ReadyBlock(job.handle, job.task.batches, points, job.nbytes)
