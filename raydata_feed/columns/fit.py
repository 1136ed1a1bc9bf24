"""Fitting the data of users and files to a schema, with errors that name field, row and fix."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.advice import late_field_error, schema_error
from raydata_feed.columns.arrays import as_array, is_foreign_sparse, is_pandas_with_nulls
from raydata_feed.columns.arrow import (
    field_type,
    from_arrow,
    from_arrow_as,
    is_untyped,
    leaves,
    to_arrow,
    type_with_json_as_text,
)
from raydata_feed.columns.arrow_layouts import tensors_as_lists
from raydata_feed.columns.build import build
from raydata_feed.columns.cast import cast
from raydata_feed.columns.column import Column, Columns, Compound, Nested, Nullable, cut
from raydata_feed.columns.field_type import FIELD_TYPES, innermost, type_of
from raydata_feed.columns.frames import (
    PANDAS_INDEX,
    columns_of_frame,
    is_polars_beyond_numpy,
    of_series,
)
from raydata_feed.columns.infer import MixedValues, infer
from raydata_feed.columns.mismatch import Mismatch, NullValue
from raydata_feed.columns.nulls import has_nulls
from raydata_feed.columns.ragged import Ragged
from raydata_feed.columns.sparse import from_foreign
from raydata_feed.columns.types import (
    DENSE_KINDS,
    Binary,
    Dense,
    FieldType,
    Json,
    Schema,
    Sequence,
    Text,
    declared_schema,
)
from raydata_feed.columns.types.json_type import json_values
from raydata_feed.columns.values import values_of
from raydata_feed.errors import ArgumentTypeError, SchemaError
from raydata_feed.primitives.arguments import require_fields

_COLUMN = np.ndarray | Nested | Compound | Nullable

Sample = dict[str, Any]
NameRow = Callable[[int], str]
"""Such a function names the origin of the row at an index of the columns, as in "row 412"."""


@dataclass(frozen=True)
class Declared:
    """The types and the replacements for nulls that a user gave as `schema=` and `fill_null=`."""

    types: Schema = field(default_factory=dict)
    fills: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, schema: Any, fill_null: Any = None) -> "Declared":
        if not isinstance(fill_null, Mapping | None):
            raise ArgumentTypeError(f"fill_null must be a dict of name to value, not {fill_null!r}")
        return cls(declared_schema(schema), dict(fill_null or {}))

    def __bool__(self) -> bool:
        return bool(self.types or self.fills)

    def __repr__(self) -> str:
        return repr((sorted(self.types.items()), sorted(self.fills.items())))

    def leaves(
        self, name: str, array: Any, columns: Iterable[str] | None = None
    ) -> Iterator[tuple[str, Any]]:
        """Yield the fields of an Arrow column, as these declarations and `columns=` divide it."""
        # Only a list can be divided by a name, and a wide table has many names.
        is_flat = pa.types.is_primitive(array.type) or array.type == pa.string()
        named = () if is_flat else [*self._members, *(columns or ())]
        return leaves(name, array, named, self._whole)

    @cached_property
    def _members(self) -> list[str]:
        return [name for name in (*self.types, *self.fills) if "." in name]

    @cached_property
    def _whole(self) -> set[str]:
        return {name for name, kind in self.types.items() if isinstance(kind, Json)}

    def require_in(self, fields: Iterable[str], holder: str) -> None:
        fields = dict.fromkeys(fields)
        require_fields(self.types, fields, "schema=", holder)
        require_fields(self.fills, fields, "fill_null=", holder)


def schema_of_samples(
    keys: Iterable[str] | None, seen: Schema, declared: Declared, holder: str
) -> Schema:
    """Return a field for each of the first samples' keys, with its declared type or the one `seen`.

    `keys` is None if there is no sample.
    """
    if keys is None:
        return dict(declared.types)
    names = dict.fromkeys([*keys, *declared.fills])
    _require_names(names, holder)
    require_fields(declared.types, names, "schema=", holder)
    return {name: declared.types.get(name) or seen[name] for name in names}


def fit_samples(
    samples: list[Sample],
    schema: Schema,
    declared: Declared,
    row: NameRow,
    built: Columns | None = None,
) -> Columns:
    """Return the samples as columns of `schema`, with a null for each missing key.

    `built` has the columns of those fields that need no more work.
    """
    is_whole = set(map(len, samples)) <= {len(schema)}
    try:
        fields = {name: list(map(itemgetter(name), samples)) for name in schema}
    except KeyError:
        fields, is_whole = {name: [each.get(name) for each in samples] for name in schema}, False
    for index, sample in enumerate(() if is_whole else samples):
        if not sample.keys() <= schema.keys():
            name = next(name for name in sample if name not in schema)
            raise late_field_error(name, sample[name], row(index), list(schema))
    given = fields | (built or {})
    return {name: _fit(name, given[name], kind, declared, row) for name, kind in schema.items()}


def as_columns(table: Any, holder: str, declared: Declared | None = None) -> dict[str, Any]:
    """Return a mapping, an Arrow table or a data frame as a dict of equally long columns.

    Each is a list, a `Column` or an Arrow array. `holder` names the table in errors.
    """
    declared = declared or Declared()
    if not isinstance(table, Mapping):
        table = columns_of_frame(table, holder, {n.partition(".")[0] for n in declared._members})
    _require_names(table, holder)
    columns: dict[str, Any] = {}
    split = declared.leaves
    for name, values in table.items():
        if is_pandas_with_nulls(values) or is_polars_beyond_numpy(values):
            values = of_series(values)
        is_arrow = isinstance(values, pa.Array | pa.ChunkedArray)
        parts = split(name, values) if is_arrow else [(name, _as_column(name, values, holder))]
        for leaf, column in parts:
            if leaf in columns:
                raise SchemaError(f"{holder} has two columns named {leaf!r}; rename one of them")
            columns[leaf] = column
    if len({len(values) for values in columns.values()}) > 1:
        lengths = ", ".join(f"{name!r} has {len(values)}" for name, values in columns.items())
        raise SchemaError(f"the columns of {holder} differ in their number of rows: {lengths}")
    return columns


def _as_column(name: str, values: Any, holder: str) -> Any:
    if isinstance(values, Nested | Compound | Nullable | MixedValues):
        return values
    if isinstance(values, Ragged):
        column = _as_column(name, values.values, holder)
        if isinstance(column, list):
            column = _fit(name, column, infer(column, ""), Declared(), "item {}".format)
        for level in reversed(values.offsets):
            column = Nested("sequence", as_array(level).astype(np.int64), column)
        return column
    if is_foreign_sparse(values) and values.ndim == 2:
        values = from_foreign(values)
    what = f"field {name!r} of {holder}"
    for cls in FIELD_TYPES.values():
        if (column := cls.from_batch(values, what)) is not None:
            return column
    is_masked = type(values) is not np.ndarray and isinstance(values, np.ma.MaskedArray)
    if is_masked and np.ma.is_masked(values):
        return values.tolist()
    values = as_array(values)
    if isinstance(values, list | tuple | range):
        return list(values)
    if not isinstance(values, np.ndarray) or not values.ndim:
        raise SchemaError(
            f"{what} must be an array, a list or a Ragged with a value for "
            f"each row, not {repr(values)[:60]}"
        )
    if values.dtype.kind not in DENSE_KINDS:
        return values.tolist()
    return np.ascontiguousarray(values, values.dtype.newbyteorder("="))


def schema_of_columns(columns: Mapping[str, Any], declared: Declared, holder: str) -> Schema:
    """Return the schema of a result of `as_columns`."""
    schema: Schema = {}
    for name, values in columns.items():
        kind = declared.types.get(name)
        if kind is None and isinstance(values, list):
            kind = infer(values, declared.fills.get(name))
        elif kind is None and isinstance(values, _COLUMN):
            kind = type_of(values)
        elif kind is None:
            kind = _type_of_array(values, declared.fills.get(name))
        if kind is None:
            raise SchemaError(
                f"field {name!r} of {holder} has the Arrow type {values.type}, which no field type "
                "holds; leave it out, or cast it to another Arrow type first"
            )
        schema[name] = kind
    return schema


def _type_of_array(array: Any, fill: Any) -> FieldType | None:
    if fill is not None and is_untyped(array.type):
        filler = infer([], fill)
        is_item = not pa.types.is_null(array.type) and not isinstance(fill, list | tuple)
        is_item = is_item and filler.can_be_item and not isinstance(filler, Sequence)
        return Sequence(filler) if is_item else filler
    kind = field_type(array.type)
    if kind and fill is None and getattr(innermost(kind), "shape", None):
        try:
            from_arrow(array)
        except NullValue:
            return with_null_items(kind)
    return kind


def with_null_items(kind: FieldType) -> FieldType:
    """Return the type with sequences in place of arrays of a fixed size, which hold no null."""
    if isinstance(kind, Dense) and kind.shape:
        return Sequence(with_null_items(kind.element))
    return Sequence(with_null_items(kind.item)) if isinstance(kind, Sequence) else kind


def fit_columns(
    columns: Mapping[str, Any], schema: Schema, declared: Declared, row: NameRow
) -> Columns:
    """Return a result of `as_columns` as columns of `schema`. A column that it lacks is null."""
    if columns.keys() != schema.keys():
        if new := [name for name in columns if name not in schema]:
            raise SchemaError(
                f"field {new[0]!r} is in {row(0)}, but the first rows have only {list(schema)}; "
                "give the first rows that field too, with None as its values"
            )
        nulls = pa.nulls(len(next(iter(columns.values()))))
        columns = {name: columns.get(name, nulls) for name in schema}
    return {name: _fit(name, columns[name], kind, declared, row) for name, kind in schema.items()}


def fit_inferred(columns: Mapping[str, Any], holder: str, row: NameRow) -> Columns:
    """Return a result of `as_columns` as columns of the types that its values have."""
    return fit_columns(columns, schema_of_columns(columns, Declared(), holder), Declared(), row)


def _fit(name: str, values: Any, kind: FieldType, declared: Declared, row: NameRow) -> Column:
    fill = declared.fills.get(name)
    try:
        if isinstance(values, pa.Array | pa.ChunkedArray):
            values = _from_file(values, kind, fill)
        if isinstance(values, list):
            return build(values, kind, fill)
        if fill is None or not has_nulls(values):
            return cast(values, kind)
        # The cast comes first where it can, since only the declared type may hold the fill.
        with suppress(NullValue):
            values = cast(values, kind)
        return cast(from_arrow(to_arrow(values, raw=True), fill, trusted=True), kind)
    except Mismatch as mismatch:
        # The error for a null or an invalid value does not depend on the value.
        value = _value_at(values, mismatch.row) if type(mismatch) is Mismatch else None
        raise schema_error(mismatch, name, kind, row(mismatch.row), value) from None


def _from_file(array: Any, kind: FieldType, fill: Any) -> Any:
    if (stored := field_type(array.type)) is None:
        return json_values(array) if isinstance(kind, Json) else array.to_pylist()
    if isinstance(innermost(kind), Text | Binary):
        stored = type_with_json_as_text(array.type) or stored
    if isinstance(stored, Json) and isinstance(kind, Sequence):
        return json_values(array)
    if (stored, kind) == (Text(), Binary()):  # The bytes need not be UTF-8.
        stored = kind
    try:
        return from_arrow_as(array, stored, None, False)
    except NullValue:  # An array of a fixed size holds no null, so it needs a fill or a sequence.
        if fill is not None or getattr(innermost(kind), "shape", None):
            return from_arrow(array, fill)
        return from_arrow_as(_untensored(array), with_null_items(stored), None, False)


def _untensored(array: Any) -> Any:
    """Return tensors as nested lists of a fixed size, and any other array as it is."""
    if not isinstance(array.type, pa.FixedShapeTensorType):
        return array
    return tensors_as_lists(array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array)


def _value_at(values: Any, row: int) -> Any:
    if isinstance(values, _COLUMN):
        return values_of(cut(values, row, row + 1))[0]
    return values[row] if isinstance(values, list) else None


def _require_names(names: Iterable[Any], holder: str) -> None:
    names = list(names)
    if not names or not all(isinstance(name, str) for name in names):
        raise SchemaError(f"{holder} must have one or more fields, named by strings, not {names}")


def wanted_fields(columns: Iterable[str] | None, fields: Iterable[str], holder: str) -> list[str]:
    """Return the fields that `columns=` asks for, in its order. A struct means its members."""
    fields = dict.fromkeys(fields)
    wanted = []
    if columns is None:
        return [name for name in fields if not name.startswith(PANDAS_INDEX)]
    for name in columns:
        members = [name] if name in fields else [f for f in fields if f.startswith(f"{name}.")]
        require_fields(members or [name], fields, "columns=", holder)
        wanted += members
    return list(dict.fromkeys(wanted))
