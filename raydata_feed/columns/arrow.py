"""Converting columns to Arrow arrays and back, without a copy where the layouts agree.

Each field type converts its own columns. This module handles what is the same for all of them:
chunks, dictionaries, other libraries' extension types, nulls and structs.
"""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.arrow_layouts import (
    is_compound,
    items_of,
    plain,
    present_rows,
    union_as_struct,
    with_items,
)
from raydata_feed.columns.arrow_numbers import dtype_of, numbers_from_arrow, numbers_to_arrow
from raydata_feed.columns.build import build
from raydata_feed.columns.column import (
    Column,
    Nullable,
    concat,
    take,
    with_nulls,
)
from raydata_feed.columns.field_type import FIELD_TYPES, FieldType, type_of
from raydata_feed.columns.mismatch import InvalidValue, Mismatch
from raydata_feed.errors import SchemaError

FILL_NAT = object()
"""As a `fill`, this replaces null times with NaT, and no other nulls."""
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_LARGE_TYPES = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}
_STRINGS = (pa.string(), pa.large_string(), pa.string_view())
_is = pa.types


def to_arrow(column: Column, *, raw: bool = False) -> Any:
    """Return the column as an Arrow array.

    NaT becomes a null, and a date that Arrow cannot hold raises `Mismatch`. With `raw`, times keep
    their bits instead, which suits only an array that `from_arrow` will read.
    """
    if not isinstance(column, Nullable):
        return type_of(column).to_arrow(column, raw)
    valid, rows = (numbers_to_arrow(a, raw) for a in (column.valid, column.offsets[:-1]))
    index = pa.Array.from_buffers(rows.type, len(rows), [valid.buffers()[1], rows.buffers()[1]])
    return to_arrow(column.present, raw=raw).take(index)


def exported(name: str, column: Column) -> Any:
    """Return the Arrow array of a field that leaves the library, or raise `SchemaError`."""
    try:
        return to_arrow(column)
    except Mismatch as mismatch:
        raise SchemaError(
            f"field {name!r} has {mismatch.found}, but Arrow's dates end 5.8 million years from "
            '1970; turn them into whole numbers in a map, with astype("int64")'
        ) from None


def field_type(arrow_type: Any) -> FieldType | None:
    """Return the field type that holds an Arrow type without loss, if there is one."""
    for cls in FIELD_TYPES.values():
        if (kind := cls.of_arrow(arrow_type)) is not None:
            return kind
    if isinstance(arrow_type, pa.FixedShapeTensorType) or is_compound(arrow_type):
        return None  # Reading only the storage of these would give wrong values.
    if isinstance(arrow_type, pa.BaseExtensionType):
        return field_type(arrow_type.storage_type)
    return field_type(arrow_type.value_type) if _is.is_dictionary(arrow_type) else None


def type_with_json_as_text(arrow_type: Any) -> FieldType | None:
    """Do the work of `field_type`, but with the stored text in place of parsed JSON."""
    item, levels = arrow_type, 0
    while is_list(item):
        item, levels = item.value_type, levels + 1
    if not isinstance(item, pa.JsonType):
        return field_type(arrow_type)
    item = item.storage_type
    for _ in range(levels):
        item = pa.large_list(item)
    return field_type(item)


def is_list(arrow_type: Any) -> bool:
    return isinstance(arrow_type, _LIST_TYPES)


def is_list_of_objects(arrow_type: Any) -> bool:
    """Return whether it is a list of structs that a JSON field holds better than flat fields do.

    That is so if JSON holds all the members, and they are not all numbers.
    """
    item = arrow_type
    while is_list(item):
        item = item.value_type
    if item is arrow_type or not _is.is_struct(item):
        # Hugging Face stores a chat so. A sequence of `rf.json()` is stored with large strings.
        return item is not arrow_type and isinstance(item, pa.JsonType) and item == pa.json_()
    kinds = set(_json_kinds(item))
    return None not in kinds and kinds - {"null"} != {"number"}


def is_irregular(arrow_type: Any) -> bool:
    """Return whether only a JSON field holds it: a union of JSON's types, or an empty struct."""
    if _is.is_union(arrow_type):
        return None not in set(_json_kinds(arrow_type))
    return bool(_is.is_struct(arrow_type) and not arrow_type.num_fields)


def is_untyped(arrow_type: Any) -> bool:
    """Return whether it is the type that Arrow gives to only nulls, or to only empty lists."""
    if is_list(arrow_type) or _is.is_dictionary(arrow_type):
        return is_untyped(arrow_type.value_type)
    return bool(_is.is_null(arrow_type))


def _json_kinds(kind: Any) -> Iterator[str | None]:
    """Yield what JSON calls each innermost type, or None for one that it lacks."""
    if _is.is_struct(kind) or _is.is_union(kind):
        for member in kind:
            yield from _json_kinds(member.type)
    elif is_list(kind) or _is.is_dictionary(kind):
        yield from _json_kinds(kind.value_type)
    elif _is.is_map(kind) and kind.key_type in _STRINGS:
        yield "object"
        yield from _json_kinds(kind.item_type)
    elif isinstance(kind, pa.JsonType):
        yield "any"
    elif _is.is_integer(kind) or _is.is_floating(kind) or _is.is_boolean(kind):
        yield "number"
    elif kind in _STRINGS:
        yield "string"
    else:
        yield "null" if _is.is_null(kind) else None


