"""Storing a list of items so that the readers share its memory.

If the list were unpickled whole, each reader would hold a private copy of it.
"""

import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from operator import itemgetter
from typing import Any

import numpy as np

from raydata_feed.columns.block import pickled
from raydata_feed.columns.build import build
from raydata_feed.columns.column import Column, Nested, offsets_of
from raydata_feed.columns.mismatch import Mismatch
from raydata_feed.columns.samples import size_of
from raydata_feed.columns.types import DENSE_KINDS, Binary, Text
from raydata_feed.storage.sampling import spread
from raydata_feed.usercode.memmaps import Memmaps
from raydata_feed.usercode.objects import is_instance

_NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64}
_SAMPLED_ITEMS = 64
_VIEW_BYTES = 512
"""A view of a memmap costs each reader about this much, so a smaller one is better copied."""


def is_mostly_mapped(items: Sequence[Any]) -> bool:
    """Tell whether most bytes of the items lie in memmaps, which storing them would copy."""
    sample, memmaps = [items[row] for row in spread(len(items), _SAMPLED_ITEMS)], Memmaps()
    mapped = sum(_mapped_bytes(item, memmaps) for item in sample)
    return mapped > _VIEW_BYTES * len(sample) and 2 * mapped > sum(map(size_of, sample))


def _mapped_bytes(item: Any, memmaps: Memmaps) -> int:
    total = 0
    parts = item.values() if type(item) is dict else item if type(item) in (list, tuple) else [item]
    for part in islice(parts, _SAMPLED_ITEMS):
        if is_instance(part, "torch.Tensor"):
            with suppress(TypeError, RuntimeError):
                part = part.numpy()
        if isinstance(part, np.ndarray) and memmaps.behind(part) is not None:
            total += part.nbytes
    return total


def stored_list(items: Sequence[Any], what: str) -> "PlainList | _PickledList":
    """Return the items as columns if they are uniform, and otherwise pickled one by one."""
    try:
        return _plain_list(items)
    except (_NotUniform, Mismatch, OverflowError):
        return _PickledList(pickled(items, what))


@dataclass(frozen=True)
class _PickledList:
    rows: Nested

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> Any:
        return pickle.loads(_stretch(self.rows, row).data)


@dataclass(frozen=True)
class PlainList:
    """A list of uniform tuples or dicts of numbers, arrays and strings, held as columns."""

    columns: dict[Any, Column]
    """The columns are keyed by the dicts' keys, or by the index in the tuples."""
    kinds: tuple[type, ...]
    """This has the Python class of each column's values."""
    is_dicts: bool

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, row: int) -> Any:
        values = [get(row) for get in self._getters]
        return dict(zip(self.columns, values, strict=True)) if self.is_dicts else tuple(values)

    @cached_property
    def _getters(self) -> list[Callable[[int], Any]]:
        return list(map(_getter, self.columns.values(), self.kinds))

    def fields(self, names: tuple[str, ...] | None) -> dict[Any, Column]:
        """Return the columns under the names that `from_items` gives, or {} if it must do more."""
        if self.is_dicts:
            return self.columns if names in (None, tuple(self.columns)) else {}
        is_named = names is not None and len(names) == len(self.columns)
        return dict(zip(names or (), self.columns.values(), strict=True)) if is_named else {}


class _NotUniform(Exception):
    """The items differ in form, or hold something that columns cannot restore exactly."""


def _only(values: Any) -> Any:
    """Return the value that all are equal to, or raise `_NotUniform`."""
    if len(found := set(values)) != 1:
        raise _NotUniform
    return found.pop()


def _plain_list(items: Sequence[Any]) -> PlainList:
    if (kind := _only(map(type, items))) not in (tuple, dict) or not items[0]:
        raise _NotUniform
    keys = _only(map(tuple, items)) if kind is dict else range(_only(map(len, items)))
    fields = {key: list(map(itemgetter(key), items)) for key in keys}
    kinds = tuple(_only(map(type, values)) for values in fields.values())
    columns = map(_column, fields.values(), kinds)
    return PlainList(dict(zip(keys, columns, strict=True)), kinds, kind is dict)


def _column(values: list[Any], kind: type) -> Column:
    """Return a column from which `_getter` restores each value exactly, with its Python class.

    Type inference cannot do this, since it widens numbers and turns lists into arrays.
    """
    if kind in (str, bytes):
        return build(values, Text() if kind is str else Binary())
    if kind is list:
        numbers = list(chain.from_iterable(values))
        if (inner := _only(map(type, numbers))) not in _NUMBERS:
            raise _NotUniform
        return Nested("sequence", offsets_of(list(map(len, values))), _column(numbers, inner))
    if kind in _NUMBERS:
        return np.array(values, _NUMBERS[kind])
    if kind is not np.ndarray and not issubclass(kind, np.generic):
        raise _NotUniform
    dtype, shapes = _only(value.dtype for value in values), {value.shape for value in values}
    if dtype.kind not in DENSE_KINDS or not dtype.isnative or (kind is np.ndarray and () in shapes):
        raise _NotUniform
    if len(shapes) == 1:
        return np.array(values)
    _only(shape[1:] for shape in shapes)
    return Nested("sequence", offsets_of(list(map(len, values))), np.concatenate(values))


def _getter(column: Any, kind: type) -> Callable[[int], Any]:
    if not isinstance(column, Nested):
        return column.item if kind in _NUMBERS else column.__getitem__  # type: ignore[no-any-return]
    restore: Any = {
        str: lambda data: str(data, "utf-8"),
        bytes: np.ndarray.tobytes,
        list: np.ndarray.tolist,
        np.ndarray: np.asarray,
    }[kind]
    return lambda row: restore(_stretch(column, row))


def _stretch(column: Any, row: int) -> Any:
    return column.items[column.offsets.item(row) : column.offsets.item(row + 1)]
