"""Computing the fields that `pack` adds from the lengths of each row's segments.

These fields are twice the size of the tokens. So where no step needs them, a block travels with the
lengths alone, and each batch gets the fields when it is sliced from the block.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from raydata_feed.columns.arrays import Array
from raydata_feed.columns.block import Block
from raydata_feed.columns.column import offsets_of

SEGMENTS = "\0segments"
"""This hidden field has, for each row, the length of each segment and then that of the padding."""
PACK_FIELDS = {"segment_ids": "int32", "positions": "int32", "loss_mask": "bool"}
"""These are the fields that `pack` adds, with their dtypes."""


def pack_field_slicer(segments: Any) -> Callable[[int, int], tuple[Array, Array, Array]]:
    """Return a function that computes the `PACK_FIELDS` of the rows from `start` to `stop`."""
    offsets, lengths, totals = segments.offsets, segments.items, offsets_of(segments.items)
    firsts, length = offsets[:-1].repeat(np.diff(offsets)), int(totals[offsets[1]])
    numbers = (np.arange(1, len(lengths) + 1) - firsts).astype(np.int32)
    starts = (totals[:-1] - totals[firsts]).astype(np.int32)
    # Padding "starts" past the row's end, so its positions come out negative.
    numbers[offsets[1:] - 1], starts[offsets[1:] - 1] = 0, length
    positions_in_row, lasts = np.arange(length, dtype=np.int32), totals[1:] - 1

    def slice_pack_fields(start: int, stop: int) -> tuple[Array, Array, Array]:
        own = slice(offsets.item(start), offsets.item(stop))
        counts = lengths[own]
        positions = starts[own].repeat(counts).reshape(-1, length)
        np.subtract(positions_in_row, positions, out=positions)
        loss_mask = positions >= 0
        positions[~loss_mask] = 0
        loss_mask.put(lasts[own] - start * length, False)
        return numbers[own].repeat(counts).reshape(-1, length), positions, loss_mask

    return slice_pack_fields


def with_pack_fields(block: Block) -> Block:
    """Return the block with the `PACK_FIELDS` in place of its `SEGMENTS`, if it has those."""
    columns = dict(block.columns)
    if (segments := columns.pop(SEGMENTS, None)) is None:
        return block
    added = dict(zip(PACK_FIELDS, pack_field_slicer(segments)(0, len(block)), strict=True))
    return Block({**columns, **added}, block.ids)
