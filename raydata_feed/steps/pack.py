"""Building the columns of packed rows from the sequences and the pieces that a plan names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_feed.columns.advice import declaration, require_no_nulls
from raydata_feed.columns.block import Block
from raydata_feed.columns.buffers import stretches_of
from raydata_feed.columns.build import build
from raydata_feed.columns.column import Column, Columns, Nested, concat, offsets_of, take
from raydata_feed.columns.field_type import type_of
from raydata_feed.columns.mismatch import Mismatch
from raydata_feed.columns.segments import PACK_FIELDS, SEGMENTS
from raydata_feed.columns.types import (
    Array,
    Dense,
    FieldType,
    Schema,
    Sequence,
    dense,
)
from raydata_feed.errors import ArgumentError, SchemaError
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

    @classmethod
    def of(cls, field: Any, length: Any, long: Any, pad: Any) -> "Packing":
        (field,) = field_names("field", [field])
        return cls(
            field,
            whole_number("length", length, 1, bits=31),
            one_of("long", long, ("split", "cut", "raise")),
            dict(pad) if isinstance(pad, Mapping) else {field: pad},
        )

    def __str__(self) -> str:
        return f"pack({self.field}, {self.length})"

    def settings(self) -> str:
        pads = sorted((name, np.asarray(value).tolist()) for name, value in self.pads.items())
        return f"{self} long={self.long} pad={pads}"

    @property
    def weigher(self) -> Weigher:
        advice = f'which is more tokens than a row of {self} has; pass long="split" or long="cut"'
        most = self.length if self.long == "raise" else None
        return Weigher(field=self.field, most=most, advice=advice)

    def schema_after(self, schema: Schema) -> Schema:
        """Return the schema of the packed rows, or raise an error if a field cannot be packed."""
        require_fields([self.field, *self.pads], schema, "pack", "the feed")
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
                self._pad_of(name, kind)
        added = {name: dense(dtype, self.length) for name, dtype in PACK_FIELDS.items()}
        return {**{name: self._type_after(kind) for name, kind in schema.items()}, **added}

    def _type_after(self, kind: FieldType) -> FieldType:
        if not isinstance(kind, Sequence):
            return Sequence(kind)
        item = kind.item
        return Dense(item.dtype, (self.length, *item.shape)) if isinstance(item, Dense) else kind

    def _pad_of(self, name: str, kind: FieldType) -> Column:
        """Return a column whose one row is the item that pads field `name`."""
        if not isinstance(kind, Sequence):
            raise ArgumentError(f"pad= names {name!r}, which has no value for each token")
        item, value = kind.item, self.pads.get(name, 0)
        if isinstance(item, Dense):
            value = np.full(item.shape, value)
        elif type(value) is int and not value:
            value = item.blank
        try:
            return build([value], item)
        except Mismatch:
            raise ArgumentError(
                f"the padding {self.pads[name]!r} does not fit field {name!r}, which is {kind!r}"
            ) from None

    def columns_of(self, block: Block, pieces: Pieces, name_row: Callable[[int], str]) -> Columns:
        """Return the packed columns, with `SEGMENTS` in place of the fields that `pack` adds.

        `pieces.sequences` are row numbers in `block`.
        """
        sequences = {n: c for n, c in block.columns.items() if isinstance(type_of(c), Sequence)}
        require_no_nulls(
            sequences, lambda row: name_row(int(block.ids[row])), str(self), for_batch=True
        )
        main: Any = block.columns[self.field]
        is_whole = np.array_equal(pieces.sequences, np.arange(len(block))) and np.array_equal(
            pieces.lengths, np.diff(main.offsets)
        )
        gaps = self.length - np.diff(offsets_of(pieces.lengths)[pieces.offsets])
        padding = stretches(np.arange(1, len(pieces) + 1) * self.length - gaps, gaps)
        is_token = np.ones(len(pieces) * self.length, bool)
        is_token[padding] = False
        columns: Columns = {}
        for name, column in block.columns.items():
            if not isinstance(column, Nested) or column.kind != "sequence":
                columns[name] = Nested("sequence", pieces.offsets, take(column, pieces.sequences))
                continue
            self._require_aligned(name, column, main, lambda row: name_row(int(block.ids[row])))
            tokens = column.items
            if not is_whole:
                tokens = _stretches(
                    tokens, column.offsets[pieces.sequences] + pieces.starts, pieces.lengths
                )
            columns[name] = self._padded(
                tokens, self._pad_of(name, type_of(column)), is_token, padding
            )
        lengths = np.insert(pieces.lengths, pieces.offsets[1:], gaps).astype(np.int64)
        return columns | {
            SEGMENTS: Nested("sequence", pieces.offsets + np.arange(len(pieces) + 1), lengths)
        }

    def _padded(self, tokens: Column, pad: Column, is_token: Array, padding: Array) -> Column:
        rows = len(is_token) // self.length
        if not isinstance(tokens, np.ndarray):
            items = take(concat([pad, tokens]), is_token.cumsum() * is_token)
            return Nested("sequence", np.arange(rows + 1) * self.length, items)
        padded = np.empty((len(is_token), *tokens.shape[1:]), tokens.dtype)
        padded[is_token], padded[padding] = tokens, pad
        return padded.reshape(rows, self.length, *tokens.shape[1:])

    def _require_aligned(
        self, name: str, column: Nested, main: Nested, name_row: Callable[[int], str]
    ) -> None:
        if column is not main and (wrong := np.flatnonzero(column.offsets != main.offsets)).size:
            row = int(wrong[0]) - 1
            have, want = (int(np.diff(each.offsets[row : row + 2])[0]) for each in (column, main))
            raise SchemaError(
                f"{self} packs every sequence field token by token, but in {name_row(row)} "
                f"{name!r} has {have} items and {self.field!r} has {want}; give them one length, "
                f"or leave {name!r} out with select"
            )


def _stretches(items: Column, starts: Array, lengths: Array) -> Column:
    """Return a copy of the given ranges of the items, joined."""
    if isinstance(items, np.ndarray):
        return stretches_of([items], 0, starts, starts + lengths)
    return take(items, stretches(starts, lengths))
