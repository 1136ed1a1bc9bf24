"""The probe, which runs the steps on the first rows to find their types and where `take` ends."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, takewhile
from typing import NamedTuple, cast

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.fit import Sample
from raydata_feed.columns.infer import PROBE_LIMIT, PROBE_ROWS
from raydata_feed.columns.types import Array, Schema
from raydata_feed.errors import ArgumentError
from raydata_feed.plan.selection import INDEX_BITS, NO_STOP, Selection
from raydata_feed.recipe.recipe import Limit, Recipe
from raydata_feed.sources.protocol import Streamed
from raydata_feed.steps.chain import SOURCE, cached_count, with_code_indices
from raydata_feed.worker.compiler import Program, compile_recipe
from raydata_feed.worker.context import LastTaken, ProbeResult, WorkerCache
from raydata_feed.worker.first_rows import MOST_AT_ONCE, Scanner
from raydata_feed.worker.first_values import schema_of_first_columns, schema_of_first_samples
from raydata_feed.worker.operations import GroupOperation, Operation, RowOperation
from raydata_feed.worker.placed_rows import Rows
from raydata_feed.worker.remote_step import RemoteOperation
from raydata_feed.worker.row_schema import row_schema, typing_rows
from raydata_feed.worker.streams import Chunk, ChunkRule, ShardReader, chunk_block

_SHIFT = 5
"""A scan that cuts this many rows off each block gives `map_batches` other groups."""
_CHECKED_PARENTS, _MOST_CHECKS = 64, 16
"""A short `take` after an expansion that draws is tried in several epochs, lest it pass by luck."""


def run_probe(
    program: Program, cache: WorkerCache, stop: int | None = None
) -> tuple[ProbeResult, str]:
    """Return what the probe finds, and the first warning of the steps.

    `stop` is the end of the feed's `take`, if saved state has it.
    """
    prober = _prober_of(program, cache, stop)
    cache.draw_checks.clear()  # Its blocks were too short to show code that draws only at times.
    return prober.nested_result(), prober.context.warning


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


class _TakeEnd(NamedTuple):
    """Where the takes of a feed end. At most one of them ends between siblings to any effect."""

    stop: int = NO_STOP
    limit: int = 0
    """This is the number of the `take` that `last` belongs to."""
    last: LastTaken | None = None

    def saved(self, limits: int) -> int:
        """Return the one number that saved state keeps of it."""
        rows = len(self.last.draw_numbers) if self.last else 0
        return self.stop + (rows * limits + self.limit) * (NO_STOP + 1)


def _prober_of(program: Program, cache: WorkerCache, saved: int | None = None) -> "_Prober":
    recipe, end = program.recipe, _TakeEnd()
    if saved is None:
        for number, limit in enumerate(recipe.limits):
            end = _find_end(program, number, cache, end)
            if not limit.selection.is_named and recipe.selection.is_named:
                recipe.selection.require_none_between(end.stop, NO_STOP)
    else:
        code, stop = divmod(saved, NO_STOP + 1)
        rows, number = divmod(code, max(len(recipe.limits), 1))
        end = _TakeEnd(stop)
        if rows:  # Only the last source row must be expanded again.
            prober = _take_prober(program, number, cache, end)
            scanner = prober.scanner_of(Selection(np.array([stop - 1]), stop))
            end = _end_among(scanner.every_row(prober.operations), rows, program, number)[0] or end
    return _Prober(program, cache, recipe.unsplit or recipe.selection.before(end.stop), end)


def _take_prober(whole: Program, number: int, cache: WorkerCache, end: _TakeEnd) -> "_Prober":
    """Return a prober of the rows that reach the `take` with that number."""
    limits, limit = whole.recipe.limits[:number], whole.recipe.limits[number]
    steps = whole.recipe.steps[: limit.steps]
    recipe = replace(
        whole.recipe, steps=steps, selection=limit.selection, limits=limits, weigher=None
    )
    checked = [] if _is_frozen(whole, limit) else with_code_indices(steps)[cached_count(steps) :]
    forbidden = {
        index: _unsteady_take(limit, f"{step}, which draws from a global generator,")
        for index, step in checked
        if step.filters
    }
    draws = replace(whole.draws, forbidden={**whole.draws.forbidden, **forbidden})
    program = replace(compile_recipe(recipe, ends_as_samples=True), draws=draws)
    return _Prober(program, cache, limit.selection.before(end.stop), end)


def _is_frozen(whole: Program, limit: Limit) -> bool:
    return cached_count(whole.recipe.steps) >= limit.steps


def _find_end(whole: Program, number: int, cache: WorkerCache, earlier: _TakeEnd) -> _TakeEnd:
    """Return where that `take` ends, which must be the same in every epoch."""
    limit = whole.recipe.limits[number]
    if not limit.rows:
        return _TakeEnd(0)
    prober, steps = _take_prober(whole, number, cache, earlier), whole.recipe.steps[: limit.steps]
    operations = prober.operations
    end, first_ids = _end_among(prober.scanner.every_row(operations), limit.rows, whole, number)
    is_cached, expands = cached_count(steps) > 0, any(step.expands for step in steps)
    may_draw = cache.has_drawn and not _is_frozen(whole, limit) and (expands or not is_cached)
    if steps and (may_draw or any(step.group_rows for step in steps)):
        checks = _CHECKED_PARENTS // max(len(set(first_ids)), 1) if may_draw and expands else 1
        for epoch in range(1, min(max(checks, 1), _MOST_CHECKS) + 1):
            prober.context.epoch = epoch * may_draw
            again = prober.scanner.every_row(operations, shift=_SHIFT)
            ids = chain.from_iterable(rows.block.ids.tolist() for rows in again)
            if list(islice(ids, len(first_ids))) != first_ids:
                verb = "makes or drops" if expands else "drops"
                cause = f"a step that {verb} rows by random draws or by their map_batches group"
                raise ArgumentError(_unsteady_take(limit, cause))
    return end or earlier


def _end_among(
    scan: Iterator[Rows], left: int, whole: Program, number: int
) -> tuple[_TakeEnd | None, list[int]]:
    """Return the end of that `take` after `left` of these rows, if any, and their first ids."""
    first_ids: list[int] = []
    last_id, siblings = -1, list[Array]()
    for rows in filter(len, scan):
        ids = rows.block.ids[:left]
        first_ids += ids[: PROBE_LIMIT - len(first_ids)].tolist()
        if rows.draw_numbers is not None:
            siblings = siblings if ids[-1] == last_id else []
            siblings.append(rows.draw_numbers[:left][ids == ids[-1]])
        last_id, left = int(ids[-1]), left - len(ids)
        if not left and siblings:
            last = LastTaken(whole.recipe.limits[number].steps, last_id, np.concatenate(siblings))
            return _TakeEnd(last_id + 1, number, last), first_ids
        if not left:
            return _TakeEnd(last_id + 1), first_ids
    return None, first_ids


def _unsteady_take(limit: Limit, cause: str) -> str:
    return (
        f"take({limit.rows}) after {cause} would not give {limit.rows} rows in each epoch; move "
        "take before it, or use split() for a random part"
    )


class _Prober:
    """It finds the schema after each operation of one program, as soon as it is made."""

    def __init__(
        self, program: Program, cache: WorkerCache, selection: Selection, end: _TakeEnd
    ) -> None:
        self.result = result = ProbeResult(stop=end.stop, last_taken=end.last)
        self.context = program.context(cache, result, epoch=0)
        self._program, self._end, first = program, end, program.first
        self.operations, self.scanner = program.operations, self.scanner_of(selection)
        recipe = program.recipe
        is_untyped = recipe.source.schema is None and not first.source_yields_samples
        if recipe.source.is_sequential and is_untyped:
            result.schemas[SOURCE] = self._stream_schema(cast(Streamed, recipe.source), selection)
        self._parts = [_prober_of(part, cache.part(n)) for n, part in enumerate(first.parts)]
        if recipe.composed:
            result.parts = tuple(part.nested_result() for part in self._parts)
            result.row_bytes = max(part.row_bytes for part in result.parts)
            schemas = list(map(final_schema, first.parts, result.parts))
            result.schemas[SOURCE] = recipe.composed.schema_of(schemas)
        for number, operation in enumerate(self.operations):
            earlier, key = self.operations[:number], operation.schema_key
            match operation:
                case GroupOperation():
                    result.schemas[key] = self._group_schema(operation, earlier)
                case RowOperation(output="columns"):
                    result.schemas[key] = row_schema(self.scanner, operation, earlier)
                case RemoteOperation():
                    result.schemas[key] = self._remote_schema(operation, earlier)
        for part in self._parts:
            self.context.warn(part.context.warning)
        if recipe.weigher and recipe.batching:
            recipe.weigher.require_in(final_schema(program, result))

    def nested_result(self) -> ProbeResult:
        """Return the result, with a copy as the part of each program that `is_expanded`."""
        result, program = self.result, self._program
        saved = self._end.saved(len(program.recipe.limits))
        while program.is_expanded:
            result, program = replace(result, parts=(result,), stop=saved), program.parts[0]
        return result

    def scanner_of(self, selection: Selection) -> Scanner:
        def blocks() -> Iterator[Block]:
            for block in self._blocks(selection, scanner.fitting_rows):
                yield block.where(selection.mask(block.ids))

        scanner = Scanner(self._program, self.context, blocks)
        return scanner

    def _blocks(self, selection: Selection, most_rows: int) -> Iterator[Block]:
        recipe, as_samples = self._program.recipe, self._program.first.source_yields_samples
        if recipe.composed:
            scans = (part.scanner.stretches(part.operations) for part in self._parts)
            blocks = [(rows.block for rows in scan) for scan in scans]
            yield from recipe.composed.first_rows(blocks, self.result.schemas[SOURCE])
        elif recipe.source.is_sequential:
            for chunk in self._chunks(cast(Streamed, recipe.source), selection):
                yield chunk_block(chunk, as_samples, self.context)
        else:
            sizes = min(PROBE_ROWS, most_rows), min(MOST_AT_ONCE, most_rows)
            yield from recipe.source.scan(selection, *sizes)

    def _chunks(self, source: Streamed, selection: Selection) -> Iterator[Chunk]:
        for shard in range(source.num_shards):
            if shard << INDEX_BITS >= selection.stop:
                return
            reader = ShardReader(source, shard, ChunkRule.of(None, 1), selection.stop)
            number, ended = 0, False
            while not ended:
                chunk = reader.read(number, self.context)
                yield chunk
                number, ended = number + 1, chunk.ended

    def _stream_schema(self, source: Streamed, selection: Selection) -> Schema:
        def items() -> Iterator[list[Sample]]:
            for chunk in self._chunks(source, selection):
                self.scanner.measure(chunk.nbytes, len(chunk.items))
                yield chunk.items

        if source.batched:
            batches = chain.from_iterable(chunk.items for chunk in self._chunks(source, selection))
            return schema_of_first_columns(batches, source.declared, str(source))
        parts = ((samples, len(samples)) for samples in items())
        return schema_of_first_samples(parts, source.declared, str(source))

    def _remote_schema(self, operation: RemoteOperation, earlier: Sequence[Operation]) -> Schema:
        for rows in self.scanner.stretches(earlier):
            made, found = operation.round_trip(
                rows.cut(0, min(len(rows), PROBE_ROWS)), self.context
            )
            self.scanner.measure(made.nbytes, len(made))
            self.result.remote[operation.schema_key] = found
            return made.schema
        return {}

    def _group_schema(self, operation: GroupOperation, earlier: Sequence[Operation]) -> Schema:
        groups = (operation.groups(rows, self.context) for rows in self.scanner.stretches(earlier))
        made = (columns for columns, _ in chain.from_iterable(groups))
        declared, rows = operation.step.declared, typing_rows(earlier)
        return schema_of_first_columns(made, declared, str(operation), rows)
