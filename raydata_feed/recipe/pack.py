"""`pack` as a source. The scheduler plans its rows from lengths, and a task makes them."""

from collections.abc import Iterator, Sequence

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.segments import with_pack_fields
from raydata_feed.columns.types import Array, Schema
from raydata_feed.columns.weights import weights_of
from raydata_feed.plan.packing import Pieces, join, pack
from raydata_feed.recipe.recipe import Composed, Recipe
from raydata_feed.steps.pack import Packing


class Packed(Composed):
    access = "packed"
    method = "pack"

    def __init__(self, part: Recipe, packing: Packing) -> None:
        self.parts, self.packing, self.weigher = (part,), packing, packing.weigher
        if schema := part.plain_schema():
            self.schema = self.schema_of([schema])

    def __str__(self) -> str:
        return f"{self.parts[0]}.{self.packing}"

    def settings(self) -> str:
        return self.packing.settings()

    def name_row(self, row_id: int) -> str:
        return f"packed row {row_id}"

    def schema_of(self, schemas: Sequence[Schema]) -> Schema:
        return self.packing.schema_after(schemas[0]) if schemas[0] else {}

    def first_rows(self, parts: Sequence[Iterator[Block]], schema: Schema) -> Iterator[Block]:
        packing, made = self.packing, 0
        for block in parts[0]:
            if len(block) and len(pieces := self.pack(weights_of(block.columns[packing.field]))):
                pieces = pieces.of_rows(np.arange(len(pieces)))
                name_row = self.parts[0].source.name_row
                cut = packing.cut(block.columns, pieces, block.ids[pieces.sequences], name_row)
                columns = packing.columns_of(cut, pieces)
                yield with_pack_fields(Block(columns, made + np.arange(len(pieces))))
                made += len(pieces)

    def pack(self, lengths: Array) -> Pieces:
        """Return which pieces of sequences with these lengths go into each row of a last span."""
        tokens, length = self.packing.tokens_of(lengths), self.packing.length
        return pack(tokens, length) if self.packing.whole else join(tokens, length, 0, True)[0]
