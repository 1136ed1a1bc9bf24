"""Telling NaT from a null time in exported files, where other tools must see both as nulls.

The metadata of a field that holds times says what its nulls mean. If they mean both, the file also
has a bit for each of them.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.arrays import Array
from raydata_feed.columns.arrow import FILL_NAT, field_type, from_arrow, to_arrow
from raydata_feed.columns.column import Column, Nested, Nullable, arrays_in, with_nulls
from raydata_feed.columns.field_type import FieldType
from raydata_feed.columns.mismatch import Mismatch

NAT, NULL, BOTH = b"NaT", b"null", b"both"
NAT_BITS = "raydata_feed.nat"
"""Under this key a Parquet footer has the bits, by field and row group."""
_NULL_MEANS = b"raydata_feed.null"


def exported_field(name: str, kind: FieldType, meaning: bytes = NAT) -> Any:
    """Return the Arrow field. If it holds times, its metadata says what its nulls mean."""
    column = kind.empty()
    has_times = any(array.dtype.kind in "mM" for array in arrays_in(column))
    metadata = {_NULL_MEANS: meaning} if has_times else None
    return pa.field(name, to_arrow(column).type, metadata=metadata)


def null_meaning(field: Any) -> bytes | None:
    """Return what the nulls of an Arrow field mean, if `exported_field` has marked it."""
    meaning: bytes | None = (field.metadata or {}).get(_NULL_MEANS)
    return meaning


def with_nat(array: Any) -> Any:
    """Return a column with NaT for each null time, or the array as it is if it makes no column."""
    try:
        return from_arrow(array, FILL_NAT) if field_type(array.type) else array
    except Mismatch:
        return array


def nat_bits(column: Column) -> Array:
    """Return a bool for each single time that is exported as a null, which is True for NaT."""
    if isinstance(column, Nested):
        return nat_bits(column.items)
    if _are_times(column):
        return np.ones(np.isnat(column).sum(), bool)  # type: ignore[arg-type]
    if not isinstance(column, Nullable):
        return np.zeros(0, bool)
    if not _are_times(column.present):
        return nat_bits(column.present)
    is_nat = np.zeros(len(column), bool)
    is_nat[column.valid] = np.isnat(column.present)  # type: ignore[arg-type]
    bits: Array = is_nat[is_nat | ~column.valid]
    return bits


def with_nat_at(column: Any, bits: Array) -> Column:
    """Undo the export of a column, given its `nat_bits`. Bits that do not fit it are ignored."""
    if isinstance(column, Nested):
        return Nested(column.kind, column.offsets, with_nat_at(column.items, bits))
    if not isinstance(column, Nullable):
        return column  # type: ignore[no-any-return]
    present: Any = column.present
    if not _are_times(present):
        return Nullable(column.offsets, with_nat_at(present, bits))
    if len(bits) != len(column) - len(present):
        return column
    times, valid = np.full(len(column), "NaT", present.dtype), column.valid
    times[valid] = present
    valid[~valid] = bits
    return with_nulls(valid, times[valid])


def _are_times(column: Column) -> bool:
    return isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in "mM"
