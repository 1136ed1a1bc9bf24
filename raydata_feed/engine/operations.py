"""Steps as they run: each operation maps a block, and its rows' places, to the next."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np

from raydata_feed.columns.block import Block, join
from raydata_feed.columns.column import take, type_of
from raydata_feed.columns.fit import (
    Declared,
    NameRow,
    Sample,
    as_columns,
    fit_columns,
    fit_samples,
)
from raydata_feed.columns.output import Stamp, batch_cutter
from raydata_feed.columns.types import Array, Schema
from raydata_feed.engine.consulting import Consulting
from raydata_feed.engine.context import SOURCE, Context
from raydata_feed.engine.row_loop import RowLoop
from raydata_feed.errors import SchemaError
from raydata_feed.steps.draws import Seed
from raydata_feed.steps.fetch import Fetch
from raydata_feed.steps.protocol import GroupStep, RowStep
from raydata_feed.steps.select import Select
from raydata_feed.timing import meter
from raydata_feed.usercode import blame

Rows = tuple[Block, Array]


@dataclass(frozen=True)
class Selecting:
    step: Select

    def apply(self, block: Block, places: Array, context: Context) -> Rows:
        return Block(self.step.pick(block.columns), block.ids), places


@dataclass(frozen=True)
class RowChain:
    """Per-row steps, fused."""

    steps: tuple[tuple[int, RowStep], ...]
    """Each with its place in the feed."""
    typed: bool
    """Whether the samples become columns at the end."""
    loose: bool
    """Whether they leave as they are. With neither, the steps only chose among the block's rows."""
    slot: int
    """Which of the probe's schemas the columns have."""

    def __str__(self) -> str:
        return str(self._maker)

    @property
    def _maker(self) -> RowStep:
        return next((step for _, step in reversed(self.steps) if step.rewrites), self.steps[-1][1])

    @property
    def declared(self) -> Declared:
        return self.steps[-1][1].declared

    def apply(self, block: Block, places: Array, context: Context) -> Rows:
        if (looked_up := self._looked_up(block.ids, context)) is not None:
            return looked_up, places

        def finish(samples: list[Sample], rows: Array) -> Rows:
            ids, maker = block.ids[rows], str(self)
            if self.typed:
                return typed_block(samples, ids, self.slot, self.declared, maker, context), rows
            return Block.loose(samples, ids, maker) if self.loose else Block({}, ids), rows

        made = RowLoop(self.steps, block, places, context).run(self.slot, self._maker.label, finish)
        kept = np.concatenate([rows for _, rows in made])
        if self.typed or self.loose:
            return join([part for part, _ in made]), places[kept]
        return block.take(kept) if len(kept) < len(block) else block, places[kept]

    def make(self, block: Block, places: Array, context: Context) -> tuple[list[Sample], Array]:
        """The samples that come out, and which of the block's rows they are."""
        loop = RowLoop(self.steps, block, places, context)
        samples, rows = zip(
            *loop.run(self.slot, self._maker.label, lambda *made: made), strict=True
        )
        return list(chain.from_iterable(samples)), np.concatenate(rows)

    def _looked_up(self, ids: Array, context: Context) -> Block | None:
        """The rows of a `from_items` alone, whose list is stored as columns of the right types."""
        step = self.steps[-1][1]
        if not (isinstance(step, Fetch) and self.typed and (columns := step.columns())):
            return None
        schema = schema_in(self.slot, str(self), context)
        if [(name, type_of(column)) for name, column in columns.items()] != list(schema.items()):
            return None
        return Block({name: take(column, ids) for name, column in columns.items()}, ids)


@dataclass(frozen=True)
class Grouping:
    """A function of columns. Its groups are cut within spans, so they are the same in any block."""

    step: GroupStep
    place: int
    slot: int
    span: int

    def __str__(self) -> str:
        return str(self.step)

    @property
    def declared(self) -> Declared:
        return self.step.declared

    def apply(self, block: Block, places: Array, context: Context) -> Rows:
        schema = schema_in(self.slot, str(self), context)
        blocks = []
        for columns, ids in self.make(block, places, context):
            fitted = fit_columns(columns, schema, self.declared, row_namer(ids, str(self), context))
            # A copy, since the function may fill the same array again.
            blocks.append(Block(fitted, ids).take(np.arange(len(ids))))
        return join(blocks), places

    def make(
        self, block: Block, places: Array, context: Context
    ) -> Iterator[tuple[dict[str, Any], Array]]:
        fn = context.function(self.step.code, self.place)
        cut_batch, drawn_by = batch_cutter(block, "numpy"), context.drawn_by(block.ids, places)
        span_starts = np.flatnonzero(np.diff(places // self.span, prepend=-1)).tolist()
        for span_start, span_stop in pairwise([*span_starts, len(block)]):
            for start in range(span_start, span_stop, self.step.rows):
                ids = block.ids[start : min(start + self.step.rows, span_stop)]

                def work(seed: Seed, start: int = start, ids: Array = ids) -> Any:
                    batch = cut_batch(Stamp.alone(start, start + len(ids), context.epoch))
                    seed(context.key(self.place, self.step.seed, drawn_by[start]))
                    with meter().timed(self.step.label):
                        return fn(batch)

                try:
                    made = self._checked(
                        context.seeded(self.place, self.step.label, work), len(ids)
                    )
                except Exception as error:
                    first = context.source.name_row(int(ids[0]))
                    blame(error, self, f"the group of {len(ids)} rows that starts with {first}")
                    raise
                yield made, ids

    def _checked(self, made: Any, rows: int) -> dict[str, Any]:
        columns = as_columns(made, f"the result of {self}")
        if (returned := len(next(iter(columns.values())))) != rows:
            raise SchemaError(
                f"{self} returned {returned} rows for {rows}; it must keep every row in its order, "
                "so drop rows with filter"
            )
        return columns


Operation = Selecting | RowChain | Grouping | Consulting


def drops_rows(operation: Operation) -> bool:
    return isinstance(operation, RowChain) and any(s.drops_rows for _, s in operation.steps)


def apply_all(
    operations: tuple[Operation, ...], block: Block, places: Array, context: Context
) -> Rows:
    for operation in operations:
        if len(block):
            block, places = operation.apply(block, places, context)
    return block, places


def typed_block(
    samples: list[Sample], ids: Array, slot: int, declared: Declared, maker: str, context: Context
) -> Block:
    if not samples:
        return Block({}, ids)
    schema = schema_in(slot, maker, context)
    return Block(fit_samples(samples, schema, declared, row_namer(ids, maker, context)), ids)


def schema_in(slot: int, maker: str, context: Context) -> Schema:
    if slot == SOURCE and context.source.schema:
        return context.source.schema
    if not (schema := context.facts.schemas[slot]):
        raise SchemaError(
            f"{maker} made no row when its types were probed; declare them with schema="
        )
    return schema


def row_namer(ids: Array, maker: str, context: Context) -> NameRow:
    return lambda row: f"{context.source.name_row(int(ids[row]))} from {maker}"
