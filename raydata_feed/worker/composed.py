"""The builders of mixed and packed rows.

A planner puts one in a run in place of rows. Whichever task needs some of those rows then makes
them from the parts' blocks, and runs the parts' remaining steps on just the rows that it needs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from raydata_feed.columns.block import Block, gather
from raydata_feed.columns.column import offsets_of
from raydata_feed.columns.segments import with_pack_fields
from raydata_feed.columns.types import Array
from raydata_feed.plan.packing import Pieces
from raydata_feed.recipe.mix import Mixed
from raydata_feed.steps.pack import Packing
from raydata_feed.worker.gather import Gather
from raydata_feed.worker.worker import Worker


@dataclass(frozen=True, eq=False)
class MixBuilder:
    names: tuple[str, ...]
    """These are the mix's fields, in order."""
    turns: Array
    """For each row, this has the number of the feed that gives it."""
    feeds: dict[int, Gather]

    def take(self, indices: Array, worker: Worker, inputs: Sequence[Block]) -> Block:
        mix, turns = cast(Mixed, worker.program.recipe.source), self.turns[indices]
        blocks, targets, first = [], [], 0
        for number, feed in self.feeds.items():
            own_inputs, first = inputs[first : first + feed.num_inputs], first + feed.num_inputs
            if (own := np.flatnonzero(turns == number)).size:
                in_feed = np.flatnonzero(self.turns == number).searchsorted(indices[own])
                block = feed.finish(in_feed, worker.part(number), own_inputs)
                blocks.append(Block(block.columns, mix.ids_of(number, block.ids)))
                targets.append(own)
        if not blocks:
            return Block({}, indices)
        order = np.concatenate(targets).argsort()
        mixed = gather(blocks, offsets_of(list(map(len, blocks))), order)
        return Block({name: mixed.columns[name] for name in self.names}, mixed.ids)


@dataclass(frozen=True, eq=False)
class PackBuilder:
    packing: Packing
    sequences: Gather
    pieces: Pieces
    first_id: int

    def take(self, indices: Array, worker: Worker, inputs: Sequence[Block]) -> Block:
        if not len(indices):
            return Block({}, indices)
        recipe = worker.program.recipe
        pieces, worker = self.pieces.of_rows(indices), worker.part(0)
        wanted, numbers = pieces.sequences, np.arange(len(pieces.sequences))
        if pieces.starts.any():  # A long sequence is gathered once, and not for each of its pieces.
            wanted, numbers = np.unique(wanted, return_inverse=True)
        block = self.sequences.finish(wanted, worker, inputs)
        name_row = worker.program.recipe.source.name_row
        columns = self.packing.columns_of(block, replace(pieces, sequences=numbers), name_row)
        packed = Block(columns, self.first_id + indices)
        is_final = recipe.batching and not (recipe.steps or recipe.weigher)
        return packed if is_final else with_pack_fields(packed)
