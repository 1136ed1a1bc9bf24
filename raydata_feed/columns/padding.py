"""Padding the fields that a loader's `pad=` names, and measuring how much padding batches have."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from raydata_feed.columns.arrays import Array
from raydata_feed.columns.block import Block
from raydata_feed.columns.column import Column, Nested
from raydata_feed.columns.field_type import innermost, type_of
from raydata_feed.columns.ragged import Ragged, padding_value
from raydata_feed.columns.segments import PACK_FIELDS, SEGMENTS
from raydata_feed.columns.types import Dense, Schema
from raydata_feed.errors import ArgumentTypeError, SchemaError
from raydata_feed.primitives.arguments import require_fields
from raydata_feed.primitives.batch_memory import BatchMemory

PadValues = Mapping[str, Any]
"""It has the number with which to pad each of some fields."""
PACKED = "packed rows"


class PaddedBatches(NamedTuple):
    """The padded arrays of some batches and their masks, each flattened and all joined."""

    cells: Array
    mask: Array
    widths: Array


def checked_pad(given: Any, framework: str) -> PadValues:
    """Return a loader's `pad=` as a dict."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(
        isinstance(name, str) and isinstance(value, int | float | complex | np.number | np.bool_)
        for name, value in given.items()
    ):
        raise ArgumentTypeError(
            f'pad must be a dict of field name to number, such as {{"ids": 0}}, not {given!r}'
        )
    if given and framework == "arrow":
        raise ArgumentTypeError('pad needs framework="numpy" or "torch"')
    return dict(given)


def require_paddable(schema: Schema, pad: PadValues) -> None:
    """Raise unless each field of `pad` is a sequence of numbers, and its mask's name is free."""
    require_fields(pad, schema, "pad", "the feed")
    for name in pad:
        kind = schema[name]
        if not isinstance(innermost(kind), Dense) or (isinstance(kind, Dense) and not kind.shape):
            raise SchemaError(f"pad needs sequences of numbers, but field {name!r} is {kind!r}")
        if f"{name}_mask" in schema:
            raise SchemaError(
                f"pad would replace field '{name}_mask' with the mask of {name!r}; rename that "
                "field, or drop it with select"
            )


def require_paddable_block(block: Block, pad: PadValues) -> None:
    if pad:
        columns = block.columns.items()
        require_paddable({n: type_of(column) for n, column in columns if n != SEGMENTS}, pad)


def is_flat(column: Column) -> bool:
    """Tell whether the column has sequences of one level, whose items are numbers or arrays."""
    is_sequence = isinstance(column, Nested) and column.kind == "sequence"
    return is_sequence and isinstance(getattr(column, "items", None), np.ndarray)


def pad_batches(column: Nested, offsets: Array, value: Any, memory: BatchMemory) -> PaddedBatches:
    """Pad all batches of a flat column at once. `offsets` divides its rows into batches."""
    items: Any = column.items
    widths, runs = _widths(column, offsets), np.empty((len(column), 2), np.int64)
    runs[:, 0] = np.diff(column.offsets)
    runs[:, 1] = widths.repeat(np.diff(offsets)) - runs[:, 0]
    mask = np.tile([True, False], len(column)).repeat(runs.reshape(-1))
    memory.adopt(mask)
    cells = memory.empty((len(mask), *items.shape[1:]), items.dtype)
    if any((fill := padding_value(value, items.dtype)).tobytes()):
        cells.fill(fill)
    else:  # This is twice as fast.
        cells.reshape(-1).view(np.uint8).fill(0)
    if items.ndim > 1 and items.size:  # NumPy is far faster with one axis.
        item = np.dtype((np.void, items[0].nbytes))
        flat = np.ascontiguousarray(items).reshape(-1).view(item)
        cells.reshape(-1).view(item)[mask] = flat
    else:
        cells[mask] = items
    return PaddedBatches(cells, mask, widths)


def padded_bytes(block: Block, offsets: Array, pad: PadValues) -> Array:
    """Return the size of each batch's flat fields once they are padded."""
    nbytes = np.zeros(len(offsets) - 1, np.int64)
    for column in map(block.columns.get, pad):
        if isinstance(column, Nested) and is_flat(column):
            items: Any = column.items
            cell = 1 + items.itemsize * math.prod(items.shape[1:])
            nbytes += _widths(column, offsets) * np.diff(offsets) * cell
    return nbytes


def pad_fields(batch: Any, pad: PadValues) -> Any:
    """Pad these fields of one batch, of any number of levels, and return the batch."""
    for name, value in pad.items():
        if isinstance(column := batch[name], Ragged):
            batch[name], batch[f"{name}_mask"] = column.pad(value)
        elif _is_packed(batch, column):
            batch[f"{name}_mask"] = batch["segment_ids"] > 0
        elif isinstance(column, np.ndarray):  # Rows of equal length make a dense field.
            batch[f"{name}_mask"] = np.ones(column.shape[:2], bool)
        else:
            batch[f"{name}_mask"] = column.new_ones(column.shape[:2], dtype=bool)
    return batch


def _is_packed(batch: Any, column: Any) -> bool:
    """Tell whether a dense column is one that `pack` has filled, and so has padding already."""
    return all(getattr(batch.get(name), "shape", None) == column.shape[:2] for name in PACK_FIELDS)


def _widths(column: Nested, offsets: Array) -> Array:
    widths: Array = np.maximum.reduceat(np.diff(column.offsets), offsets[:-1])
    return widths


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
        if isinstance(column, Nested) and is_flat(column):
            cells = int(_widths(column, offsets) @ np.diff(offsets))
            yield name, cells - len(column.items), cells
