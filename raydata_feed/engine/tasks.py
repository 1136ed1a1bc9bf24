"""Tasks: pure functions from blocks to a block and a summary, so always safe to run again."""

from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Protocol

import numpy as np

from raydata_feed.columns.block import Block, join
from raydata_feed.columns.padding import padding_in
from raydata_feed.columns.types import Array
from raydata_feed.engine.collating import Batches, Collation
from raydata_feed.engine.compiler import Program
from raydata_feed.engine.context import Context, Facts, Memory
from raydata_feed.engine.gather import Gather
from raydata_feed.engine.operations import RowChain, apply_all
from raydata_feed.engine.probe import find_facts
from raydata_feed.engine.shards import ChunkRule, chunk_block, read_chunk
from raydata_feed.plan.batches import Layout, Share
from raydata_feed.plan.permutation import Permutation
from raydata_feed.plan.selection import INDEX_BITS
from raydata_feed.sources.arrays import Arrays
from raydata_feed.sources.protocol import Chunked, Indexed
from raydata_feed.steps.scale import Scale
from raydata_feed.timing import GATHERING, Spent, count, meter

_WEIGHT = -3


@dataclass
class Summary:
    """All that the scheduler learns of a task's result."""

    rows: int = 0
    nbytes: int = 0
    input_bytes: int = 0
    """Of the rows that it gathered."""
    seconds: float = 0.0
    errand_seconds: float = 0.0
    places: Array | None = None
    """Those of the rows that came through, if some did not."""
    row_bytes: Array | None = None
    """If the program asks for them and they may differ."""
    sizes: Array | None = None
    """From a stage with a scale: the rows' weights, above their bytes."""
    stream_bytes: int = 0
    ended: bool = False
    """Whether the shard has no more chunks."""
    is_past_end: bool = False
    """Whether the shard had ended before this chunk."""
    found: Any = None
    """A small answer that a cutter waits for, such as the probe's facts."""
    skipped: int = 0
    first_skip: str = ""
    warning: str = ""
    spent: Spent = field(default_factory=Spent)
    errands: tuple["Errand", ...] = ()
    """If there are any, the task runs again once they are done: its further inputs are then its
    own first result, and theirs."""


@dataclass(frozen=True)
class Errand:
    """A job for a service's pool: to answer its question in the inquiry that is the input."""

    service: str
    calls: int
    name: str

    def __str__(self) -> str:
        return f"waiting for {self.calls:,} call(s) of {self.name}"


class Task(Protocol):
    """`str(task)` says what it was doing, should it kill its reader."""

    def run(self, worker: "Worker", inputs: list[Block]) -> tuple[Any, Summary]: ...


@dataclass
class Worker:
    """Runs tasks. A reader actor is a shell around one, and `num_workers=0` calls one directly."""

    program: Program
    is_remote: bool = False
    memory: Memory = field(default_factory=Memory)

    def run(
        self, task: Task, inputs: list[Block], path: tuple[int, ...] = ()
    ) -> tuple[Any, Summary]:
        """`path` leads to the part of the program that the task belongs to."""
        with meter().measuring(GATHERING) as spent:
            result, summary = task.run(reduce(Worker.part, path, self), inputs)
        summary.spent, summary.seconds = spent, sum(spent.seconds.values())
        return result, summary

    def context(self, facts: Facts, epoch: int) -> Context:
        return self.program.context(self.memory, facts, epoch)

    def part(self, number: int) -> "Worker":
        return Worker(self.program.parts[number], self.is_remote, self.memory.part(number))


def _summary(block: Block, context: Context, **more: Any) -> Summary:
    skipped = context.skipped
    first = skipped[0] if skipped else ""
    more |= {"skipped": len(skipped), "first_skip": first, "warning": context.warning}
    return Summary(len(block), block.nbytes, **more)


@dataclass(frozen=True)
class Probe:
    stop: int | None

    def __str__(self) -> str:
        return "looking at the first rows"

    def run(self, worker: Worker, inputs: list[Block]) -> tuple[Any, Summary]:
        facts, context = find_facts(worker.program, worker.memory, self.stop)
        return None, Summary(found=facts, warning=context.warning)


