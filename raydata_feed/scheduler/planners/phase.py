"""The planner of a phase, which cuts runs into the tasks that run the phase's steps."""

from collections import deque
from collections.abc import Generator, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from raydata_feed.columns.types import Array
from raydata_feed.errors import DataError
from raydata_feed.plan.marks import from_on
from raydata_feed.plan.runs import Run, passed
from raydata_feed.plan.selection import NO_STOP
from raydata_feed.scheduler.cursor import Cursor
from raydata_feed.scheduler.jobs import Job, inputs_of, priority_of
from raydata_feed.scheduler.prefetch import (
    EpochEnd,
    PendingResult,
    Planner,
    PrefetchQueue,
    wait_for,
)
from raydata_feed.scheduler.program_state import PhaseBlock
from raydata_feed.scheduler.row_buffer import RowBuffer
from raydata_feed.steps.protocol import Step
from raydata_feed.worker.compiler import Program
from raydata_feed.worker.expand_task import Expand
from raydata_feed.worker.expansion import PIECE_BYTES
from raydata_feed.worker.first_rows import FEW_BYTES, largest_row_bytes
from raydata_feed.worker.gather import Gather
from raydata_feed.worker.operations import steps_in
from raydata_feed.worker.tasks import Transform
from raydata_feed.worker.worker import Summary

_FIRST_ROWS, _FIRST_ROWS_IN_PLACE = 16, 2**14
_MOST_KEPT_BYTES = 4 * FEW_BYTES
_MOST_REMOTE_ROWS = 8192
"""Blocks grow while responses come from a cache, and the first that misses it is then slow."""


def plan_phase(cursor: Cursor, number: int, upstream: PrefetchQueue) -> Planner:
    yield from cursor.wait_for_probe()
    kind = _ExpansionPlanner if cursor.program.phases[number].expands else _PhasePlanner
    yield from kind(cursor, number, upstream).plan()


