"""The fields that `pack` adds, from the lengths of each row's segments.

They are twice the size of the tokens. So where no step needs them, a block travels with the
lengths alone, and each batch gets them as it is cut.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.column import offsets_of
from raydata_feed.columns.types import Array

SEGMENTS = "\0segments"
"""A sequence for each row: the length of each segment, and then of its padding."""
MARKS = {"segment_ids": "int32", "positions": "int32", "loss_mask": "bool"}


def mark_cutter(segments: Any) -> Callable[[int, int], tuple[Array, Array, Array]]:
    """From a stretch of rows to their `MARKS`."""
    offsets, lengths, totals = segments.offsets, segments.items, offsets_of(segments.items)
    firsts, length = offsets[:-1].repeat(np.diff(offsets)), int(totals[offsets[1]])
    numbers = (np.arange(1, len(lengths) + 1) - firsts).astype(np.int32)
    starts = (totals[:-1] - totals[firsts]).astype(np.int32)
    # Padding "starts" past the row's end, so its positions come out negative.
    numbers[offsets[1:] - 1], starts[offsets[1:] - 1] = 0, length
    places, lasts = np.arange(length, dtype=np.int32), totals[1:] - 1

    def cut_marks(start: int, stop: int) -> tuple[Array, Array, Array]:
        own = slice(offsets.item(start), offsets.item(stop))
        counts = lengths[own]
        positions = starts[own].repeat(counts).reshape(-1, length)
        np.subtract(places, positions, out=positions)
        loss_mask = positions >= 0
        positions[~loss_mask] = 0
        loss_mask.put(lasts[own] - start * length, False)
        return numbers[own].repeat(counts).reshape(-1, length), positions, loss_mask

    return cut_marks


def with_marks(block: Block) -> Block:
    columns = dict(block.columns)
    if (segments := columns.pop(SEGMENTS, None)) is None:
        return block
    marks = dict(zip(MARKS, mark_cutter(segments)(0, len(block)), strict=True))
    return Block({**columns, **marks}, block.ids)
