"""Columns to Arrow arrays and back, without a copy where the layouts agree."""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.buffers import as_buffer
from raydata_feed.columns.build import build, filler
from raydata_feed.columns.cast import checked_text, empty
from raydata_feed.columns.column import Column, Compound, Nested, concat, offsets_of, take
from raydata_feed.columns.misfit import Misfit, Null
from raydata_feed.columns.types import (
    Array,
    Binary,
    CompoundType,
    Dense,
    FieldType,
    GraphType,
    Sequence,
    SparseType,
    Text,
    dtypes_in,
)
from raydata_feed.errors import SchemaError

_is = pa.types
_VENDOR = "raydata_feed"
_NULL_MEANS = b"raydata_feed.null"
_NAT = object()
"""The fill that replaces only the nulls of times."""
_UNITS = ("s", "ms", "us", "ns")
_ARROW_TYPES: dict[np.dtype[Any], Any] = {
    **{
        np.dtype(code): pa.from_numpy_dtype(np.dtype(code))
        for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
    },
    **{np.dtype(f"M8[{unit}]"): pa.timestamp(unit) for unit in _UNITS},
    **{np.dtype(f"m8[{unit}]"): pa.duration(unit) for unit in _UNITS},
    np.dtype("M8[D]"): pa.date32(),
}
_DTYPES = {
    **{arrow: dtype for dtype, arrow in _ARROW_TYPES.items()},
    **{pa.time32(unit): np.dtype(f"m8[{unit}]") for unit in _UNITS[:2]},
    **{pa.time64(unit): np.dtype(f"m8[{unit}]") for unit in _UNITS[2:]},
    pa.date64(): np.dtype("M8[ms]"),
}


def to_arrow(column: Column, *, raw: bool = False) -> Any:
    """Dense rows become fixed-size lists, sequences large lists, and NaT a null.

    Sparse rows and graphs become structs of their parts, in an opaque type that tells which.
    With `raw`, which is for `from_arrow` alone, times keep their bits. Without it, a date that
    Arrow cannot hold raises `Misfit`.
    """
    if isinstance(column, Compound):
        parts = pa.StructArray.from_arrays(
            [to_arrow(part, raw=raw) for part in column.parts.values()], list(column.parts)
        )
        name = f"sparse {column.kind.dim}" if isinstance(column.kind, SparseType) else "graph"
        return pa.ExtensionArray.from_storage(pa.opaque(parts.type, name, _VENDOR), parts)
    if isinstance(column, Nested):
        offsets = as_buffer(column.offsets)
        if column.kind == "sequence":
            items = to_arrow(column.items, raw=raw)
            kind = pa.large_list(items.type)
            return pa.Array.from_buffers(kind, len(column), [None, offsets], children=[items])
        kind = pa.large_string() if column.kind == "text" else pa.large_binary()
        data: Any = column.items
        return pa.Array.from_buffers(kind, len(column), [None, offsets, as_buffer(data)])
    array = _flat_to_arrow(column.reshape(-1), raw)
    for axis in range(column.ndim - 1, 0, -1):
        kind = pa.list_(array.type, column.shape[axis])
        array = pa.Array.from_buffers(
            kind, math.prod(column.shape[:axis]), [None], children=[array]
        )
    return array


def _flat_to_arrow(values: Array, raw: bool) -> Any:
    kind = _ARROW_TYPES.get(values.dtype)
    # Arrow has no complex numbers, long doubles or other units of time, and its dates are narrower.
    if kind is None or (raw and _is.is_date32(kind)):
        stored = pa.binary(values.itemsize)
        storage = pa.Array.from_buffers(stored, len(values), [None, as_buffer(values)])
        return pa.ExtensionArray.from_storage(
            pa.opaque(stored, str(values.dtype), "numpy"), storage
        )
    data, valid = values, None
    if _is.is_boolean(kind):
        data = np.packbits(values, bitorder="little")
    elif values.dtype.kind in "mM" and not raw:
        if not (is_time := ~np.isnat(values)).all():
            valid = as_buffer(np.packbits(is_time, bitorder="little"))
        if _is.is_date32(kind):
            data = values.view(np.int64).astype(np.int32)
            if (lost := is_time & (data != values.view(np.int64))).any():
                raise Misfit(0, f"the date {values[lost.argmax()]}")
    return pa.Array.from_buffers(kind, len(values), [valid, as_buffer(data)])


def exported(name: str, column: Column) -> Any:
    """`to_arrow` for a field that leaves the library."""
    try:
        return to_arrow(column)
    except Misfit as misfit:
        raise SchemaError(
            f"field {name!r} has {misfit.found}, but Arrow's dates end 5.8 million years from "
            '1970; turn them into whole numbers in a map, with astype("int64")'
        ) from None


