"""The builders of mixed and packed rows.

A planner puts one in a run in place of rows. Whichever task needs some of those rows then makes
them from the parts' blocks, and runs the parts' remaining steps on just the rows that it needs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

import numpy as np

from raydata_feed.columns.block import Block, by_part, gather, join
from raydata_feed.columns.column import is_stretch, offsets_of
from raydata_feed.columns.segments import with_pack_fields
from raydata_feed.columns.types import Array
from raydata_feed.plan.mixing import by_feed
from raydata_feed.plan.packing import Pieces
from raydata_feed.plan.permutation import Permutation
from raydata_feed.recipe.mix import Mixed
from raydata_feed.sources.protocol import Indexed, Source
from raydata_feed.steps.pack import Packing
from raydata_feed.worker.gather import Gather
from raydata_feed.worker.worker import Worker

_FEW_FEEDS, _KEPT_PLACES = 4, 4096
_SMALL_BYTES = 2**16
"""Blocks of up to this mean size are copied twice, which costs less than a gather from each."""


@dataclass(frozen=True, eq=False)
class MixBuilder:
    names: tuple[str, ...]
    """These are the mix's fields, in order."""
    turns: Array
    """For each row, this has the number of the feed that gives it."""
    feeds: dict[int, Gather]

    def take(self, indices: Array, worker: Worker, inputs: Sequence[Block]) -> Block:
        if not len(indices):
            return Block({}, indices)
        mix = cast(Mixed, worker.program.recipe.source)
        targets, slices = by_feed(self.turns[indices])
        in_feed, blocks, first = self._in_feed(indices, targets), [], 0
        for number, feed in self.feeds.items():
            stop = first + feed.num_inputs
            if own := slices.get(number):
                part = worker.part(number)
                if len(self.feeds) > _FEW_FEEDS:
                    feed = _with_kept_orders(feed, part)
                block = feed.finish(in_feed[own], part, inputs[first:stop])
                columns = {name: block.columns[name] for name in self.names}
                blocks.append(Block(columns, mix.ids_of(number, block.ids)))
            first = stop
        order = np.empty_like(targets)
        order[targets] = np.arange(len(targets))
        if len(blocks) > _FEW_FEEDS and sum(b.nbytes for b in blocks) < _SMALL_BYTES * len(blocks):
            return join(blocks).take(order)
        return gather(blocks, offsets_of(list(map(len, blocks))), order)

    def _in_feed(self, indices: Array, targets: Array) -> Array:
        """Return how many rows its feed has given in this run before each of `indices[targets]`.

        `targets` sorts the indices by feed.
        """
        start, stop = int(indices.min()), int(indices.max()) + 1
        turns = self.turns[start:stop]
        counts = np.bincount(turns)
        before = np.bincount(self.turns[:start], minlength=len(counts))[: len(counts)]
        numbers: Array = (before + counts - counts.cumsum()).repeat(counts)
        numbers += np.arange(len(turns))
        if is_stretch(indices):
            return numbers
        by_turn = np.empty_like(numbers)
        by_turn[turns.argsort(kind="stable")] = numbers
        return by_turn.take(indices[targets] - start)


@dataclass(frozen=True)
class _KeptOrder(Permutation):
    """An order that computes some thousand places at once, and keeps them for the next block.

    A few places cost nearly as much as that many, and each feed of a mix gives a block only a few.
    """

    kept: dict[int, Array] = field(default_factory=dict, compare=False)
    """Its one entry has a place, and the rows from there on."""

    @cached_property
    def _tables(self) -> list[Array]:
        # A mix has more feeds than the cache that all orders share.
        return super()._tables

    def __getitem__(self, places: Array) -> Array:
        start, stop = int(places.min()), int(places.max()) + 1
        for first, rows in self.kept.items():
            if first <= start and stop <= first + len(rows):
                return rows.take(places - first)
        if stop - start > _KEPT_PLACES // 2:
            return super().__getitem__(places)
        rows = super().__getitem__(np.arange(start, min(start + _KEPT_PLACES, self.size)))
        self.kept.clear()
        self.kept[start] = rows
        return rows.take(places - start)


def _with_kept_orders(feed: Gather, part: Worker) -> Gather:
    """Return the gather with the order that the feed's worker keeps, if its rows have only one."""
    if len(feed.runs) > 1 or not isinstance(order := feed.runs[0].order, Permutation):
        return feed
    kept = part.cache.instances.get(_KeptOrder)
    if kept is None or (kept.size, kept.key) != (order.size, order.key):
        kept = part.cache.instances[_KeptOrder] = _KeptOrder(order.size, order.key)
    return Gather(feed.probe, (replace(feed.runs[0], order=kept),))


@dataclass(frozen=True, eq=False)
class PackBuilder:
    packing: Packing
    sequences: Gather
    pieces: Pieces
    first_id: int

    def take(self, indices: Array, worker: Worker, inputs: Sequence[Block]) -> Block:
        if not len(indices):
            return Block({}, indices)
        recipe, pieces = worker.program.recipe, self.pieces.of_rows(indices)
        columns = self.packing.columns_of(self._cut(pieces, worker.part(0), inputs), pieces)
        packed = Block(columns, self.first_id + indices)
        is_final = recipe.batching and not (recipe.steps or recipe.weigher)
        return packed if is_final else with_pack_fields(packed)

    def _cut(self, pieces: Pieces, part: Worker, inputs: Sequence[Block]) -> Block:
        """Return a row for each piece.

        A shuffle gives a block one piece each of many long sequences, so those are not copied whole
        where they can be cut as they lie.
        """
        recipe, wanted, numbers = (
            part.program.recipe,
            pieces.sequences,
            np.arange(pieces.offsets[-1]),
        )
        source = cast(Indexed, recipe.source)
        if self.pieces.starts.any():
            stored = self.sequences.stored_indices(wanted)
            if not part.program.phases[-1].weighs_in_place:
                return self._cut_blocks(replace(pieces, sequences=stored), inputs, source)
            ids, names = recipe.selection.at(stored), recipe.plain_schema() or ()
            if source.columns is not None:
                columns = {name: source.columns[name] for name in names}
                return self.packing.cut(
                    columns, replace(pieces, sequences=ids), ids, source.name_row
                )
            if (cut := source.take_pieces(ids, pieces.starts, pieces.lengths)) is not None:
                return Block({name: cut.columns[name] for name in names}, ids)
            wanted, numbers = np.unique(wanted, return_inverse=True)
        block = self.sequences.finish(wanted, part, inputs)
        pieces = replace(pieces, sequences=numbers)
        return self.packing.cut(block.columns, pieces, block.ids[numbers], source.name_row)

    def _cut_blocks(self, pieces: Pieces, blocks: Sequence[Block], source: Source) -> Block:
        """Cut pieces whose `sequences` are row numbers in these blocks, joined."""
        targets, parts = by_part(offsets_of(list(map(len, blocks))), pieces.sequences)
        cuts, bounds = [], offsets_of([len(rows) for _, rows in parts])
        for (number, rows), own in zip(parts, np.split(targets, bounds[1:-1]), strict=True):
            some, block = (
                Pieces(rows, pieces.starts[own], pieces.lengths[own], bounds),
                blocks[number],
            )
            cuts.append(self.packing.cut(block.columns, some, block.ids[rows], source.name_row))
        return gather(cuts, bounds, targets.argsort())