@dataclass(frozen=True)
class Load:
    """Decodes chunks. For `cache()` on an indexed source, it takes a range of an order of rows."""

    facts: Facts
    chunks: tuple[int, ...] = ()
    rows: range | None = None
    order: Permutation | None = None

    def __str__(self) -> str:
        if self.rows is not None:
            return f"filling the cache with rows {self.rows.start} to {self.rows.stop - 1}"
        return f"reading chunks {self.chunks[0]} to {self.chunks[-1]}"

    def run(self, worker: Worker, inputs: list[Block]) -> tuple[Any, Summary]:
        program, context = worker.program, worker.context(self.facts, epoch=0)
        source, selection = context.source, program.recipe.selection
        if isinstance(source, Indexed) and self.rows is not None:
            rows = np.arange(self.rows.start, self.rows.stop)
            rows = rows if self.order is None else self.order[rows]
            block = _loaded(source.take(selection.at(rows)), program, context)
        else:
            assert isinstance(source, Chunked)
            with meter().timed(source.label):
                blocks, bounds = [], source.chunks
                for chunk, read in zip(self.chunks, source.read_each(self.chunks), strict=True):
                    selection.require_among(
                        read.ids, bounds.first_ids[chunk], bounds.stop_ids[chunk]
                    )
                    blocks.append(_loaded(read, program, context))
                block = join(blocks)
        return block, _summary(block, context)


@dataclass(frozen=True)
class LoadShard:
    facts: Facts
    epoch: int
    shard: int
    chunk: int
    rule: ChunkRule

    def __str__(self) -> str:
        return f"reading chunk {self.chunk} of shard {self.shard}"

    def run(self, worker: Worker, inputs: list[Block]) -> tuple[Any, Summary]:
        program, context = worker.program, worker.context(self.facts, self.epoch)
        stop = min(program.recipe.selection.stop, self.facts.stop)
        with meter().timed(context.source.label):
            chunk = read_chunk(self.shard, self.chunk, self.rule, stop, context)
            block = chunk_block(chunk, program.loose_source, context)
        if chunk.ended:
            end = min((self.shard + 1) << INDEX_BITS, stop)
            program.recipe.selection.require_none_between(chunk.first_id + len(block), end)
        block = _loaded(block, program, context)
        summary = _summary(block, context, stream_bytes=chunk.nbytes, ended=chunk.ended)
        summary.is_past_end = chunk.is_past_end
        return block, summary


def _loaded(block: Block, program: Program, context: Context) -> Block:
    block = block.where(program.recipe.selection.before(context.facts.stop).mask(block.ids))
    return apply_all(program.load, block, np.arange(len(block)), context)[0]


@dataclass(frozen=True, eq=False)
class Transform:
    """Runs a stage on whole spans of one run: on all its rows, or on those in `wanted`."""

    stage: int
    source: Gather
    wanted: Array | None
    span: int

    def __str__(self) -> str:
        run = self.source.runs[0]
        return (
            f"working on rows {run.places[0]} to {run.places[-1]}, in the epoch's order, of window "
            f"{run.window.number} in epoch {run.window.epoch}"
        )

    def run(self, worker: Worker, inputs: list[Any]) -> tuple[Any, Summary]:
        program, run = worker.program, self.source.runs[0]
        context = worker.context(self.source.facts, self.source.epoch)
        rows = np.arange(len(run)) if self.wanted is None else np.flatnonzero(self.wanted)
        stage = program.stages[self.stage]
        if stage.scale and stage.peeks:
            return None, _peek(
                stage.scale, program.recipe.selection.at(run.sources_of(rows)), context
            )
        given = self.source.take(rows, worker, inputs)
        block, places = given, run.places_of(rows)
        operations, context.span = stage.operations, self.span
        if (consulting := stage.consulting) and worker.is_remote and len(given):
            inquiry, *replies = inputs[len(run.blocks) :] or [
                consulting.inquire(given, places, context)
            ]
            if inquiry.questions and not replies:
                errands = (
                    Errand(service.key, len(question.calls) - 1, service.label)
                    for service in consulting.step.services
                    if (question := inquiry.questions.get(service.key))
                )
                return inquiry, Summary(warning=context.warning, errands=tuple(errands))
            answers = dict(zip(inquiry.questions, replies, strict=True))
            block = consulting.conclude(given, inquiry, answers, context)[0]
            operations = operations[1:]
        block, places = apply_all(operations, block, places, context)
        kept = places if len(places) < len(rows) else None
        summary = _summary(block, context, places=kept, input_bytes=given.nbytes)
        if program.weighs and not all(isinstance(c, np.ndarray) for c in block.columns.values()):
            nbytes = np.diff(block.byte_bounds())
            summary.row_bytes = nbytes.astype(np.min_scalar_type(nbytes.max(initial=0)))
        if stage.scale and len(block):
            summary.sizes = _weigh(stage.scale, block, places, context)
        return block, summary