def exported_field(name: str, kind: FieldType) -> Any:
    """One that holds times is marked, so that its nulls are read back as NaT."""
    marks = {_NULL_MEANS: b"NaT"} if any(d.kind in "mM" for d in dtypes_in(kind)) else None
    return pa.field(name, to_arrow(empty(kind)).type, metadata=marks)


def is_marked(field: Any) -> bool:
    return _NULL_MEANS in (field.metadata or ())


def with_nat(array: Any) -> Any:
    """The column of a marked field. An array with other nulls is returned as it is."""
    try:
        return from_arrow(array, _NAT) if field_type(array.type) else array
    except Misfit:
        return array


def field_type(kind: Any) -> FieldType | None:
    """The field type that holds an Arrow type without loss, if there is one."""
    if (dtype := _dtype(kind)) is not None:
        return Dense(dtype)
    if isinstance(kind, pa.FixedShapeTensorType):
        dtype = _dtype(kind.value_type)
        in_order = list(kind.permutation or []) == sorted(kind.permutation or [])
        return Dense(dtype, tuple(kind.shape)) if dtype is not None and in_order else None
    if isinstance(kind, pa.OpaqueType) and kind.vendor_name == _VENDOR:
        return _compound_type(kind.type_name, kind.storage_type)
    if isinstance(kind, pa.BaseExtensionType):
        return field_type(kind.storage_type)
    if _is.is_dictionary(kind):
        return field_type(kind.value_type)
    if _is.is_string(kind) or _is.is_large_string(kind) or _is.is_string_view(kind):
        return Text()
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or _is.is_fixed_size_binary(kind):
        return Binary()
    if _is_list(kind) and (item := field_type(kind.value_type)):
        if _is.is_fixed_size_list(kind) and isinstance(item, Dense):
            return Dense(item.dtype, (kind.list_size, *item.shape))
        return None if isinstance(item, GraphType) else Sequence(item)
    return None


def _compound_type(name: str, storage: Any) -> CompoundType | None:
    parts = {part.name: field_type(part.type) for part in storage} if _is.is_struct(storage) else {}
    items = {
        n: k.item for n, k in parts.items() if isinstance(k, Sequence) and isinstance(k.item, Dense)
    }
    kind: CompoundType
    if dim := re.fullmatch(r"sparse ([1-9]\d{0,18})", name):
        kind = SparseType(int(dim[1]), Dense(items["values"].dtype) if "values" in items else None)
    else:
        kind = GraphType.of(
            *(
                {n.removeprefix(prefix): k for n, k in items.items() if n.startswith(prefix)}
                for prefix in ("node_", "edge_")
            )
        )
    return kind if kind.parts == parts else None


def _dtype(kind: Any) -> np.dtype[Any] | None:
    if isinstance(kind, pa.OpaqueType) and kind.vendor_name == "numpy":
        try:
            dtype = np.dtype(kind.type_name)
        except TypeError:
            return None
        fits = dtype.kind in "fcmM" and kind.storage_type == pa.binary(dtype.itemsize)
        return dtype if fits else None
    if isinstance(kind, pa.BaseExtensionType) or _is.is_nested(kind):
        return None
    return _DTYPES.get(pa.timestamp(kind.unit) if _is.is_timestamp(kind) else kind)


def _is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def from_arrow(array: Any, fill: Any = None, *, trusted: bool = False) -> Column:
    """The column of an array for which `field_type` has an answer. `fill` replaces its nulls."""
    kind = array.type
    target = field_type(kind)
    assert target is not None
    if not len(array):
        return empty(target)
    if isinstance(array, pa.ChunkedArray):
        return _from_chunks(array, fill)
    if _is.is_dictionary(kind):
        return from_arrow(array.dictionary_decode(), fill)
    if array.null_count:
        return _fill_nulls(array, target, fill)
    if (dtype := _dtype(kind)) is not None:
        return _flat_from_arrow(array, dtype)
    if isinstance(target, CompoundType) and _is.is_struct(array.storage.type):
        inner = fill if fill is _NAT else None
        parts = {name: from_arrow(array.storage.field(name), inner) for name in target.parts}
        return Compound(target, parts)
    if isinstance(kind, pa.BaseExtensionType):
        stored = from_arrow(array.storage, fill)
        if isinstance(target, Dense) and isinstance(stored, np.ndarray):
            return stored.reshape(len(array), *target.shape)
        return stored
    if not _is_list(kind):
        strings = _strings_from_arrow(array, isinstance(target, Text))
        return strings if trusted or strings.kind == "binary" else checked_text(strings)
    if _is.is_fixed_size_list(kind):
        return _from_fixed_lists(array, target, fill, trusted)
    offsets = _offsets(array, np.int64 if _is.is_large_list(kind) else np.int32)
    first, last = int(offsets[0]), int(offsets[-1])
    offsets = offsets - first if first else offsets
    try:
        items = from_arrow(array.values.slice(first, last - first), fill, trusted=trusted)
    except Misfit as misfit:
        raise misfit.within(offsets) from None
    return Nested("sequence", offsets, items)


