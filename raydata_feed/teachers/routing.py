"""The choice of one teacher for each row by a field, and the joining of the teachers' knowledge."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import combinations
from typing import Any

import numpy as np

from raydata_feed.columns.block import Block, gather
from raydata_feed.columns.cast import cast
from raydata_feed.columns.column import Nested, offsets_of
from raydata_feed.columns.field_type import type_of
from raydata_feed.columns.fit import NameRow
from raydata_feed.columns.nulls import first_null
from raydata_feed.columns.types import Array, Dense, FieldType
from raydata_feed.columns.types import Sequence as SequenceType
from raydata_feed.columns.values import values_of
from raydata_feed.errors import ArgumentTypeError, SchemaError
from raydata_feed.primitives.arguments import require_fields
from raydata_feed.teachers.knowledge import details_of
from raydata_feed.teachers.spec import Spec

_Value = str | bytes | int | float
_ALIKE = "with route=, all teachers must give the same fields and types"


@dataclass(frozen=True, eq=False)
class Choices:
    """The teacher of each row of a block, or of each segment of its packed rows."""

    field: str
    teachers: Array
    """These are the teachers' numbers."""
    owners: Array
    """This is the index of the row that each choice is for."""
    is_by_segment: bool

    def rows_of(self, teacher: int, rows: int) -> Array:
        """Return a bool for each row of the block, which is True if the teacher gets any of it."""
        return np.bincount(self.owners[self.teachers == teacher], minlength=rows) > 0

    def of_segments(self, owners: Array | None, block: Block, name_row: NameRow) -> "Choices":
        """Return a choice for each segment, given their rows, or for each row if there are none."""
        if owners is None and self.is_by_segment:
            raise SchemaError(
                f"route={self.field!r} has a list of values in each row, but its teachers get "
                "whole rows; give it one value for each row, or distill before pack"
            )
        if owners is None:
            return self
        if not self.is_by_segment:
            return Choices(self.field, self.teachers[owners], owners, is_by_segment=True)
        have, wanted = (np.bincount(each, minlength=len(block)) for each in (self.owners, owners))
        if (wrong := np.flatnonzero(have != wanted)).size:
            raise SchemaError(
                f"route={self.field!r} has {have[wrong[0]]} values for the {wanted[wrong[0]]} "
                f"segments of {name_row(int(block.ids[wrong[0]]))}; give it one for each segment, "
                "or one for the whole row"
            )
        return self


@dataclass(frozen=True)
class Route:
    """The field whose values name the teachers."""

    field: str
    teachers: dict[_Value, int]
    """It has the number of each value's teacher. Several values may name one teacher."""

    @classmethod
    def of(cls, field: Any, values: Sequence[Any], numbers: Sequence[int]) -> "Route":
        if not isinstance(field, str):
            raise ArgumentTypeError(f"route must be the name of a field, not {field!r}")
        plain = [value.value if isinstance(value, Enum) else value for value in values]
        plain = [value.item() if isinstance(value, np.generic) else value for value in plain]
        if odd := [value for value in plain if not isinstance(value, _Value)]:
            raise ArgumentTypeError(
                f"with route=, the teachers' keys must be text, bytes or numbers, not {odd[0]!r}"
            )
        return cls(field, dict(zip(plain, numbers, strict=True)))

    def choices(self, block: Block, name_row: NameRow) -> Choices:
        """Return the teachers that the field names, or raise if one of its values names none."""
        require_fields([self.field], block.columns, "route=", "the feed")
        column, owners = block.columns[self.field], np.arange(len(block))
        if (row := first_null(column)) is not None:
            raise self._unknown("a null", name_row(int(block.ids[row])))
        is_by_segment = False
        if isinstance(column, Nested) and column.kind == "sequence":
            owners, is_by_segment = owners.repeat(np.diff(column.offsets)), True
            column = column.items
        if isinstance(column, np.ndarray) and column.ndim == 1:
            distinct, index = np.unique(column, return_inverse=True)
            values = distinct.tolist()
        elif isinstance(column, Nested) and column.kind in ("text", "binary"):
            values, index = values_of(column), np.arange(len(column))
        else:
            raise SchemaError(
                f"route={self.field!r} needs a text or a number for each row or packed segment, "
                f"but that field is {type_of(block.columns[self.field])!r}"
            )
        teachers = np.array([self.teachers.get(value, -1) for value in values], np.int64)[index]
        if (wrong := np.flatnonzero(teachers < 0)).size:
            row_id = int(block.ids[owners[wrong[0]]])
            raise self._unknown(repr(values[index[wrong[0]]])[:80], name_row(row_id))
        return Choices(self.field, teachers, owners, is_by_segment)

    def _unknown(self, value: str, row: str) -> SchemaError:
        return SchemaError(
            f"route={self.field!r} has {value} in {row}, which names no teacher; the choices are "
            f"{list(self.teachers)}. Add a teacher for it, or change or drop such rows first"
        )


