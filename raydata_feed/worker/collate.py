"""A rank's block as batches: their attributes, and what the rank's `collate` makes of them."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.output import BatchSlice, batch_slicer
from raydata_feed.columns.padding import PadValues, pad_fields, require_paddable_block
from raydata_feed.columns.samples import detached
from raydata_feed.columns.types import Array
from raydata_feed.plan.batches import Layout, Share
from raydata_feed.primitives.timing import TRANSFER, meter
from raydata_feed.shipping import Shipment
from raydata_feed.usercode.function import UserCode, blame
from raydata_feed.usercode.pickling import PickledValue
from raydata_feed.usercode.seeding import Seed
from raydata_feed.worker.context import Context

_COLLATE = -2
"""This is the code index of `collate`."""


@dataclass(frozen=True)
class BlockBatches:
    """The batches that one block holds."""

    epoch: int
    first_step: int
    layout: Layout
    share: Share

    def slices(self) -> list[BatchSlice]:
        """Return where each batch lies in the block, with its attributes."""
        layout = self.layout
        shares, steps = self.share.world_size * self.share.devices, layout.steps
        rows, weights = layout.global_rows[steps], layout.global_weights[steps]
        offsets = layout.offsets
        where = offsets[:-1], offsets[1:], np.full_like(rows, self.epoch), self.first_step + steps
        by_rows = rows, layout.valid_rows * shares / rows
        by_weight = weights, layout.weights * shares / np.maximum(weights, 1)
        return list(map(BatchSlice, *(part.tolist() for part in (*where, *by_rows, *by_weight))))


@dataclass(frozen=True)
class Collated:
    """What `collate` made of each batch of a block. Each value is pickled if it has to travel."""

    ids: Array
    values: list[Any]
    is_pickled: bool

    def value(self, number: int) -> Any:
        return self.values[number].load() if self.is_pickled else self.values[number]


@dataclass(frozen=True)
class CollateFunction:
    """A loader's `collate`. It is no part of the program, since each rank brings its own."""

    code: UserCode | Shipment
    framework: str
    key: str = ""
    pad: PadValues = field(default_factory=dict)

    def shipped(self) -> "CollateFunction":
        """Return it in the form in which it can be sent to readers."""
        shipment = Shipment.of(self.code, str(self.code))
        return replace(self, code=shipment, key=f"{self.framework} {self.pad} {shipment.digest()}")

    def apply(
        self, block: Block, ids: Array, slices: list[BatchSlice], context: Context
    ) -> Collated:
        """Collate each batch. In `ids`, a padding row has the id of the row that it copies."""
        code, travels = self._code(context), isinstance(self.code, Shipment)
        # Each result is copied at once, since the function may fill the same buffer again.
        keep = partial(PickledValue.of, what=f"the result of {code}") if travels else detached
        fn = context.function(code, _COLLATE, self.key)
        require_paddable_block(block, self.pad)
        slice_batch = batch_slicer(block, self.framework, name_row=context.source.name_row)
        label = code.label

        def work(seed: Seed) -> list[Any]:
            values = []
            for batch_slice in slices:
                seed(context.key(_COLLATE, None, batch_slice.step, ids[batch_slice.start]))
                batch = pad_fields(slice_batch(batch_slice), self.pad)
                try:
                    with meter().timed(label):
                        made = fn(batch)
                    with meter().timed(TRANSFER if travels else label):
                        values.append(keep(made))
                except Exception as error:
                    blame(error, code, f"step {batch_slice.step} of epoch {batch_slice.epoch}")
                    raise
            return values

        return Collated(block.ids, context.seeded(_COLLATE, label, work), travels)

    def _code(self, context: Context) -> UserCode:
        if isinstance(self.code, UserCode):
            return self.code
        if self.key not in (known := context.cache.collates):
            known[self.key] = self.code.unpack(moves=False)
        return known[self.key]
