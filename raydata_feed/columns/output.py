"""Slicing batches out of a block, in the form that the consumer asked for.

This runs once for each batch in the training process, so as much as possible is done once for the
block.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from raydata_feed.columns.advice import require_no_nulls
from raydata_feed.columns.arrays import Array
from raydata_feed.columns.arrow import exported
from raydata_feed.columns.batch import Batch
from raydata_feed.columns.block import Block
from raydata_feed.columns.column import Column, Nested, Nullable, cut, offsets_of, take
from raydata_feed.columns.field_type import Slicer, type_of
from raydata_feed.columns.nulls import has_nulls
from raydata_feed.columns.padding import (
    PadValues,
    is_flat,
    pad_batches,
    pad_fields,
    require_paddable_block,
)
from raydata_feed.columns.ragged import unchecked
from raydata_feed.columns.segments import SEGMENTS, pack_field_slicer, with_pack_fields
from raydata_feed.columns.types.compound_type import array_wrapper
from raydata_feed.columns.values import values_of
from raydata_feed.primitives.batch_memory import BatchMemory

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


def batches_of(
    block: Block,
    slices: list[BatchSlice],
    framework: str,
    name_row: Callable[[int], str],
    pad: PadValues,
    memory: BatchMemory,
) -> Iterator[Batch]:
    """Return the batches of these neighbouring slices, each of which may be taken only once.

    Their large fields are views of `memory`, into which the rows of all of them are copied at once,
    unless they lie there already. The fields of `pad` are padded for all of them at once too.
    """
    require_paddable_block(block, pad)
    first = slices[0].start
    block = block.cut(first, slices[-1].stop)
    offsets = np.array([first, *(each.stop for each in slices)]) - first
    slicers: dict[str, Slicer] = {}
    for name, column in block.columns.items() if framework != "arrow" else ():
        if name == SEGMENTS:
            continue
        if name in pad and isinstance(column, Nested) and is_flat(column):
            slicers |= _padded_slicers(name, column, offsets, pad[name], framework, memory)
        elif slicer := _view_slicer(name, column, len(slices), framework, memory):
            slicers[name] = slicer
    slice_ids = _view_slicer("row_ids", block.ids, len(slices), framework, memory)
    slice_batch = batch_slicer(block, framework, Batch, name_row, first, slicers, slice_ids)
    if rest := {name: value for name, value in pad.items() if f"{name}_mask" not in slicers}:
        return (pad_fields(slice_batch(each), rest) for each in slices)
    return map(slice_batch, slices)


def _view_slicer(
    name: str, column: Column, batches: int, framework: str, memory: BatchMemory
) -> Slicer | None:
    """Return a slicer that copies nothing, if the column is a large array or a sequence of one."""
    items: Any = column.items if isinstance(column, Nested) and is_flat(column) else column
    if framework == "arrow" or not isinstance(items, np.ndarray):
        return None
    if (shared := memory.shared(items, batches)) is None:
        return None
    array, wrap = _for_framework(name, shared, framework), array_wrapper(framework)
    if not isinstance(column, Nested):
        return lambda start, stop: wrap(array[start:stop])
    offsets, wrap_later = column.offsets, wrap if framework == "torch" else None

    def slice_sequences(start: int, stop: int) -> Any:
        own = offsets[start : stop + 1]
        start, stop = own.item(0), own.item(-1)
        return unchecked(array[start:stop], [own - start], wrap_later)

    return slice_sequences


def _padded_slicers(
    name: str, column: Nested, offsets: Array, value: Any, framework: str, memory: BatchMemory
) -> dict[str, Slicer]:
    """Return the slicers of a padded field and of its mask, for the batches that `offsets` has."""
    items: Any = column.items
    column = Nested(column.kind, column.offsets, _for_framework(name, items, framework))
    cells, mask, widths = pad_batches(column, offsets, value, memory)
    bounds, wrap = offsets_of(widths * np.diff(offsets)).tolist(), array_wrapper(framework)
    where = zip(map(slice, bounds, bounds[1:]), widths.tolist(), strict=True)
    by_start = dict(zip(offsets.tolist(), where, strict=False))

    def slicer(array: Array) -> Slicer:
        shared, item = memory.shared(array, len(widths)), array.shape[1:]

        def slice_rows(start: int, stop: int) -> Any:
            own, width = by_start[start]
            rows = array[own].copy() if shared is None else shared[own]
            return wrap(rows.reshape(stop - start, width, *item))

        return slice_rows

    return {name: slicer(cells), f"{name}_mask": slicer(mask)}


def _for_framework(name: str, array: Array, framework: str) -> Array:
    """Return a view of the array with the dtype that the framework's batches have."""
    no_rows: Array = type_of(array).item_slicer(name, array, framework)(0, 0)
    return array.view(no_rows.dtype)


def batch_slicer(
    block: Block,
    framework: str,
    kind: type = Batch,
    name_row: Callable[[int], str] = "row {}".format,
    first: int = 0,
    given: Mapping[str, Slicer] = {},
    given_ids: Slicer | None = None,
) -> Callable[[BatchSlice], Any]:
    """Return a function that makes a `Batch` or a `BatchInfo`, sharing no memory with the block.

    `name_row` takes a row's id, and names it in the error for a null that a batch cannot hold.
    The block's first row is row `first` of the slices. The `given` slicers, which may share memory,
    replace those of their fields, and `given_ids` that of the row ids.
    """

    def name_index(row: int) -> str:
        row_id = int(block.ids[row])
        return name_row(row_id) if row_id >= 0 else "the row that pads this rank's last step"

    columns = dict((with_pack_fields(block) if framework == "arrow" else block).columns)
    segments = columns.pop(SEGMENTS, None)
    slice_pack_fields = None if segments is None else pack_field_slicer(segments)
    by_name = {
        name: given.get(name)
        or (
            _null_slicer(name, column, framework, name_index)
            if framework != "arrow" and has_nulls(column)
            else _slicer(name, column, framework)
        )
        for name, column in columns.items()
    }
    slicers = list({**by_name, **given}.items())
    wrap = array_wrapper(framework)
    slice_ids = given_ids or _slicer("row_ids", block.ids, framework.replace("arrow", "numpy"))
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
        start, stop = start - first, stop - first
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
