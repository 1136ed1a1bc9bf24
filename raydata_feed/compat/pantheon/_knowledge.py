"""Rows of knowledge, their description, and the record that both ports and files carry."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import raydata_feed as rf
from raydata_feed import recordio
from raydata_feed.formats.tensors import CODES, DTYPES

Description = dict[str, dict[str, Any]]
"""The `shape`, `dtype` and `lod_level` of each name."""

_NUMBERS = {"bool", *(np.dtype(code).name for code in "bhiqBHIQefd")}


@dataclass(frozen=True)
class Header:
    description: Description
    inputs: list[str]
    """The names of the teacher's inputs, of which each row has a digest."""

    @classmethod
    def parse(cls, description: Any, inputs: Any, holder: str) -> "Header":
        try:
            parsed = {
                name: {
                    "shape": [-1 if size is None else int(size) for size in entry["shape"]],
                    "dtype": entry["dtype"],
                    "lod_level": int(entry["lod_level"]),
                }
                for name, entry in description.items()
            }
            is_sound = all(isinstance(name, str) for name in (*parsed, *inputs))
            if parsed and is_sound and all(e["dtype"] in _NUMBERS for e in parsed.values()):
                return cls(parsed, list(inputs))
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
            pass
        raise rf.DataError(f"{holder} does not start with a description of knowledge")


@dataclass(frozen=True)
class Rows:
    columns: dict[str, Any]
    """Arrays and `Ragged`s."""
    digests: Any
    """int64, with a column for each input."""

    @classmethod
    def of(cls, columns: dict[str, Any], digests: Any, holder: str) -> "Rows":
        sizes = {name: len(c) if values_of(c).ndim else None for name, c in columns.items()}
        rows = next(iter(sizes.values()))
        digests = np.zeros((rows or 0, 0), np.int64) if digests is None else digests
        if {*sizes.values(), len(digests)} != {rows}:
            raise rf.SchemaError(f"all of {holder} needs equally many rows on axis 0, not {sizes}")
        return cls(columns, digests)

    def __len__(self) -> int:
        return len(self.digests)


class Stream(NamedTuple):
    """One pass of one teacher."""

    header: Callable[[], Header]
    rows: Iterator[Rows]
    leave: Callable[[], None]


def values_of(column: Any) -> Any:
    return column.values if isinstance(column, rf.Ragged) else column


def levels_of(column: Any) -> list[Any]:
    return column.offsets if isinstance(column, rf.Ragged) else []


def column_of(values: Any, levels: Sequence[Any]) -> Any:
    return rf.Ragged(values, list(levels)) if levels else values


def as_column(name: str, given: Any) -> Any:
    """Of an array, a tensor of torch or Fluid, or a `Ragged`."""
    levels = given.lod() if hasattr(given, "lod") else levels_of(given)
    values = values_of(given)
    array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    if array.dtype.newbyteorder("<") not in CODES:
        raise rf.SchemaError(
            f"{name!r} is {array.dtype}, but knowledge is one of "
            + ", ".join(map(str, DTYPES.values()))
        )
    return column_of(array, list(map(np.asarray, levels)))


def describe(columns: Mapping[str, Any]) -> Description:
    return {
        name: {
            "shape": [-1, *values_of(column).shape[1:]],
            "dtype": values_of(column).dtype.name,
            "lod_level": len(levels_of(column)),
        }
        for name, column in columns.items()
    }


def encode(rows: Rows, header: Header, use_fp16: bool) -> bytes:
    """A tensor for each name of the description, and then the digests."""
    tensors = []
    for name in header.description:
        values = values_of(column := rows.columns[name])
        if use_fp16 and values.dtype.kind == "f":
            values = _halved(name, values)
        tensors.append((values, levels_of(column)))
    return recordio.encode_tensors([*tensors, (rows.digests, None)])


def _halved(name: str, values: Any) -> Any:
    with np.errstate(over="ignore"):
        halved = values.astype(np.float16)
    if (lost := np.isinf(halved) & ~np.isinf(values)).any():
        raise rf.SchemaError(
            f"{name!r} has {values[lost][0]:g}, which float16 cannot hold; turn use_fp16 off"
        )
    return halved


def decode(record: bytes, header: Header, holder: str) -> Rows:
    tensors = recordio.decode_tensors(record)
    names = list(header.description)
    if len(tensors) != len(names) + 1 or tensors[-1][0].shape[1:] != (len(header.inputs),):
        raise rf.DataError(f"{holder} does not fit the description of its knowledge")
    columns = {name: column_of(*tensor) for name, tensor in zip(names, tensors, strict=False)}
    return restored(columns, tensors[-1][0], header, holder)


def restored(columns: dict[str, Any], digests: Any, header: Header, holder: str) -> Rows:
    """With the described dtypes, which float16 may have stood in for."""
    if columns.keys() != header.description.keys():
        raise rf.DataError(f"{holder} has {list(columns)}, not {list(header.description)}")
    wide = {}
    for name, entry in header.description.items():
        values, levels = values_of(columns[name]), levels_of(columns[name])
        is_halved = values.dtype.name == "float16" and entry["dtype"].startswith("float")
        if not (is_halved or values.dtype.name == entry["dtype"]) or (
            len(levels) != entry["lod_level"]
        ):
            raise rf.DataError(f"{name!r} in {holder} is {values.dtype}, but described as {entry}")
        wide[name] = column_of(values.astype(entry["dtype"], copy=False), levels)
    return Rows.of(wide, digests, holder)
