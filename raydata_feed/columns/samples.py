"""Turning the items of a data set or a generator into samples, and copying and sizing those."""

import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np

from raydata_feed.columns.arrays import is_foreign_sparse, is_pyg
from raydata_feed.columns.field_type import type_with_value_class
from raydata_feed.columns.fit import Sample
from raydata_feed.columns.mismatch import TOO_DEEP
from raydata_feed.columns.pyg import sample_of
from raydata_feed.errors import SchemaError
from raydata_feed.primitives.arguments import require_fields

_FIXED = {bool, int, float, str, bytes, type(None), np.bool_, np.int32, np.int64, np.float32}
_NUMBERS = {bool, int, float}


def as_sample(item: Any, names: tuple[str, ...] | None, maker: str) -> Sample:
    """Return the item as a dict that shares no array or list with it, since it may be reused."""
    if type(item) is dict and (names is None or tuple(item) == names):
        return detached_sample(item)
    if type(item) is tuple and names and len(item) == len(names):
        return detached_sample(dict(zip(names, item, strict=False)))
    if is_pyg(item) and (names is None or len(names) > 1):
        item = sample_of(item)
    if type(item) is dict or isinstance(item, Mapping):
        if names is None:
            return {name: detached(value) for name, value in item.items()}
        require_fields(names, item, "names=", f"the sample from {maker}")
        return {name: detached(item[name]) for name in names}
    if names is None:
        if hasattr(item, "_asdict"):
            return as_sample(item._asdict(), None, maker)
        raise SchemaError(
            f"{maker} gave a {type(item).__name__}, not a dict; name its parts with names=, "
            'such as names=["x", "y"]'
        )
    if len(names) == 1 and not (isinstance(item, tuple) and len(item) == 1):
        item = (item,)
    if not isinstance(item, tuple | list) or len(item) != len(names):
        parts = f"{len(item)} values" if isinstance(item, tuple | list) else "one value"
        raise SchemaError(f"{maker} gave {parts}, but names= has {len(names)}: {list(names)}")
    return {name: detached(value) for name, value in zip(names, item, strict=True)}


def detached_sample(sample: Sample) -> Sample:
    """Return `detached(sample)`. It runs for each row, so the usual values are copied inline."""
    copy = sample.copy()
    for name, value in sample.items():
        if (kind := type(value)) is np.ndarray:
            copy[name] = value.copy()
        elif kind not in _FIXED:
            try:
                copy[name] = detached(value)
            except RecursionError:
                raise SchemaError(f"a sample has {TOO_DEEP}") from None
    return copy


def detached(value: Any) -> Any:
    """Return the value with its containers, arrays, tensors and images copied, and no others."""
    kind = type(value)
    if kind in _FIXED or isinstance(value, np.generic):
        return value
    if isinstance(value, np.ndarray):
        return np.array(value) if kind is np.memmap else value.copy()
    if kind is list:
        return value.copy() if set(map(type, value)) <= _FIXED else list(map(detached, value))
    if kind is dict:
        return detached_sample(value)
    if isinstance(value, tuple) and (kind is tuple or hasattr(value, "_make")):
        return getattr(value, "_make", tuple)(map(detached, value))
    if type_with_value_class(kind):
        return value.copy()
    if hasattr(kind, "clone"):
        return value.clone()
    is_buffer = kind is bytearray or hasattr(kind, "__array_interface__") or hasattr(kind, "tocoo")
    return value.copy() if is_buffer and hasattr(kind, "copy") else value


def size_of(value: Any) -> int:
    """Return roughly how many bytes a value takes in a column. Equal values give equal sizes."""
    if (kind := type(value)) is dict:
        size = 0
        for item in value.values():
            size += 8 if type(item) in _NUMBERS else size_of(item)
        return size
    if kind in _NUMBERS or value is None:
        return 8
    if isinstance(value, str | bytes):
        return 8 + len(value)
    if isinstance(value, list | tuple):
        is_flat = value and type(value[0]) in _NUMBERS
        return 8 + (8 * len(value) if is_flat else sum(map(size_of, value)))
    if isinstance(value, dict):
        return size_of(dict(value))
    if field_type := type_with_value_class(kind):
        return 16 + sum(map(size_of, field_type.contents(value)))
    if is_foreign_sparse(value):
        return 8 + 12 * int(value.nnz if hasattr(value, "nnz") else value._nnz())
    if (nbytes := getattr(value, "nbytes", None)) is not None:
        return int(nbytes)
    try:
        return len(pickle.dumps(value)) // 1024 * 1024 + 1024
    except Exception:
        return 1024