def from_arrow(array: Any, fill: Any = None, *, trusted: bool = False) -> Column:
    """Return the column of an array for whose type `field_type` has an answer.

    `fill` replaces the nulls that it is meant for, and the others stay. A `trusted` array was made
    by `to_arrow`, so its text is not checked.
    """
    kind = field_type(array.type)
    assert kind is not None
    return from_arrow_as(array, kind, fill, trusted)


def from_arrow_as(array: Any, kind: FieldType, fill: Any, trusted: bool) -> Column:
    """Do the work of `from_arrow` for a caller that already knows the array's field type."""
    if not len(array):
        return kind.empty()
    if isinstance(array, pa.ChunkedArray):
        return _from_chunks(array, kind, fill)
    if array.type.id in _LARGE_TYPES:
        array = array.cast(_LARGE_TYPES[array.type.id])
    if isinstance(array, pa.DictionaryArray):
        return from_arrow_as(array.dictionary_decode(), kind, fill, False)
    if _is.is_union(array.type):  # Its nulls are those of its members.
        values = array.take(np.arange(len(array))).to_pylist()  # Some releases misread a slice.
        return build(values, kind, None if fill is FILL_NAT else fill)
    if array.null_count:
        return _from_nullable(array, kind, fill, trusted)
    is_foreign = isinstance(array, pa.ExtensionArray) and not is_compound(array.type)
    if is_foreign and kind.of_arrow(array.type) is None:
        return from_arrow_as(array.storage, kind, fill, False)
    return kind.from_arrow(array, fill, trusted)


def from_fixed_lists(array: Any, item: FieldType, fill: Any, trusted: bool) -> Column:
    """Return the items of all rows of an array of fixed-size lists, as one column."""
    rows, size = len(array), array.type.list_size
    try:
        values = array.values.slice(array.offset * size, rows * size)
        return from_arrow_as(values, item, fill, trusted)
    except Mismatch as mismatch:
        raise mismatch.within(np.arange(rows + 1) * size) from None


def _from_chunks(array: Any, kind: FieldType, fill: Any) -> Column:
    columns: list[Column] = []
    for chunk in array.chunks:
        try:
            columns.append(from_arrow_as(chunk, kind, fill, False))
        except Mismatch as mismatch:
            raise type(mismatch)(mismatch.row + sum(map(len, columns)), mismatch.found) from None
    return concat(columns)


def _from_nullable(array: Any, kind: FieldType, fill: Any, trusted: bool) -> Column:
    valid = numbers_from_arrow(array.is_valid(), np.dtype(bool))
    try:
        present = from_arrow_as(_present(array), kind, fill, trusted)
    except Mismatch as mismatch:
        raise mismatch.among(valid) from None
    if fill is FILL_NAT:
        dtype = dtype_of(array.type)
        fill = np.array("NaT", dtype)[()] if dtype is not None and dtype.kind in "mM" else None
    if (value := None if fill is None else kind.fill_value(fill)) is None:
        return with_nulls(valid, present)
    try:
        replacement = build([value], kind)
    except Mismatch:
        raise InvalidValue(
            int(valid.argmin()), f"a null, but the fill_null value {fill!r:.60} is no {kind!r}"
        ) from None
    return take(concat([replacement, present]), np.cumsum(valid) * valid)


def _present(array: Any) -> Any:
    try:
        return present_rows(array)
    except pa.ArrowNotImplementedError:  # Arrow cannot filter views of strings, at any depth.
        valid = numbers_from_arrow(array.is_valid(), np.dtype(bool))
        runs = np.flatnonzero(np.diff(valid, prepend=False, append=False)).reshape(-1, 2)
        return pa.concat_arrays([array[:0], *(array[start:stop] for start, stop in runs.tolist())])


def leaves(
    name: str, array: Any, named: Collection[str] = (), whole: Collection[str] = ()
) -> Iterator[tuple[str, Any]]:
    """Yield each member of a struct as `name.member`, also inside lists and maps.

    An array that holds no struct is yielded as it is. So is one whose name is in `whole`, and a
    list of objects, unless one of its members is among the fields that the user has `named`.
    """
    array = plain(array)
    if _is.is_union(array.type) and not is_irregular(array.type):
        array = plain(union_as_struct(array))
    is_json = is_list_of_objects(array.type) and not any(n.startswith(f"{name}.") for n in named)
    if is_json or name in whole or not _holds_struct(array.type):
        yield name, array
    elif _is.is_struct(array.type):
        for member, values in zip(array.type, array.flatten(), strict=True):
            yield from leaves(f"{name}.{member.name}", values, named, whole)
    else:
        yield from all_leaves(name, array)


def all_leaves(name: str, array: Any) -> Iterator[tuple[str, Any]]:
    """Do the work of `leaves`, but take lists of objects apart too."""
    if not _holds_struct(array.type):
        yield name, array
        return
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    if _is.is_struct(array.type):
        for member, values in zip(array.type, array.flatten(), strict=True):
            yield from all_leaves(f"{name}.{member.name}", values)
        return
    if _is.is_fixed_size_list(array.type):
        array = array.cast(pa.large_list(array.type.value_field))
    for leaf, values in all_leaves(name, items_of(array)):
        yield leaf, with_items(array, values)


def _holds_struct(kind: Any) -> bool:
    if _is.is_struct(kind) or _is.is_map(kind):
        return bool(kind.num_fields)
    return is_list(kind) and _holds_struct(kind.value_type)
