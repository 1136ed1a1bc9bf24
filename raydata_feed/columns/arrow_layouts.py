"""Rewriting Arrow's rarer layouts as the plain lists, structs and values that make up fields."""

from typing import Any

import numpy as np
import pyarrow as pa

_is = pa.types
_INTERVAL = np.dtype([("months", "i4"), ("days", "i4"), ("nanoseconds", "i8")])
VENDOR = "raydata_feed"
"""This is the vendor name of the opaque Arrow types that hold compound columns."""


def is_compound(arrow_type: Any) -> bool:
    """Return whether it is one of the opaque types that hold compound columns."""
    return isinstance(arrow_type, pa.OpaqueType) and arrow_type.vendor_name == VENDOR


def plain(array: Any) -> Any:
    """Return the same values without list views, run-end encoding or intervals, at any depth.

    Dictionaries and other libraries' extension types are unwrapped if they hold nested values. An
    interval becomes a struct of its months, days and nanoseconds.
    """
    kind = array.type
    if _is_plain(kind):
        return array
    if isinstance(array, pa.ChunkedArray):
        return pa.chunked_array(list(map(plain, array.chunks or [pa.nulls(0, kind)])))
    if isinstance(kind, pa.BaseExtensionType):
        return plain(array.storage if _keeps_order(kind) else tensors_as_lists(array))
    if _is.is_dictionary(kind):
        return _taken(array.dictionary, array.indices)
    if _is.is_run_end_encoded(kind):
        rows = np.arange(array.offset, array.offset + len(array))
        return _taken(array.values, np.searchsorted(array.run_ends.to_numpy(), rows, "right"))
    if _is.is_interval(kind):
        parts = np.zeros(0, _INTERVAL)
        if len(array):
            parts = np.frombuffer(array.buffers()[1], _INTERVAL, len(array), 16 * array.offset)
        names = list(_INTERVAL.names or ())
        return with_members(array, [pa.array(parts[name].copy()) for name in names], names)
    if _is.is_struct(kind):
        members = [plain(array.field(number)) for number in range(kind.num_fields)]
        return with_members(array, members, [member.name for member in kind])
    return with_items(array, plain(items_of(array)))


def _taken(values: Any, rows: Any) -> Any:
    # Arrow's `take` does not know views of strings.
    large = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    is_view = _is.is_string_view(values.type) or _is.is_binary_view(values.type)
    return plain(values.cast(large[values.type]) if is_view else values).take(rows)


def _is_plain(kind: Any) -> bool:
    if isinstance(kind, pa.FixedShapeTensorType):
        return _keeps_order(kind)
    if isinstance(kind, pa.BaseExtensionType):
        return is_compound(kind) or not _is.is_nested(kind.storage_type)
    if _is.is_dictionary(kind):
        return kind.value_type in (pa.string(), pa.large_string()) or (
            _is.is_primitive(kind.value_type) and _is_plain(kind.value_type)
        )
    if isinstance(kind, pa.ListViewType | pa.LargeListViewType | pa.RunEndEncodedType):
        return False
    if _is.is_union(kind):
        return True
    members = map(kind.field, range(kind.num_fields))
    return not _is.is_interval(kind) and all(_is_plain(member.type) for member in members)


def _keeps_order(kind: Any) -> bool:
    axes = list(kind.permutation or ()) if isinstance(kind, pa.FixedShapeTensorType) else []
    return axes == sorted(axes)


def tensors_as_lists(tensors: Any) -> Any:
    """Return fixed-shape tensors as nested lists of a fixed size, with their axes in order."""
    kind, storage = tensors.type, tensors.storage
    size = storage.type.list_size
    axes = [0, *(axis + 1 for axis in kind.permutation or range(len(kind.shape)))]
    index = np.arange(len(storage) * size).reshape(len(storage), *kind.shape).transpose(axes)
    values = storage.values.take(index.reshape(-1) + storage.offset * size)
    for length in index.shape[:1:-1]:
        values = pa.FixedSizeListArray.from_arrays(values, length)
    return pa.FixedSizeListArray.from_arrays(values, index.shape[1], mask=storage.is_null())


def union_as_struct(union: Any) -> Any:
    """Return a struct with a member for each of the union's types, of which a row has one."""
    # A take gives arrays that start at their first row, which `type_codes` assumes.
    union = union.combine_chunks() if isinstance(union, pa.ChunkedArray) else union
    rows, members = np.arange(len(union)), []
    union = union.take(rows)
    codes = union.type_codes.to_numpy() if len(union) else rows
    index = union.offsets.to_numpy() if len(union) and union.type.mode == "dense" else rows
    for number, code in enumerate(union.type.type_codes):
        members.append(_taken(union.field(number), pa.array(index, mask=codes != code)))
    return pa.StructArray.from_arrays(members, [member.name for member in union.type])


def with_members(array: Any, members: list[Any], names: list[str]) -> Any:
    """Return a struct array of these members, with the null rows of `array`."""
    return pa.StructArray.from_arrays(members, names, mask=array.is_null())


def items_of(lists: Any) -> Any:
    """Return the items of an array of lists or maps, for `with_items`."""
    if _is.is_fixed_size_list(lists.type):
        size = lists.type.list_size
        return lists.values.slice(lists.offset * size, len(lists) * size)
    lists = _as_lists(lists)
    return lists.flatten() if lists.null_count < len(lists) else lists.values.slice(0, 0)


def present_rows(array: Any) -> Any:
    """Return the rows that are not null. Arrow cannot make an empty array of every type itself."""
    return array.drop_null() if array.null_count < len(array) else array.slice(0, 0)


def with_items(lists: Any, items: Any) -> Any:
    """Return lists with the lengths and null rows of `lists`, but with these items."""
    if _is.is_fixed_size_list(lists.type):
        valid = lists.is_valid().buffers()[1]
        kind = pa.list_(items.type, lists.type.list_size)
        return pa.Array.from_buffers(kind, len(lists), [valid], children=[items])
    offsets = np.zeros(len(lists) + 1, np.int64)
    np.cumsum(_as_lists(lists).value_lengths().fill_null(0).to_numpy(), out=offsets[1:])
    if _is.is_map(lists.type) and _is.is_struct(items.type) and items.type.num_fields == 2:
        return pa.MapArray.from_arrays(offsets, *items.flatten(), mask=lists.is_null())
    return pa.LargeListArray.from_arrays(offsets, items, mask=lists.is_null())


def _as_lists(array: Any) -> Any:
    kind = array.type
    return array.view(pa.list_(kind.field(0))) if _is.is_map(kind) else array
