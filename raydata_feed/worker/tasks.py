"""The tasks through which a loader's rows pass: probe, load, transform and assemble."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.padding import padding_in
from raydata_feed.columns.types import Array
from raydata_feed.plan.batches import Layout, Share
from raydata_feed.plan.permutation import Permutation
from raydata_feed.plan.selection import INDEX_BITS
from raydata_feed.primitives.timing import count, meter
from raydata_feed.sources.protocol import Chunked, Indexed, Source
from raydata_feed.sources.skips import skipped_in
from raydata_feed.steps.weigher import Weigher
from raydata_feed.worker.collate import BlockBatches, CollateFunction
from raydata_feed.worker.compiler import DRAW_NUMBERS, Program
from raydata_feed.worker.context import Context, ProbeResult
from raydata_feed.worker.gather import Gather
from raydata_feed.worker.operations import Operation, RowOperation, apply_all, steps_in
from raydata_feed.worker.placed_rows import Rows
from raydata_feed.worker.probe import run_probe
from raydata_feed.worker.remote_step import RemoteStep, RequestSet
from raydata_feed.worker.streams import ChunkRule, chunk_block, read_chunk
from raydata_feed.worker.worker import RemoteCall, Summary, Task, Worker

_WEIGHER = -3
"""This is the code index of a `weight=` function."""


def summary_of(block: Block, context: Context, **more: Any) -> Summary:
    """Return the summary of a task that has made this block."""
    skipped = context.skipped
    first = skipped[0] if skipped else ""
    more |= {"skipped": len(skipped), "first_skip": first, "warning": context.warning}
    return Summary(len(block), block.nbytes, **more)


def _activity(text: str, source: object, operations: Iterable[Operation], *more: str) -> str:
    """Add the names of the source, if there is one, and of the code that a task runs."""
    labels = [step.label for step in steps_in(operations) if step.runs_code]
    names = dict.fromkeys([*([str(source)] if source else []), *labels, *more])
    return f"{text} with {', '.join(names)}" if names else text


def _source_read_late(program: Program) -> Source | None:
    """Return the source if it opens files when its rows are gathered, with no `Load` before."""
    source = program.recipe.source
    return source if source.is_one_window and source.stored_files() else None


@dataclass(frozen=True)
class Probe(Task):
    """It runs the steps on the first rows, to find their types and the end of a `take`."""

    stop: int | None

    def __str__(self) -> str:
        return "looking at the first rows"

    def activity(self, program: Program) -> str:
        text = "loading teachers and " * bool(program.remote_steps) + str(self)
        return _activity(text, program.recipe.source, program.operations)

    def run(self, worker: Worker, inputs: list[Any]) -> tuple[Any, Summary]:
        probe, warning = run_probe(worker.program, worker.cache, self.stop)
        return None, Summary(probe=probe, warning=warning)


@dataclass(frozen=True)
class LoadRows(Task):
    """It fills the cache of an indexed source with a range of an order of the selected rows."""

    probe: ProbeResult
    rows: range
    order: Permutation | None

    def __str__(self) -> str:
        return f"filling the cache with rows {self.rows.start} to {self.rows.stop - 1}"

    def activity(self, program: Program) -> str:
        return _activity(str(self), program.recipe.source, program.load)

    def run(self, worker: Worker, inputs: list[Any]) -> tuple[Any, Summary]:
        program, context = worker.program, worker.context(self.probe, epoch=0)
        rows = np.arange(self.rows.start, self.rows.stop)
        ids = program.recipe.selection.at(rows if self.order is None else self.order[rows])
        made = _loaded(cast(Indexed, context.source).take(ids), program, context)
        summary = summary_of(made.block, context, draw_numbers=made.draw_numbers)
        if made.draw_numbers is not None:
            summary.places = made.places
            summary.siblings = np.arange(len(made)) - made.places.searchsorted(made.places)
        return made.block, summary


@dataclass(frozen=True)
class LoadChunks(Task):
    """It decodes some chunks of a chunked source."""

    probe: ProbeResult
    chunks: tuple[int, ...]

    def __str__(self) -> str:
        return f"reading chunks {self.chunks[0]} to {self.chunks[-1]}"

    def activity(self, program: Program) -> str:
        source = cast(Chunked, program.recipe.source)
        first = source.name_row(int(source.chunks.first_ids[self.chunks[0]]))
        return _activity(f"{self}, which start with {first}", None, program.load)

    def run(self, worker: Worker, inputs: list[Any]) -> tuple[Any, Summary]:
        program, context = worker.program, worker.context(self.probe, epoch=0)
        source, selection = cast(Chunked, context.source), program.recipe.selection
        with meter().timed(source.label):
            parts, bounds = [], source.chunks
            for chunk, read in zip(self.chunks, source.read_each(self.chunks), strict=True):
                selection.require_among(read.ids, bounds.first_ids[chunk], bounds.stop_ids[chunk])
                context.skipped += skipped_in(read)
                parts.append(_loaded(read, program, context))
            made = Rows.joined(parts)
        summary = summary_of(made.block, context, draw_numbers=made.draw_numbers)
        # Shards end by the sum over a window's loads, whose number follows that of the readers.
        summary.nbytes -= made.block.cut(0, 0).nbytes
        return made.block, summary


@dataclass(frozen=True)
class LoadShard(Task):
    """It reads one chunk of one shard of a streamed source."""

    probe: ProbeResult
    epoch: int
    shard: int
    chunk: int
    rule: ChunkRule

    def __str__(self) -> str:
        return f"reading chunk {self.chunk} of shard {self.shard}"

    def activity(self, program: Program) -> str:
        return _activity(str(self), program.recipe.source, program.load)

    def run(self, worker: Worker, inputs: list[Any]) -> tuple[Any, Summary]:
        program, context = worker.program, worker.context(self.probe, self.epoch)
        stop = min(program.recipe.selection.stop, self.probe.stop)
        with meter().timed(context.source.label):
            chunk = read_chunk(self.shard, self.chunk, self.rule, stop, context)
            block = chunk_block(chunk, program.source_yields_samples, context)
        if chunk.ended:
            end = min((self.shard + 1) << INDEX_BITS, stop)
            program.recipe.selection.require_none_between(chunk.first_id + len(block), end)
        made = _loaded(block, program, context)
        summary = summary_of(made.block, context, stream_bytes=chunk.nbytes, ended=chunk.ended)
        summary.is_past_end, summary.draw_numbers = chunk.is_past_end, made.draw_numbers
        return made.block, summary


def _loaded(block: Block, program: Program, context: Context) -> Rows:
    """Return the block's selected rows after the steps that come before `cache()`."""
    block = block.where(program.recipe.selection.before(context.probe.stop).mask(block.ids))
    return apply_all(program.load, Rows(block, np.arange(len(block))), context)


