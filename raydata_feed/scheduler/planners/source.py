"""The first planner of a chain, which yields the source's rows as runs, epoch after epoch."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from raydata_feed.plan.position import Position
from raydata_feed.plan.runs import Run, draw_numbers_of, split_runs
from raydata_feed.scheduler.cursor import Cursor
from raydata_feed.scheduler.jobs import inputs_of
from raydata_feed.scheduler.planners.chunked import plan_chunked
from raydata_feed.scheduler.planners.expanded import ExpandedPlanner
from raydata_feed.scheduler.planners.indexed import plan_indexed
from raydata_feed.scheduler.planners.mix import MixPlanner
from raydata_feed.scheduler.planners.pack import PackPlanner
from raydata_feed.scheduler.planners.phase import widest_span
from raydata_feed.scheduler.planners.streamed import plan_streamed
from raydata_feed.scheduler.prefetch import EpochEnd, PendingResult, Planner
from raydata_feed.sources.protocol import Access
from raydata_feed.worker.gather import Gather

EpochPlanner = Callable[[Position], Planner]
"""It plans the rest of one epoch, from a position or some place before it."""

_PLANNERS: dict[Access, Callable[[Cursor], EpochPlanner]] = {
    "indexed": lambda cursor: partial(plan_indexed, cursor),
    "chunked": lambda cursor: partial(plan_chunked, cursor),
    "streamed": lambda cursor: partial(plan_streamed, cursor),
    "mixed": lambda cursor: partial(_plan_composed, cursor, MixPlanner(cursor).runs),
    "packed": lambda cursor: partial(_plan_composed, cursor, PackPlanner(cursor).runs),
}


def plan_source(cursor: Cursor) -> Planner:
    cursor.memory.check()
    yield from cursor.wait_for_probe()
    plan_epoch, start = _planner_of(cursor), cursor.start
    for epoch in itertools.count(start.epoch):
        while epoch > cursor.last_epoch:
            yield None
        yield from plan_epoch(start if epoch == start.epoch else Position(epoch))
        yield EpochEnd(epoch)


def _planner_of(cursor: Cursor) -> EpochPlanner:
    if cursor.program.is_expanded:
        return partial(_plan_composed, cursor, ExpandedPlanner(cursor).runs)
    return _PLANNERS[cursor.recipe.source.access](cursor)


def _plan_composed(
    cursor: Cursor, runs_from: Callable[[Position], Iterator[Run | None]], start: Position
) -> Planner:
    """Regroup a composed source's runs to end with whole spans, since no phase could join them."""
    span, rest = widest_span(cursor), []
    cursor.begin_epoch(start.epoch)
    for run in runs_from(start):
        if run is None:
            yield None
            continue
        rest.append(run)
        if (rows := sum(map(len, rest)) - (int(run.places[-1]) + 1) % span) > 0:
            whole, rest = split_runs(rest, rows)
            yield PendingResult((), partial(_joined, cursor, whole), is_window=True)
            del whole  # A suspended generator's variables would keep their blocks alive.
        del run
    if rest:
        yield PendingResult((), partial(_joined, cursor, rest), is_window=True)


def _joined(cursor: Cursor, runs: list[Run]) -> Run:
    if len(runs) == 1:
        return runs[0]
    places = range(runs[0].places[0], runs[-1].places[-1] + 1)
    builder = Gather.of(cursor.probe, runs)
    run = Run(runs[0].window, places, range(len(places)), inputs_of(runs), builder=builder)
    return replace(run, draw_numbers=draw_numbers_of(runs))