class _PhasePlanner:
    def __init__(self, cursor: Cursor, number: int, upstream: PrefetchQueue) -> None:
        program, phase, widest = cursor.program, cursor.program.phases[number], widest_span(cursor)
        self._cursor, self._number, self._phase = cursor, number, phase
        self._span = widest if phase.remote else 1 if phase.expands else program.span
        self._share = cursor.share if _skips_other_ranks(cursor, number) else None
        self._is_grouped = any(step.group_rows for step in _steps_from(program, number))
        self._sizer = cursor.phase_sizer(
            (number, self._share),
            _FIRST_ROWS_IN_PLACE if phase.weighs_in_place else _first_rows(cursor),
            _MOST_REMOTE_ROWS if phase.remote else None,
        )
        # After a skip, no teacher is asked about the skipped rows of the first span.
        first_span = program.span if cursor.ledger and cursor.ledger.follows_skip else widest
        self._buffer = RowBuffer(cursor, upstream, 1 if phase.expands else first_span)
        self._row = 0
        """This is the number in its epoch of the next row, if no later step changes the count."""
        self._skips = _SkipCount()
        self._drops_rows = any(step.changes_row_count for step in steps_in(phase.operations))
        self._made_bytes = cursor.probe.row_bytes
        """This is the mean size of the rows that its latest block with any rows had."""

    def plan(self) -> Planner:
        buffer, remote = self._buffer, self._phase.remote
        uncached = list[Job]()
        yield from self._find_first_row()
        while True:
            # Other phases get whole spans from the planner before them.
            run = yield from buffer.whole_spans(self._span if remote else 1)
            if run is None:
                yield self._epoch_end()
                # Otherwise the next epoch would request again what this one is still requesting.
                yield from wait_for(uncached)
                continue
            run, key = self._next_block(run)
            job = self._post(run, key, (yield from self._wanted(run)))
            if remote and remote.step.caches_responses:
                uncached = [*(earlier for earlier in uncached if not earlier.done), job]
            in_place = run if self._phase.weighs_in_place else None
            yield PendingResult((job,), partial(self._result, job, in_place))

    def _epoch_end(self) -> PendingResult | EpochEnd:
        cursor, start = self._cursor, self._cursor.start
        end, self._row = self._buffer.next_epoch(), 0
        # A pass over a small feed of a mix may lose all its rows now and then.
        if cursor.first_pass is not None or not any(s.skips_errors for s in cursor.recipe.steps):
            return end
        is_whole = end.epoch > start.epoch or not (start.window or start.place)
        return PendingResult((), partial(self._skips.checked, end, is_whole))

    def _find_first_row(self) -> Generator[None, None, None]:
        """Count back from the cursor's start to the start of the span that holds it."""
        start, batching, buffer = self._cursor.start, self._cursor.recipe.batching, self._buffer
        self._row = start.step * batching.size if batching else 0
        while (yield from buffer.more()):
            early = passed(buffer.runs[-1], start)
            self._row -= early
            if early < len(buffer.runs[-1]):
                return

    def _next_block(self, run: Run) -> tuple[Run, PhaseBlock | None]:
        """Return the first rows of the run, and the key under which other cursors can find them."""
        cursor, window = self._cursor, run.window
        variant, place = cursor.variant, int(run.places[0])
        key = PhaseBlock(
            self._number, self._share, self._span, variant, window.epoch, window.number, place
        )
        rows = self._sizer.rows
        if self._drops_rows:  # After a block that lost its rows, the next may keep them all.
            rows = min(rows, max(_MOST_KEPT_BYTES // max(self._made_bytes, 1), 1))
        count = run.whole_spans(rows, self._span)
        # Another consumer may have cut here already. Its block serves if it ends within reach.
        if (known := cursor.find(key)) and isinstance(known.task, Transform):
            theirs = len(known.task.gather.runs[0])
            return (run[:theirs], key) if theirs <= len(run) else (run[:count], None)
        if cursor.served_ranks > 1:
            # A late rank ends its block where one of the others' starts, and shares from there.
            others = cursor.state.phase_blocks
            later = (k.place for k in others if k.place > place and k._replace(place=place) == key)
            count = min(count, run.count_before(min(later, default=NO_STOP)))
        return run[:count], key

    def _wanted(self, run: Run) -> Generator[None, None, Array | None]:
        """Return which of the run's rows this rank needs, or None for all."""
        recipe, buffer = self._cursor.recipe, self._buffer
        if not (self._share and (batching := recipe.batching)):
            return None
        stop = self._row + len(run)
        # In the epoch of a change, `_row` agrees with the rows' count only in where batches begin.
        change = self._cursor.ledger and self._cursor.ledger.change
        if (total := recipe.num_rows) is None or (change and change.at.epoch == run.window.epoch):
            batch_end = -(-stop // batching.size) * batching.size
            while self._row + buffer.rows < batch_end and (yield from buffer.more()):
                pass
            total = min(self._row + buffer.rows, batch_end)
        wanted = self._share.needs(batching, total, self._row, stop)
        if not self._is_grouped:
            return wanted
        spans = run.places_of(np.arange(len(run))) // self._cursor.program.span
        return np.isin(spans, spans[wanted])

    def _post(self, run: Run, key: PhaseBlock | None, wanted: Array | None) -> Job:
        cursor, sizer, count = self._cursor, self._sizer, len(run)
        self._buffer.take(count)
        self._row += count
        gather, only_weighs = Gather.of(cursor.probe, [run]), cursor.can_omit(self._number)
        job = Job(
            Transform(self._number, gather, wanted, self._span, only_weighs=only_weighs),
            run.window.epoch,
            priority_of(run, self._number),
            inputs_of([run]),
            estimate=sizer.estimate(count),
            on_done=partial(sizer.record, count) if wanted is None or wanted.any() else None,
        )
        job = cursor.post(job, key)
        if cursor.served_ranks > 1 and key:
            cursor.state.phase_blocks[key] = job
        return job

    def _result(self, job: Job, in_place: Run | None) -> Run:
        """Return the rows that a finished job has made, or has weighed where they lie."""
        task, summary = job.task, job.summary
        self._skips.add(summary)
        self._made_bytes = summary.nbytes // summary.rows if summary.rows else self._made_bytes
        if in_place is not None:
            return replace(in_place, sizes=summary.sizes)
        assert isinstance(task, Transform)
        run = task.gather.runs[0]
        places, numbers = run.places, run.draw_numbers
        if summary.places is not None:
            places, numbers = summary.places, summary.draw_numbers
        index = range(len(places)) if task.wanted is None else np.cumsum(task.wanted) - 1
        offsets, sizes = np.array([0, summary.rows]), summary.sizes
        made = Run(run.window, places, index, (job,), offsets, sizes=sizes, draw_numbers=numbers)
        return replace(made, siblings=summary.siblings)


class _Posted(NamedTuple):
    job: Job
    run: Run
    first_place: int
    """The tasks that go on with this task's last row share this number, and so its worker."""


class _ExpansionPlanner(_PhasePlanner):
    """A task may leave some of its work, so results are passed on only when they are there."""

    def plan(self) -> Planner:
        buffer, ahead = self._buffer, deque[_Posted]()
        while True:
            while self._has_room(ahead) and (buffer.runs or (not buffer.end and buffer.poll())):
                if buffer.runs:
                    run, key = self._next_block(buffer.runs[0])
                    ahead.append(self._post_piece(buffer.take(len(run))[0], key))
                    del run  # A suspended generator's variables would keep their blocks alive.
            if ahead and ahead[0].job.done:
                yield from wait_for([ahead[0].job])
                yield self._finished(ahead)
            elif not ahead and buffer.end:
                yield self._epoch_end()
            else:
                yield None

    def _has_room(self, ahead: deque[_Posted]) -> bool:
        nbytes = sum(posted.job.nbytes for posted in ahead)
        is_full = len(ahead) >= self._cursor.queue.readers.depth or nbytes >= self._cursor.budget
        return not is_full

    def _finished(self, ahead: deque[_Posted]) -> PendingResult:
        """Return the first job's result, and put the jobs for what it has left in its place."""
        job, run, first_place = ahead.popleft()
        summary, key = job.summary, (self._number, self._cursor.variant, run.window)
        if rest := run[summary.used :]:
            ahead.appendleft(self._post_piece(rest, (*key, int(rest.places[0]), len(rest), 0)))
        if not summary.ended:
            assert summary.siblings is not None
            row, given = run[summary.used - 1 : summary.used], int(summary.siblings[-1]) + 1
            own_key = *key, int(row.places[0]), 1, given
            ahead.appendleft(self._post_piece(row, own_key, given, first_place))
        return PendingResult((job,), partial(self._result, job, None))

    def _post_piece(
        self, run: Run, key: Hashable, given: int = 0, first_place: int | None = None
    ) -> _Posted:
        cursor, sizer = self._cursor, self._sizer
        first_place = int(run.places[0]) if first_place is None else first_place
        job = Job(
            Expand(self._number, Gather.of(cursor.probe, [run]), None, self._span, given=given),
            run.window.epoch,
            priority_of(run, self._number),
            inputs_of([run]),
            estimate=min(sizer.estimate(len(run)), 2 * PIECE_BYTES),
            affinity=("expand", run.window, first_place),
            on_done=None if given else lambda summary: sizer.record(summary.used, summary),
        )
        job = cursor.post(job, key)
        if cursor.served_ranks > 1 and isinstance(key, PhaseBlock):
            cursor.state.phase_blocks[key] = job
        return _Posted(job, run, first_place)


def _first_rows(cursor: Cursor) -> int:
    """Return how many rows a block has until one has been measured."""
    row_bytes = max(cursor.probe.row_bytes, largest_row_bytes(cursor.recipe.source), 1)
    return min(max(FEW_BYTES // row_bytes, 1), _FIRST_ROWS)


@dataclass
class _SkipCount:
    """The rows that a phase has kept in this epoch, and those that it has skipped for errors."""

    kept: int = 0
    skipped: int = 0
    first_skip: str = ""

    def add(self, summary: Summary) -> None:
        self.kept, self.skipped = self.kept + summary.rows, self.skipped + summary.skipped
        self.first_skip = self.first_skip or summary.first_skip

    def checked(self, end: EpochEnd, is_whole: bool) -> EpochEnd:
        """Return the epoch's end, or raise if every row of a whole epoch was skipped."""
        if is_whole and self.skipped and not self.kept:
            raise DataError.all_skipped(self.skipped, self.first_skip)
        self.kept, self.skipped, self.first_skip = 0, 0, ""
        return end


def _steps_from(program: Program, number: int) -> list[Step]:
    return [step for phase in program.phases[number:] for step in steps_in(phase.operations)]


def _skips_other_ranks(cursor: Cursor, number: int) -> bool:
    """Tell whether the phase leaves out the rows of ranks that have readers of their own.

    If the row count is unknown, that needs one batch of lookahead, which pays only with a teacher.
    """
    program = cursor.program
    return (
        cursor.share.world_size > cursor.served_ranks
        and program.recipe.weigher is None
        and not len(from_on(cursor.origin.used, cursor.start))
        and not any(step.changes_row_count for step in _steps_from(program, number))
        and (program.recipe.num_rows is not None or any(phase.remote for phase in program.phases))
    )


def widest_span(cursor: Cursor) -> int:
    """Return the span of the remote phases, which grows with the ranks that divide its rows."""
    remote = [number for number, phase in enumerate(cursor.program.phases) if phase.remote]
    probes, span = cursor.remote_probes(), cursor.span
    if not probes or not _skips_other_ranks(cursor, min(remote)):
        return span
    if _skips_other_ranks(cursor, 0):
        return span * cursor.share.world_size
    # An earlier phase makes the rows of all ranks, which are held until the span is whole.
    room = min(probe.most_rows for probe in probes) // span
    return span * max(1, min(cursor.share.world_size, room))
