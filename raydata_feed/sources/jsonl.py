"""The parser of JSON Lines. pyarrow parses the pieces that it can, and Python's `json` the rest."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

import pyarrow as pa
import xxhash

from raydata_feed.columns.arrow import leaves
from raydata_feed.columns.fit import Declared
from raydata_feed.columns.types import Json, Schema
from raydata_feed.errors import SchemaError
from raydata_feed.sources.json_columns import Divider, json_column
from raydata_feed.sources.json_fields import Fields, parents_of
from raydata_feed.sources.json_shapes import Shape
from raydata_feed.sources.json_syntax import records
from raydata_feed.sources.json_values import exact_fraction, may_be_changed
from raydata_feed.sources.text import BadLine

T = TypeVar("T")

_FIRST_BYTES = 2**14
"""Python's parser reads this much of the first piece, so that pyarrow has types to try."""
_OBJECT_FIRST = re.compile(rb"[ \t\r\n]*+\{")
_NULL_LINE = re.compile(rb"null[ \t]*+(?![^\r\n{])")
_MOST_KEPT = 2**25
_kept: dict[bytes, tuple[Any, bool, Any]] = {}
"""It has tables that the latest `Learner` parsed, by their piece's digest, until they are read."""


class Parser:
    """It turns pieces into the fields of `schema`, which `columns=` has picked from `fields`."""

    def __init__(
        self, fields: Fields, schema: Schema, columns: tuple[str, ...] | None, declared: Declared
    ) -> None:
        self.schema, self._declared = schema, declared
        self._divider = Divider(fields, schema, columns, declared)
        self._arrow = _ArrowParser.of(fields, schema, columns)

    def parse(self, piece: bytes, skipped: list[BadLine] | None) -> dict[str, Any]:
        """Return the values of each field. `skipped` is as in `records`."""
        if self._arrow and (table := self._arrow.table(piece)) is not None:
            arrays, declared = self._arrow.fields(table), self._declared
            if not any(
                may_be_changed(arrays[name], kind, name in declared.types, piece)
                for name, kind in self.schema.items()
            ):
                return {name: self._column(name, arrays[name]) for name in self.schema}
        numbered = list(records(piece, skipped))
        return self._divider.columns(numbered, lambda: list(records(piece, [], exact_fraction)))

    def _column(self, name: str, array: Any) -> Any:
        if not isinstance(self.schema[name], Json):
            return array
        values = array.to_pylist()
        return values if name in self._declared.fills else json_column(values)


def line_of(piece: bytes, row: int) -> int:
    """Return the index of the line that holds that row of the piece."""
    return next(islice(records(piece, []), row, None), (0,))[0]


def in_groups(items: Iterable[T], size_of: Callable[[T], int], fields: int) -> Iterator[list[T]]:
    """Yield the pieces in groups that are worth parsing, which costs time for each field."""
    group, size = [], 0
    for item in items:
        group.append(item)
        if (size := size + size_of(item)) >= min(2**16 + 2**12 * fields, 2**23):
            yield group
            group, size = [], 0
    if group:
        yield group


