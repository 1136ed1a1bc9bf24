"""The planner of `pack`, which assigns sequences to packed rows from their lengths alone."""

from collections.abc import Iterator
from typing import cast

import numpy as np

from raydata_feed.plan.keys import KeyPurpose, key_of
from raydata_feed.plan.packing import (
    Pieces,
    join,
    pack,
    pack_span_rows,
    parted_rows,
    parted_span_rows,
)
from raydata_feed.plan.parting import most_span_bytes
from raydata_feed.plan.permutation import Ints
from raydata_feed.plan.position import PackBookmark, Position
from raydata_feed.plan.provenance import PackRecord
from raydata_feed.plan.remnants import in_place, tokens_left
from raydata_feed.plan.runs import Run, Window, split_runs
from raydata_feed.recipe.pack import Packed
from raydata_feed.scheduler.cursor import Cursor
from raydata_feed.scheduler.jobs import inputs_of
from raydata_feed.scheduler.planners.one_part import OnePartPlanner
from raydata_feed.worker.composed import PackBuilder
from raydata_feed.worker.gather import Gather


class PackPlanner(OnePartPlanner):
    """It makes a run of each span of the packed rows."""

    def __init__(self, cursor: Cursor) -> None:
        super().__init__(cursor)
        self._source = cast(Packed, cursor.recipe.source)
        self._packing = self._source.packing
        self._tokens, self._is_unparted = 0, False
        """These are as in the `PackBookmark` of the next span."""

    def runs(self, start: Position) -> Iterator[Run | None]:
        saved = start.bookmark if isinstance(start.bookmark, PackBookmark) else None
        self._tokens, self._is_unparted = (saved.tokens, saved.is_unparted) if saved else (0, False)
        return super().runs(start)

    @property
    def _parts_pieces(self) -> bool:
        return bool(self._window_bytes) and not (self._is_unparted or self._cursor.is_migrated)

    def _next_run(self, window: Window, place: int) -> Run | None:
        buffer, packing, rows = self._buffer, self._packing, self._span_rows()
        if rows is None and not buffer.end:
            return None
        used, tokens = rows or buffer.rows, packing.tokens_of(buffer.weights(rows))
        runs, was_begun = split_runs(buffer.runs, len(tokens))[0], self._tokens > 0
        left = tokens_left(tokens, spent := buffer.spent_in(runs))
        if packing.whole:
            pieces = pack(left, packing.length)
        else:
            pieces, used, self._tokens = join(left, packing.length, self._tokens, rows is None)
        if self._parts_pieces and len(pieces) and (not packing.whole or pieces.starts.any()):
            pieces = self._parted(pieces, window.epoch, place)
        pieces, finished = in_place(pieces, tokens, spent), buffer.advance(used)
        builder = PackBuilder(packing, Gather.of(self._child.probe, runs), pieces, place)
        places = range(place, place + len(pieces))
        if places:
            at = buffer.position._replace(epoch=0)
            bookmark = PackBookmark(places.stop, at, self._tokens, self._is_unparted)
            self._cursor.add_bookmark(window.epoch, bookmark)
        run = Run(window, places, range(len(pieces)), inputs_of(runs), builder=builder)
        self._record(run, pieces, tokens, finished, was_begun)
        return run

    def _record(
        self, run: Run, pieces: Pieces, tokens: Ints, finished: list[Run], was_begun: bool
    ) -> None:
        """Note the span's sequences: the finished ones, and any that goes on in the next."""
        if not self._cursor.ledger:
            return
        taken = self._buffer.trace(finished, [self._buffer.runs[0][:1]] if self._tokens else [])
        if len(run):
            begun = int(pieces.starts[pieces.sequences == 0].min()) if was_begun else 0
            taken = taken._replace(overlaps=was_begun)
            self._cursor.add_record(PackRecord, run, taken, pieces, tokens[: taken.size], begun)

    def _span_rows(self) -> int | None:
        """Return how many sequences the next span has, or None for more than have come so far."""
        buffer, packing = self._buffer, self._packing
        rows = pack_span_rows(packing.length, buffer.totals, buffer.span_bytes, self._tokens)
        while rows and not packing.whole and self._tokens_in(rows) < packing.length:
            rows = 2 * rows if 2 * rows <= buffer.rows else None
        if not rows or not self._parts_pieces:
            return rows
        if packing.tokens_of(buffer.weights(rows)).max() <= packing.length:
            return rows
        most_bytes = most_span_bytes(self._window_bytes)
        is_changed = self._cursor.origin.passes_over
        wider = parted_span_rows(packing.length, buffer.totals, most_bytes, is_changed)
        if not self._child.program.phases[-1].weighs_in_place:
            totals = buffer.totals[1]
            nbytes = int(totals[-1 if wider is None else max(rows, wider)] - totals[0])
            self._cursor.memory.count_span(self._cursor.state.path, nbytes)
        return None if wider is None else max(rows, wider)

    def _tokens_in(self, rows: int) -> int:
        buffer = self._buffer
        spent = buffer.spent_in(split_runs(buffer.runs, rows)[0])
        left = tokens_left(self._packing.tokens_of(buffer.weights(rows)), spent)
        return int(left.sum()) - self._tokens

    def _parted(self, pieces: Pieces, epoch: int, place: int) -> Pieces:
        """Return the rows in an order that keeps those of one sequence apart."""
        draws, length = self._cursor.program.draws, self._packing.length
        order = parted_rows(
            pieces, key_of(KeyPurpose.PIECES, draws.seed, epoch, place, *draws.salt)
        )
        last = len(pieces) - 1
        if not self._packing.whole and pieces.lengths[pieces.offsets[last] :].sum() < length:
            order = np.append(order[order != last], last)  # Only an epoch's last row has padding.
        return pieces.of_rows(order).narrowed()
