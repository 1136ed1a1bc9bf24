"""The planner of `pack`, which assigns sequences to packed rows from their lengths alone."""

from collections.abc import Iterator
from typing import cast

from raydata_feed.errors import StateError
from raydata_feed.plan.packing import pack_span_rows
from raydata_feed.plan.position import PackBookmark, Position
from raydata_feed.plan.runs import Run, Window
from raydata_feed.plan.selection import NO_STOP
from raydata_feed.recipe.pack import Packed
from raydata_feed.scheduler.cursor import Cursor
from raydata_feed.scheduler.jobs import inputs_of
from raydata_feed.scheduler.row_buffer import RowBuffer
from raydata_feed.worker.composed import PackBuilder
from raydata_feed.worker.gather import Gather


class PackPlanner:
    """It plans one cursor's epochs. The child stays open, since a mix behind it goes on."""

    def __init__(self, cursor: Cursor) -> None:
        start, saved = cursor.start, cursor.start.bookmark
        at = saved.source if isinstance(saved, PackBookmark) else Position()
        cursor.begin_epoch(start.epoch)
        self._cursor, self._source = cursor, cast(Packed, cursor.recipe.source)
        self._child = cursor.open_child(
            0, at._replace(epoch=start.epoch), cursor.first_pass, cursor.is_migrated
        )
        self._buffer = RowBuffer(self._child, self._child.chain[-1])

    def runs(self, start: Position) -> Iterator[Run | None]:
        """Yield a run for each span of the epoch's packed rows, or None while it waits."""
        cursor, child, buffer, source = self._cursor, self._child, self._buffer, self._source
        first = start.bookmark
        if buffer.end:
            buffer.next_epoch()
            buffer.position, child.last_epoch = buffer.position.start_of(start.epoch), start.epoch
            first = buffer.position.bookmark and self._bookmark(0)
        cursor.add_bookmark(start.epoch, first)
        place, window = first.place if first else 0, Window(start.epoch, 0, NO_STOP, 1)
        while buffer.rows or not buffer.end:
            rows = pack_span_rows(source.packing.length, buffer.totals, buffer.span_bytes)
            if rows is None and not buffer.end:
                yield from buffer.more()
                continue
            pieces = source.pack(buffer.weights(rows))
            runs = buffer.advance(rows or buffer.rows)
            if len(pieces):
                builder = PackBuilder(source.packing, Gather.of(child.probe, runs), pieces, place)
                places, place = range(place, place + len(pieces)), place + len(pieces)
                cursor.add_bookmark(start.epoch, self._bookmark(place))
                yield Run(window, places, range(len(pieces)), inputs_of(runs), builder=builder)
            del runs  # A suspended generator's variables would keep their blocks alive.
        if place < start.place:
            raise StateError.past_the_end(source)

    def _bookmark(self, place: int) -> PackBookmark:
        return PackBookmark(place, self._buffer.position._replace(epoch=0))
