"""The planner of `pack`, which assigns sequences to packed rows from their lengths alone."""

from typing import cast

from raydata_feed.plan.packing import pack_span_rows
from raydata_feed.plan.runs import Run, Window
from raydata_feed.recipe.pack import Packed
from raydata_feed.scheduler.jobs import inputs_of
from raydata_feed.scheduler.planners.one_part import OnePartPlanner
from raydata_feed.worker.composed import PackBuilder
from raydata_feed.worker.gather import Gather


class PackPlanner(OnePartPlanner):
    """It makes a run of each span of the packed rows."""

    def _next_run(self, window: Window, place: int) -> Run | None:
        buffer, source = self._buffer, cast(Packed, self._cursor.recipe.source)
        rows = pack_span_rows(source.packing.length, buffer.totals, buffer.span_bytes)
        if rows is None and not buffer.end:
            return None
        pieces = source.pack(buffer.weights(rows))
        runs = buffer.advance(rows or buffer.rows)
        builder = PackBuilder(source.packing, Gather.of(self._child.probe, runs), pieces, place)
        places = range(place, place + len(pieces))
        if places:
            self._add_bookmark(window, places.stop, buffer.position)
        return Run(window, places, range(len(pieces)), inputs_of(runs), builder=builder)
