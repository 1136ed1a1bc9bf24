"""Field types from the first values of a field."""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from raydata_feed.columns.types import DENSE_KINDS, Binary, Dense, FieldType, Sequence, Text

PROBE_ROWS = 32
"""A type is taken from this many rows."""
PROBE_LIMIT = 4096
"""While the rows say too little (empty lists, nulls), the probe goes on to this many."""


class NoType(Exception):
    """No field type holds the values."""


@dataclass(frozen=True)
class _List:
    """A sequence whose item type may still be open."""

    item: "Guess"


Guess = Dense | Text | Binary | _List | None


def as_array(value: Any) -> Any:
    """An array for a tensor, an image or whatever offers one; other values as they are."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        # NumPy has no bfloat16, and float32 holds each of its values.
        return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy()
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return np.asarray(value)
    return value


def guess(value: Any) -> Guess:
    if value is None:
        return None
    if isinstance(value, str):
        return Text()
    if isinstance(value, bytes | bytearray | memoryview):
        return Binary()
    if isinstance(value, list | tuple | range):
        return _List(reduce(merge, map(guess, value), None))
    array = np.asarray(value) if isinstance(value, int | float | complex) else as_array(value)
    if not isinstance(array, np.ndarray) or (array.dtype.kind in "OV" and not array.ndim):
        raise NoType(f"a value of type {type(value).__name__}, which no field type holds")
    if array.dtype.kind not in DENSE_KINDS:
        return guess(array.tolist())
    if array.shape == (0,) and array.dtype == np.float64:  # np.array([]) says nothing of its items.
        return _List(None)
    return Dense(array.dtype.newbyteorder("="), array.shape)


def merge(one: Guess, other: Guess) -> Guess:
    """The narrowest type that holds both."""
    if one is None or other is None or one == other:
        return one or other
    if isinstance(one, Dense) and isinstance(other, Dense) and one.shape == other.shape:
        try:
            wider = np.promote_types(one.dtype, other.dtype)
            # NumPy's answer for int64 and uint64 is a float, which would round both.
            is_whole = {one.dtype.kind, other.dtype.kind} == {"i", "u"} and wider.kind == "f"
            return Dense(np.dtype(np.uint64) if is_whole else wider, one.shape)
        except TypeError:
            pass
    elif (first := _as_list(one)) and (second := _as_list(other)):
        return _List(merge(first.item, second.item))
    raise NoType(f"a value of type {settle(other)!r} after {settle(one)!r}")


def _as_list(kind: Guess) -> _List | None:
    if isinstance(kind, Dense) and kind.shape:
        return _List(Dense(kind.dtype, kind.shape[1:]))
    return kind if isinstance(kind, _List) else None


def is_open(kind: Guess) -> bool:
    return is_open(kind.item) if isinstance(kind, _List) else kind is None


def settle(kind: Guess) -> FieldType:
    """What no value has shown is int64; a later value that does not fit names the declaration."""
    if isinstance(kind, _List):
        return Sequence(settle(kind.item))
    return kind or Dense(np.dtype(np.int64))


class Evidence:
    """The type of a field's first values. One that clashes is left for the cast to report."""

    def __init__(self, fill: Any = None) -> None:
        self._fill, self._seen = fill, 0
        self._kind: Guess = None

    @property
    def is_enough(self) -> bool:
        return self._seen >= (PROBE_LIMIT if is_open(self._kind) else PROBE_ROWS)

    @property
    def type(self) -> FieldType:
        return settle(self._kind or guess(self._fill))

    def add(self, value: Any) -> None:
        if not self.is_enough:
            try:
                self._kind, self._seen = merge(self._kind, guess(value)), self._seen + 1
            except NoType:
                self._seen = PROBE_LIMIT


def infer(values: list[Any], fill: Any = None) -> FieldType:
    evidence = Evidence(fill)
    for value in values[:PROBE_LIMIT]:
        evidence.add(value)
    return evidence.type


def widen(kind: FieldType, value: Any) -> FieldType | None:
    """The type to declare so that `value` fits too, if there is one."""
    try:
        wider = settle(merge(_as_guess(kind), guess(value)))
    except NoType:
        return None
    return None if wider == kind else wider


def _as_guess(kind: FieldType) -> Guess:
    return _List(_as_guess(kind.item)) if isinstance(kind, Sequence) else kind
