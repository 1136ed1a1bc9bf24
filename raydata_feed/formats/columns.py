"""Storing columns as the tensors of a record, which is how our own shards hold rows."""

from typing import Any

import numpy as np

from raydata_feed.columns.cast import checked_text
from raydata_feed.columns.column import Column, Columns, Nested
from raydata_feed.columns.flat import flat_types, flatten, unflatten
from raydata_feed.columns.mismatch import Mismatch
from raydata_feed.columns.types import Dense, FieldType, Json, Schema, Sequence, Text
from raydata_feed.errors import SchemaError
from raydata_feed.formats.damage import Bytes, Damage
from raydata_feed.formats.null_levels import as_lists, from_lists, type_as_lists
from raydata_feed.formats.tensors import CODES, MOST_LEVELS, Tensor, parse_record, record_parts

_X87_BYTES = 10 if np.finfo(np.longdouble).nmant == 63 else None
"""An x87 long double has its value in this many bytes. The rest is whatever lay in memory."""


def encode_columns(columns: Columns) -> list[Bytes]:
    """Return the pieces of a record that has a tensor for each column, or each part of one.

    If there are nulls, a last tensor has the bits of `as_lists` for each column.
    """
    listed, bits = zip(*map(as_lists, columns.values()), strict=True)
    tensors = [_tensor_of(part) for column in listed for part in flatten(column)]
    if not any(bits):
        return record_parts(tensors)
    if max(len(tensor.lod) for tensor in tensors) > MOST_LEVELS:
        raise SchemaError(f"a field has over {MOST_LEVELS} levels, counting twice those with nulls")
    return record_parts([*tensors, Tensor(np.array(bits, np.int64), [])])


def decode_columns(record: memoryview, stored: Schema, wanted: Schema) -> Columns:
    """Return the wanted columns as views of the record.

    They may be unaligned, until they are copied into a block or a batch.
    """
    tensors = parse_record(record)
    kinds = {name: flat_types(kind) for name, kind in stored.items()}
    count, bits = sum(map(len, kinds.values())), dict.fromkeys(stored, 0)
    if len(tensors) == count + 1 and _are_null_bits(tensors[-1], len(stored)):
        bits = dict(zip(stored, tensors.pop().array.tolist(), strict=True))
    if len(tensors) != count:
        raise Damage(f"a record has {len(tensors)} tensors, but its fields need {count}")
    rest, columns = iter(tensors), {}
    by_name = {name: [next(rest) for _ in parts] for name, parts in kinds.items()}
    for name in wanted:
        try:
            kind = type_as_lists(stored[name], bits[name])
            parts = zip(by_name[name], flat_types(kind), strict=True)
            listed = unflatten(kind, (_column_of(name, *part) for part in parts))
            columns[name] = from_lists(listed, bits[name])
        except Mismatch as mismatch:
            raise Damage(f"field {name!r} has {mismatch.found}") from None
    return columns


def _are_null_bits(tensor: Tensor, fields: int) -> bool:
    return tensor.array.dtype == np.int64 and tensor.array.shape == (fields,) and not tensor.lod


def _stored_as(dtype: np.dtype) -> tuple[np.dtype, tuple[int, ...]]:
    """Return a dtype of Paddle's that holds the same bits, and the extra axis a value needs."""
    if dtype in CODES and dtype != np.uint64:
        return dtype, ()
    if dtype.kind in "umM":
        return np.dtype(f"i{dtype.itemsize}"), ()
    if dtype.char in "FD":
        return np.dtype(dtype.char.lower()), (2,)
    return np.dtype(np.uint8), (dtype.itemsize,)


def _tensor_of(column: Any) -> Tensor:
    lod = []
    while isinstance(column, Nested):
        lod.append(column.offsets)
        column = column.items
    dtype, axis = _stored_as(column.dtype)
    array = np.ascontiguousarray(column).reshape(-1).view(dtype)
    if column.dtype.char in "gG" and _X87_BYTES:
        array = array.copy()
        array.reshape(-1, np.dtype(np.longdouble).itemsize)[:, _X87_BYTES:] = 0
    return Tensor(array.reshape(*column.shape, *axis), lod)


def _column_of(name: str, tensor: Tensor, kind: FieldType) -> Column:
    array, lod = tensor
    if isinstance(kind, Dense) and not lod:
        dtype, axis = _stored_as(kind.dtype)
        if array.ndim and (array.dtype, array.shape[1:]) == (dtype, (*kind.shape, *axis)):
            return array.reshape(-1).view(kind.dtype).reshape(len(array), *kind.shape)
    elif isinstance(kind, Sequence) and lod:
        return Nested("sequence", lod[0], _column_of(name, Tensor(array, lod[1:]), kind.item))
    elif not isinstance(kind, Dense) and (len(lod), array.ndim, array.dtype) == (
        1,
        1,
        np.dtype("u1"),
    ):
        if not isinstance(kind, Text):
            return Nested("json" if isinstance(kind, Json) else "binary", lod[0], array)
        try:
            return checked_text(Nested("text", lod[0], array))
        except Mismatch:
            raise Damage(f"field {name!r} has text that is not UTF-8") from None
    raise Damage(f"the tensor of field {name!r} is not of the type that the manifest gives")
