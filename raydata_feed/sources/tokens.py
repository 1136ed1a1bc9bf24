"""The source of `read_tokens`, whose rows are windows or documents in files of token ids."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.buffers import stretches_of
from raydata_feed.columns.column import Column, Columns, Nested, offsets_of
from raydata_feed.columns.fit import Declared, fit_columns
from raydata_feed.columns.types import Array, Dense, FieldType, Schema, sequence
from raydata_feed.errors import ArgumentError
from raydata_feed.formats.tokens import (
    HEAD_BYTES,
    Index,
    Layout,
    is_foreign_index,
    layout_of,
    read_index,
    require_dtype,
)
from raydata_feed.sources.outlines import blank_rows, plain_item
from raydata_feed.sources.protocol import Indexed, first_of
from raydata_feed.sources.token_index import Documents
from raydata_feed.sources.token_listing import TokenFile
from raydata_feed.storage.file import each_of
from raydata_feed.storage.ranges import RangeReader

FIELD = "ids"


class Tokens(Indexed):
    """A source that holds a few numbers for each file, and nothing for each row."""

    least_block_bytes = 16 * 2**20

    schema: Schema

    def __init__(
        self,
        found: Sequence[TokenFile],
        length: int | None,
        dtype: np.dtype[Any] | None,
        declared: Declared,
    ) -> None:
        declared.require_in([FIELD], "read_tokens")
        self._data = [each.data for each in found]
        is_remote = any(file.is_remote for file in self._data)
        self.only_copies = not is_remote
        headers = list(each_of(partial(_read_headers, length, dtype), found, is_remote))
        layouts, indexes = [each for each, _ in headers], [each for _, each in headers if each]
        totals = [math.prod(layout.shape) for layout in layouts]
        self.files, self._documents = self._data, None
        if length is None and len(indexes) == len(found):
            index_files = [each.idx for each in found if each.idx]
            self._documents = Documents(index_files, indexes, [f.size for f in self._data])
            self.files = [*self._data, *index_files]
            self._length, rows = 0, [index.documents for index in indexes]
        else:
            self._length = length or _width_of_rows(found, headers)
            rows = [total // self._length for total in totals]
            if not any(rows):
                raise ArgumentError(
                    f"{self} has no row: its longest file has {max(totals):,} ids, and a row needs "
                    f"{self._length:,}"
                )
        self._first_rows = offsets_of(rows)
        self.num_rows = self.id_range = int(self._first_rows[-1])
        self._total = self.num_rows * self._length or sum(totals)
        self._offsets = np.array([layout.offset for layout in layouts])
        self._widths = np.array([layout.dtype.itemsize for layout in layouts])
        self._stored = list(dict.fromkeys(layout.dtype for layout in layouts))
        self._type_numbers = np.array([self._stored.index(layout.dtype) for layout in layouts])
        self._reader = RangeReader(self._data)
        self._choose_types(declared.types.get(FIELD))
        shown = [(each.dtype.str, each.offset) for each in layouts]
        sizes = [(file.name, file.size) for file in self.files]
        self._identity = self._length, repr(self.schema[FIELD]), sizes, shown

    def _choose_types(self, kind: FieldType | None) -> None:
        """Set the field's type, and the dtype in which the ids are gathered without loss."""
        stored = self._stored
        wide = np.dtype(np.int32 if all(np.can_cast(s, np.int32) for s in stored) else np.int64)
        kind = kind or (Dense(wide, (self._length,)) if self._length else sequence(wide))
        item = plain_item(kind)
        if item is not None and all(np.can_cast(each, item) for each in stored):
            wide = item
        elif not all(np.can_cast(each, wide) for each in stored):
            wide = np.dtype(np.uint64)
            if any(each.kind == "i" for each in stored):
                raise ArgumentError(
                    f"{self} has uint64 ids and signed ones; read them as two feeds"
                )
        self.schema, self._dtype, self._item = {FIELD: kind}, wide, item or wide
        self.has_outline = item is not None and item.kind != "b"

    def __str__(self) -> str:
        return f"read_tokens({first_of(self._data)})"

    @property
    def nbytes(self) -> int:
        return self._total * self._item.itemsize

    def identity(self) -> object:
        return self._identity

    def name_row(self, row_id: int) -> str:
        number = int(self._first_rows.searchsorted(row_id, "right")) - 1
        within = row_id - self._first_rows[number]
        return f"row {row_id} (number {within} of {self._data[number].path})"

    def take(self, ids: Array) -> Block:
        numbers, offsets, counts = self._locate(ids)
        items = self._read(numbers, offsets, counts)
        column: Column = (
            items.reshape(len(ids), self._length)
            if self._length
            else Nested("sequence", offsets_of(counts), items)
        )
        fitted = fit_columns(
            {FIELD: column}, self.schema, Declared(), lambda row: self.name_row(ids[row])
        )
        return Block(fitted, ids)

    def take_pieces(self, ids: Array, starts: Array, lengths: Array) -> Block:
        numbers, offsets, counts = self._locate(ids)
        counts = np.minimum(lengths, counts - starts)
        items = self._read(numbers, offsets + starts * self._widths[numbers], counts)
        column = Nested("sequence", offsets_of(counts), items)
        fitted = fit_columns(
            {FIELD: column}, self.schema, Declared(), lambda row: self.name_row(ids[row])
        )
        return Block(fitted, ids)

    def outline(self, ids: Array) -> Columns:
        return {FIELD: blank_rows(self.schema[FIELD], self._locate(ids)[2])}

    def _locate(self, ids: Array) -> tuple[Array, Array, Array]:
        """Return each row's file, its offset in bytes and its number of ids."""
        numbers = self._first_rows.searchsorted(ids, "right") - 1
        rows = ids - self._first_rows[numbers]
        if self._documents:
            return numbers, *self._documents.locate(numbers, rows)
        offsets = self._offsets[numbers] + rows * self._length * self._widths[numbers]
        return numbers, offsets, np.full(len(ids), self._length)

    def _read(self, numbers: Array, offsets: Array, counts: Array) -> Array:
        if len(self._stored) == 1:
            return self._reader.read(numbers, offsets, counts, self._stored[0], self._dtype)
        owners, starts, parts = self._type_numbers[numbers], np.empty_like(counts), []
        for owner, stored in enumerate(self._stored):
            own = np.flatnonzero(owners == owner)
            parts.append(
                self._reader.read(numbers[own], offsets[own], counts[own], stored, self._dtype)
            )
            starts[own] = offsets_of(counts[own])[:-1]
        order = np.argsort(owners, kind="stable")
        return stretches_of(parts, owners[order], starts[order], (starts + counts)[order], order)


