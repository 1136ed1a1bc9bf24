"""The operation of a step that makes any number of rows from one, as `flat_map` does.

It works in pieces of bounded size, since one row may become more than memory holds. A piece ends
after a row of the input, or else within one, whose iterator is then left open.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, cast

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.fit import Sample
from raydata_feed.columns.samples import detached_sample, size_of
from raydata_feed.columns.types import Array
from raydata_feed.errors import SchemaError
from raydata_feed.plan.keys import keys_of
from raydata_feed.primitives.timing import meter
from raydata_feed.steps.protocol import RowStep
from raydata_feed.usercode.function import blame
from raydata_feed.usercode.seeding import Seed, Seeder, States, get_states, set_states
from raydata_feed.usercode.threads import own_turn
from raydata_feed.worker.context import Context
from raydata_feed.worker.operations import RowOperation, typed_block
from raydata_feed.worker.placed_rows import Rows
from raydata_feed.worker.row_loop import RowLoop

PIECE_BYTES = 16 * 2**20
"""This many bytes of a row's samples are taken at once. An error drops all that are being taken."""
SAMPLE_BYTES = 256
"""Python needs about this much for a sample beside its values."""


class _Siblings(list[Sample]):
    """The next samples of an iterator, up to `PIECE_BYTES`."""

    def __init__(self, samples: Iterator[Sample]) -> None:
        self.sizes: list[int] = []
        nbytes = 0
        for sample in samples:
            # A function may yield the same dict or array each time, filled anew.
            self.append(copy := detached_sample(sample))
            self.sizes.append(size := size_of(copy))
            if (nbytes := nbytes + size + SAMPLE_BYTES) >= PIECE_BYTES:
                break
        self.nbytes = nbytes


@dataclass(frozen=True, eq=False)
class OpenRow:
    """A row of the input that has given its first samples, and may have more."""

    samples: Iterator[Sample]
    given: int
    row_id: int
    draw_number: Array
    """This is the row's own number, as an array of one."""
    states: States
    """These are the states of the global generators from which its code has drawn."""


@dataclass(frozen=True, eq=False)
class Piece:
    """Some consecutive samples that an expansion has made."""

    samples: list[Sample]
    parents: Array
    """For each sample, this has the row of the input from which it was made."""
    siblings: Array
    """It numbers the samples of each such row from 0."""
    ids: Array
    draw_numbers: Array
    sizes: Array
    """These bytes are computed from the values alone, so that they may decide an order."""
    used: int
    """This many rows of the input have been begun."""
    open_row: OpenRow | None
    """It is set if the last of those has not ended."""

    def only(self, kept: Array) -> "Piece":
        """Return the piece with just the samples that have these indices."""
        names = "parents", "siblings", "ids", "draw_numbers", "sizes"
        arrays = {name: getattr(self, name)[kept] for name in names}
        return replace(self, samples=[self.samples[row] for row in kept.tolist()], **arrays)


