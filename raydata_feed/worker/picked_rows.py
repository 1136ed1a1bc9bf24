"""`PickedBlock`, whose large values go from where they lie straight to a per-row function."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raydata_feed.columns.block import Block, gather
from raydata_feed.columns.column import Column, Columns, Compound
from raydata_feed.columns.fit import Sample
from raydata_feed.columns.types import Array, Pixels

_LARGE_ROW_BYTES = 2**15
"""Smaller values are gathered together faster than they are looked up one by one."""


@dataclass(frozen=True, eq=False)
class PickedBlock(Block):
    """Rows of other blocks, for a loop over their samples and for nothing else.

    A function gets its own copy of each value, so a gather before that would be a second one. The
    column of a large field therefore holds only indices into its list of `views`.
    """

    views: dict[str, list[Array]]
    large_row_bytes: int
    """This is the mean size of the large fields in one row."""

    @property
    def nbytes(self) -> int:
        return super().nbytes + len(self) * self.large_row_bytes

    def cut(self, start: int, stop: int) -> "PickedBlock":
        part = super().cut(start, stop)
        return replace(self, columns=part.columns, ids=part.ids)

    def samples(self) -> Iterator[Sample]:
        return map(self._filled, super().samples())

    def _filled(self, sample: Sample) -> Sample:
        for name, views in self.views.items():
            sample[name] = views[sample[name]].copy()
        return sample


def large_fields(parts: Sequence[Columns]) -> dict[str, int]:
    """Return the mean size of each field that a `PickedBlock` of these parts leaves in place."""
    sizes = {}
    for name in parts[0]:
        columns = [part[name] for part in parts]
        if all(map(_can_stay, columns)):
            sizes[name] = sum(c.nbytes for c in columns) // max(sum(map(len, columns)), 1)
    return {name: size for name, size in sizes.items() if size >= _LARGE_ROW_BYTES}


def pick(blocks: Sequence[Block], offsets: Array, rows: Array) -> Block:
    """Return what `gather` does, as a `PickedBlock` if any field is large."""
    owners = offsets.searchsorted(rows, "right") - 1
    # A block that holds none of the rows may lack the columns.
    used = [blocks[number].columns for number in np.unique(owners).tolist()]
    if not (large := large_fields(used)):
        return gather(blocks, offsets, rows)
    rest = [Block({n: c for n, c in b.columns.items() if n not in large}, b.ids) for b in blocks]
    small, numbers = gather(rest, offsets, rows), np.arange(len(rows))
    where = list(zip(owners.tolist(), (rows - offsets[owners]).tolist(), strict=True))
    return PickedBlock(
        {name: small.columns.get(name, numbers) for name in used[0]},
        small.ids,
        {name: [_view(blocks[n].columns[name], row) for n, row in where] for name in large},
        sum(large.values()),
    )


def _can_stay(column: Column) -> bool:
    is_pixels = isinstance(column, Compound) and isinstance(column.kind, Pixels)
    return is_pixels or type(column) is np.ndarray


def _view(column: Any, row: int) -> Array:
    view: Array = column.kind.view_of(column, row) if isinstance(column, Compound) else column[row]
    return view
