"""Steps as they run: each operation maps a block, and its rows' places, to the next."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count, pairwise, repeat
from time import perf_counter
from typing import Any

import numpy as np

from raydata_feed.columns.block import Block, join
from raydata_feed.columns.fit import (
    Declared,
    NameRow,
    Sample,
    as_columns,
    fit_columns,
    fit_samples,
)
from raydata_feed.columns.output import Stamp, batch_cutter
from raydata_feed.columns.samples import detached
from raydata_feed.columns.types import Array, Schema
from raydata_feed.engine.consulting import Consulting
from raydata_feed.engine.context import SOURCE, Context
from raydata_feed.errors import FeedError, ReaderError, SchemaError
from raydata_feed.plan.keys import keys_of
from raydata_feed.steps.draws import Seed
from raydata_feed.steps.protocol import GroupStep, RowCall, RowStep
from raydata_feed.steps.select import Select
from raydata_feed.timing import Spent, meter

Rows = tuple[Block, Array]
_CHEAP_SECONDS, _CLOCKED_ONE_IN = 25e-6, 64


@dataclass(frozen=True)
class Selecting:
    step: Select

    def apply(self, block: Block, places: Array, context: Context) -> Rows:
        return Block(self.step.pick(block.columns), block.ids), places


@dataclass(frozen=True)
class RowChain:
    """Per-row steps, fused. Each row goes through all of them before the next one starts."""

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
        samples, kept = self.make(block, places, context)
        ids = block.ids[kept]
        if self.typed:
            with meter().timed(self._maker.label):
                block = typed_block(samples, ids, self.slot, self.declared, str(self), context)
        elif self.loose:
            block = Block.loose(samples, ids, str(self))
        elif len(kept) < len(block):
            block = block.take(kept)
        return block, places[kept]

    def make(self, block: Block, places: Array, context: Context) -> tuple[list[Sample], Array]:
        """The samples that come out, and which of the block's rows they are."""
        calls = [
            (
                step,
                step.bind(context.function(step.code, place)),
                keys_of(
                    context.key(place, step.seed), context.drawn_by(block.ids, places)
                ).tolist(),
            )
            for place, step in self.steps
        ]
        ids = block.ids.tolist()
        # A function may return the same dict or array each time, filled anew.
        may_reuse = any(step.rewrites and step.code for _, step in self.steps)

        def work(seed: Seed) -> tuple[list[Sample], list[int], list[str]]:
            made, kept, skipped = [], [], []
            sample: Any
            plans = chain(repeat(clocked, clocked_rows), repeat(calls))
            for row, sample, plan in zip(count(), block.samples(), plans):
                for step, call, keys in plan:
                    seed(keys[row])
                    try:
                        sample = call(sample, ids[row], keys[row])
                    except Exception as error:
                        if not step.skips_errors or isinstance(error, SchemaError):
                            blame(error, step, context.source.name_row(ids[row]))
                            raise
                        skipped.append(f"{step} raised {repr(error)[:200]} on row {ids[row]}")
                        break
                    if sample is None:
                        break
                else:
                    made.append(detached(sample) if may_reuse else sample)
                    kept.append(row)
            return made, kept, skipped

        began, history = perf_counter(), context.memory.row_seconds
        with meter().split(self._maker.label) as spent:
            clocked = [
                (step, _clocked(call, step.label, spent), keys) for step, call, keys in calls
            ]
            # Clocks would slow cheap functions down, so for those a sample divides the time.
            is_cheap = history.get(self.slot, 1.0) < _CHEAP_SECONDS * len(calls)
            clocked_rows = len(ids) // _CLOCKED_ONE_IN + 1 if is_cheap else len(ids)
            clocked_rows *= len(calls) > 1
            made, kept, skipped = context.draws(self.slot, eager=False).run(work)
        history[self.slot] = (perf_counter() - began) / max(len(ids), 1)
        context.skipped += skipped
        return made, np.array(kept, np.int64)


def _clocked(call: RowCall, label: str, spent: Spent) -> RowCall:
    def clocked(sample: Sample, row_id: int, key: int) -> Sample | None:
        began = perf_counter()
        try:
            return call(sample, row_id, key)
        finally:
            spent.seconds[label] += perf_counter() - began

    return clocked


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
                    made = self._checked(context.draws(self.slot, eager=True).run(work), len(ids))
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


def blame(error: BaseException, code: object, where: str) -> None:
    """Say where an exception came from. A user's own keeps its args, and gains a note."""
    if isinstance(error, StopIteration):  # As itself, it would end the consumer's loop quietly.
        raise ReaderError(f"{code} raised StopIteration on {where}") from error
    if isinstance(error, FeedError) and len(error.args) == 1:
        error.args = (f"{error.args[0]} (at {where})",)
    else:
        error.add_note(f"Raised by {code} on {where}.")