class _ArrowParser:
    """pyarrow's parser, which is always given the types.

    Its own inference would take date-like strings for times, and some releases overflow the stack
    on deep values.
    """

    def __init__(self, types: dict[str, Any], wanted: Schema, is_strict: bool) -> None:
        self._schema, self._is_strict = pa.schema(types), is_strict
        self._names = set(wanted)
        self._whole = {name for name, kind in wanted.items() if isinstance(kind, Json)}

    @classmethod
    def of(
        cls, fields: Fields, wanted: Schema, columns: tuple[str, ...] | None
    ) -> "_ArrowParser | None":
        """Return the parser of the wanted fields, or None if pyarrow cannot give them exactly."""
        # pyarrow ignores unknown keys at all levels or at none, and a wanted object may gain some.
        is_strict = columns is None or any(name not in wanted for name in columns)
        keys = {*wanted, *(parent for name in wanted for parent in parents_of(name))}
        types = {key: kind for key, kind in fields.arrow.items() if is_strict or key in keys}
        if not types or any(kind is None for kind in types.values()):
            return None
        parser = cls(types, wanted, is_strict)
        nulls = pa.table({key: pa.nulls(0, kind) for key, kind in types.items()})
        return parser if parser.fields(nulls).keys() >= wanted.keys() else None

    def fields(self, table: Any) -> dict[str, Any]:
        arrays: dict[str, Any] = {}
        for key, column in zip(table.column_names, table.columns, strict=True):
            array = column.chunk(0) if column.num_chunks == 1 else column
            if key in self._names:
                arrays[key] = array
            else:
                arrays.update(leaves(key, array, self._names, self._whole))
        return arrays

    def table(self, piece: bytes) -> Any:
        """Return the piece as a table, or None if pyarrow refuses it or may have misread it."""
        from pyarrow import json as arrow_json

        if _kept and (kept := _kept.pop(xxhash.xxh3_128_digest(piece), None)):
            schema, is_strict, table = kept
            if is_strict == self._is_strict and schema.equals(self._schema):
                return table
        # Some releases of pyarrow crash the process at a `null` that comes before any object.
        if not _OBJECT_FIRST.match(piece):
            return None
        read = arrow_json.ReadOptions(use_threads=False, block_size=len(piece) + 1)
        options = arrow_json.ParseOptions(
            explicit_schema=self._schema,
            unexpected_field_behavior="error" if self._is_strict else "ignore",
        )
        try:
            if not piece.isascii():
                piece.decode()
            table = arrow_json.read_json(pa.BufferReader(piece), read, options)
            if self._whole:  # Some releases make lists of nulls with too few items.
                table.validate()
        except (pa.ArrowException, UnicodeError):
            return None
        # Those releases turn a later `null` into a row of nulls.
        is_doubtful = all(column.null_count for column in table.itercolumns())
        return None if is_doubtful and _NULL_LINE.search(piece) else table

    def keep(self, piece: bytes, table: Any) -> None:
        _kept[xxhash.xxh3_128_digest(piece)] = self._schema, self._is_strict, table


class Learner:
    """It finds the fields from a sample of pieces.

    A piece that pyarrow parses with the types so far can tell nothing new. Only the others go to
    Python's slower parser.
    """

    def __init__(self, columns: tuple[str, ...] | None, declared: Declared) -> None:
        self._columns, self._declared = columns, declared
        names = [*declared.types, *declared.fills, *(columns or ())]
        self.shape = Shape(None, {*names, *(p for name in names for p in parents_of(name))})
        self._arrow: list[_ArrowParser | None] = []
        """It is empty while the parser for the present shape has not been made."""
        self._room = _MOST_KEPT
        _kept.clear()

    def add(self, piece: bytes, skipped: list[BadLine] | None) -> None:
        """Learn from a piece. `skipped` is as in `records`."""
        if not self.shape.classes and (size := piece.find(b"\n", _FIRST_BYTES) + 1):
            self._add_records(piece[:size], [])
        # Types cost time for each field, and a table has a value for each field in each line.
        width = self.shape.width
        is_dense = width < 16 or width * (piece.count(b"\n") + 16) < 4 * len(piece)
        arrow = self._arrow_parser() if self.shape.classes and is_dense else None
        if arrow is None or (table := arrow.table(piece)) is None:
            self._add_records(piece, skipped)
            return
        self._room -= table.get_total_buffer_size() + 1024 * table.num_columns
        if self._room > 0:
            arrow.keep(piece, table)

    def _add_records(self, piece: bytes, skipped: list[BadLine] | None) -> None:
        self.shape.add([record for _, record in records(piece, skipped)])
        self._arrow.clear()

    def _arrow_parser(self) -> _ArrowParser | None:
        if not self._arrow:
            self._arrow.append(None)
            with suppress(SchemaError):  # A later piece may have a field that `columns=` names.
                fields = self.fields()
                self._arrow[0] = _ArrowParser.of(fields, fields.picked(), self._columns)
        return self._arrow[0]

    def fields(self, as_version_1: bool = False) -> Fields:
        return Fields(self.shape, self._columns, self._declared, as_version_1)
