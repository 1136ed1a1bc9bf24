"""The first cutter: each epoch's windows of source rows, as runs."""

import itertools
import math
from collections.abc import Callable
from functools import partial

import numpy as np

from raydata_feed.engine.chunks import CACHE_BLOCKS, ChunkPlan, mixing_warning
from raydata_feed.engine.composed import Composed, Planner
from raydata_feed.engine.consulting import Consulting
from raydata_feed.engine.cursor import Cursor
from raydata_feed.engine.cutting import inputs_of
from raydata_feed.engine.flow import Cutter, EpochEnd, Pending
from raydata_feed.engine.gather import Gather
from raydata_feed.engine.jobs import Job
from raydata_feed.engine.operations import Grouping, drops_rows
from raydata_feed.engine.staging import widest_span
from raydata_feed.engine.streaming import stream_windows, whole_window
from raydata_feed.engine.tasks import Load
from raydata_feed.plan.permutation import Reordering
from raydata_feed.plan.position import Position
from raydata_feed.plan.runs import Run, Window, split_runs
from raydata_feed.sources.protocol import Chunked, Indexed

_LEAST_CACHED_ROWS, _LEAST_CONSULTED_ROWS = 32, 1024


def read_epochs(cursor: Cursor) -> Cutter:
    yield from cursor.probe()
    recipe, start = cursor.program.recipe, cursor.start
    source = recipe.source
    windows: Callable[[Cursor, Position], Cutter] = stream_windows
    if isinstance(source, Indexed):
        windows = _cached_rows if cursor.program.cached else _indexed_rows
    elif isinstance(source, Composed):
        windows = partial(_composed_rows, source.planner(cursor))
    elif isinstance(source, Chunked):
        common = cursor.common
        plan = common.plan or ChunkPlan(recipe, cursor.facts.stop, common.board.readers.size)
        common.plan = plan
        if recipe.limits:  # Only now is it known which chunks the `take` leaves.
            common.board.ledger.warn(mixing_warning(recipe, plan))
        windows = partial(_chunk_windows, plan)
    for epoch in itertools.count(start.epoch):
        while epoch > cursor.last_epoch:
            yield None
        yield from windows(cursor, start if epoch == start.epoch else Position(epoch))
        yield EpochEnd(epoch)


def _all_rows(cursor: Cursor, epoch: int) -> Run:
    """An indexed source is one window."""
    recipe = cursor.program.recipe
    rows = int(recipe.selection.before(cursor.facts.stop).count_below(recipe.source.num_rows))
    order = cursor.row_order(epoch, 0, rows)
    return Run(Window(epoch, 0, rows, 1), range(rows), range(rows), order=order)


def _composed_rows(planner: Planner, cursor: Cursor, start: Position) -> Cutter:
    """Runs end with whole spans, since no stage could join them."""
    span, held = widest_span(cursor), []
    cursor.rank_branches(start.epoch)
    for run in planner(start):
        if run is None:
            yield None
            continue
        held.append(run)
        if (rows := sum(map(len, held)) - (int(run.places[-1]) + 1) % span) > 0:
            whole, held = split_runs(held, rows)
            yield Pending((), partial(_joined, cursor, whole), alone=True)
            del whole
        del run
    if held:
        yield Pending((), partial(_joined, cursor, held), alone=True)


def _joined(cursor: Cursor, runs: list[Run]) -> Run:
    if len(runs) == 1:
        return runs[0]
    places = range(runs[0].places[0], runs[-1].places[-1] + 1)
    maker = Gather.of(cursor.facts, runs)
    return Run(runs[0].window, places, range(len(places)), inputs_of(runs), maker=maker)


def _indexed_rows(cursor: Cursor, start: Position) -> Cutter:
    if start.window == 0:
        yield Pending((), partial(_all_rows, cursor, start.epoch))


def _cached_rows(cursor: Cursor, start: Position) -> Cutter:
    """The cache is filled in the order of the first epoch read, which so need not wait for it.

    That takes steps that treat each row alone and keep it. Others run in storage order, and those
    that consult in the order of epoch 0, so that their calls are the same after a resume.
    """
    if start.window:
        return
    program, common, whole = cursor.program, cursor.common, _all_rows(cursor, start.epoch)
    shuffle = program.recipe.shuffle
    row_for_row = not any(isinstance(op, Grouping) or drops_rows(op) for op in program.load)
    order = cursor.row_order(start.epoch, 0, len(whole))
    consults = any(isinstance(op, Consulting) for op in program.load)
    if shuffle and row_for_row and common.cache_order is None:
        common.cache_order = shuffle.row_order(0, 0, len(whole)) if consults else order
    stored = common.cache_order

    def load(rows: range) -> Job:
        job = Job(Load(cursor.facts, rows=rows, order=stored), (start.epoch, 0, rows.start, 1))
        return cursor.post(job, key=("cache", rows.start), keep=True)

    def part(rows: range, job: Job) -> Run:
        count = job.summary.rows
        return Run(whole.window, rows[:count], range(count), (job,), np.array([0, count]))

    least = _LEAST_CONSULTED_ROWS if consults else _LEAST_CACHED_ROWS
    ranges = _growing_ranges(len(whole), least, math.lcm(program.span, program.load_span))
    if order == stored:
        first = start.place - start.place % widest_span(cursor)
        for rows in ranges:
            if rows.stop > first:
                job = load(rows)
                yield Pending((job,), partial(part, rows, job))
    else:
        jobs = tuple(map(load, ranges))
        reordering = Reordering(order, stored) if order and stored else None
        yield Pending(
            jobs, partial(whole_window, cursor, start.epoch, 0, 1, jobs, reordering), True
        )


def _growing_ranges(rows: int, least: int, multiple: int) -> list[range]:
    """Short at first, for a quick first batch, but few in all: later epochs gather from each."""
    ranges, start = [], 0
    while start < rows:
        size = max(least, min(start, rows // CACHE_BLOCKS))
        ranges.append(range(start, min(start + -(-size // multiple) * multiple, rows)))
        start = ranges[-1].stop
    return ranges


def _chunk_windows(plan: ChunkPlan, cursor: Cursor, start: Position) -> Cutter:
    program, windows = cursor.program, plan.windows(start.epoch)
    shuffled = program.recipe.shuffle is not None
    # The only window of small data stays decoded: it is the one that the next epoch needs.
    keep = program.cached or len(windows) == 1
    for number in range(start.window, len(windows)):
        posted = []
        for chunks, nbytes in plan.loads(start.epoch, number, program.cached):
            key, priority = ("chunks", chunks), (start.epoch, number, -1)
            job = Job(Load(cursor.facts, chunks), priority, estimate=nbytes)
            posted.append(cursor.post(job, key, keep))
        jobs = tuple(posted)
        yield Pending(
            jobs, partial(whole_window, cursor, start.epoch, number, number + 1, jobs), shuffled
        )