def _read_headers(
    length: int | None, dtype: np.dtype[Any] | None, found: TokenFile
) -> tuple[Layout, Index | None]:
    data, idx = found
    if idx is not None:
        with idx.open() as handle:
            # Windows of a given type need no index, so another program's may be passed over.
            if not (length and dtype is not None and is_foreign_index(handle.read_at(16, 0))):
                index = read_index(idx.path, idx.size, handle.read_at, data.size)
                require_dtype(idx.path, index.dtype, dtype)
                return Layout(index.dtype, 0, (data.size // index.dtype.itemsize,)), index
    with data.open() as handle:
        return layout_of(data.path, data.size, handle.read_at(HEAD_BYTES, 0), dtype), None


def _width_of_rows(found: Sequence[TokenFile], headers: list[tuple[Layout, Index | None]]) -> int:
    """Return the length of the rows of 2-D arrays, or raise if the files are not all such."""
    plain = [(f.data, each) for f, (each, index) in zip(found, headers, strict=True) if not index]
    first, width = plain[0][0], plain[0][1].shape[-1]
    for file, layout in plain:
        if len(layout.shape) != 2 or not layout.shape[1]:
            raise ArgumentError(
                f"{file.path} has no .idx that says where its documents end, and is no 2-D array; "
                "to read it in windows, pass their size, such as length=1024"
            )
        if layout.shape[1] != width or len(plain) < len(found):
            other = file if layout.shape[1] != width else next(f.data for f in found if f.idx)
            raise ArgumentError(
                f"the rows of {first.path} have {width:,} ids, and those of {other.path} do not; "
                "read them as two feeds, or cut both into windows with length="
            )
    return width
