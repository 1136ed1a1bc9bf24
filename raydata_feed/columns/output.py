"""Slicing batches out of a block, in the form that the consumer asked for.

This runs once for each batch in the training process, so as much as possible is done once for the
block.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from raydata_feed.columns.advice import require_no_nulls
from raydata_feed.columns.arrow import exported
from raydata_feed.columns.batch import Batch
from raydata_feed.columns.block import Block
from raydata_feed.columns.column import Column, Nullable, cut, take
from raydata_feed.columns.field_type import Slicer, type_of
from raydata_feed.columns.nulls import has_nulls
from raydata_feed.columns.segments import SEGMENTS, pack_field_slicer, with_pack_fields
from raydata_feed.columns.types.compound_type import array_wrapper
from raydata_feed.columns.values import values_of

FRAMEWORKS = ("numpy", "torch", "arrow")


class BatchSlice(NamedTuple):
    """The rows of a block that make one batch, and the attributes of that batch."""

    start: int
    stop: int
    epoch: int
    step: int
    global_rows: int
    loss_scale: float
    global_weight: int
    weight_scale: float

    @classmethod
    def alone(cls, start: int, stop: int, epoch: int = 0) -> "BatchSlice":
        """Return the slice for rows that are not a step of a loader."""
        return cls(start, stop, epoch, 0, stop - start, 1.0, stop - start, 1.0)


def batch_slicer(
    block: Block,
    framework: str,
    kind: type = Batch,
    name_row: Callable[[int], str] = "row {}".format,
) -> Callable[[BatchSlice], Any]:
    """Return a function that makes a `Batch` or a `BatchInfo`, sharing no memory with the block.

    `name_row` takes a row's id, and names it in the error for a null that a batch cannot hold.
    """

    def name_index(row: int) -> str:
        row_id = int(block.ids[row])
        return name_row(row_id) if row_id >= 0 else "the row that pads this rank's last step"

    columns = dict((with_pack_fields(block) if framework == "arrow" else block).columns)
    segments = columns.pop(SEGMENTS, None)
    slice_pack_fields = None if segments is None else pack_field_slicer(segments)
    slicers = [
        (name, _null_slicer(name, column, framework, name_index))
        if framework != "arrow" and has_nulls(column)
        else (name, _slicer(name, column, framework))
        for name, column in columns.items()
    ]
    wrap = array_wrapper(framework)
    slice_ids = _slicer("row_ids", block.ids, "torch" if framework == "torch" else "numpy")
    new: Any = kind.__new__

    def slice_batch(batch_slice: BatchSlice) -> Any:
        batch = new(kind)
        (
            start,
            stop,
            batch.epoch,
            batch.step,
            batch.global_rows,
            batch.loss_scale,
            batch.global_weight,
            batch.weight_scale,
        ) = batch_slice
        for name, slicer in slicers:
            batch[name] = slicer(start, stop)
        if slice_pack_fields:
            batch["segment_ids"], batch["positions"], batch["loss_mask"] = map(
                wrap, slice_pack_fields(start, stop)
            )
        batch.row_ids = slice_ids(start, stop)
        return batch

    return slice_batch


def _null_slicer(
    name: str, column: Column, framework: str, name_row: Callable[[int], str]
) -> Slicer:
    """Return the slicer of a column with nulls. Only a batch that holds one of them can fail."""

    def slice_rows(start: int, stop: int) -> Any:
        rows = cut(column, start, stop)
        require_no_nulls({name: rows}, lambda row: name_row(start + row), "a batch", for_batch=True)
        if isinstance(rows, Nullable):
            return values_of(rows)
        return _slicer(name, rows, framework)(0, len(rows))

    return slice_rows


def _slicer(name: str, column: Column, framework: str) -> Slicer:
    if framework == "arrow":
        return lambda start, stop: exported(name, take(column, np.arange(start, stop)))
    return type_of(column).slicer(name, column, framework)