def require_alike(specs: Sequence[Spec]) -> None:
    """Raise if the teachers' `outputs` show that their knowledge will differ in fields or types.

    Otherwise that shows only with a teacher's first row, which may come late in a run.
    """
    for one, other in combinations([spec for spec in specs if spec.wanted], 2):
        _require_same_fields((one, one.fields()), (other, other.fields()))
        forms = {each.fields()[0]: each.form for each in one.wanted}
        for each in other.wanted:
            pair = forms.get(each.fields()[0]), each.form
            sizes = [[getattr(form, name, None) for name in ("k", "n", "dtype")] for form in pair]
            if any(a is not None and b is not None and a != b for a, b in zip(*sizes, strict=True)):
                raise SchemaError(
                    f"{each.name!r} is {pair[0]} from {one}, but {pair[1]} from {other}; {_ALIKE}"
                )


def interleaved(parts: Sequence[tuple[Spec, Block]], choices: Array) -> Block:
    """Return the teachers' knowledge in the order of the rows, with the details added.

    `choices` has each row's teacher, and the parts that have rows are in the order of those
    numbers. All parts must have the fields and types of the first.
    """
    blocks = [_in_shared_form(spec, block) for spec, block in parts]
    first, schema = parts[0][0], blocks[0].schema
    for (spec, _), block in zip(parts, blocks, strict=True):
        _require_same_fields((first, list(schema)), (spec, list(block.columns)))
        for name, kind in block.schema.items():
            if kind != schema[name]:
                raise SchemaError(
                    f"{name!r} is {schema[name]!r} from {first}, but {kind!r} from {spec}; "
                    f"{_ALIKE}, so ask for one form in their outputs="
                )
    rows = np.empty_like(choices)
    rows[np.argsort(choices, kind="stable")] = np.arange(len(choices))
    joined = gather(blocks, offsets_of(list(map(len, blocks))), rows)
    return Block({name: joined.columns[name] for name in schema}, joined.ids)


def _in_shared_form(spec: Spec, block: Block) -> Block:
    """Add the details, and make the ids int32, since a teacher that comes later may need that."""
    columns = block.columns | details_of(spec, block.columns, len(block))
    for ids in (each.fields()[0] for each in spec.wanted if each.details()):
        if ids in columns:
            columns[ids] = cast(columns[ids], _of_int32(type_of(columns[ids])))
    return Block(columns, block.ids)


def _of_int32(kind: Any) -> FieldType:
    if isinstance(kind, SequenceType):
        return SequenceType(_of_int32(kind.item))
    return Dense(np.dtype(np.int32), kind.shape)


def _require_same_fields(one: tuple[Spec, list[str]], other: tuple[Spec, list[str]]) -> None:
    if set(one[1]) != set(other[1]):
        raise SchemaError(
            f"{one[0]} gives {one[1]}, but {other[0]} gives {other[1]}; {_ALIKE}, so choose them "
            "with outputs="
        )
