"""Steps as they run. Each operation maps some rows to the next ones."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, Literal

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.column import Columns
from raydata_feed.columns.fit import Declared, NameRow, Sample, as_columns, fit_columns, fit_samples
from raydata_feed.columns.output import BatchSlice, batch_slicer
from raydata_feed.columns.types import Array, Schema
from raydata_feed.errors import SchemaError
from raydata_feed.primitives.timing import meter
from raydata_feed.steps.chain import SOURCE
from raydata_feed.steps.protocol import GroupStep, RowStep, Step
from raydata_feed.usercode.function import blame
from raydata_feed.usercode.seeding import Seed
from raydata_feed.worker.column_writer import ColumnWriter, dense_row_bytes
from raydata_feed.worker.context import Context, ProbeResult
from raydata_feed.worker.placed_rows import Rows
from raydata_feed.worker.row_loop import RowLoop

_MOST_RESERVED_BYTES = 2**28
"""At most this much is set aside for the results of rows that may yet be dropped."""


class Operation:
    """One step, or several that are fused, as the compiler has prepared them for a worker."""

    schema_key: int
    """The probe's result has the schema of its output under this key, if it makes columns."""

    @property
    def steps(self) -> Sequence[Step]:
        raise NotImplementedError

    def apply(self, rows: Rows, context: Context) -> Rows:
        """Return what becomes of these rows, of which there is at least one."""
        raise NotImplementedError

    def schema_after(self, schema: Schema, probe: ProbeResult) -> Schema:
        """Return the schema of its output, given that of its input."""
        return probe.schemas.get(self.schema_key, schema)


class StepOperation(Operation):
    """An operation that runs exactly one step."""

    step: Step

    def __str__(self) -> str:
        return str(self.step)

    @property
    def steps(self) -> Sequence[Step]:
        return (self.step,)


@dataclass(frozen=True)
class SelectOperation(StepOperation):
    """It picks columns, and copies none."""

    step: Step
    schema_key: int

    def apply(self, rows: Rows, context: Context) -> Rows:
        return rows.replaced(Block(dict(self.step.pick(rows.block.columns)), rows.block.ids))

    def schema_after(self, schema: Schema, probe: ProbeResult) -> Schema:
        return schema and dict(self.step.pick(schema))


@dataclass(frozen=True)
class RowOperation(Operation):
    """Per-row steps that are fused into one loop."""

    chain: tuple[tuple[int, RowStep], ...]
    """It has each step with its code index."""
    output: Literal["columns", "samples", "input"]
    """The results become typed columns, or stay samples; or the steps only chose input rows."""
    schema_key: int

    def __str__(self) -> str:
        return str(self._origin)

    @property
    def steps(self) -> Sequence[RowStep]:
        return [step for _, step in self.chain]

    @property
    def _origin(self) -> RowStep:
        """The step that errors blame for the values that come out."""
        return next((step for step in reversed(self.steps) if step.rewrites), self.steps[-1])

    @property
    def declared(self) -> Declared:
        return self.steps[-1].declared

    def apply(self, rows: Rows, context: Context) -> Rows:
        block = rows.block
        if (looked_up := self._looked_up(block.ids, context)) is not None:
            return rows.replaced(looked_up)

        writer = self._writer(len(block), context)

        def finish(samples: list[Sample], kept: Array) -> tuple[Block, Array]:
            ids, origin = block.ids[kept], str(self)
            if self.output == "columns":
                key, built = self.schema_key, writer.take_written()
                return typed_block(samples, ids, key, self.declared, origin, context, built), kept
            is_samples = self.output == "samples"
            return Block.of_samples(samples, ids, origin) if is_samples else Block({}, ids), kept

        loop = RowLoop(self.chain, rows, context, writer)
        made = loop.run(self.schema_key, self._origin.label, finish)
        kept = np.concatenate([kept for _, kept in made])
        if self.output == "input":
            return rows.replaced(block.take(kept) if len(kept) < len(block) else block, kept)
        return rows.replaced(writer.joined([part for part, _ in made]), kept)

    def _writer(self, rows: int, context: Context) -> ColumnWriter:
        schema = context.probe.schemas.get(self.schema_key, {}) if self.output == "columns" else {}
        may_drop = any(step.changes_row_count for step in self.steps)
        is_too_large = may_drop and rows * dense_row_bytes(schema) > _MOST_RESERVED_BYTES
        return ColumnWriter({} if is_too_large else schema, rows)

    def samples(self, rows: Rows, context: Context) -> tuple[list[Sample], Array]:
        """Return the samples that come out, and the input row from which each was made."""
        loop = RowLoop(self.chain, rows, context)
        samples, kept = zip(
            *loop.run(self.schema_key, self._origin.label, lambda *made: made), strict=True
        )
        return list(chain.from_iterable(samples)), np.concatenate(kept)

    def _looked_up(self, ids: Array, context: Context) -> Block | None:
        """Return the rows with no loop, if the first step holds them and the others only select."""
        first, *others = self.steps
        if self.output != "columns" or not all(step.only_selects for step in others):
            return None
        schema = context.probe.schemas.get(self.schema_key)
        columns = first.looked_up(ids, schema) if schema else None
        return None if columns is None else Block(columns, ids)


