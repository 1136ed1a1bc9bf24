"""Inference of a field's type from its first values."""

from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np

from raydata_feed.columns.arrays import DENSE_KINDS, as_array, with_nones
from raydata_feed.columns.field_type import FIELD_TYPES, CandidateType, FieldType, innermost

PROBE_ROWS = 32
"""A type is inferred from this many rows."""
PROBE_LIMIT = 4096
"""While the rows leave the type open, as empty lists and nulls do, up to this many are read."""


class MixedValues(list[Any]):
    """Values that are known to differ in their types, so that the first ones are no guide."""


class NoFieldType(Exception):
    """No field type holds the values."""


def infer_value(value: Any) -> CandidateType | None:
    """Return what one value tells about its field's type. A null tells nothing."""
    if value is None:
        return None
    for cls in FIELD_TYPES.values():
        if (candidate := cls.infer(value)) is not None:
            return candidate
    # A value that no type recognises may be able to turn itself into an array or a list.
    if not isinstance(value, np.ndarray) and (items := with_nones(value)) is not value:
        return infer_value(items)
    array = as_array(value)
    if not isinstance(array, np.ndarray) or (array.dtype.kind in "OV" and not array.ndim):
        raise NoFieldType(f"a value of type {type(value).__name__}, which no field type holds")
    return infer_value(array if array.dtype.kind in DENSE_KINDS else array.tolist())


def unify(one: CandidateType | None, other: CandidateType | None) -> CandidateType | None:
    """Return the narrowest type that holds the values of both, or raise `NoFieldType`."""
    if one is None or other is None or one == other:
        return one or other
    for cls in FIELD_TYPES.values():
        if (wider := cls.unify(one, other)) is not None:
            return wider
    raise NoFieldType(f"a value of type {other.resolve()!r} after {one.resolve()!r}")


def wider_numbers(one: FieldType, other: FieldType) -> FieldType | None:
    """Return the type that holds both, if they differ only in their width, scale or unit."""
    try:
        both = resolve(unify(one.as_candidate(), other.as_candidate()))
    except NoFieldType:
        return None
    if len({(kind.tag, _family(innermost(kind))) for kind in (one, other, both)}) > 1:
        return None
    return both if _family(innermost(both)) else None


def _family(item: FieldType) -> str | None:
    if not isinstance(column := item.empty(), np.ndarray):
        return "decimals" if item.tag == "decimal" else None
    return column.dtype.kind.replace("u", "i")


def resolve(candidate: CandidateType | None) -> FieldType:
    """Return the field type for a candidate, or int64 if no value has told anything.

    If a later value does not fit that default, its error says what to declare.
    """
    return resolve(infer_value(np.int64(0))) if candidate is None else candidate.resolve()


class TypeInferrer:
    """Infers a field's type from its first values, which are added one by one.

    It stops at a value that conflicts with the earlier ones, and raises nothing. Building the
    column fails later, with an error that names the row.
    """

    def __init__(self, fill: Any = None) -> None:
        self._fill, self._seen = fill, 0
        self._candidate: CandidateType | None = None

    @property
    def is_enough(self) -> bool:
        is_open = self._candidate is None or self._candidate.is_open
        return self._seen >= (PROBE_LIMIT if is_open else PROBE_ROWS)

    @property
    def type(self) -> FieldType:
        """The type so far. If nothing but nulls was seen, it is JSON, which holds most values."""
        candidate = self._candidate or infer_value(self._fill)
        return FIELD_TYPES["json"]() if candidate is None else candidate.resolve()

    def add(self, value: Any) -> None:
        if not self.is_enough:
            try:
                self._candidate = unify(self._candidate, infer_value(value))
                self._seen += 1
            except NoFieldType:
                self._candidate, self._seen = self._candidate or resolve(None), PROBE_LIMIT
            except RecursionError:  # The JSON type refuses such a value, and names its row.
                self._candidate, self._seen = FIELD_TYPES["json"](), PROBE_LIMIT


def infer(values: list[Any], fill: Any = None) -> FieldType:
    """Return the type of the first values, or that of `fill` if they are all null."""
    inferrer = TypeInferrer(fill)
    for value in values[:PROBE_LIMIT]:
        if inferrer.is_enough:
            break
        inferrer.add(value)
    # Any later decimal may have more digits.
    if isinstance(values, MixedValues) or innermost(inferrer.type).tag == "decimal":
        with suppress(NoFieldType, RecursionError):
            candidate = reduce(unify, map(infer_value, values), None)
            return inferrer.type if candidate is None else candidate.resolve()
    return inferrer.type


def widen(kind: FieldType, value: Any) -> FieldType | None:
    """Return the type to declare in place of `kind` so that `value` fits too, if there is one."""
    try:
        own = infer_value(value)
        if kind.tag == "json":  # The rows before may all have been null.
            return None if resolve(own) == kind else resolve(own)
        wider = resolve(unify(kind.as_candidate(), own))
    except NoFieldType:
        return None
    if wider != kind:
        return wider
    # Two units of time unify to the finer one, whose range is too short for a distant time.
    item = innermost(resolve(own))
    is_time = isinstance(column := item.empty(), np.ndarray) and column.dtype.kind in "mM"
    return resolve(own) if is_time and item != innermost(kind) else None
