"""Columns that have the shapes of some rows and no values, by which the rows can be weighed."""

from typing import Any

import numpy as np

from raydata_feed.columns.column import Column, Nested, offsets_of
from raydata_feed.columns.types import Array, Binary, Dense, FieldType, Sequence, Text


def plain_item(kind: FieldType) -> np.dtype[Any] | None:
    """Return the dtype of the numbers, if the rows are arrays of numbers or sequences of those."""
    if isinstance(kind, Sequence) and isinstance(kind.item, Dense):
        return kind.item.dtype
    return kind.dtype if isinstance(kind, Dense) and kind.shape else None


def blank_rows(kind: FieldType, lengths: Array) -> Column:
    """Return rows of zeros that take no memory, for text, bytes or a type with a `plain_item`."""
    if isinstance(kind, Dense):
        return np.broadcast_to(np.zeros((), kind.dtype), (len(lengths), *kind.shape))
    offsets = offsets_of(lengths)
    if isinstance(kind, Text | Binary):
        return Nested(kind.tag, offsets, np.broadcast_to(np.uint8(0), offsets[-1]))
    assert isinstance(kind, Sequence) and isinstance(kind.item, Dense)
    items = np.broadcast_to(np.zeros((), kind.item.dtype), (offsets[-1], *kind.item.shape))
    return Nested("sequence", offsets, items)
