"""Batches cut from a block, in the form that the consumer asked for.

This runs once for each batch in the training process, so all that can be is decided per block.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from raydata_feed.columns.arrow import to_arrow
from raydata_feed.columns.batch import Batch
from raydata_feed.columns.block import Block
from raydata_feed.columns.column import Column, Nested, cut, take, values_of
from raydata_feed.columns.ragged import unchecked
from raydata_feed.columns.types import Array
from raydata_feed.errors import SchemaError

FRAMEWORKS = ("numpy", "torch", "arrow")
_Cut = Callable[[int, int], Any]


class Stamp(NamedTuple):
    """A batch's rows in its block, and its attributes."""

    start: int
    stop: int
    epoch: int
    step: int
    global_rows: int
    loss_scale: float


def batch_cutter(block: Block, framework: str, kind: type = Batch) -> Callable[[Stamp], Any]:
    """A function that makes a `Batch`, or a `BatchInfo`, which shares no memory with the block."""
    cuts = [(name, _cutter(name, column, framework)) for name, column in block.columns.items()]
    cut_ids = _cutter("row_ids", block.ids, "torch" if framework == "torch" else "numpy")
    new: Any = kind.__new__

    def cut_batch(stamp: Stamp) -> Any:
        batch = new(kind)
        start, stop, batch.epoch, batch.step, batch.global_rows, batch.loss_scale = stamp
        for name, cut_column in cuts:
            batch[name] = cut_column(start, stop)
        batch.row_ids = cut_ids(start, stop)
        return batch

    return cut_batch


def _cutter(name: str, column: Column, framework: str) -> _Cut:
    if framework == "arrow":
        return lambda start, stop: to_arrow(take(column, np.arange(start, stop)))
    if isinstance(column, Nested):
        if column.kind == "sequence":
            return _sequence_cutter(name, column, framework)
        return lambda start, stop: values_of(cut(column, start, stop))
    if framework == "numpy":
        return lambda start, stop: column[start:stop].copy()
    from torch import from_numpy

    array = _for_torch(name, column)
    return lambda start, stop: from_numpy(array[start:stop].copy())


def _for_torch(name: str, array: Array) -> Array:
    if array.dtype.char in "gG":
        raise SchemaError(
            f"field {name!r} is {array.dtype}, which torch lacks; declare a narrower type with "
            "schema="
        )
    # By name, since torch refuses NumPy's second spelling of 64-bit integers.
    return array.view(np.int64 if array.dtype.kind in "mM" else array.dtype.name)


def _sequence_cutter(name: str, column: Column, framework: str) -> _Cut:
    levels = []
    while isinstance(column, Nested) and column.kind == "sequence":
        levels.append(column.offsets)
        column = column.items
    wrap: Any = None
    if framework == "torch":
        from torch import from_numpy as wrap

        column = column if isinstance(column, Nested) else _for_torch(name, column)
    cut_values = _cutter(name, column, "numpy")

    def cut_sequences(start: int, stop: int) -> Any:
        offsets = []
        for level in levels:
            part = level[start : stop + 1]
            start, stop = part.item(0), part.item(-1)
            offsets.append(part - start)
        return unchecked(cut_values(start, stop), offsets, wrap)

    return cut_sequences
