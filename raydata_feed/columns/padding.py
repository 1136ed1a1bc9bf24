"""Measuring how much of a block's batches is padding, or would be after `Ragged.pad`."""

from collections.abc import Iterator

import numpy as np

from raydata_feed.columns.arrays import Array
from raydata_feed.columns.block import Block
from raydata_feed.columns.column import Nested
from raydata_feed.columns.segments import SEGMENTS

PACKED = "packed rows"


def padding_in(block: Block, offsets: Array, is_packed: bool) -> Iterator[tuple[str, int, int]]:
    """Yield the name, the padding cells and the total cells of each field that can be padded.

    `offsets` divides the rows into batches, each of which is as wide as its longest sequence.
    """
    segments, numbers = block.columns.get(SEGMENTS), block.columns.get("segment_ids")
    if isinstance(segments, Nested) and isinstance(lengths := segments.items, np.ndarray):
        yield PACKED, int(lengths[segments.offsets[1:] - 1].sum()), int(lengths.sum())
    elif is_packed and isinstance(numbers, np.ndarray):
        yield PACKED, numbers.size - int(np.count_nonzero(numbers)), numbers.size
    for name, column in () if is_packed else block.columns.items():
        is_flat = isinstance(column, Nested) and isinstance(column.items, np.ndarray)
        if is_flat and isinstance(column, Nested) and column.kind == "sequence":
            widths = np.maximum.reduceat(np.diff(column.offsets), offsets[:-1])
            cells = int(widths @ np.diff(offsets))
            yield name, cells - len(column.items), cells