@dataclass(frozen=True, eq=False)
class Transform(Task):
    """It runs a phase on whole spans of one run: on all their rows, or on those in `wanted`.

    In a reader, a phase with a remote step takes two runs of this task. The first returns the
    requests. The second `has_responses`, and gets the requests and the responses as further inputs.
    """

    phase: int
    gather: Gather
    wanted: Array | None
    span: int
    has_responses: bool = False
    only_weighs: bool = False
    """Whether it leaves out the phase's steps, since a skip needs nothing that they add."""

    def __str__(self) -> str:
        run = self.gather.runs[0]
        return (
            f"working on rows {run.places[0]} to {run.places[-1]}, in the epoch's order, of window "
            f"{run.window.number} in epoch {run.window.epoch}"
        )

    def activity(self, program: Program) -> str:
        operations = program.phases[self.phase].operations
        return _activity(str(self), _source_read_late(program), operations)

    def run(self, worker: Worker, inputs: list[Any]) -> tuple[Any, Summary]:
        program, run = worker.program, self.gather.runs[0]
        context = worker.context(self.gather.probe, self.gather.epoch)
        indices = np.arange(len(run)) if self.wanted is None else np.flatnonzero(self.wanted)
        phase = program.phases[self.phase]
        if phase.weigher and phase.weighs_in_place:
            ids = program.recipe.selection.at(run.stored_indices(indices))
            return None, _weighed_in_place(phase.weigher, ids, context)
        operations, context.span = () if self.only_weighs else phase.operations, self.span
        taken = self.gather.take_for(operations, indices, worker, inputs)
        rows = given = Rows.of_run(taken, run, indices)
        if (remote := phase.remote) and operations and worker.is_remote and len(given):
            if self.has_responses:
                request_set, *responses = inputs[len(run.blocks) :]
            else:
                request_set, responses = remote.prepare_requests(given, context), []
                if calls := _remote_calls(remote.step, request_set):
                    return request_set, Summary(warning=context.warning, remote_calls=calls)
            by_key = dict(zip(request_set.requests, responses, strict=True))
            rows = given.replaced(
                remote.merge_responses(given.block, request_set, by_key, context)[0]
            )
            operations = operations[1:]
        rows = apply_all(operations, rows, context)
        block = rows.block
        if phase.stores_draw_numbers:
            block = Block({**block.columns, DRAW_NUMBERS: context.draw_numbers(rows)}, block.ids)
        summary = summary_of(block, context, input_bytes=given.block.nbytes)
        if len(rows) != len(given):
            summary.places, summary.draw_numbers = rows.places, rows.draw_numbers
        are_dense = all(isinstance(column, np.ndarray) for column in block.columns.values())
        if program.reports_row_bytes and not are_dense:
            nbytes = np.diff(block.byte_bounds())
            summary.row_bytes = nbytes.astype(np.min_scalar_type(nbytes.max(initial=0)))
        if phase.weigher and len(block):
            summary.sizes = _weigh(phase.weigher, rows, context)
        return block, summary