def _peek(scale: Scale, ids: Array, context: Context) -> Summary:
    source = context.source
    assert isinstance(source, Arrays)
    sizes = scale.sizes(source.columns, ids, lambda row: source.name_row(int(ids[row])))
    return Summary(len(ids), sizes.nbytes, sizes=sizes)


def _weigh(scale: Scale, block: Block, places: Array, context: Context) -> Array:
    weights = None
    if scale.code:
        weighing = RowChain(((_WEIGHT, scale),), False, False, _WEIGHT)
        samples, _ = weighing.make(block, places, context)
        weights = np.array([sample["weight"] for sample in samples])

    def name_row(row: int) -> str:
        return context.source.name_row(int(block.ids[row]))

    return scale.sizes(block.columns, np.arange(len(block)), name_row, weights)


@dataclass(frozen=True)
class Install:
    """Its result is an input of each `Assemble`, so a reader gets the function only once."""

    collation: Collation

    def __str__(self) -> str:
        return "loading the collate function"

    def run(self, worker: Worker, inputs: list[Block]) -> tuple[Any, Summary]:
        return self.collation, Summary()


@dataclass(frozen=True)
class Assemble:
    """Makes one consumer's batches for some consecutive steps, as one block."""

    source: Gather
    first_step: int
    layout: Layout
    share: Share
    rows: Array | None = None
    """The consumer's rows in the source, unless the batches follow the source's order."""

    @property
    def batches(self) -> Batches:
        return Batches(self.source.epoch, self.first_step, self.layout, self.share)

    def __str__(self) -> str:
        last = self.first_step + len(self.layout.global_rows) - 1
        return f"making steps {self.first_step} to {last} of epoch {self.source.epoch}"

    def run(self, worker: Worker, inputs: list[Any]) -> tuple[Any, Summary]:
        """After the source's blocks, the inputs may have a `Collation`."""
        program, layout, blocks = worker.program, self.layout, self.source.num_inputs
        context = worker.context(self.source.facts, self.source.epoch)
        rows = layout.rows() if self.rows is None else self.rows
        block = given = self.source.take(rows, worker, inputs[:blocks])
        if program.assemble:
            block = apply_all(program.assemble, given, self.source.places_of(rows), context)[0]
        is_packed = any(recipe.source.is_packed for recipe in program.recipe.family())
        for name, padding, places in padding_in(block, layout.offsets, is_packed):
            count(f"padding of {name}", padding)
            count(f"places of {name}", places)
        row_ids = block.ids.copy()
        row_ids[layout.offsets[:-1][layout.valid_rows == 0]] = -1
        marked = Block(block.columns, row_ids)
        summary = _summary(block, context, input_bytes=given.nbytes)
        if len(inputs) == blocks:
            return marked, summary
        collated = inputs[blocks].apply(marked, block.ids, self.batches.stamps(), context)
        if collated.is_pickled:
            summary.nbytes = sum(map(len, collated.values))
        return collated, summary