def _from_fixed_lists(array: Any, target: FieldType, fill: Any, trusted: bool) -> Column:
    """Dense rows need no offsets, which for pairs would be as large as the values."""
    rows, size = len(array), array.type.list_size
    try:
        values = array.values.slice(array.offset * size, rows * size)
        items: Any = from_arrow(values, fill, trusted=trusted)
    except Misfit as misfit:
        raise misfit.within(np.arange(rows + 1) * size) from None
    if isinstance(target, Dense):
        return np.reshape(items, (rows, *target.shape))
    return Nested("sequence", np.arange(rows + 1) * size, items)


def _from_chunks(array: Any, fill: Any) -> Column:
    columns: list[Column] = []
    for chunk in array.chunks:
        try:
            columns.append(from_arrow(chunk, fill))
        except Misfit as misfit:
            raise type(misfit)(misfit.row + sum(map(len, columns)), misfit.found) from None
    return concat(columns)


def _fill_nulls(array: Any, target: FieldType, fill: Any) -> Column:
    valid = _flat_from_arrow(array.is_valid(), np.dtype(bool))
    first_null = int(valid.argmin())
    if fill is _NAT:
        dtype = _dtype(array.type)
        fill = np.array("NaT", dtype)[()] if dtype is not None and dtype.kind in "mM" else None
    value = None if fill is None else filler(target, fill)
    if value is None:
        raise Null(first_null, "a null")
    try:
        stand_in = build([value], target)
    except Misfit:
        raise Misfit(first_null, f"the fill_null value {fill!r}") from None
    try:
        present = from_arrow(array.drop_null(), fill)
    except Misfit as misfit:
        raise type(misfit)(int(np.flatnonzero(valid)[misfit.row]), misfit.found) from None
    return take(concat([stand_in, present]), np.cumsum(valid) * valid)


def _flat_from_arrow(array: Any, dtype: np.dtype[Any]) -> Array:
    data, start, stop = array.buffers()[1], array.offset, array.offset + len(array)
    if dtype.kind == "b":
        bits = np.unpackbits(np.frombuffer(data, np.uint8), count=stop, bitorder="little")
        return bits[start:].view(bool)
    if _is.is_date32(array.type) or _is.is_time32(array.type):
        return np.frombuffer(data, np.int32, stop)[start:].astype(dtype)
    return np.frombuffer(data, dtype, stop)[start:]


def _offsets(array: Any, dtype: type) -> Array:
    offsets: Array = np.frombuffer(array.buffers()[1], dtype, array.offset + len(array) + 1)
    return offsets[array.offset :].astype(np.int64, copy=False)


def _strings_from_arrow(array: Any, text: bool) -> Nested:
    large = pa.large_string() if text else pa.large_binary()
    array = array if array.type == large else array.cast(large)
    offsets = _offsets(array, np.int64)
    data = np.frombuffer(array.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
    return Nested("text" if text else "binary", offsets - offsets[0], data)


def leaves(name: str, array: Any) -> Iterator[tuple[str, Any]]:
    """A struct's members as `name.member`, also inside lists and maps. Other arrays as they are."""
    if not _holds_struct(array.type):
        yield name, array
        return
    if isinstance(array, pa.ChunkedArray):
        array = array.combine_chunks()
    kind = array.type
    if _is.is_struct(kind):
        for member, values in zip(kind, array.flatten(), strict=True):
            yield from leaves(f"{name}.{member.name}", values)
        return
    if _is.is_map(kind):
        array = array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
    import pyarrow.compute as pc

    lengths = from_arrow(pc.list_value_length(array), 0)
    offsets = to_arrow(offsets_of(lengths))
    for leaf, values in leaves(name, array.flatten()):
        yield leaf, pa.LargeListArray.from_arrays(offsets, values, mask=array.is_null())


def _holds_struct(kind: Any) -> bool:
    if _is.is_struct(kind) or _is.is_map(kind):
        return True
    return _is_list(kind) and _holds_struct(kind.value_type)
