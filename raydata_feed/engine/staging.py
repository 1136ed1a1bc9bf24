"""The cutter of a stage: runs into the tasks that run its steps."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from raydata_feed.columns.types import Array
from raydata_feed.engine.backlog import Backlog
from raydata_feed.engine.compiler import Program
from raydata_feed.engine.cursor import Cursor
from raydata_feed.engine.cutting import inputs_of, priority_of
from raydata_feed.engine.flow import Ahead, Cutter, EpochEnd, Pending, wait_for
from raydata_feed.engine.gather import Gather
from raydata_feed.engine.jobs import Job
from raydata_feed.engine.operations import Grouping, Operation, drops_rows
from raydata_feed.engine.tasks import Summary, Transform
from raydata_feed.errors import DataError
from raydata_feed.plan.runs import Run
from raydata_feed.plan.selection import NO_STOP

_FIRST_ROWS, _FIRST_PEEKED_ROWS = 16, 2**14
_MOST_CONSULTED_ROWS = 8192
"""Blocks grow while answers are remembered, and the first that must be asked for is then slow."""


def cut_stage(cursor: Cursor, stage: int, upstream: Ahead) -> Cutter:
    yield from cursor.probe()
    program, start, batching = cursor.program, cursor.start, cursor.program.recipe.batching
    consulting, widest = program.stages[stage].consulting, widest_span(cursor)
    span = widest if consulting else program.span
    sharer = cursor.share if _can_share(cursor, stage) else None
    is_grouped = any(isinstance(op, Grouping) for op in _operations_from(program, stage))
    limit = [_MOST_CONSULTED_ROWS] if consulting else []
    first_rows = _FIRST_PEEKED_ROWS if program.stages[stage].peeks else _FIRST_ROWS
    pace = cursor.pace((stage, sharer), first_rows, *limit)
    backlog = Backlog(upstream, start, start.step * batching.size if batching else 0, widest)
    unremembered: list[Job] = []
    # A pass over a small feed of a mix may lose all its rows now and then.
    is_checked = cursor.first_pass is None and any(s.skips_errors for s in program.recipe.steps)
    losses = _Losses()
    is_served = cursor.common.board.ranks > 1
    yield from backlog.begin()
    while True:
        # Other stages get whole spans from the cutter before them.
        run = yield from backlog.front(span if consulting else 1)
        if isinstance(run, EpochEnd):
            is_whole = run.epoch > start.epoch or not (start.window or start.place)
            yield Pending((), partial(losses.checked, run, is_whole)) if is_checked else run
            # Or the next epoch would ask again what this one is still asking.
            yield from wait_for(unremembered)
            continue
        key = (stage, sharer, span, cursor.ordering, *priority_of(run, stage))
        count = run.whole_spans(pace.rows, span)
        # Another consumer may have cut here already; its block serves if it ends within reach.
        if (known := cursor.find(key)) and isinstance(known.task, Transform):
            theirs = len(known.task.source.runs[0])
            count, key = (theirs, key) if theirs <= len(run) else (count, None)  # type: ignore[assignment]
        elif is_served:
            count = min(count, _rows_to_next_cut(cursor, key, run))
        run, wanted = run[:count], None
        if sharer and batching:
            first, stop = backlog.row, backlog.row + count
            total = program.recipe.num_rows
            if total is None:
                total = yield from backlog.rows_up_to(-(-stop // batching.size) * batching.size)
            wanted = sharer.needs(batching, total, first, stop)
            wanted = _whole_spans(wanted, run, program.span) if is_grouped else wanted
        backlog.drop(count)
        job = Job(
            Transform(stage, Gather.of(cursor.facts, [run]), wanted, span),
            priority_of(run, stage),
            inputs_of([run]),
            estimate=pace.estimate(count),
            on_done=partial(pace.record, count) if wanted is None or wanted.any() else None,
        )
        job = cursor.post(job, key)
        if is_served and key:
            cursor.common.cuts[key] = job
        if consulting and consulting.step.remembers:
            unremembered = [*(earlier for earlier in unremembered if not earlier.done), job]
        peeked = run if program.stages[stage].peeks else None
        yield Pending((job,), partial(_staged, job, peeked, losses))


@dataclass
class _Losses:
    """The rows that a stage has kept in this epoch, and those that it has skipped for errors."""

    kept: int = 0
    skipped: int = 0
    first_skip: str = ""

    def add(self, summary: Summary) -> None:
        self.kept, self.skipped = self.kept + summary.rows, self.skipped + summary.skipped
        self.first_skip = self.first_skip or summary.first_skip

    def checked(self, end: EpochEnd, is_whole: bool) -> EpochEnd:
        if is_whole and self.skipped and not self.kept:
            raise DataError.all_skipped(self.skipped, self.first_skip)
        self.kept, self.skipped, self.first_skip = 0, 0, ""
        return end


def _rows_to_next_cut(cursor: Cursor, key: tuple[Any, ...], run: Run) -> int:
    """A late rank ends its block where one of the others' starts, and shares from there."""
    window, place = key[:-2], key[-2]
    later = (
        theirs[-2] for theirs in cursor.common.cuts if theirs[-2] > place and theirs[:-2] == window
    )
    return run.count_before(min(later, default=NO_STOP))


def _operations_from(program: Program, stage: int) -> list[Operation]:
    return [operation for later in program.stages[stage:] for operation in later.operations]


def _can_share(cursor: Cursor, stage: int) -> bool:
    """Whether to leave out the rows that only other ranks need, which have other readers.

    With no count of the epoch's rows that takes looking a batch ahead, which only a service repays.
    """
    program = cursor.program
    return (
        cursor.share.world_size > cursor.common.board.ranks
        and program.recipe.scale is None
        and not any(map(drops_rows, _operations_from(program, stage)))
        and (program.recipe.num_rows is not None or any(s.consulting for s in program.stages))
    )


def widest_span(cursor: Cursor) -> int:
    """That of the stages that consult. It grows with the ranks that share its rows."""
    stages = [number for number, stage in enumerate(cursor.program.stages) if stage.consulting]
    found, span = cursor.surveys(), cursor.span
    if not found or not _can_share(cursor, min(stages)):
        return span
    if _can_share(cursor, 0):
        return span * cursor.share.world_size
    # An earlier stage makes the rows of all ranks, which are held until the span is whole.
    room = min(survey.most_rows for survey in found) // span
    return span * max(1, min(cursor.share.world_size, room))


def _whole_spans(needed: Array, run: Run, span: int) -> Array:
    spans = run.places_of(np.arange(len(run))) // span
    return np.isin(spans, spans[needed])


def _staged(job: Job, peeked: Run | None, losses: _Losses) -> Run:
    task, summary = job.task, job.summary
    losses.add(summary)
    if peeked is not None:
        return replace(peeked, sizes=summary.sizes)
    assert isinstance(task, Transform)
    run = task.source.runs[0]
    places = run.places if summary.places is None else summary.places
    index = range(len(places)) if task.wanted is None else np.cumsum(task.wanted) - 1
    return Run(run.window, places, index, (job,), np.array([0, summary.rows]), sizes=summary.sizes)
