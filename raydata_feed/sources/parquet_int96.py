"""INT96 timestamps, as Spark, Hive and Impala write them: a day, and the nanoseconds within it.

No 64-bit unit holds them all. pyarrow lets nanoseconds wrap round outside the years 1677 to 2262,
and cuts microseconds short, both in silence. So a column is read in both units and compared.
"""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.advice import declaration
from raydata_feed.columns.arrow import field_type, from_arrow, leaves
from raydata_feed.columns.types import Array, Dense, Schema, innermost
from raydata_feed.errors import DataError, SchemaError

_NEAR_MICROS = (2**63 - 1) // 1000
_SANE_MICROS = 100_000 * 365 * 86_400 * 10**6
_WRAP_MICROS, _WRAP_NANOS = divmod(2**64, 1000)
_DAY_MICROS = 86_400 * 10**6
_SPARKS_END = 2**63 - 2_440_588 * _DAY_MICROS
"""From this time on, the microseconds since Julian day 0 overflow in Spark's writer."""


class Int96Column:
    """One column of a row group, read in both units. It may hold INT96 fields at any depth."""

    def __init__(self, name: str, nanos: Any, micros: Any, path: str, writer: str) -> None:
        self._name, self._nanos, self._micros, self._path = name, nanos, micros, path
        self.far: list[str] = []
        """These fields have a date that nanoseconds cannot hold."""
        self._fine: list[str] = []
        for field, fine, coarse, valid in _in_both_units(name, nanos, micros):
            rests = (fine - coarse * 1000) * valid
            is_far = _are_beyond(coarse, _NEAR_MICROS) & valid
            if is_far.any():
                mend = (
                    _mend_negative_times if writer.startswith("parquet-cpp") else _mend_sparks_end
                )
                mend(coarse, rests, is_far)
                rests = (fine - coarse * 1000) * valid * (coarse < _SPARKS_END)
                is_far = _are_beyond(coarse, _NEAR_MICROS) & valid
            if is_far.any():
                self.far.append(field)
                if rests[_are_beyond(coarse, _SANE_MICROS)].any():
                    raise DataError(
                        f"field {field!r} of {path} has a time that overflowed when it was "
                        "written; leave the field out with columns="
                    )
            if rests.any():
                self._fine.append(field)

    def exact(self, declared: Schema, far: Collection[str]) -> Any:
        """Return the array whose unit holds the values exactly, preferring microseconds.

        `far` are the fields that are known to have far dates in other row groups.
        """
        fine = [field for field in self._fine if not _is_coarse(declared.get(field))]
        if fine and (self.far or fine[0] in far):
            kind = field_type(dict(leaves(self._name, self._micros))[fine[0]].type)
            assert kind is not None
            raise SchemaError(
                f"field {fine[0]!r} of {self._path} has nanoseconds, and dates outside the years "
                "1677 to 2262, and no type holds both; drop the nanoseconds with "
                + declaration(fine[0], kind)
            )
        return self._nanos if fine else self._micros


def _mend_negative_times(micros: Array, rests: Array, is_far: Array) -> None:
    """Correct, in place, the times before 1970 that older releases of Arrow wrote wrongly.

    They wrote negative nanoseconds within the day. Those are read as unsigned, which makes the time
    2**64 nanoseconds late. Arrow cannot have written a far date with nanoseconds, so such a date
    must be one of these.
    """
    has_nanos = ((rests != 0) & (rests != _WRAP_NANOS)).any()
    is_late = is_far & ((rests != 0) | has_nanos)
    micros[is_late] -= _WRAP_MICROS + (rests[is_late] < _WRAP_NANOS)


def _mend_sparks_end(micros: Array, rests: Array, is_far: Array) -> None:
    """Correct, in place, the times after the year 287,000, for which Spark writes a negative day.

    Spark reads them back rightly, but pyarrow takes the day and its nanoseconds as unsigned.
    """
    signed = micros - (2**32 * _DAY_MICROS) % 2**64 - _WRAP_MICROS * (rests == _WRAP_NANOS)
    is_wrapped = is_far & (signed >= _SPARKS_END) & ((rests == 0) | (rests == _WRAP_NANOS))
    micros[is_wrapped] = signed[is_wrapped]


def _are_beyond(values: Array, limit: int) -> Array:
    return (values < -limit) | (values >= limit)


def _is_coarse(declared: Any) -> bool:
    item = innermost(declared)
    return isinstance(item, Dense) and item.dtype.kind == "M" and item.dtype != "M8[ns]"


def _in_both_units(name: str, nanos: Any, micros: Any) -> Iterator[tuple[str, Array, Array, Array]]:
    """Yield each INT96 field, views of its values in both units, and which are not null."""
    if nanos.type == micros.type or not len(nanos):
        return
    if isinstance(nanos, pa.ChunkedArray):
        for fine, coarse in zip(nanos.chunks, micros.chunks, strict=True):
            yield from _in_both_units(name, fine, coarse)
    elif pa.types.is_struct(nanos.type):
        for number, member in enumerate(nanos.type):
            yield from _in_both_units(
                f"{name}.{member.name}", nanos.field(number), micros.field(number)
            )
    elif pa.types.is_nested(nanos.type):
        yield from _in_both_units(name, nanos.values, micros.values)
    else:
        fine, coarse = (
            np.frombuffer(array.buffers()[1], np.int64, len(array), 8 * array.offset)
            for array in (nanos, micros)
        )
        yield name, fine, coarse, np.asarray(from_arrow(nanos.is_valid()))
