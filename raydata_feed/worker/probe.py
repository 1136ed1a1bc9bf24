"""The probe, which runs the steps on the first rows to find their types and where `take` ends."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, takewhile
from typing import cast

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.fit import Sample
from raydata_feed.columns.infer import PROBE_LIMIT, PROBE_ROWS
from raydata_feed.columns.types import Schema
from raydata_feed.errors import ArgumentError, DataError
from raydata_feed.plan.selection import INDEX_BITS, NO_STOP, Selection
from raydata_feed.recipe.recipe import Limit, Recipe
from raydata_feed.sources.protocol import Streamed
from raydata_feed.steps.chain import SOURCE, cached_count, with_code_indices
from raydata_feed.worker.compiler import Program, compile_recipe
from raydata_feed.worker.context import ProbeResult, WorkerCache
from raydata_feed.worker.first_values import schema_of_first_columns, schema_of_first_samples
from raydata_feed.worker.kept_types import KeptTypes
from raydata_feed.worker.operations import GroupOperation, Operation, RowOperation, apply_all
from raydata_feed.worker.placed_rows import Rows
from raydata_feed.worker.remote_step import RemoteOperation
from raydata_feed.worker.streams import Chunk, ChunkRule, ShardReader, chunk_block

_MOST_AT_ONCE = 1024
_SHIFT = 5
"""A scan that cuts this many rows off each block gives `map_batches` other groups."""


def run_probe(
    program: Program, cache: WorkerCache, stop: int | None = None
) -> tuple[ProbeResult, str]:
    """Return what the probe finds, and the first warning of the steps.

    `stop` is the end of the feed's `take`, if saved state has it.
    """
    prober = _prober_of(program, cache, stop)
    return prober.result, prober.context.warning


def final_schema(program: Program, probe: ProbeResult, phases: int | None = None) -> Schema:
    """Return the schema after the last step, or else after that many `phases`."""
    if phases is not None:
        program = replace(program, phases=program.phases[:phases], assemble=())
    schema = program.recipe.source.schema or probe.schemas.get(SOURCE, {})
    for operation in program.operations:
        schema = operation.schema_after(schema, probe)
    return dict(schema)


def schema_before_remote_steps(recipe: Recipe) -> Schema:
    """Return the fields that are known without loading a teacher."""
    if any(compile_recipe(part).remote_steps for part in recipe.parts):
        return {}
    steps = tuple(takewhile(lambda step: step.mode != "remote", recipe.steps))
    program = compile_recipe(replace(recipe, steps=steps, limits=(), weigher=None))
    return final_schema(program, run_probe(program, WorkerCache())[0])


def _prober_of(program: Program, cache: WorkerCache, stop: int | None = None) -> "_Prober":
    recipe = program.recipe
    if stop is None:
        stop = NO_STOP
        for limit in recipe.limits:
            stop = min(stop, _find_stop(program, limit, cache, stop))
            if not limit.selection.is_named and recipe.selection.is_named:
                recipe.selection.require_none_between(stop, NO_STOP)
    prober = _Prober(program, cache, recipe.unsplit or recipe.selection.before(stop))
    prober.result.stop = stop
    return prober


def _find_stop(whole: Program, limit: Limit, cache: WorkerCache, stop: int) -> int:
    """Return the id after the last row that `take` keeps, which must be the same in every epoch."""
    if not limit.rows:
        return 0
    steps = whole.recipe.steps[: limit.steps]
    recipe = replace(whole.recipe, steps=steps, selection=limit.selection, limits=(), weigher=None)
    is_frozen = not steps or cached_count(whole.recipe.steps) >= limit.steps
    forbidden = {
        index: _unsteady_take(limit, f"{step}, which draws from a global generator,")
        for index, step in ([] if is_frozen else with_code_indices(steps)[cached_count(steps) :])
        if step.filters
    }
    draws = replace(whole.draws, forbidden={**whole.draws.forbidden, **forbidden})
    program = replace(compile_recipe(recipe, ends_as_samples=True), draws=draws)
    prober = _Prober(program, cache, limit.selection.before(stop))
    left, found = limit.rows, NO_STOP
    first_ids: list[int] = []
    for rows in prober.scan(program.operations):
        first_ids += rows.block.ids[: min(left, PROBE_LIMIT - len(first_ids))].tolist()
        if len(rows) >= left:
            found = int(rows.block.ids[left - 1]) + 1
            break
        left -= len(rows)
    may_draw = cache.has_drawn and not is_frozen and not program.cached
    if steps and (may_draw or any(step.group_rows for step in steps)):
        prober.context.epoch = int(may_draw)
        again = prober.scan(program.operations, shift=_SHIFT)
        ids = chain.from_iterable(rows.block.ids.tolist() for rows in again)
        if list(islice(ids, len(first_ids))) != first_ids:
            cause = "a step that drops rows by random draws or by their map_batches group"
            raise ArgumentError(_unsteady_take(limit, cause))
    return found


def _unsteady_take(limit: Limit, cause: str) -> str:
    return (
        f"take({limit.rows}) after {cause} would not give {limit.rows} rows in each epoch; move "
        "take before it, or use split() for a random part"
    )


class _Prober:
    """It finds the schema after each operation of one program, as soon as it is made."""

    def __init__(self, program: Program, cache: WorkerCache, selection: Selection) -> None:
        self.result = result = ProbeResult()
        self.context = program.context(cache, result, epoch=0)
        self._program, self._selection = program, selection
        recipe = program.recipe
        is_untyped = recipe.source.schema is None and not program.source_yields_samples
        if recipe.source.is_sequential and is_untyped:
            result.schemas[SOURCE] = self._stream_schema(cast(Streamed, recipe.source))
        self._parts = [_prober_of(part, cache.part(n)) for n, part in enumerate(program.parts)]
        if recipe.composed:
            result.parts = tuple(part.result for part in self._parts)
            schemas = list(map(final_schema, program.parts, result.parts))
            result.schemas[SOURCE] = recipe.composed.schema_of(schemas)
        operations = program.operations
        for number, operation in enumerate(operations):
            earlier, key = operations[:number], operation.schema_key
            match operation:
                case GroupOperation():
                    result.schemas[key] = self._group_schema(operation, earlier)
                case RowOperation(output="columns"):
                    result.schemas[key] = self._row_schema(operation, earlier)
                case RemoteOperation():
                    result.schemas[key] = self._remote_schema(operation, earlier)
        for part in self._parts:
            self.context.warn(part.context.warning)
        if recipe.weigher and recipe.batching:
            recipe.weigher.require_in(final_schema(program, result))

    def scan(self, operations: Sequence[Operation], shift: int = 0) -> Iterator[Rows]:
        """Yield the selected rows after `operations`, a few at first. Blocks may be empty."""
        seen = 0
        for block in self._blocks():
            block, start = block.where(self._selection.mask(block.ids)), 0
            while start < len(block):
                rows = shift if shift and not start else min(max(seen, PROBE_ROWS), _MOST_AT_ONCE)
                stop = min(start + rows, len(block))
                places = np.arange(seen, seen + stop - start)
                yield apply_all(operations, Rows(block.cut(start, stop), places), self.context)
                seen, start = seen + stop - start, stop

    def _blocks(self) -> Iterator[Block]:
        recipe = self._program.recipe
        if recipe.composed:
            scans = (part.scan(part._program.operations) for part in self._parts)
            blocks = [(rows.block for rows in scan) for scan in scans]
            yield from recipe.composed.first_rows(blocks, self.result.schemas[SOURCE])
        elif recipe.source.is_sequential:
            for chunk in self._chunks(cast(Streamed, recipe.source)):
                yield chunk_block(chunk, self._program.source_yields_samples, self.context)
        else:
            yield from recipe.source.scan(self._selection, PROBE_ROWS, _MOST_AT_ONCE)

    def _chunks(self, source: Streamed) -> Iterator[Chunk]:
        for shard in range(source.num_shards):
            if shard << INDEX_BITS >= self._selection.stop:
                return
            reader = ShardReader(source, shard, ChunkRule.of(None, 1), self._selection.stop)
            number, ended = 0, False
            while not ended:
                chunk = reader.read(number, self.context)
                yield chunk
                number, ended = number + 1, chunk.ended

    def _stream_schema(self, source: Streamed) -> Schema:
        if source.batched:
            batches = (item for chunk in self._chunks(source) for item in chunk.items)
            return schema_of_first_columns(batches, source.declared, str(source))
        parts = ((chunk.items, len(chunk.items)) for chunk in self._chunks(source))
        return schema_of_first_samples(parts, source.declared, str(source))

    def _remote_schema(self, operation: RemoteOperation, earlier: Sequence[Operation]) -> Schema:
        for rows in filter(len, self.scan(earlier)):
            count = min(len(rows), PROBE_ROWS)
            first = rows.replaced(rows.block.cut(0, count), slice(count))
            made, found = operation.round_trip(first, self.context)
            self.result.remote[operation.schema_key] = found
            return made.schema
        return {}

    def _group_schema(self, operation: GroupOperation, earlier: Sequence[Operation]) -> Schema:
        groups = (operation.groups(rows, self.context) for rows in filter(len, self.scan(earlier)))
        made = (columns for columns, _ in chain.from_iterable(groups))
        return schema_of_first_columns(made, operation.step.declared, str(operation))

    def _row_schema(self, operation: RowOperation, earlier: Sequence[Operation]) -> Schema:
        # The functions before it join in, back to where the rows were columns and had types.
        while earlier and isinstance(last := earlier[-1], RowOperation):
            if last.output != "samples" or last.steps[-1].expands:
                break
            operation, earlier = (
                replace(operation, chain=last.chain + operation.chain),
                earlier[:-1],
            )
        kept, context, has_rows = KeptTypes(), self.context, False
        context.skipped.clear()

        def parts() -> Iterator[tuple[list[Sample], int]]:
            nonlocal has_rows
            for rows in self.scan(earlier):
                samples, parents = operation.samples(rows, context)
                if samples:
                    has_rows = True
                    kept.add(rows.block.take(parents), samples)
                yield samples, len(rows) or _MOST_AT_ONCE

        declared = operation.declared
        schema = schema_of_first_samples(parts(), declared, str(operation))
        if context.skipped and not has_rows:
            raise DataError.all_skipped(len(context.skipped), context.skipped[0])
        inferred = schema.keys() - declared.types.keys()
        return schema | {name: kind for name, kind in kept.types().items() if name in inferred}
