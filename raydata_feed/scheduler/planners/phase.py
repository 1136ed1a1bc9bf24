"""The planner of a phase, which cuts runs into the tasks that run the phase's steps."""

from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from raydata_feed.columns.types import Array
from raydata_feed.errors import DataError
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
from raydata_feed.worker.gather import Gather
from raydata_feed.worker.operations import steps_in
from raydata_feed.worker.tasks import Transform
from raydata_feed.worker.worker import Summary

_FIRST_ROWS, _FIRST_ROWS_IN_PLACE = 16, 2**14
_MOST_REMOTE_ROWS = 8192
"""Blocks grow while responses come from a cache, and the first that misses it is then slow."""


def plan_phase(cursor: Cursor, number: int, upstream: PrefetchQueue) -> Planner:
    yield from cursor.wait_for_probe()
    yield from _PhasePlanner(cursor, number, upstream).plan()


class _PhasePlanner:
    def __init__(self, cursor: Cursor, number: int, upstream: PrefetchQueue) -> None:
        program, phase, widest = cursor.program, cursor.program.phases[number], widest_span(cursor)
        self._cursor, self._number, self._phase = cursor, number, phase
        self._span = widest if phase.remote else program.span
        self._share = cursor.share if _skips_other_ranks(cursor, number) else None
        self._is_grouped = any(step.group_rows for step in _steps_from(program, number))
        self._sizer = cursor.phase_sizer(
            (number, self._share),
            _FIRST_ROWS_IN_PLACE if phase.weighs_in_place else _FIRST_ROWS,
            _MOST_REMOTE_ROWS if phase.remote else None,
        )
        self._buffer = RowBuffer(cursor, upstream, widest)
        self._row = 0
        """This is the number in its epoch of the next row, if no later step changes the count."""
        self._skips = _SkipCount()

    def plan(self) -> Planner:
        cursor, buffer, remote = self._cursor, self._buffer, self._phase.remote
        start, uncached = cursor.start, list[Job]()
        # A pass over a small feed of a mix may lose all its rows now and then.
        is_checked = cursor.first_pass is None and any(s.skips_errors for s in cursor.recipe.steps)
        yield from self._find_first_row()
        while True:
            # Other phases get whole spans from the planner before them.
            run = yield from buffer.whole_spans(self._span if remote else 1)
            if run is None:
                end, self._row = buffer.next_epoch(), 0
                is_whole = end.epoch > start.epoch or not (start.window or start.place)
                check = partial(self._skips.checked, end, is_whole)
                yield PendingResult((), check) if is_checked else end
                # Otherwise the next epoch would request again what this one is still requesting.
                yield from wait_for(uncached)
                continue
            run, key = self._next_block(run)
            job = self._post(run, key, (yield from self._wanted(run)))
            if remote and remote.step.caches_responses:
                uncached = [*(earlier for earlier in uncached if not earlier.done), job]
            in_place = run if self._phase.weighs_in_place else None
            yield PendingResult((job,), partial(self._result, job, in_place))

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
        is_migrated, place = cursor.is_migrated or cursor.start.is_migrated, int(run.places[0])
        key = PhaseBlock(
            self._number, self._share, self._span, is_migrated, window.epoch, window.number, place
        )
        count = run.whole_spans(self._sizer.rows, self._span)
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
        if (total := recipe.num_rows) is None:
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
        job = Job(
            Transform(self._number, Gather.of(cursor.probe, [run]), wanted, self._span),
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
        if in_place is not None:
            return replace(in_place, sizes=summary.sizes)
        assert isinstance(task, Transform)
        run = task.gather.runs[0]
        places, siblings = run.places, run.siblings
        if summary.places is not None:
            places, siblings = summary.places, summary.siblings
        index = range(len(places)) if task.wanted is None else np.cumsum(task.wanted) - 1
        offsets, sizes = np.array([0, summary.rows]), summary.sizes
        return Run(run.window, places, index, (job,), offsets, sizes=sizes, siblings=siblings)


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