@dataclass(frozen=True)
class GroupOperation(StepOperation):
    """A function of columns. Its groups are cut within spans, so they are the same in any block."""

    step: GroupStep
    code_index: int
    schema_key: int
    span: int

    def apply(self, rows: Rows, context: Context) -> Rows:
        schema, blocks = probed_schema(self.schema_key, str(self), context), []
        writer = ColumnWriter(schema, len(rows))
        for columns, ids in self.groups(rows, context):
            name_row = row_namer(ids, str(self), context)
            fitted = fit_columns(columns, schema, self.step.declared, name_row)
            # This makes a copy, since the function may fill the same array again.
            blocks.append(writer.add_columns(fitted, ids))
        return rows.replaced(writer.joined(blocks))

    def groups(self, rows: Rows, context: Context) -> Iterator[tuple[dict[str, Any], Array]]:
        """Yield the function's result for each group, with the ids of the group's rows."""
        block, fn = rows.block, context.function(self.step.code, self.code_index)
        slice_batch = batch_slicer(block, "numpy", name_row=context.source.name_row)
        numbers = context.draw_numbers(rows)
        span_starts = np.flatnonzero(np.diff(rows.places // self.span, prepend=-1)).tolist()
        for span_start, span_stop in pairwise([*span_starts, len(block)]):
            for start in range(span_start, span_stop, self.step.rows):
                ids = block.ids[start : min(start + self.step.rows, span_stop)]

                def work(seed: Seed, start: int = start, ids: Array = ids) -> Any:
                    batch = slice_batch(BatchSlice.alone(start, start + len(ids), context.epoch))
                    seed(context.key(self.code_index, self.step.seed, numbers[start]))
                    with meter().timed(self.step.label):
                        return fn(batch)

                try:
                    made = self._checked(
                        context.seeded(self.code_index, self.step.label, work), len(ids)
                    )
                except Exception as error:
                    first = context.source.name_row(int(ids[0]))
                    blame(error, self, f"the group of {len(ids)} rows that starts with {first}")
                    raise
                yield made, ids

    def _checked(self, made: Any, rows: int) -> dict[str, Any]:
        columns = as_columns(made, f"the result of {self}", self.step.declared)
        if (returned := len(next(iter(columns.values())))) != rows:
            raise SchemaError(
                f"{self} returned {returned} rows for {rows}; it must keep every row in its order, "
                "so drop rows with filter"
            )
        return columns


def steps_in(operations: Iterable[Operation]) -> list[Step]:
    """Return all steps of these operations, in order."""
    return [step for operation in operations for step in operation.steps]


def apply_all(operations: Iterable[Operation], rows: Rows, context: Context) -> Rows:
    """Apply the operations in turn, for as long as any row is left."""
    for operation in operations:
        if len(rows):
            rows = operation.apply(rows, context)
    return rows


def typed_block(
    samples: list[Sample],
    ids: Array,
    schema_key: int,
    declared: Declared,
    origin: str,
    context: Context,
    built: Columns | None = None,
) -> Block:
    """Return the samples as columns of the types that the probe has found, beside those `built`."""
    if not samples:
        return Block({}, ids)
    schema = probed_schema(schema_key, origin, context)
    name_row = row_namer(ids, origin, context)
    return Block(fit_samples(samples, schema, declared, name_row, built), ids)


def probed_schema(schema_key: int, origin: str, context: Context) -> Schema:
    """Return the schema that is stored under that key, or raise if the probe saw no row there."""
    if schema_key == SOURCE and context.source.schema:
        return context.source.schema
    if not (schema := context.probe.schemas[schema_key]):
        raise SchemaError(
            f"{origin} made no row when its types were probed; declare them with schema="
        )
    return schema


def row_namer(ids: Array, origin: str, context: Context) -> NameRow:
    """Return a function that names a row of a block with these ids, for errors."""
    return lambda row: f"{context.source.name_row(int(ids[row]))} from {origin}"
