"""The sequence type: any number of items of another type. Its column is `Nested`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import chain, pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from raydata_feed.columns.arrays import Array
from raydata_feed.columns.arrow import (
    field_type,
    from_arrow_as,
    from_fixed_lists,
    is_list,
    is_list_of_objects,
    to_arrow,
)
from raydata_feed.columns.arrow_numbers import offsets_from_arrow
from raydata_feed.columns.buffers import as_buffer
from raydata_feed.columns.build import LIST_CLASSES, as_plain, build, build_at_once, filled
from raydata_feed.columns.cast import cast, wrong_type
from raydata_feed.columns.column import Column, Nested, Nullable, cut, offsets_of
from raydata_feed.columns.field_type import (
    CandidateType,
    FieldType,
    Slicer,
    innermost,
    is_list_fill,
    type_of,
)
from raydata_feed.columns.infer import NoFieldType, infer_value, resolve, unify
from raydata_feed.columns.mismatch import MOST_DEPTH, Mismatch
from raydata_feed.columns.ragged import unchecked
from raydata_feed.columns.types.dense_type import Dense, dense, is_untyped_empty
from raydata_feed.columns.types.json_type import Json
from raydata_feed.columns.values import values_of
from raydata_feed.errors import ArgumentTypeError

_ROW_CLASSES = {np.ndarray, *LIST_CLASSES}


@dataclass(frozen=True)
class SequenceCandidate(CandidateType):
    """A sequence whose item type is None for as long as no item has been seen."""

    item: CandidateType | None

    @property
    def is_open(self) -> bool:
        return self.item is None or self.item.is_open

    def resolve(self) -> "Sequence":
        return Sequence(resolve(self.item))


@dataclass(frozen=True, repr=False)
class Sequence(FieldType):
    """The type of a field whose rows each hold any number of items of one type."""

    item: FieldType

    tag = "sequence"
    fill_example = "[]"
    blank = ()
    holds_null_items = True
    is_shown_by_values = False

    def __repr__(self) -> str:
        if isinstance(self.item, Dense) and not self.item.shape:
            return f'rf.sequence("{self.item.dtype}")'
        return f"rf.sequence({self.item!r})"

    @classmethod
    def infer(cls, value: Any) -> CandidateType | None:
        if isinstance(value, np.ndarray) and is_untyped_empty(value):
            return SequenceCandidate(None)
        if not isinstance(value, list | tuple | range):
            return None
        if _starts_too_deep(value):
            return Json()  # Building the column then names the row and the limit.
        if set(map(type, value)) in ({int}, {float}, {str}):
            value = min(value), max(value)  # A type that holds these two holds all the others.
        item = reduce(unify, map(infer_value, value), None)
        if item is not None and not (kind := item.resolve()).can_be_item:
            raise NoFieldType(f"a list of {kind.tag}s, which no field type holds")
        return _list_of(item)

    @classmethod
    def unify(cls, one: CandidateType, other: CandidateType) -> CandidateType | None:
        """Arrays of different lengths are sequences too."""
        if isinstance(one, Dense) and isinstance(other, Dense) and one.shape == other.shape:
            return None
        if (first := _as_sequence(one)) and (second := _as_sequence(other)):
            return _list_of(unify(first.item, second.item))
        return None

    def as_candidate(self) -> SequenceCandidate:
        return SequenceCandidate(self.item.as_candidate())

    @classmethod
    def of_column(cls, column: Nested) -> "Sequence":
        return Sequence(type_of(column.items))

    def empty(self) -> Nested:
        return Nested("sequence", np.zeros(1, np.int64), self.item.empty())

    def build(self, values: list[Any], classes: set[type]) -> Nested:
        values, classes = as_plain(values, classes)
        if not classes <= _ROW_CLASSES:
            raise Mismatch.of_value(values[0])
        try:
            offsets = offsets_of(np.fromiter(map(len, values), np.int64, len(values)))
        except TypeError:
            raise Mismatch.of_value(values[0]) from None
        if classes == {np.ndarray} and len({(row.dtype, row.shape[1:]) for row in values}) == 1:
            joined = np.concatenate(values)
            if joined.dtype.kind not in "OUST":
                return Nested("sequence", offsets, cast(joined, self.item))
        # A single row is the caller's last attempt, so its items may be built one by one too.
        build_items = build if len(values) == 1 else build_at_once
        items = build_items(list(chain.from_iterable(values)), self.item)
        return Nested("sequence", offsets, items)

    @property
    def needs_check(self) -> bool:
        return self.item.needs_check

    def cast(self, column: Column) -> Nested:
        if isinstance(column, np.ndarray) and column.ndim > 1:
            rows, length, *rest = column.shape
            offsets = np.arange(rows + 1) * length
            column = Nested("sequence", offsets, column.reshape(rows * length, *rest))
        if not isinstance(column, Nested) or column.kind != "sequence":
            raise wrong_type(column)
        try:
            return Nested("sequence", column.offsets, cast(column.items, self.item))
        except Mismatch as mismatch:
            raise mismatch.within(column.offsets) from None

    def fill_value(self, fill: Any) -> Any:
        """A value for the items also turns a null row into an empty one."""
        return fill if is_list_fill(fill) else []

    def fill_items(self, value: list[Any] | tuple[Any, ...], fill: Any) -> Any:
        return [filled(item, self.item, fill) for item in value]

    def to_values(self, column: Nested) -> list[Any]:
        items, bounds = values_of(column.items), pairwise(column.offsets.tolist())
        if not isinstance(column.items, Nullable):
            return [items[start:stop] for start, stop in bounds]
        # A row with no null must look the same whichever rows share its column.
        present, ends = values_of(column.items.present), column.items.offsets[column.offsets]
        return [
            present[first:last] if last - first == stop - start else items[start:stop]
            for (start, stop), (first, last) in zip(bounds, pairwise(ends.tolist()), strict=True)
        ]

    def weights(self, column: Nested, rows: Array) -> Array:
        """A sequence weighs its number of innermost items."""
        starts, stops = rows, rows + 1
        for level in _levels(column)[0]:
            starts, stops = level[starts], level[stops]
        lengths: Array = stops - starts
        return lengths

    def slicer(self, name: str, column: Nested, framework: str) -> Slicer:
        """The only nulls in the column are innermost items, of a type that `batches_nulls`."""
        levels, items = _levels(column)
        slice_items: Slicer
        if isinstance(items, Nullable):
            slice_items = lambda start, stop: values_of(cut(items, start, stop))  # noqa: E731
        else:
            slice_items = innermost(self).item_slicer(name, items, framework)
        wrap: Any = None
        if framework == "torch":
            from torch import from_numpy as wrap

        def slice_sequences(start: int, stop: int) -> Any:
            offsets = []
            for level in levels:
                part = level[start : stop + 1]
                start, stop = part.item(0), part.item(-1)
                offsets.append(part - start)
            return unchecked(slice_items(start, stop), offsets, wrap)

        return slice_sequences

    @classmethod
    def of_arrow(cls, arrow_type: Any) -> "Sequence | None":
        if not is_list(arrow_type) or is_list_of_objects(arrow_type):
            return None
        item = field_type(arrow_type.value_type)
        return Sequence(item) if item and item.can_be_item else None

    def to_arrow(self, column: Nested, raw: bool) -> Any:
        items, buffers = to_arrow(column.items, raw=raw), [None, as_buffer(column.offsets)]
        lists = pa.large_list(items.type)
        return pa.Array.from_buffers(lists, len(column), buffers, children=[items])

    def from_arrow(self, array: Any, fill: Any, trusted: bool) -> Nested:
        if isinstance(array, pa.FixedSizeListArray):
            offsets = np.arange(len(array) + 1) * array.type.list_size
            return Nested("sequence", offsets, from_fixed_lists(array, self.item, fill, trusted))
        is_large = isinstance(array, pa.LargeListArray)
        offsets = offsets_from_arrow(array, np.int64 if is_large else np.int32)
        first, last = int(offsets[0]), int(offsets[-1])
        offsets = offsets - first if first else offsets
        try:
            items = from_arrow_as(array.values.slice(first, last - first), self.item, fill, trusted)
        except Mismatch as mismatch:
            raise mismatch.within(offsets) from None
        return Nested("sequence", offsets, items)

    def to_json(self) -> dict[str, Any]:
        return {"type": self.tag, "item": self.item.to_json()}

    @classmethod
    def from_json(cls, entry: Any, parse: Callable[[Any], FieldType]) -> "Sequence | None":
        return sequence(parse(entry["item"])) if "item" in entry else None


def sequence(item: FieldType | npt.DTypeLike) -> Sequence:
    """Return the field type of a list that has any number of items of one type.

    In a batch, such a field is a `Ragged`.

    Args:
        item: The type of each item, which is a dtype or a field type other than a graph.

    Returns:
        A field type, for `schema=`.

    Raises:
        ArgumentError: If `item` is a graph type, or is neither a dtype nor a field type.

    Example:
        >>> rf.from_arrays({"ids": [[1, 2], [3]]}, schema={"ids": rf.sequence("int32")}).schema
        {'ids': rf.sequence("int32")}
    """
    kind = item if isinstance(item, FieldType) else dense(item)
    if not kind.can_be_item:
        raise ArgumentTypeError(
            f"a sequence cannot hold {kind.tag}s; give each {kind.tag} a field or a row"
        )
    return Sequence(kind)


def _starts_too_deep(value: Any) -> bool:
    for _ in range(MOST_DEPTH):
        value = value[0] if value else None
        if not isinstance(value, list | tuple):
            return False
    return True


def _list_of(item: CandidateType | None) -> CandidateType:
    """Return the type of a list with such items. A list of JSON values is itself one."""
    return item if isinstance(item, Json) else SequenceCandidate(item)


def _as_sequence(kind: CandidateType) -> SequenceCandidate | None:
    if isinstance(kind, Dense) and kind.shape:
        return SequenceCandidate(kind.element)
    return kind if isinstance(kind, SequenceCandidate) else None


def _levels(column: Column) -> tuple[list[Array], Column]:
    """Return the offsets of each level of sequences, outermost first, and the innermost items."""
    levels = []
    while isinstance(type_of(column), Sequence):
        assert isinstance(column, Nested | Nullable)
        levels.append(column.offsets)
        column = column.present if isinstance(column, Nullable) else column.items
    return levels, column
