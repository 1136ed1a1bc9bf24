"""The planner of the rows that `flat_map` has made. It gives each a place, and parts siblings."""

from dataclasses import replace

import numpy as np

from raydata_feed.columns.column import offsets_of
from raydata_feed.errors import ArgumentError
from raydata_feed.plan.keys import KeyPurpose, key_of
from raydata_feed.plan.parting import most_span_bytes, parted, parting_span_rows
from raydata_feed.plan.permutation import Ints, Permutation
from raydata_feed.plan.position import PackBookmark, Position
from raydata_feed.plan.provenance import SiblingRecord
from raydata_feed.plan.runs import Run, Window, draw_numbers_of
from raydata_feed.scheduler.cursor import Cursor
from raydata_feed.scheduler.jobs import inputs_of
from raydata_feed.scheduler.planners.one_part import OnePartPlanner

_BOOKMARK_PLACES = 32
_PLANNED_AT_ONCE = 2**16
_FEWEST_FAMILIES = 8


def with_draw_numbers(run: Run) -> Run:
    """Return the run with the draw numbers that the tasks which loaded its blocks have reported."""
    stored = [own for job in run.blocks if (own := job.summary.draw_numbers) is not None]
    if run.draw_numbers is not None or not stored:
        return run
    numbers = np.concatenate(stored)[run.stored_indices(np.arange(len(run)))]
    return replace(run, draw_numbers=numbers)


class ExpandedPlanner(OnePartPlanner):
    def __init__(self, cursor: Cursor) -> None:
        super().__init__(cursor)
        shuffles = [member.shuffle for member in cursor.recipe.family() if member.shuffle]
        phases = self._child.program.phases
        self._step = phases[-1].around_expansion()[1] if cursor.program.parts_siblings else None
        self._is_full = any(shuffle.full for shuffle in shuffles)
        self._is_first_span = True

    def _next_run(self, window: Window, place: int) -> Run | None:
        if not self._buffer.rows:
            return None
        if self._step is None:
            return self._in_order(window, place)
        draws = self._cursor.program.draws
        key = key_of(
            KeyPurpose.SIBLINGS, draws.seed, window.epoch, self._step.schema_key, place, *draws.salt
        )
        order = self._uniform_order(key) if self._is_full else self._parted_order(key)
        if self._is_first_span:
            totals = self._buffer.totals[1]
            nbytes = int(totals[-1 if order is None else len(order)] - totals[0])
            self._cursor.memory.count_span(self._cursor.state.path, nbytes)
            self._is_first_span = order is None
        return None if order is None else self._in_span(window, place, order)

    def _in_order(self, window: Window, place: int) -> Run | None:
        buffer = self._buffer
        buffer.runs[0] = run = with_draw_numbers(buffer.runs[0])
        rows, every = min(len(run), _PLANNED_AT_ONCE), _BOOKMARK_PLACES
        # Saved state must know whether a row is the last of its family, so it may have to wait.
        if run.siblings is not None and rows == buffer.rows and not buffer.end:
            rows -= not run.blocks[-1].summary.ended
        if not rows:
            return None
        counts = np.arange(every - place % every, rows + 1, every)
        for count, at in zip(counts.tolist(), buffer.positions(counts), strict=True):
            self._add_bookmark(window, place + count, at)
        (run,), places = buffer.advance(rows), range(place, place + rows)
        made = replace(run, window=window, places=places, sizes=None, siblings=None)
        return self._recorded(made, [run], None)

    def _recorded(self, made: Run, runs: list[Run], order: Ints | None) -> Run:
        if self._cursor.ledger:
            self._cursor.add_record(SiblingRecord, made, self._buffer.trace(runs), order)
        return made

    def _parted_order(self, key: int) -> Ints | None:
        buffer, most_bytes = self._buffer, most_span_bytes(self._window_bytes)
        if (rows := parting_span_rows(buffer.totals, most_bytes, buffer.end is not None)) is None:
            return None
        sizes = np.diff(np.flatnonzero(buffer.weights(rows)[1:]) + 1, prepend=0, append=rows)
        is_cut_by_size = buffer.totals[1, -1] - buffer.totals[1, 0] > most_bytes
        if is_cut_by_size and len(sizes) < min(rows, _FEWEST_FAMILIES):
            self._cursor.stats.warn(
                f"the rows that {self._step} makes are so large that the shuffle can mix those of "
                f"fewer than {_FEWEST_FAMILIES} input rows; raise window_bytes, or have it yield "
                "only where each part lies, and load that part in a later map"
            )
        return parted(sizes, key)

    def _uniform_order(self, key: int) -> Ints | None:
        buffer = self._buffer
        if buffer.totals[1, -1] - buffer.totals[1, 0] > self._window_bytes:
            raise ArgumentError(
                f"shuffle(full=True) cannot hold the rows of {self._step} in one window of "
                f"{self._window_bytes:,} bytes; leave full out, raise window_bytes, or write them "
                "with write_recordio"
            )
        return Permutation(buffer.rows, key).whole() if buffer.end else None

    def _in_span(self, window: Window, place: int, order: Ints) -> Run:
        """Return the buffer's first rows in that order. Each of their runs has one block."""
        runs, places = self._buffer.advance(len(order)), range(place, place + len(order))
        self._add_bookmark(window, places.stop, self._buffer.position)
        blocks = inputs_of(runs)
        offsets = offsets_of([job.summary.rows for job in blocks])
        stored = (run.stored_indices(np.arange(len(run))) for run in runs)
        index = np.concatenate([first + own for first, own in zip(offsets, stored, strict=False)])
        numbers = draw_numbers_of(runs)
        assert numbers is not None
        made = Run(window, places, index[order], blocks, offsets, draw_numbers=numbers[order])
        return self._recorded(made, runs, order)

    def _add_bookmark(self, window: Window, place: int, at: Position) -> None:
        """Note that the rows from `place` on are made from those of the part from `at` on."""
        self._cursor.add_bookmark(window.epoch, PackBookmark(place, at._replace(epoch=0)))
