"""Building the columns of packed rows from the sequences and the pieces that a plan names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_feed.columns.advice import declaration, require_no_nulls
from raydata_feed.columns.block import Block
from raydata_feed.columns.buffers import stretches_of
from raydata_feed.columns.build import build
from raydata_feed.columns.column import (
    Column,
    Columns,
    Nested,
    concat,
    is_stretch,
    offsets_of,
    take,
)
from raydata_feed.columns.field_type import type_of
from raydata_feed.columns.mismatch import Mismatch
from raydata_feed.columns.nulls import has_nulls
from raydata_feed.columns.segments import PACK_FIELDS, SEGMENTS
from raydata_feed.columns.types import (
    Array,
    Dense,
    FieldType,
    Schema,
    Sequence,
    dense,
)
from raydata_feed.columns.weights import weights_of
from raydata_feed.errors import ArgumentError, ArgumentTypeError, SchemaError
from raydata_feed.plan.packing import Pieces
from raydata_feed.plan.weights import stretches
from raydata_feed.primitives.arguments import field_names, one_of, require_fields, whole_number
from raydata_feed.steps.weigher import Weigher


@dataclass(frozen=True, eq=False)
class Packing:
    """The arguments of `Feed.pack`, and the work that follows from them."""

    field: str
    length: int
    long: str
    pads: dict[str, Any]
    whole: bool
    separators: dict[str, Any]
    """It is empty if no separator follows a sequence."""

    @classmethod
    def of(
        cls, field: Any, length: Any, long: Any, pad: Any, whole: Any, separator: Any
    ) -> "Packing":
        (field,) = field_names("field", [field])
        if not isinstance(whole, bool | np.bool_):
            raise ArgumentTypeError(f"whole must be True or False, not {whole!r}")
        separators = dict(separator) if isinstance(separator, Mapping) else {field: separator}
        if separator is not None and separators.get(field) is None:
            raise ArgumentError(f"separator= must have a value for {field!r}, which is packed")
        return cls(
            field,
            whole_number("length", length, 1, bits=31),
            one_of("long", long, ("split", "cut", "raise")),
            dict(pad) if isinstance(pad, Mapping) else {field: pad},
            bool(whole),
            {} if separator is None else separators,
        )

    def __str__(self) -> str:
        return f"pack({self.field}, {self.length})"

    def settings(self) -> str:
        rare = " whole=False" * (not self.whole)
        rare += f" separator={_plain(self.separators)}" * bool(self.separators)
        return f"{self} long={self.long} pad={_plain(self.pads)}{rare}"

    def tokens_of(self, lengths: Array) -> Array:
        """Return how many tokens each sequence of these lengths puts into packed rows."""
        tokens = lengths + 1 if self.separators else lengths
        return np.minimum(tokens, self.length) if self.long == "cut" else tokens

    @property
    def weigher(self) -> Weigher:
        room = f"a row of {self} has" + " beside the separator" * bool(self.separators)
        advice = f'which is more tokens than {room}; pass long="split" or long="cut"'
        most = self.length - bool(self.separators) if self.long == "raise" else None
        return Weigher(field=self.field, most=most, advice=advice)

    def schema_after(self, schema: Schema) -> Schema:
        """Return the schema of the packed rows, or raise an error if a field cannot be packed."""
        require_fields([self.field, *self.pads, *self.separators], schema, "pack", "the feed")
        kind = schema[self.field]
        if not isinstance(kind, Sequence) or isinstance(kind.item, Sequence):
            fix = "turn it into a list of tokens in a map"
            if isinstance(kind, Dense) and kind.shape:
                wanted = Sequence(kind.element)
                fix = f"declare it with {declaration(self.field, wanted)}"
            raise SchemaError(
                f"{self} needs a sequence of tokens, but the field is {kind!r}; {fix}"
            )
        for name, kind in schema.items():
            if name in PACK_FIELDS or not kind.can_be_item:
                if name in PACK_FIELDS:
                    problem = f"adds {name!r}, a field of that name"
                else:
                    problem = f"cannot join {name!r}, which is a {kind.tag}"
                raise SchemaError(
                    f"{self} {problem}; rename or drop the feed's in a map, or leave it out with "
                    "select"
                )
            if name in self.pads:
                self._item_of("pad", self.pads, name, kind)
            if name in self.separators:
                self._item_of("separator", self.separators, name, kind)
        added = {name: dense(dtype, self.length) for name, dtype in PACK_FIELDS.items()}
        return {**{name: self._type_after(kind) for name, kind in schema.items()}, **added}

    def _type_after(self, kind: FieldType) -> FieldType:
        if not isinstance(kind, Sequence):
            return Sequence(kind)
        item = kind.item
        return Dense(item.dtype, (self.length, *item.shape)) if isinstance(item, Dense) else kind

    def _item_of(self, use: str, values: Mapping[str, Any], name: str, kind: FieldType) -> Column:
        """Return a column whose one row is the item that the argument `use` has for that field."""
        if not isinstance(kind, Sequence):
            raise ArgumentError(f"{use}= names {name!r}, which has no value for each token")
        item, value = kind.item, values.get(name, 0)
        try:
            if isinstance(item, Dense):
                value = np.full(item.shape, value)
            elif type(value) is int and not value:
                value = item.blank
            return build([value], item)
        except (Mismatch, ValueError):
            raise ArgumentError(
                f"the {'padding' if use == 'pad' else use} {values[name]!r} does not fit field "
                f"{name!r}, which is {kind!r}"
            ) from None

    def cut(
        self, columns: Columns, pieces: Pieces, ids: Array, name_row: Callable[[int], str]
    ) -> Block:
        """Return a block with a row for each piece, which lacks its separator.

        `pieces.sequences` are row numbers in `columns`, and `ids` has each piece's row id. Only the
        pieces are copied, however long their sequences are.
        """

        def named(piece: int) -> str:
            return name_row(int(ids[piece]))

        rows, starts, cut = pieces.sequences, pieces.starts, Columns()
        lengths = weights_of(columns[self.field], rows)
        counts = np.minimum(pieces.lengths, lengths - starts)
        is_whole = np.array_equal(counts, lengths)
        is_all = is_whole and len(rows) == len(columns[self.field]) and is_stretch(rows)
        for name, column in columns.items():
            own, is_sequence = rows, isinstance(type_of(column), Sequence)
            if is_whole or not is_sequence or has_nulls(column):
                column, own = column if is_all else take(column, rows), np.arange(len(rows))
            if is_sequence:
                require_no_nulls({name: column}, named, str(self), for_batch=True)
                assert isinstance(column, Nested)
                self._require_aligned(name, _lengths(column, own), lengths, named)
                if not is_whole:
                    items = _stretches(column.items, column.offsets[own] + starts, counts)
                    column = Nested("sequence", offsets_of(counts), items)
            cut[name] = column
        return Block(cut, ids)

    def columns_of(self, cut: Block, pieces: Pieces) -> Columns:
        """Return the packed columns, with `SEGMENTS` in place of the fields that `pack` adds.

        `cut` has a row for each piece. A piece that is longer than its row ends with a separator.
        """
        main: Any = cut.columns[self.field]
        totals = offsets_of(pieces.lengths)
        gaps = self.length - np.diff(totals[pieces.offsets])
        padding = stretches(np.arange(1, len(pieces) + 1) * self.length - gaps, gaps)
        ends = totals[1:] + offsets_of(gaps)[:-1].repeat(np.diff(pieces.offsets))
        separators = ends[pieces.lengths > np.diff(main.offsets)] - 1
        is_token = np.ones(len(pieces) * self.length, bool)
        is_token[padding] = is_token[separators] = False
        columns: Columns = {}
        for name, column in cut.columns.items():
            if not isinstance(column, Nested) or column.kind != "sequence":
                columns[name] = Nested("sequence", pieces.offsets, column)
                continue
            pad = mark = self._item_of("pad", self.pads, name, type_of(column))
            if name in self.separators:
                mark = self._item_of("separator", self.separators, name, type_of(column))
            columns[name] = self._laid_out(column.items, is_token, pad, padding, mark, separators)
        lengths = np.insert(pieces.lengths, pieces.offsets[1:], gaps).astype(np.int64)
        return columns | {
            SEGMENTS: Nested("sequence", pieces.offsets + np.arange(len(pieces) + 1), lengths)
        }

    def _laid_out(
        self,
        tokens: Column,
        is_token: Array,
        pad: Column,
        padding: Array,
        separator: Column,
        separators: Array,
    ) -> Column:
        """Return rows with `pad` and `separator` at those indices, and the tokens elsewhere."""
        rows = len(is_token) // self.length
        if not isinstance(tokens, np.ndarray):
            index = (is_token.cumsum() + 1) * is_token
            index[separators] = 1
            items = take(concat([pad, separator, tokens]), index)
            return Nested("sequence", np.arange(rows + 1) * self.length, items)
        filled = tokens
        if len(tokens) < len(is_token):
            filled = np.empty((len(is_token), *tokens.shape[1:]), tokens.dtype)
            filled[is_token], filled[padding], filled[separators] = tokens, pad, separator
        return filled.reshape(rows, self.length, *tokens.shape[1:])

    def _require_aligned(
        self, name: str, have: Array, want: Array, name_row: Callable[[int], str]
    ) -> None:
        if (wrong := np.flatnonzero(have != want)).size:
            row = int(wrong[0])
            raise SchemaError(
                f"{self} packs every sequence field token by token, but in {name_row(row)} "
                f"{name!r} has {have[row]} items and {self.field!r} has {want[row]}; give them one "
                f"length, or leave {name!r} out with select"
            )


def _plain(values: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return sorted((name, np.asarray(value).tolist()) for name, value in values.items())


def _lengths(column: Nested, rows: Array) -> Array:
    return np.asarray(column.offsets[rows + 1] - column.offsets[rows])


def _stretches(items: Column, starts: Array, lengths: Array) -> Column:
    """Return a copy of the given ranges of the items, joined."""
    if isinstance(items, np.ndarray):
        return stretches_of([items], 0, starts, starts + lengths)
    return take(items, stretches(starts, lengths))
