"""`ColumnWriter`, which copies large arrays from users' functions straight into their columns."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from raydata_feed.columns.arrays import Array, as_array
from raydata_feed.columns.block import Block, join
from raydata_feed.columns.column import Columns, concat, take
from raydata_feed.columns.fit import Sample
from raydata_feed.columns.samples import detached_sample
from raydata_feed.columns.types import Dense, Schema

_LARGE_ROW_BYTES = 2**13
"""Smaller rows are stacked together faster than they are written one by one."""


class ColumnWriter:
    """It holds the columns of a block's large dense fields, and fills them in order.

    A function may refill the array that it has returned, so each result must be copied at once.
    That copy is the only one, unless the value needs a cast or is null.
    """

    def __init__(self, schema: Schema, most_rows: int) -> None:
        self._schema = schema
        self._arrays = {
            name: np.empty((most_rows, *kind.shape), kind.dtype)
            for name, kind in schema.items()
            if isinstance(kind, Dense) and _row_bytes(kind) >= _LARGE_ROW_BYTES
        }
        self.restart()

    def __bool__(self) -> bool:
        return bool(self._arrays)

    def restart(self) -> None:
        """Make the next row the first one."""
        self._rows = self._taken = 0
        self._missed: set[str] = set()

    def spare(self) -> "ColumnWriter":
        """Return a writer for one row that is no part of the block."""
        return ColumnWriter(self._schema, 1)

    def add_sample(self, sample: Sample) -> Sample:
        """Return a copy of the sample whose large arrays are the next row of their columns."""
        rest, written = sample.copy(), {}
        for name, array in self._arrays.items():
            value, row = _plain(sample.get(name)), array[self._rows]
            if type(value) is np.ndarray and value.shape == row.shape and value.dtype == row.dtype:
                row[...] = value
                rest[name], written[name] = None, row
            else:
                self._missed.add(name)
        self._rows += 1
        return detached_sample(rest) | written

    def take_written(self) -> Columns:
        """Return the columns that hold all the samples which were added since the last call."""
        rows, missed = slice(self._taken, self._rows), self._missed
        self._taken, self._missed = self._rows, set()
        return {name: array[rows] for name, array in self._arrays.items() if name not in missed}

    def add_columns(self, columns: Columns, ids: Array) -> Block:
        """Return a copy of these columns of the schema, whose large ones are the next rows."""
        rows, copies = slice(self._rows, self._rows + len(ids)), Columns()
        self._rows = rows.stop
        for name, column in columns.items():
            if name in self._arrays and isinstance(column, np.ndarray):
                copies[name] = written = self._arrays[name][rows]
                written[...] = column
            else:
                copies[name] = take(column, np.arange(len(ids)))
        return Block(copies, ids)

    def joined(self, blocks: Sequence[Block]) -> Block:
        """Return one block of all rows that were added, given the blocks that hold them."""
        if not (self._arrays and self._rows):
            return join(blocks)
        blocks = list(filter(len, blocks))
        columns = {name: self._column(name, blocks) for name in blocks[0].columns}
        return Block(columns, np.concatenate([block.ids for block in blocks]))

    def _column(self, name: str, blocks: Sequence[Block]) -> Any:
        parts, array = [block.columns[name] for block in blocks], self._arrays.get(name)
        if array is None or any(getattr(part, "base", None) is not array for part in parts):
            return concat(parts)
        # A view would also hold the memory of the rows that were dropped.
        return array[: self._rows] if 2 * self._rows > len(array) else array[: self._rows].copy()


def dense_row_bytes(schema: Schema) -> int:
    """Return the size of one row of the schema's dense fields."""
    return sum(_row_bytes(kind) for kind in schema.values() if isinstance(kind, Dense))


def _row_bytes(kind: Dense) -> int:
    return kind.dtype.itemsize * math.prod(kind.shape)


def _plain(value: Any) -> Any:
    """Return a tensor, an image or a memmap as an array. A masked array may hold nulls."""
    kind = type(value)
    if issubclass(kind, np.ndarray):
        return np.asarray(value) if kind is np.memmap else value
    is_array = hasattr(kind, "is_sparse_csr") or hasattr(kind, "__array_interface__")
    return as_array(value) if is_array else value
