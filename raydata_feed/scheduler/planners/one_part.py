"""What the planners share that make new rows from those of one part, which a child cursor reads."""

from collections.abc import Iterator

from raydata_feed.errors import StateError
from raydata_feed.plan.position import PackBookmark, Position
from raydata_feed.plan.runs import Run, Window
from raydata_feed.plan.selection import NO_STOP
from raydata_feed.scheduler.cursor import Cursor
from raydata_feed.scheduler.row_buffer import RowBuffer


class OnePartPlanner:
    """It plans one cursor's epochs. The child stays open, since a mix behind it goes on."""

    def __init__(self, cursor: Cursor) -> None:
        start, saved = cursor.start, cursor.start.bookmark
        at = saved.source if isinstance(saved, PackBookmark) else Position()
        cursor.begin_epoch(start.epoch)
        self._cursor = cursor
        self._child = cursor.open_child(
            0, at._replace(epoch=start.epoch), cursor.first_pass, cursor.is_migrated
        )
        self._buffer = RowBuffer(self._child, self._child.chain[-1])
        shuffles = [member.shuffle for member in cursor.recipe.family() if member.shuffle]
        self._window_bytes = max((shuffle.window_bytes for shuffle in shuffles), default=0)
        """It is 0 if no feed behind it is shuffled."""

    def runs(self, start: Position) -> Iterator[Run | None]:
        """Yield the runs of the rest of an epoch, or None while it waits."""
        buffer, first = self._buffer, start.bookmark
        if buffer.end:
            buffer.next_epoch()
            buffer.position = buffer.position.start_of(start.epoch)
            self._child.last_epoch = start.epoch
            first = buffer.position.bookmark and PackBookmark(0, buffer.position._replace(epoch=0))
        self._cursor.add_bookmark(start.epoch, first)
        place, window = first.place if first else 0, Window(start.epoch, 0, NO_STOP, 1)
        while buffer.rows or not buffer.end:
            if (run := self._next_run(window, place)) is None:
                yield from buffer.more()
            elif len(run):
                place += len(run)
                yield run
            del run  # A suspended generator's variables would keep their blocks alive.
        if place < start.place:
            raise StateError.past_the_end(self._cursor.recipe.source)

    def _next_run(self, window: Window, place: int) -> Run | None:
        """Use up some of the buffer for the rows from `place` on, or return None to get more."""
        raise NotImplementedError
