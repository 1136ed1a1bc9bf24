"""The planner of a mix. It reads each feed through a child cursor, and decides the feeds' turns."""

import logging
from collections.abc import Generator, Iterator
from itertools import chain
from typing import cast

import numpy as np

from raydata_feed.columns.types import Array
from raydata_feed.plan.marks import address
from raydata_feed.plan.mixing import by_feed, start_in_version_1
from raydata_feed.plan.position import MixBookmark, Position, ResumePoints
from raydata_feed.plan.provenance import MixRecord
from raydata_feed.plan.runs import Run, Window
from raydata_feed.recipe.mix import Mixed
from raydata_feed.recipe.seeking import (
    given_since,
    mark_after,
    origin_of_part,
    row_after,
    with_seeds,
)
from raydata_feed.recipe.windows import can_seek, position_of
from raydata_feed.scheduler.block_sizer import MANY_FEEDS
from raydata_feed.scheduler.cursor import Cursor
from raydata_feed.scheduler.jobs import inputs_of
from raydata_feed.scheduler.planners.mix_bookmarks import PositionTable
from raydata_feed.scheduler.planners.phase import widest_span
from raydata_feed.scheduler.row_buffer import RowBuffer
from raydata_feed.steps.chain import SOURCE
from raydata_feed.worker.composed import MixBuilder
from raydata_feed.worker.gather import Gather

_PLANNED_AT_ONCE, _FEEDS_AT_ONCE = 2**16, 64
"""So many places are planned together for each so many feeds."""
_NO_TURNS = np.zeros(0, np.int64)
_BOOKMARK_PLACES = 1024
_MOST_HELD_RUNS, _MOST_HELD_BYTES = 64, 4 * 2**20
_MOST_EMPTY_PASSES = 32
_PASSES_AHEAD = 8
_LONG_REPLAY_ROWS = 2**18
_LONG_REPLAY = (
    "Reading %s rows of %s to find where epoch %d starts, since its feeds do not know their "
    "lengths. If you have only looked at a first batch, call set_epoch(0) before the loop."
)
_log = logging.getLogger("raydata_feed")