def _remote_calls(step: RemoteStep, request_set: RequestSet) -> tuple[RemoteCall, ...]:
    return tuple(
        RemoteCall(backend.key, len(request.calls) - 1, backend.label)
        for backend in step.backends
        if (request := request_set.requests.get(backend.key))
    )


def _weighed_in_place(weigher: Weigher, ids: Array, context: Context) -> Summary:
    source = context.source
    columns, rows = source.columns, ids
    if columns is None:
        columns, rows = source.outline(ids), np.arange(len(ids))
    sizes = weigher.sizes(columns, rows, lambda row: source.name_row(int(ids[row])))
    return Summary(len(ids), sizes.nbytes, sizes=sizes)


def _weigh(weigher: Weigher, rows: Rows, context: Context) -> Array:
    block, weights = rows.block, None
    if weigher.code:
        samples, _ = RowOperation(((_WEIGHER, weigher),), "input", _WEIGHER).samples(rows, context)
        weights = np.array([sample["weight"] for sample in samples])

    def name_row(row: int) -> str:
        return context.source.name_row(int(block.ids[row]))

    return weigher.sizes(block.columns, np.arange(len(block)), name_row, weights)


@dataclass(frozen=True)
class SendCollate(Task):
    """Its result is an input of each `Assemble`, so that a reader gets the function only once."""

    collate: CollateFunction

    def __str__(self) -> str:
        return "loading the collate function"

    def run(self, worker: Worker, inputs: list[Any]) -> tuple[Any, Summary]:
        return self.collate, Summary()


@dataclass(frozen=True)
class Assemble(Task):
    """It makes one consumer's batches for some consecutive training steps, as one block."""

    gather: Gather
    first_step: int
    layout: Layout
    share: Share
    rows: Array | None = None
    """These are the consumer's rows in the source, unless the batches follow the source's order."""
    collates: bool = False
    """Whether its last input is a `CollateFunction`, which it applies to each batch."""

    @property
    def batches(self) -> BlockBatches:
        return BlockBatches(self.gather.epoch, self.first_step, self.layout, self.share)

    def __str__(self) -> str:
        last = self.first_step + len(self.layout.global_rows) - 1
        return f"making steps {self.first_step} to {last} of epoch {self.gather.epoch}"

    def activity(self, program: Program) -> str:
        collate = ["collate"] if self.collates else []
        return _activity(str(self), _source_read_late(program), program.assemble, *collate)

    def run(self, worker: Worker, inputs: list[Any]) -> tuple[Any, Summary]:
        program, layout = worker.program, self.layout
        context = worker.context(self.gather.probe, self.gather.epoch)
        indices = layout.rows() if self.rows is None else self.rows
        blocks = inputs[: self.gather.num_inputs]
        block = given = self.gather.take_for(program.assemble, indices, worker, blocks)
        if program.assemble:
            block = apply_all(program.assemble, self.gather.placed(given, indices), context).block
        is_packed = program.recipe.has_packed_rows
        for name, padding, items in padding_in(block, layout.offsets, is_packed):
            count(f"padding of {name}", padding)
            count(f"items of {name}", items)
        row_ids = block.ids.copy()
        row_ids[layout.offsets[:-1][layout.valid_rows == 0]] = -1
        marked = Block(block.columns, row_ids)
        summary = summary_of(block, context, input_bytes=given.nbytes)
        if not self.collates:
            return marked, summary
        collated = inputs[-1].apply(marked, block.ids, self.batches.slices(), context)
        if collated.is_pickled:
            summary.nbytes = sum(map(len, collated.values))
        return collated, summary
