"""The probe: one look at the first rows in storage order, for types and for where `take` ends."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.fit import Declared, Sample, schema_of_columns, schema_of_samples
from raydata_feed.columns.infer import PROBE_LIMIT, PROBE_ROWS, Evidence
from raydata_feed.columns.types import Array, Schema
from raydata_feed.engine.compiler import Program, compile_recipe, placed
from raydata_feed.engine.composed import Composed
from raydata_feed.engine.consulting import Consulting
from raydata_feed.engine.context import SOURCE, Context, Facts, Memory
from raydata_feed.engine.kept_types import KeptTypes
from raydata_feed.engine.operations import Grouping, Operation, RowChain, Rows, Selecting, apply_all
from raydata_feed.engine.recipe import Limit, Recipe
from raydata_feed.engine.shards import Chunk, ChunkRule, ShardReader, chunk_block
from raydata_feed.errors import ArgumentError, DataError
from raydata_feed.plan.selection import INDEX_BITS, NO_STOP, Selection
from raydata_feed.sources.protocol import Chunked, Indexed, Streamed
from raydata_feed.steps.cache import Cache
from raydata_feed.steps.filter import Filter
from raydata_feed.steps.protocol import GroupStep

_MOST_AT_ONCE = 1024
_SHIFT = 5
"""A scan that cuts this many rows off each block gives `map_batches` other groups."""


def find_facts(program: Program, memory: Memory, stop: int | None = None) -> tuple[Facts, Context]:
    """And the context that the steps ran in. `stop` is the end of the `take`, if state has it."""
    probe = _probe_of(program, memory, stop)
    return probe.facts, probe.context


def _probe_of(program: Program, memory: Memory, stop: int | None = None) -> "_Probe":
    if stop is None:
        stop = NO_STOP
        for limit in program.recipe.limits:
            stop = min(stop, _find_stop(program, limit, memory, stop))
            if not limit.selection.is_named and (selection := program.recipe.selection).is_named:
                selection.require_none_between(stop, NO_STOP)
    probe = _Probe(program, memory, program.recipe.unsplit or program.recipe.selection.before(stop))
    probe.facts.stop = stop
    return probe


def plain_schema(recipe: Recipe) -> Schema | None:
    """The schema, if no code must run to tell it."""
    if recipe.source.schema and not any(step.rewrites for step in recipe.steps):
        return final_schema(compile_recipe(recipe), Facts())
    return None


def final_schema(program: Program, facts: Facts, stages: int | None = None) -> Schema:
    """Or with `stages`, the schema after that many."""
    if stages is not None:
        program = replace(program, stages=program.stages[:stages], assemble=())
    schema = program.recipe.source.schema or facts.schemas.get(SOURCE, {})
    for operation in program.operations:
        if not isinstance(operation, Selecting):
            schema = facts.schemas.get(operation.slot, schema)
        elif schema:
            schema = operation.step.pick(schema)
    return dict(schema)


def _find_stop(whole: Program, limit: Limit, memory: Memory, stop: int) -> int:
    """Return the id after the last row that `take` keeps, which must be the same in every epoch."""
    if not limit.rows:
        return 0
    steps = whole.recipe.steps[: limit.steps]
    recipe = replace(whole.recipe, steps=steps, selection=limit.selection, limits=(), scale=None)
    program = replace(compile_recipe(recipe, ends_loose=True), seed=whole.seed, salt=whole.salt)
    later = whole.recipe.steps[max(limit.steps - 1, 0) :]
    is_frozen = not steps or any(isinstance(step, Cache) for step in later)
    cached = max((n for n, step in enumerate(steps) if isinstance(step, Cache)), default=0)
    refusals = {
        place: _unsteady_take(limit, f"{step}, which draws from a global generator,")
        for place, step in ([] if is_frozen else placed(steps)[cached:])
        if isinstance(step, Filter)
    }
    program = replace(program, refusals={**whole.refusals, **refusals})
    probe = _Probe(program, memory, limit.selection.before(stop))
    left, found = limit.rows, NO_STOP
    first_ids: list[int] = []
    for block, _ in probe.scan(program.operations):
        first_ids += block.ids[: min(left, PROBE_LIMIT - len(first_ids))].tolist()
        if len(block) >= left:
            found = int(block.ids[left - 1]) + 1
            break
        left -= len(block)
    may_draw = memory.has_drawn and not is_frozen and not program.cached
    if steps and (may_draw or any(isinstance(step, GroupStep) for step in steps)):
        probe.context.epoch = int(may_draw)
        again = probe.scan(program.operations, shift=_SHIFT)
        ids = chain.from_iterable(block.ids.tolist() for block, _ in again)
        if list(islice(ids, len(first_ids))) != first_ids:
            cause = "a step that drops rows by random draws or by their map_batches group"
            raise ArgumentError(_unsteady_take(limit, cause))
    return found


def _unsteady_take(limit: Limit, cause: str) -> str:
    return (
        f"take({limit.rows}) after {cause} would not give {limit.rows} rows in each epoch; move "
        "take before it, or use split() for a random part"
    )


class _Probe:
    def __init__(self, program: Program, memory: Memory, selection: Selection) -> None:
        self.facts = Facts()
        self._program, self._source = program, program.recipe.source
        self._selection = selection
        self.context = program.context(memory, self.facts, epoch=0)
        source = self._source
        if isinstance(source, Streamed) and source.schema is None and not program.loose_source:
            self.facts.schemas[SOURCE] = self._stream_schema(source)
        self._parts = [_probe_of(part, memory.part(n)) for n, part in enumerate(program.parts)]
        if isinstance(source, Composed):
            self.facts.parts = tuple(part.facts for part in self._parts)
            schemas = list(map(final_schema, program.parts, self.facts.parts))
            self.facts.schemas[SOURCE] = source.schema_of(schemas)
        operations = program.operations
        for number, operation in enumerate(operations):
            if isinstance(operation, Grouping):
                rows = self.scan(operations[:number])
                self.facts.schemas[operation.slot] = self._group_schema(operation, rows)
            elif isinstance(operation, RowChain) and operation.typed:
                self.facts.schemas[operation.slot] = self._chain_schema(operations[: number + 1])
            elif isinstance(operation, Consulting):
                self._survey(operation, self.scan(operations[:number]))
        for part in self._parts:
            self.context.warn(part.context.warning)
        if (scale := program.recipe.scale) and program.recipe.batching:
            scale.require_in(final_schema(program, self.facts))

    def scan(self, operations: tuple[Operation, ...], shift: int = 0) -> Iterator[Rows]:
        """The selected rows after `operations`, a few at first. Blocks may be empty."""
        seen = 0
        for block in self._blocks():
            block, start = block.where(self._selection.mask(block.ids)), 0
            while start < len(block):
                rows = shift if shift and not start else min(max(seen, PROBE_ROWS), _MOST_AT_ONCE)
                stop = min(start + rows, len(block))
                places = np.arange(seen, seen + stop - start)
                yield apply_all(operations, block.cut(start, stop), places, self.context)
                seen, start = seen + stop - start, stop

    def _blocks(self) -> Iterator[Block]:
        source, below = self._source, self._selection.count_below
        if isinstance(source, Indexed):
            start, count = 0, int(below(source.num_rows))
            while start < count:
                stop = min(start + min(max(start, PROBE_ROWS), _MOST_AT_ONCE), count)
                yield source.take(self._selection.at(np.arange(start, stop)))
                start = stop
        elif isinstance(source, Chunked):
            wanted = below(source.chunks.stop_ids) > below(source.chunks.first_ids)
            yield from map(source.read, np.flatnonzero(wanted).tolist())
        elif isinstance(source, Composed):
            scans = (part.scan(part._program.operations) for part in self._parts)
            blocks = [(block for block, _ in scan) for scan in scans]
            yield from source.first_rows(blocks, self.facts.schemas[SOURCE])
        else:
            for chunk in self._chunks():
                yield chunk_block(chunk, self._program.loose_source, self.context)

    def _chunks(self) -> Iterator[Chunk]:
        source = self._source
        assert isinstance(source, Streamed)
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
            batches = (item for chunk in self._chunks() for item in chunk.items)
            return _first_columns(batches, source.declared, str(source))
        parts = ((chunk.items, len(chunk.items)) for chunk in self._chunks())
        return _first_samples(parts, source.declared, str(source))

    def _survey(self, operation: Consulting, rows: Iterator[Rows]) -> None:
        self.facts.schemas[operation.slot] = {}
        for block, places in rows:
            if count := min(len(block), PROBE_ROWS):
                made, survey = operation.consult(block.cut(0, count), places[:count], self.context)
                self.facts.schemas[operation.slot] = made.schema
                self.facts.surveys[operation.slot] = survey
                return

    def _group_schema(self, operation: Grouping, rows: Iterator[Rows]) -> Schema:
        context = self.context
        made = (c for part in rows if len(part[0]) for c, _ in operation.make(*part, context))
        return _first_columns(made, operation.declared, str(operation))

    def _chain_schema(self, operations: tuple[Operation, ...]) -> Schema:
        """Return the schema after the last operation, which makes columns of its samples."""
        *earlier, operation = operations
        assert isinstance(operation, RowChain)
        # The functions before it join in, back to where the rows were columns and had types.
        while earlier and isinstance(last := earlier[-1], RowChain) and last.loose:
            operation = replace(operation, steps=last.steps + operation.steps)
            earlier.pop()
        kept, context, has_rows = KeptTypes(), self.context, False
        context.skipped.clear()

        def parts() -> Iterator[tuple[list[Sample], int]]:
            nonlocal has_rows
            for block, places in self.scan(tuple(earlier)):
                samples, rows = operation.make(block, places, context)
                if samples:
                    has_rows = True
                    kept.add(block.take(rows), samples)
                yield samples, _cost(block.ids)

        declared = operation.declared
        schema = _first_samples(parts(), declared, str(operation))
        if context.skipped and not has_rows:
            raise DataError.all_skipped(len(context.skipped), context.skipped[0])
        return schema | {
            n: kind
            for n, kind in kept.types().items()
            if n in schema.keys() - declared.types.keys()
        }


def _cost(ids: Array) -> int:
    return len(ids) or _MOST_AT_ONCE


def _first_samples(
    parts: Iterable[tuple[list[Sample], int]], declared: Declared, maker: str
) -> Schema:
    """`parts` are samples, and how many rows it took to make them."""
    evidence: dict[str, Evidence] = {}
    first, count, spent = None, 0, 0
    for samples, cost in parts:
        for sample in samples:
            first = sample if first is None else first
            for name in first.keys() | declared.fills.keys():
                if name not in declared.types:
                    evidence.setdefault(name, Evidence(declared.fills.get(name))).add(
                        sample.get(name)
                    )
        count, spent = count + len(samples), spent + cost
        enough = count >= PROBE_ROWS and all(field.is_enough for field in evidence.values())
        if enough or (count and spent >= PROBE_LIMIT):
            break
    return schema_of_samples(first, {n: e.type for n, e in evidence.items()}, declared, maker)


def _first_columns(batches: Iterable[dict[str, Any]], declared: Declared, maker: str) -> Schema:
    """Arrays have their type. Lists are gathered from several batches until they show one."""
    columns: dict[str, Any] = {}
    evidence: dict[str, Evidence] = {}
    for batch in batches:
        if not columns:
            declared.require_in(batch, maker)
            columns = batch
            lists = [name for name, values in batch.items() if isinstance(values, list)]
            evidence = {
                n: Evidence(declared.fills.get(n)) for n in lists if n not in declared.types
            }
        for name, field in evidence.items():
            for value in batch[name] if isinstance(batch.get(name), list) else ():
                field.add(value)
        if all(field.is_enough for field in evidence.values()):
            break
    if not columns:
        return dict(declared.types)
    types = {**declared.types, **{name: field.type for name, field in evidence.items()}}
    return schema_of_columns(columns, Declared(types, declared.fills), maker)
