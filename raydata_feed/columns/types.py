"""Field types, and the functions that users declare them with."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from raydata_feed.arguments import whole_number
from raydata_feed.errors import ArgumentTypeError

Array = npt.NDArray[Any]
DENSE_KINDS = "biufcmM"


@dataclass(frozen=True, repr=False)
class Dense:
    dtype: np.dtype[Any]
    shape: tuple[int, ...] = ()

    def __repr__(self) -> str:
        return f'rf.dense("{self.dtype}"' + (f", {self.shape})" if self.shape else ")")


@dataclass(frozen=True, repr=False)
class Text:
    def __repr__(self) -> str:
        return "rf.text()"


@dataclass(frozen=True, repr=False)
class Binary:
    def __repr__(self) -> str:
        return "rf.binary()"


@dataclass(frozen=True, repr=False)
class Sequence:
    item: "FieldType"

    def __repr__(self) -> str:
        if isinstance(self.item, Dense) and not self.item.shape:
            return f'rf.sequence("{self.item.dtype}")'
        return f"rf.sequence({self.item!r})"


FieldType = Dense | Text | Binary | Sequence
Schema = dict[str, FieldType]


def dense(dtype: npt.DTypeLike, shape: int | tuple[int, ...] | list[int] = ()) -> Dense:
    """A number, or an array of one shape. Its column is an array of shape (rows, *shape)."""
    try:
        parsed = None if dtype is None else np.dtype(dtype)
    except TypeError:
        parsed = None
    if parsed is None or parsed.kind not in DENSE_KINDS:
        raise ArgumentTypeError(
            f"dtype must be a NumPy number type or bool, such as 'float32', not {dtype!r}; "
            "strings are rf.text() or rf.binary()"
        )
    sizes = shape if isinstance(shape, tuple | list) else (shape,)
    what = "each size in shape (one that varies needs rf.sequence)"
    return Dense(parsed.newbyteorder("="), tuple(whole_number(what, size) for size in sizes))


def text() -> Text:
    """A `str`. Its column is a list."""
    return Text()


def binary() -> Binary:
    """A `bytes`. Its column is a list."""
    return Binary()


def sequence(item: FieldType | npt.DTypeLike) -> Sequence:
    """Any number of `item`, which is a dtype or a field type. Its column is a `Ragged`."""
    return Sequence(item if isinstance(item, FieldType) else dense(item))


def declared_schema(schema: Mapping[str, Any] | None) -> Schema:
    """The `schema=` that a user gave. A bare dtype stands for a dense scalar."""
    if schema is None:
        return {}
    if not isinstance(schema, Mapping):
        raise ArgumentTypeError(f"schema must be a dict of name to field type, not {schema!r}")
    declared: Schema = {}
    for name, kind in schema.items():
        try:
            declared[name] = kind if isinstance(kind, FieldType) else dense(kind)
        except ArgumentTypeError as error:
            raise ArgumentTypeError(f"in the schema of field {name!r}, {error}") from None
    return declared
