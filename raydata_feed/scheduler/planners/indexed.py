"""The planner of a source with random access, whose epoch is one window."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from raydata_feed.plan.permutation import Permutation, Reordering
from raydata_feed.plan.position import Position
from raydata_feed.plan.runs import Run, Window
from raydata_feed.plan.sampling import Draws
from raydata_feed.recipe.windows import CACHE_BLOCKS
from raydata_feed.scheduler.cursor import Cursor
from raydata_feed.scheduler.jobs import Job
from raydata_feed.scheduler.planners.loaded_window import whole_window
from raydata_feed.scheduler.planners.phase import widest_span
from raydata_feed.scheduler.planners.sampled import drawn_window
from raydata_feed.scheduler.prefetch import PendingResult, Planner
from raydata_feed.worker.operations import steps_in
from raydata_feed.worker.tasks import LoadRows

_LEAST_CACHED_ROWS, _LEAST_REMOTE_ROWS = 32, 1024


def plan_indexed(cursor: Cursor, start: Position) -> Planner:
    if start.window:
        return
    if sampling := cursor.recipe.sampling:
        yield from _plan_sampled(cursor, start.epoch, sampling.of_epoch(start.epoch))
    elif cursor.program.cached:
        yield from _plan_cached(cursor, start)
    else:
        yield PendingResult((), partial(_all_rows, cursor, start.epoch))


def _all_rows(cursor: Cursor, epoch: int) -> Run:
    recipe = cursor.recipe
    rows = int(recipe.selection.before(cursor.probe.stop).count_below(recipe.source.num_rows))
    order = cursor.row_order(epoch, 0, rows)
    return Run(Window(epoch, 0, rows, 1), range(rows), range(rows), order=order)


def _plan_sampled(cursor: Cursor, epoch: int, draws: Draws) -> Planner:
    """A draw may fall on any row, so a cache is filled whole before the first."""
    program, rows = cursor.program, len(_all_rows(cursor, epoch))
    ranges = _growing_ranges(rows * program.cached, _LEAST_REMOTE_ROWS, program.load_span)
    jobs = tuple(_load(cursor, epoch, None, own) for own in ranges)
    window = partial(drawn_window, cursor, epoch, 0, draws, 0, jobs)
    yield PendingResult(jobs, window, is_window=bool(jobs))


def _load(cursor: Cursor, epoch: int, order: Permutation | None, rows: range) -> Job:
    job = Job(LoadRows(cursor.probe, rows, order), epoch, (0, rows.start, 1))
    return cursor.post(job, key=("cache", rows.start), keep=True)


def _plan_cached(cursor: Cursor, start: Position) -> Planner:
    """Fill the cache in the order of the first epoch that is read, so that it need not wait.

    That takes steps that treat each row alone and keep it. Others run in storage order. Remote
    steps run in the order of epoch 0, so that their calls are the same after a resume.
    """
    program, state, whole = cursor.program, cursor.state, _all_rows(cursor, start.epoch)
    shuffle, steps = program.recipe.shuffle, steps_in(program.load)
    row_for_row = not any(step.group_rows or step.changes_row_count for step in steps)
    order = cursor.row_order(start.epoch, 0, len(whole))
    has_remote = any(step.mode == "remote" for step in steps)
    if shuffle and row_for_row and state.cache_order is None:
        state.cache_order = shuffle.row_order(0, 0, len(whole)) if has_remote else order
    stored = state.cache_order
    load = partial(_load, cursor, start.epoch, stored)

    def loaded(rows: range, job: Job) -> Run:
        count, own = job.summary.rows, job.summary.places
        run = Run(whole.window, rows[:count], range(count), (job,), np.array([0, count]))
        if own is None:
            return run
        return replace(run, places=rows.start + own, siblings=job.summary.siblings)

    least = _LEAST_REMOTE_ROWS if has_remote else _LEAST_CACHED_ROWS
    ranges = _growing_ranges(len(whole), least, math.lcm(program.span, program.load_span))
    if order == stored:
        first = start.place - start.place % widest_span(cursor)
        for rows in ranges:
            if rows.stop > first:
                job = load(rows)
                yield PendingResult((job,), partial(loaded, rows, job))
    else:
        jobs = tuple(map(load, ranges))
        reordering = Reordering(order, stored) if order and stored else None
        window = partial(whole_window, cursor, start.epoch, 0, 1, jobs, reordering)
        yield PendingResult(jobs, window, is_window=True)


def _growing_ranges(rows: int, least: int, multiple: int) -> list[range]:
    """Return ranges that are short at first, for a quick first batch, and few in all."""
    ranges, start = [], 0
    while start < rows:
        size = max(least, min(start, rows // CACHE_BLOCKS))
        ranges.append(range(start, min(start + -(-size // multiple) * multiple, rows)))
        start = ranges[-1].stop
    return ranges
