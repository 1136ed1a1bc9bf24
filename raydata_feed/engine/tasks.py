"""Tasks: pure functions from blocks to a block and a summary, so always safe to run again."""

import pickle
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from raydata_feed.columns.block import Block, by_part, gather, join
from raydata_feed.columns.column import Nested, offsets_of
from raydata_feed.columns.output import Stamp, batch_cutter
from raydata_feed.columns.samples import detached
from raydata_feed.columns.types import Array
from raydata_feed.engine.compiler import Program
from raydata_feed.engine.context import Context, Facts, Memory
from raydata_feed.engine.operations import apply_all, blame
from raydata_feed.engine.probe import find_facts
from raydata_feed.engine.recipe import Recipe
from raydata_feed.engine.shards import ChunkRule, chunk_block, read_chunk
from raydata_feed.pickling import dumps
from raydata_feed.plan.batches import Layout, Share
from raydata_feed.plan.permutation import Permutation
from raydata_feed.plan.runs import Run
from raydata_feed.sources.protocol import Chunked, Indexed
from raydata_feed.steps.draws import Seed

_COLLATE = -2
"""The place of `collate`, after the last step."""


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
    weights: Array | None = None
    """The bytes of each row, if the program asks for them and they may differ."""
    stream_bytes: int = 0
    ended: bool = False
    """Whether the shard has no more chunks."""
    found: Any = None
    """A small answer that a cutter waits for, such as the probe's facts."""
    skipped: int = 0
    first_skip: str = ""
    warning: str = ""
    counts: dict[str, int] = field(default_factory=dict)
    errands: tuple["Errand", ...] = ()
    """If there are any, the task runs again once they are done: its further inputs are then its
    own first result, and theirs."""


@dataclass(frozen=True)
class Errand:
    """A job for a service's pool: to answer its question in the inquiry that is the input."""

    service: str
    calls: int
    step: str

    def __str__(self) -> str:
        return f"waiting for {self.calls:,} call(s) of {self.step}"


class Task(Protocol):
    """`str(task)` says what it was doing, should it kill its reader."""

    def run(self, worker: "Worker", inputs: list[Block]) -> tuple[Any, Summary]: ...


@dataclass
class Worker:
    """Runs tasks. A reader actor is a shell around one, and `num_workers=0` calls one directly."""

    program: Program
    is_remote: bool = False
    memory: Memory = field(default_factory=Memory)

    def run(self, task: Task, inputs: list[Block]) -> tuple[Any, Summary]:
        start = time.perf_counter()
        result, summary = task.run(self, inputs)
        summary.seconds = time.perf_counter() - start
        return result, summary

    def context(self, facts: Facts, epoch: int) -> Context:
        return Context(self.program.recipe.source, self.program.seed, self.memory, facts, epoch)


def _summary(block: Block, context: Context, **more: Any) -> Summary:
    skipped = context.skipped
    first = skipped[0] if skipped else ""
    more |= {"skipped": len(skipped), "first_skip": first, "warning": context.warning}
    return Summary(len(block), block.nbytes, counts=dict(context.counts), **more)


@dataclass(frozen=True)
class Probe:
    stop: int | None

    def __str__(self) -> str:
        return "looking at the first rows"

    def run(self, worker: Worker, inputs: list[Block]) -> tuple[Any, Summary]:
        facts, context = find_facts(worker.program, worker.memory, self.stop)
        return None, Summary(found=facts, warning=context.warning, counts=dict(context.counts))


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
            block = join(
                [_loaded(read, program, context) for read in source.read_each(self.chunks)]
            )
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
        chunk = read_chunk(self.shard, self.chunk, self.rule, stop, context)
        block = _loaded(chunk_block(chunk, program.loose_source, context), program, context)
        return block, _summary(block, context, stream_bytes=chunk.nbytes, ended=chunk.ended)


def _loaded(block: Block, program: Program, context: Context) -> Block:
    block = block.where(program.recipe.selection.before(context.facts.stop).mask(block.ids))
    return apply_all(program.load, block, np.arange(len(block)), context)[0]


@dataclass(frozen=True)
class Gather:
    """The runs that a task takes its rows from. Their blocks are the task's inputs, in order."""

    facts: Facts
    runs: tuple[Run, ...]

    @classmethod
    def of(cls, facts: Facts, runs: list[Run]) -> "Gather":
        return cls(facts, tuple(replace(run, blocks=(None,) * len(run.blocks)) for run in runs))

    @property
    def epoch(self) -> int:
        return self.runs[0].window.epoch

    def rows(self, rows: Array, program: Program, inputs: list[Block]) -> Block:
        takers = list(self._takers(program, inputs))
        if len(takers) == 1:
            return takers[0](rows)
        places, parts = by_part(offsets_of(list(map(len, self.runs))), rows)
        joined = join([takers[number](part) for number, part in parts])
        # Only a padding row, which repeats an earlier one, is ever out of order.
        return joined if (np.diff(places) > 0).all() else joined.take(np.argsort(places))

    def pieces(self, at_once: int, program: Program, inputs: list[Block]) -> Iterator[Block]:
        """All rows in order, at most `at_once` at a time."""
        for run, take in zip(self.runs, self._takers(program, inputs), strict=True):
            for start in range(0, len(run), at_once):
                yield take(np.arange(start, min(start + at_once, len(run))))

    def _takers(self, program: Program, inputs: list[Block]) -> Iterator[Callable[[Array], Block]]:
        first = 0
        for run in self.runs:
            yield partial(_from_run, run, inputs[first : first + len(run.blocks)], program.recipe)
            first += len(run.blocks)


