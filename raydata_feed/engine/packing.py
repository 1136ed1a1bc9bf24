"""`pack` as a source. The scheduler plans rows from lengths, and whoever needs a row makes it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.segments import with_marks
from raydata_feed.columns.types import Array, Schema
from raydata_feed.columns.weights import weights_of
from raydata_feed.engine.composed import Composed, Planner
from raydata_feed.engine.cursor import Cursor
from raydata_feed.engine.cutting import inputs_of
from raydata_feed.engine.gather import Gather
from raydata_feed.engine.holding import Holding
from raydata_feed.engine.probe import plain_schema
from raydata_feed.engine.recipe import Recipe
from raydata_feed.engine.tasks import Worker
from raydata_feed.errors import StateError
from raydata_feed.plan.packing import Pieces, pack, pack_span_rows
from raydata_feed.plan.position import PackBookmark, Position
from raydata_feed.plan.runs import Run, Window
from raydata_feed.plan.selection import NO_STOP
from raydata_feed.steps.pack import Packing


class Packed(Composed):
    word = "pack"
    is_packed = True

    def __init__(self, part: Recipe, packing: Packing) -> None:
        self.parts, self._packing, self.scale = (part,), packing, packing.scale
        if schema := plain_schema(part):
            self.schema = self.schema_of([schema])

    def __str__(self) -> str:
        return f"{self.parts[0]}.{self._packing}"

    def settings(self) -> str:
        return self._packing.settings()

    def name_row(self, row_id: int) -> str:
        return f"packed row {row_id}"

    def schema_of(self, schemas: Sequence[Schema]) -> Schema:
        return self._packing.schema_after(schemas[0]) if schemas[0] else {}

    def first_rows(self, parts: Sequence[Iterator[Block]], schema: Schema) -> Iterator[Block]:
        packing, made = self._packing, 0
        for block in parts[0]:
            if len(block) and len(pieces := self._pack(weights_of(block.columns[packing.field]))):
                pieces = pieces.of_rows(np.arange(len(pieces)))
                columns = packing.columns_of(block, pieces, self.parts[0].source.name_row)
                yield with_marks(Block(columns, made + np.arange(len(pieces))))
                made += len(pieces)

    def planner(self, cursor: Cursor) -> Planner:
        """The branch stays open from epoch to epoch, since the feeds of a mix behind it go on."""
        start, saved = cursor.start, cursor.start.bookmark
        at = saved.source if isinstance(saved, PackBookmark) else Position()
        cursor.rank_branches(start.epoch)
        branch = cursor.open_branch(
            0, at._replace(epoch=start.epoch), cursor.first_pass, cursor.is_migrated
        )
        return partial(self._runs, cursor, branch, Holding(branch, branch.chain[-1]))

    def _runs(
        self, cursor: Cursor, branch: Cursor, held: Holding, start: Position
    ) -> Iterator[Run | None]:
        first = start.bookmark
        if held.end:
            held.next_epoch()
            held.position, branch.last_epoch = held.position.start_of(start.epoch), start.epoch
            first = held.position.bookmark and PackBookmark(0, held.position._replace(epoch=0))
        cursor.mark(start.epoch, first)
        place, window = first.place if first else 0, Window(start.epoch, 0, NO_STOP, 1)
        while held.rows or not held.end:
            rows = pack_span_rows(self._packing.length, held.totals, held.span_bytes)
            if rows is None and not held.end:
                yield from held.more()
                continue
            pieces = self._pack(held.weights(rows))
            runs = held.take(rows or held.rows)
            if len(pieces):
                maker = _Span(self._packing, Gather.of(branch.facts, runs), pieces, place)
                places, place = range(place, place + len(pieces)), place + len(pieces)
                cursor.mark(start.epoch, PackBookmark(place, held.position._replace(epoch=0)))
                yield Run(window, places, range(len(pieces)), inputs_of(runs), maker=maker)
            del runs
        if place < start.place:
            raise StateError.past_the_end(self)

    def _pack(self, tokens: Array) -> Pieces:
        return pack(tokens, self._packing.length, self._packing.long != "cut")


@dataclass(frozen=True, eq=False)
class _Span:
    packing: Packing
    sequences: Gather
    pieces: Pieces
    first_id: int

    def take(self, rows: Array, worker: Worker, inputs: Sequence[Block]) -> Block:
        if not len(rows):
            return Block({}, rows)
        recipe = worker.program.recipe
        pieces, worker = self.pieces.of_rows(rows), worker.part(0)
        wanted, numbers = pieces.sequences, np.arange(len(pieces.sequences))
        if pieces.starts.any():  # A long sequence is gathered once, not for each of its pieces.
            wanted, numbers = np.unique(wanted, return_inverse=True)
        block = self.sequences.finish(wanted, worker, inputs)
        name_row = worker.program.recipe.source.name_row
        columns = self.packing.columns_of(block, replace(pieces, sequences=numbers), name_row)
        packed = Block(columns, self.first_id + rows)
        is_final = recipe.batching and not (recipe.steps or recipe.scale)
        return packed if is_final else with_marks(packed)