class ExpandOperation(RowOperation):
    """Fused per-row steps, of which the last expands rows."""

    def apply(self, rows: Rows, context: Context) -> Rows:
        pieces = self.pieces(rows, context)
        return Rows.joined([self.rows_of(piece, rows.places, context) for piece in pieces])

    def pieces(self, rows: Rows, context: Context) -> Iterator[Piece]:
        """Yield all that becomes of these rows. `parents` count from the first of them."""
        start = 0
        while start < len(rows):
            piece = self.first_piece(rows.cut(start, len(rows)), context)
            yield replace(piece, parents=piece.parents + start)
            start += piece.used
            while piece.open_row:
                piece = self.next_piece(piece.open_row, context)
                yield replace(piece, parents=piece.parents + start - 1)

    def first_piece(self, rows: Rows, context: Context) -> Piece:
        """Return the first piece of what becomes of these rows."""
        loop = _BoundedLoop(self.chain, rows, context)
        made = loop.run(self.schema_key, self.steps[-1].label, lambda *made: made)
        samples = list(chain.from_iterable(samples for samples, _ in made))
        parents = np.concatenate([parents for _, parents in made])
        siblings = np.arange(len(parents)) - parents.searchsorted(parents)
        ids, numbers, tally = rows.block.ids, context.draw_numbers(rows), loop.tally
        open_row, last = None, tally.rows - 1
        if tally.rest is not None:
            given = int(siblings[-1]) + 1
            open_row = OpenRow(tally.rest, given, int(ids[last]), numbers[[last]], tally.states)
        own, sizes = _draw_numbers(numbers[parents], siblings), np.array(tally.sizes, np.int64)
        return Piece(samples, parents, siblings, ids[parents], own, sizes, tally.rows, open_row)

    def next_piece(self, row: OpenRow, context: Context) -> Piece:
        """Return the next samples of an open row, whose draws go on where they stopped."""
        index, step = self.chain[-1]

        def work(seed: Seed) -> tuple[_Siblings, States]:
            seed(int(keys_of(context.key(index, step.seed), row.draw_number)[0]))
            set_states(row.states)
            before, made = get_states(), self._next_samples(row, context)
            return made, _moved(before)

        with own_turn(), meter().timed(step.label):
            made, moved = Seeder(eager=True).run(work)
        if moved and not context.cache.harmless_draws[index]:
            context.note_draw(index)
        parents, given = np.zeros(len(made), np.int64), row.given + len(made)
        siblings = np.arange(row.given, given)
        numbers, sizes = _draw_numbers(row.draw_number, siblings), np.array(made.sizes, np.int64)
        is_open = made.nbytes >= PIECE_BYTES
        rest = replace(row, given=given, states=row.states | moved) if is_open else None
        return Piece(made, parents, siblings, parents + row.row_id, numbers, sizes, 1, rest)

    def _next_samples(self, row: OpenRow, context: Context) -> _Siblings:
        step = self.steps[-1]
        try:
            return _Siblings(row.samples)
        except Exception as error:
            if not step.skips_errors or isinstance(error, SchemaError):
                blame(error, step, context.source.name_row(row.row_id))
                raise
            context.skipped.append(f"{step} raised {repr(error)[:200]} on row {row.row_id}")
            return _Siblings(iter(()))

    def rows_of(self, piece: Piece, places: Array, context: Context) -> Rows:
        """Return the piece as rows. `places` are those of the input."""
        samples, ids, origin = piece.samples, piece.ids, str(self)
        if self.output == "columns":
            block = typed_block(samples, ids, self.schema_key, self.declared, origin, context)
        else:
            block = Block.of_samples(samples, ids, origin)
        return Rows(block, places[piece.parents], piece.draw_numbers)


def _draw_numbers(of_parents: Array, siblings: Array) -> Array:
    return keys_of(keys_of(0, of_parents), siblings).view(np.int64)


def _moved(before: States) -> States:
    return {name: state for name, state in get_states().items() if state != before.get(name)}


class _Tally:
    """What a loop has made so far."""

    def __init__(self) -> None:
        self.rows = self.nbytes = 0
        self.sizes: list[int] = []
        self.rest: Iterator[Sample] | None = None
        self.states: States = {}


class _BoundedLoop(RowLoop):
    """A loop that begins no further row once it has made `PIECE_BYTES`."""

    def __init__(self, steps: Sequence[tuple[int, RowStep]], rows: Rows, context: Context) -> None:
        super().__init__(steps, rows, context)
        self.tally, self._may_reuse = _Tally(), False
        step, call, keys = self._calls[-1]
        before = get_states()

        def first_samples(sample: Sample, row_id: int, key: int) -> list[Sample]:
            samples = iter(cast(Iterable[Sample], call(sample, row_id, key)))
            made, tally = _Siblings(samples), self.tally
            tally.nbytes += made.nbytes
            tally.sizes += made.sizes
            if made.nbytes >= PIECE_BYTES:
                tally.rest, tally.states = samples, _moved(before)
            return made[:]

        self._calls[-1] = step, first_samples, keys

    def _some(self, some: range, plans: Any, seed: Seed | None) -> tuple[list[Sample], Array]:
        if not some.start:  # The loop starts again when it finds a generator that it must seed.
            self.tally = _Tally()
        if self.tally.nbytes >= PIECE_BYTES:
            return [], np.zeros(0, np.int64)
        made, rows = super()._some(some, self._while_room(islice(plans, len(some))), seed)
        return made, rows[: len(made)]

    def _while_room(self, plans: Iterator[Any]) -> Iterator[Any]:
        for plan in plans:
            if self.tally.nbytes >= PIECE_BYTES:
                return
            self.tally.rows += 1
            yield plan

    def _one(self, row: int, seed: Seed) -> Sample | None:
        tally, self.tally = self.tally, _Tally()
        try:
            return super()._one(row, seed)
        finally:
            self.tally = tally