def _from_run(run: Run, blocks: list[Block], recipe: Recipe, rows: Array) -> Block:
    if run.offsets is not None:
        return gather(blocks, run.offsets, run.sources_of(rows))
    assert isinstance(recipe.source, Indexed)
    return recipe.source.take(recipe.selection.at(run.sources_of(rows)))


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
        given = self.source.rows(rows, program, inputs)
        stage, block, places = program.stages[self.stage], given, run.places_of(rows)
        operations, context.span = stage.operations, self.span
        if (consulting := stage.consulting) and worker.is_remote and len(given):
            inquiry, *replies = inputs[len(run.blocks) :] or [
                consulting.inquire(given, places, context)
            ]
            if inquiry.questions and not replies:
                errands = (
                    Errand(s, len(q.calls) - 1, str(consulting))
                    for s, q in inquiry.questions.items()
                )
                return inquiry, Summary(warning=context.warning, errands=tuple(errands))
            answers = dict(zip(inquiry.questions, replies, strict=True))
            block = consulting.step.conclude(given, inquiry, answers, context)[0]
            operations = operations[1:]
        block, places = apply_all(operations, block, places, context)
        kept = places if len(places) < len(rows) else None
        summary = _summary(block, context, places=kept, input_bytes=given.nbytes)
        if program.weighs and any(isinstance(c, Nested) for c in block.columns.values()):
            weights = np.diff(block.byte_bounds())
            summary.weights = weights.astype(np.min_scalar_type(weights.max(initial=0)))
        return block, summary


@dataclass(frozen=True)
class Collated:
    """What `collate` made of each batch of a block. Each value is pickled if it has to travel."""

    ids: Array
    values: list[Any]
    is_pickled: bool

    def value(self, number: int) -> Any:
        return pickle.loads(self.values[number]) if self.is_pickled else self.values[number]


@dataclass(frozen=True)
class Assemble:
    """Makes one consumer's batches for some consecutive steps, as one block."""

    source: Gather
    first_step: int
    layout: Layout
    share: Share

    def __str__(self) -> str:
        last = self.first_step + len(self.layout.global_rows) - 1
        return f"making steps {self.first_step} to {last} of epoch {self.source.epoch}"

    def run(self, worker: Worker, inputs: list[Block]) -> tuple[Any, Summary]:
        program, layout = worker.program, self.layout
        context = worker.context(self.source.facts, self.source.epoch)
        rows = layout.rows()
        given = self.source.rows(rows, program, inputs)
        block = apply_all(program.assemble, given, rows, context)[0]
        row_ids = block.ids.copy()
        row_ids[layout.offsets[:-1][layout.valid_rows == 0]] = -1
        marked = Block(block.columns, row_ids)
        summary = _summary(block, context, input_bytes=given.nbytes)
        if program.collate is None:
            return marked, summary
        values = self._collate(marked, block.ids, worker, context)
        if worker.is_remote:
            summary.nbytes = sum(map(len, values))
        return Collated(row_ids, values, worker.is_remote), summary

    def stamps(self) -> list[Stamp]:
        layout = self.layout
        totals = layout.global_rows[layout.steps]
        scales = layout.valid_rows * (self.share.world_size * self.share.devices) / totals
        offsets, epochs = layout.offsets, np.full_like(totals, self.source.epoch)
        parts = offsets[:-1], offsets[1:], epochs, self.first_step + layout.steps, totals, scales
        return list(map(Stamp, *(part.tolist() for part in parts)))

    def _collate(self, block: Block, ids: Array, worker: Worker, context: Context) -> list[Any]:
        program = worker.program
        # Each result is copied at once, since the function may fill the same buffer again.
        pickled = partial(dumps, what=f"the result of {program.collate}")
        keep = pickled if worker.is_remote else detached
        fn, stamps = context.function(program.collate, _COLLATE), self.stamps()
        cut_batch = batch_cutter(block, program.framework)

        def work(seed: Seed) -> list[Any]:
            values = []
            for stamp in stamps:
                seed(context.key(_COLLATE, None, stamp.step, ids[stamp.start]))
                batch = cut_batch(stamp)
                try:
                    values.append(keep(fn(batch)))
                except Exception as error:
                    blame(error, program.collate, f"step {stamp.step} of epoch {stamp.epoch}")
                    raise
            return values

        return context.draws(_COLLATE, eager=True).run(work)
