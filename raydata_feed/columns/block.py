"""`Block`: the rows that a task takes and returns, which travel between processes as Arrow."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, repeat
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.arrow import from_arrow, to_arrow
from raydata_feed.columns.buffers import Picks, rows_of
from raydata_feed.columns.column import (
    Columns,
    Nested,
    byte_bounds,
    concat,
    cut,
    is_stretch,
    take,
    take_from_each,
)
from raydata_feed.columns.field_type import type_of
from raydata_feed.columns.fit import Sample
from raydata_feed.columns.types import Array, Schema
from raydata_feed.columns.values import values_of
from raydata_feed.usercode.pickling import dumps_each

_SAMPLES = "\0samples"
_TABLE_BITS = 12
_COLUMNS_PER_CHUNK, _WIDEST_FACTOR = 200, 32


@dataclass(frozen=True, eq=False)
class Block:
    """Some rows: a column for each field, and the id of each row."""

    columns: Columns
    ids: Array

    @classmethod
    def of_samples(cls, samples: Iterable[Sample], ids: Array, maker: str) -> "Block":
        """Return a block of pickled samples, which need fit no schema, for a per-row step."""
        return cls({_SAMPLES: pickled(samples, f"a sample from {maker}")}, ids)

    def __len__(self) -> int:
        return len(self.ids)

    def __reduce__(self) -> tuple[Any, ...]:
        # The arrays hold only this block's rows, so a slice does not carry the block it came from.
        arrays = [to_arrow(column, raw=True) for column in (self.ids, *self.columns.values())]
        return _from_record_batch, (pa.RecordBatch.from_arrays(arrays, ["", *self.columns]),)

    @property
    def nbytes(self) -> int:
        return self.ids.nbytes + sum(column.nbytes for column in self.columns.values())

    @property
    def schema(self) -> Schema:
        return {name: type_of(column) for name, column in self.columns.items()}

    def byte_bounds(self) -> Array:
        """Return the offset of each row in bytes, counting 8 bytes for its id."""
        rows = np.arange(len(self) + 1)
        return sum((byte_bounds(column, rows) for column in self.columns.values()), 8 * rows)

    def take(self, rows: Array) -> "Block":
        columns = {name: take(column, rows) for name, column in self.columns.items()}
        return Block(columns, self.ids[rows])

    def cut(self, start: int, stop: int) -> "Block":
        columns = {name: cut(column, start, stop) for name, column in self.columns.items()}
        return Block(columns, self.ids[start:stop])

    def where(self, keep: Array) -> "Block":
        return self if keep.all() else self.take(np.flatnonzero(keep))

    def samples(self) -> Iterator[Sample]:
        """Return an iterator of one new dict for each row, which its user may change."""
        if (pickles := self.columns.get(_SAMPLES)) is not None:
            return map(pickle.loads, values_of(pickles))
        samples: list[Sample] = [{} for _ in range(len(self))]
        for name, column in self.columns.items():
            for sample, value in zip(samples, values_of(column), strict=True):
                sample[name] = value
        samples.reverse()
        # Each sample leaves the list as it is handed out, since its user may add large values.
        return map(list.pop, repeat(samples, len(samples)))


def _from_record_batch(batch: Any) -> Block:
    ids: Any
    ids, *columns = (from_arrow(array, trusted=True) for array in batch.columns)
    return Block(dict(zip(batch.schema.names[1:], columns, strict=True)), ids)


def width_factor(columns: int) -> int:
    """Return how many times larger than usual a chunk with that many columns should be.

    Each column of each chunk has a fixed cost. Saved state depends on the result.
    """
    return min(max(columns // _COLUMNS_PER_CHUNK, 1), _WIDEST_FACTOR)


def pickled(values: Iterable[Any], what: str) -> Nested:
    """Return a binary column with the pickle of each value. `what` names a value in errors."""
    data, offsets = dumps_each(values, what)
    return Nested("binary", np.array(offsets, np.int64), np.frombuffer(data, np.uint8))


def join(blocks: Sequence[Block]) -> Block:
    """Return one block with the rows of all the blocks, in order."""
    blocks = [block for block in blocks if len(block)] or blocks[:1]
    if len(blocks) < 2:
        return blocks[0] if blocks else Block({}, np.zeros(0, np.int64))
    columns = {
        name: concat([block.columns[name] for block in blocks]) for name in blocks[0].columns
    }
    return Block(columns, np.concatenate([block.ids for block in blocks]))


def gather(blocks: Sequence[Block], offsets: Array, rows: Array) -> Block:
    """Return the given rows of the joined blocks, without joining them first.

    `offsets` has the first row of each block in the join, and ends with the total.
    """
    if is_stretch(rows):
        first, stop = int(rows[0]), int(rows[-1]) + 1
        starts = offsets.tolist()
        return join(
            [
                block.cut(max(first - start, 0), min(stop - start, len(block)))
                for block, start in zip(blocks, starts, strict=False)
                if start < stop and first < start + len(block)
            ]
        )
    if len(blocks) == 1 or not len(rows):
        return blocks[0].take(rows)
    targets, parts = by_part(offsets, rows)
    used = [blocks[number] for number, _ in parts]
    picks = Picks(targets, [(number, own) for number, (_, own) in enumerate(parts)])
    columns = {
        name: take_from_each([block.columns[name] for block in used], picks)
        for name in used[0].columns
    }
    return Block(columns, rows_of([block.ids for block in used], picks))


def by_part(offsets: Array, rows: Array) -> Picks:
    """Group rows of a join by the part that holds them. `offsets` says where each part starts."""
    owners = _owners(offsets, rows)
    targets = np.argsort(owners, kind="stable")
    rows = rows.take(targets)
    numbers = np.arange(len(offsets), dtype=owners.dtype)
    bounds = enumerate(pairwise(owners.searchsorted(numbers, sorter=targets).tolist()))
    parts = [(n, rows[start:stop] - offsets[n]) for n, (start, stop) in bounds if stop > start]
    return Picks(targets, parts)


def _owners(offsets: Array, rows: Array) -> Array:
    """Return the part that holds each row, in a dtype small enough for NumPy's radix sort."""
    stops, small = offsets[1:], np.min_scalar_type(len(offsets))
    if len(rows) < 2**_TABLE_BITS:
        return stops.searchsorted(rows, "right").astype(small)
    # A lookup table gives the part of most rows, several times as fast as a binary search.
    shift = max(int(offsets[-1]).bit_length() - _TABLE_BITS, 0)
    firsts = np.arange(0, offsets[-1], 1 << shift)
    table, lasts = (stops.searchsorted(at, "right") for at in (firsts, firsts + (1 << shift) - 1))
    table[table != lasts] = len(offsets)
    owners: Array = table.astype(small).take(rows >> shift)
    unsure = np.flatnonzero(owners == len(offsets))
    owners[unsure] = stops.searchsorted(rows[unsure], "right")
    return owners