class MixPlanner:
    """It plans one cursor's epochs of a mix. The feeds stay open from each epoch to the next."""

    def __init__(self, cursor: Cursor) -> None:
        mix = cast(Mixed, cursor.recipe.source)
        self._mix, self._cursor = mix, cursor
        self._used = [number for number, share in enumerate(mix.shares) if share]
        marked = [number for number in self._used if not can_seek(mix.parts[number])]
        self._bookmarked = sorted(marked, key=mix.names.__getitem__)
        self._bookmarked_names = [mix.names[number] for number in self._bookmarked]
        self._has_begun = False
        self._streams: dict[int, _Stream] = {}
        saved = cursor.start.bookmark
        self._latest = saved if isinstance(saved, MixBookmark) else None
        self._is_migrated = False

    def runs(self, start: Position) -> Iterator[Run | None]:
        """Yield the runs of the rest of an epoch, or None while it waits."""
        saved = self._latest
        is_this_epochs = saved is not None and not saved.epochs_ago
        self._is_migrated = self._cursor.is_migrated or bool(
            saved and is_this_epochs and saved.is_migrated
        )
        if not start.window and start.place < self._mix.num_rows:
            place = start.place - start.place % widest_span(self._cursor)
            if self._bookmarked:
                place -= place % _BOOKMARK_PLACES
                place = max(place, saved.place if saved and is_this_epochs else 0)
            since, first = self._cursor.origin.anchor
            place = max(place, first if start.epoch == since else 0)
            if not self._streams:
                yield from self._open(start.epoch, place, saved)
            yield from self._plan(start.epoch, place)
        self._latest = self._latest and self._latest.after(1)
        if self._is_migrated:
            self._cursor.close_children()
            self._streams.clear()

    def _open(
        self, epoch: int, place: int, saved: MixBookmark | None
    ) -> Generator[None, None, None]:
        """Open each feed where the bookmark has it, or else at its origin, and go on to `place`."""
        mix, is_migrated = self._mix, self._is_migrated
        saved = saved or MixBookmark(0, ())
        saved_epoch, positions = epoch - saved.epochs_ago, dict(saved.feeds)
        now = mix.given(epoch, place, is_migrated)
        then = mix.given(saved_epoch, saved.place, saved.is_migrated)
        since_origin = given_since(mix, self._cursor.origin, epoch, place)
        behind = {}
        for number in self._used:
            origin = origin_of_part(self._cursor.origin, number)
            part, share = with_seeds(mix.parts[number], origin), mix.shares[number]
            rows = part.num_rows if can_seek(part) else None
            # An epoch that is one whole pass repeats nothing, so it keeps the feed's own order.
            fresh_after = self._cursor.first_pass if share == part.num_rows else 0
            base, count = 0, since_origin[number]
            serves = not saved.is_migrated or (
                # In epoch 0 both versions read a feed alike, unless it holds a mix or parts pieces.
                saved_epoch == 0 and part.is_as_in_version_1
            )
            if is_migrated:
                base, count = start_in_version_1(share, rows, epoch)
                count += now[number]
                fresh_after, serves = base - self._cursor.is_repeat(epoch), not saved.epochs_ago
            start, behind[number], row = Position(base) if is_migrated else origin.at, count, 0
            if rows:
                passes, row = divmod(row_after(part, origin, behind.pop(number)), rows)
                start = position_of(part, base + passes, row)
            elif serves and (at := positions.get(mix.names[number])):
                start = at._replace(epoch=base + at.epoch)
                behind[number] = saved.epochs_ago * share + now[number] - then[number]
            child = self._cursor.open_child(number, start, fresh_after, is_migrated)
            # The rows that it passes over may lead into a further pass.
            row += len(origin.used)
            self._streams[number] = stream = _Stream(
                mix, number, child, base, row if rows else None
            )
            if child.ledger and rows:
                stream.buffer.before = mark_after(part, origin, count, child.ledger.marks)
            elif child.ledger and address(child.ledger.marks.at) < address(start):
                stream.buffer.before = child.ledger.marks.moved_to(start)
        if (total := sum(behind.values())) > _LONG_REPLAY_ROWS:
            _log.warning(_LONG_REPLAY, f"{total:,}", mix, epoch)
        for number, count in behind.items():
            yield from self._streams[number].skip(count)

    def _plan(self, epoch: int, place: int) -> Iterator[Run | None]:
        mix, cursor, streams = self._mix, self._cursor, self._streams
        window = Window(epoch, 0, mix.num_rows, 1)
        names = tuple(mix.schema or cursor.probe.schemas[SOURCE])
        if cursor.needed_field and cursor.can_omit(0):
            names = (cursor.needed_field,)
        given = mix.given(epoch, place, self._is_migrated)
        totals = np.array(given_since(mix, cursor.origin, epoch, place), object)
        totals += [origin_of_part(cursor.origin, number).rows for number in range(len(totals))]
        for number, stream in streams.items():
            stream.allow(mix.shares[number] - given[number])
        if self._bookmarked or self._is_migrated:
            self._add_bookmarks(epoch, np.array([place]), {})
        at_once = _PLANNED_AT_ONCE * -(-len(streams) // _FEEDS_AT_ONCE)
        while place < mix.num_rows:
            first = place
            stop = min(place + (at_once if self._has_begun else _PLANNED_AT_ONCE), mix.num_rows)
            turns = mix.turns(epoch, first, stop, self._is_migrated)[1]
            turns = turns.astype(np.min_scalar_type(len(mix.shares)))
            places, slices = by_feed(turns)
            places += first
            due = {number: places[own] for number, own in slices.items()}
            while place < stop:
                end = yield from self._wait_for_rows(due, stop)
                if self._bookmarked and len(marks := self._bookmark_places(place, end)):
                    self._add_bookmarks(epoch, marks, due)
                runs = self._take(due, end)
                gathers = {n: Gather.of(streams[n].child.probe, own) for n, own in runs.items()}
                builder = MixBuilder(names, turns[place - first : end - first], gathers)
                blocks = inputs_of(chain(*runs.values()))
                run = Run(window, range(place, end), range(end - place), blocks, builder=builder)
                if cursor.ledger:
                    feeds = {n: own.buffer.trace(runs.get(n, ())) for n, own in streams.items()}
                    cursor.add_record(MixRecord, run, builder.turns, feeds, totals.tolist())
                    totals[list(runs)] += [feeds[number].size for number in runs]
                yield run
                place = end
                del run, runs, blocks  # A suspended generator's variables would keep blocks alive.

    def _wait_for_rows(self, due: dict[int, Array], stop: int) -> Generator[None, None, int]:
        """Return the place up to which all feeds have their rows. `due` has each feed's turns.

        A run ends where any feed's rows do, and costs some work for each feed. So each of many
        feeds waits for a second run, or there would be as many short runs as they have blocks.
        """
        least_runs = 2 if self._has_begun and len(self._used) > MANY_FEEDS else 1
        for number, places in due.items():
            stream = self._streams[number]
            yield from stream.fill(len(places), least_runs)
            if stream.buffer.rows < len(places):
                stop = min(stop, int(places[stream.buffer.rows]))
        self._has_begun = True
        return stop

    def _take(self, due: dict[int, Array], end: int) -> dict[int, list[Run]]:
        """Remove the turns before `end` from `due`, and return each feed's rows for them."""
        runs = {}
        for number, places in list(due.items()):
            if count := int(places.searchsorted(end)):
                runs[number], due[number] = self._streams[number].take(count), places[count:]
                if count == len(places):
                    del due[number]
        return runs

    def _bookmark_places(self, start: int, end: int) -> Array:
        """Return the regular places of bookmarks after `start`, and the epoch's end."""
        every = _BOOKMARK_PLACES
        places = np.arange(start // every + 1, end // every + 1) * every
        return np.append(places, end) if end == self._mix.num_rows and end % every else places

    def _add_bookmarks(self, epoch: int, places: Array, due: dict[int, Array]) -> None:
        table = PositionTable(self._bookmarked_names, len(places))
        for feed, number in enumerate(self._bookmarked):
            counts = due.get(number, _NO_TURNS).searchsorted(places)
            self._streams[number].note_positions(counts, table, feed)
        for place, feeds in zip(places.tolist(), table, strict=True):
            self._latest = MixBookmark(place, feeds, 0, self._is_migrated)
            self._cursor.add_bookmark(epoch, self._latest)


class _Stream:
    """One feed's rows without end: pass after pass, each an epoch of the feed's own."""

    def __init__(self, mix: Mixed, number: int, child: Cursor, base: int, row: int | None) -> None:
        """Bookmarks count passes from `base`. It starts at `row` of a pass, if that is known."""
        self._mix, self._number, self._base, self._end = mix, number, base, row
        self._empty_passes = 0
        self.child, self.buffer = child, RowBuffer(child, child.chain[-1])

    def allow(self, count: int) -> None:
        """Let the readers work on the passes that hold that many more rows, where that is known."""
        if self._end is not None:
            self._end += count
            passes = max(self._end - 1, 0) // (self._mix.parts[self._number].num_rows or 1)
            self.child.last_epoch = self.child.start.epoch + passes
            self.child.wake()

    def fill(self, rows: int, least_runs: int = 1) -> Generator[None, None, None]:
        """Wait for the first runs of that many rows, and take more while that costs little."""
        buffer = self.buffer
        while buffer.rows < rows and (not buffer.rows or self._has_room()):
            before = buffer.rows
            if not buffer.poll():
                if len(buffer.runs) >= least_runs:
                    return
                yield None
            elif buffer.end:
                self._after_pass(buffer.next_epoch().epoch)
            elif buffer.rows > before:
                self._empty_passes = 0

    def skip(self, rows: int) -> Generator[None, None, None]:
        while rows:
            yield from self.fill(rows)
            rows -= self.buffer.trace(self.take(min(rows, self.buffer.rows))).size

    def take(self, rows: int) -> list[Run]:
        """Remove its next rows. Only a feed that has a bookmark keeps track of its position."""
        is_plain = self._end is not None and not self.child.children
        return self.buffer.take(rows) if is_plain else self.buffer.advance(rows)

    def note_positions(self, counts: Array, table: PositionTable, feed: int) -> None:
        """Put into the table where it will stand after each of these rising counts of rows."""
        if done := int(counts.searchsorted(1)):
            at = self.buffer.position
            table.put(feed, 0, at.epoch - self._base, ResumePoints.of([at] * done))
        for epoch, points in self.buffer.resume_points(counts):
            table.put(feed, done, epoch - self._base, points)
            done += len(points.places)

    def _has_room(self) -> bool:
        runs = self.buffer.runs
        nbytes = sum(job.nbytes for job in set(inputs_of(runs)))
        return len(runs) < _MOST_HELD_RUNS and nbytes < _MOST_HELD_BYTES

    def _after_pass(self, number: int) -> None:
        # A filter that draws at random may empty a pass now and then.
        self._empty_passes += 1
        if self._empty_passes > _MOST_EMPTY_PASSES:
            raise self._mix.no_rows(self._number)
        if self._end is None:
            ahead = min(number - self.child.start.epoch, _PASSES_AHEAD)
            self.child.last_epoch = number + 1 + ahead
            self.child.wake()
