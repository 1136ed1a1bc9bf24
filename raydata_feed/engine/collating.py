"""A rank's block as batches: their attributes, and what the rank's `collate` makes of them."""

import pickle
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.output import Stamp, batch_cutter
from raydata_feed.columns.samples import detached
from raydata_feed.columns.types import Array
from raydata_feed.engine.context import Context
from raydata_feed.pickling import dumps
from raydata_feed.plan.batches import Layout, Share
from raydata_feed.shipping import Shipment
from raydata_feed.steps.draws import Seed
from raydata_feed.timing import TRANSFER, meter
from raydata_feed.usercode import UserCode, blame

_COLLATE = -2
"""The place of `collate`, after the last step."""


@dataclass(frozen=True)
class Batches:
    """Those of one block."""

    epoch: int
    first_step: int
    layout: Layout
    share: Share

    def stamps(self) -> list[Stamp]:
        layout = self.layout
        shares, steps = self.share.world_size * self.share.devices, layout.steps
        rows, weights = layout.global_rows[steps], layout.global_weights[steps]
        offsets = layout.offsets
        where = offsets[:-1], offsets[1:], np.full_like(rows, self.epoch), self.first_step + steps
        by_rows = rows, layout.valid_rows * shares / rows
        by_weight = weights, layout.weights * shares / np.maximum(weights, 1)
        return list(map(Stamp, *(part.tolist() for part in (*where, *by_rows, *by_weight))))


@dataclass(frozen=True)
class Collated:
    """What `collate` made of each batch of a block. Each value is pickled if it has to travel."""

    ids: Array
    values: list[Any]
    is_pickled: bool

    def value(self, number: int) -> Any:
        return pickle.loads(self.values[number]) if self.is_pickled else self.values[number]


@dataclass(frozen=True)
class Collation:
    """It is no part of the program, since each rank of a service brings its own."""

    code: UserCode | Shipment
    framework: str
    key: str = ""

    def shipped(self) -> "Collation":
        shipment = Shipment.of(self.code, str(self.code))
        return replace(self, code=shipment, key=f"{self.framework} {shipment.digest()}")

    def apply(self, block: Block, ids: Array, stamps: list[Stamp], context: Context) -> Collated:
        """`ids` are those of the rows that the block's padding rows copy, too."""
        code, travels = self._code(context), isinstance(self.code, Shipment)
        # Each result is copied at once, since the function may fill the same buffer again.
        keep = partial(dumps, what=f"the result of {code}") if travels else detached
        fn = context.function(code, _COLLATE, self.key)
        cut_batch, label = batch_cutter(block, self.framework), code.label

        def work(seed: Seed) -> list[Any]:
            values = []
            for stamp in stamps:
                seed(context.key(_COLLATE, None, stamp.step, ids[stamp.start]))
                batch = cut_batch(stamp)
                try:
                    with meter().timed(label):
                        made = fn(batch)
                    with meter().timed(TRANSFER if travels else label):
                        values.append(keep(made))
                except Exception as error:
                    blame(error, code, f"step {stamp.step} of epoch {stamp.epoch}")
                    raise
            return values

        return Collated(block.ids, context.seeded(_COLLATE, label, work), travels)

    def _code(self, context: Context) -> UserCode:
        if isinstance(self.code, UserCode):
            return self.code
        if self.key not in (known := context.memory.collates):
            known[self.key] = self.code.unpack(moves=False)
        return known[self.key]
