"""The text and binary types. Their columns are `Nested`, with one uint8 item for each byte."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa

from raydata_feed.columns.arrays import Array
from raydata_feed.columns.arrow_numbers import offsets_from_arrow
from raydata_feed.columns.buffers import as_buffer
from raydata_feed.columns.cast import checked_text, wrong_type
from raydata_feed.columns.column import Column, Nested, offsets_of
from raydata_feed.columns.field_type import FieldType, Slicer
from raydata_feed.columns.mismatch import Mismatch


class _Strings(FieldType):
    """What the text and binary types have in common."""

    batches_nulls = True
    tag: ClassVar[Literal["text", "binary"]]
    _classes: ClassVar[tuple[type, ...]]
    """These are the Python classes of the values."""
    _arrow_types: ClassVar[tuple[Any, ...]]
    """These are the Arrow types that are read. The first is the one that is written."""

    @classmethod
    def infer(cls, value: Any) -> Self | None:
        return cls() if isinstance(value, cls._classes) else None

    def empty(self) -> Nested:
        return Nested(self.tag, np.zeros(1, np.int64), np.zeros(0, np.uint8))

    def build(self, values: list[Any], classes: set[type]) -> Nested:
        if not all(issubclass(cls, self._classes) for cls in classes):
            raise Mismatch.of_value(values[0])
        try:
            encoded = list(map(str.encode if self.tag == "text" else bytes, values))
        except UnicodeEncodeError:
            raise Mismatch(0, "text that UTF-8 cannot hold") from None
        offsets = offsets_of(np.fromiter(map(len, encoded), np.int64, len(encoded)))
        return Nested(self.tag, offsets, np.frombuffer(b"".join(encoded), np.uint8))

    def cast(self, column: Column) -> Nested:
        if not isinstance(column, Nested) or column.kind == "sequence":
            raise wrong_type(column)
        return self._checked(Nested(self.tag, column.offsets, column.items))

    def to_values(self, column: Nested) -> Any:
        return self._decoded(column.items, column.offsets)

    def weights(self, column: Nested, rows: Array) -> Array:
        """A string weighs its number of bytes."""
        lengths: Array = column.offsets[rows + 1] - column.offsets[rows]
        return lengths

    def slicer(self, name: str, column: Nested, framework: str) -> Slicer:
        return lambda start, stop: self._decoded(column.items, column.offsets[start : stop + 1])

    @classmethod
    def of_arrow(cls, arrow_type: Any) -> Self | None:
        # Only the ids are compared, so that fixed-size binary values of any size match.
        type_id = arrow_type.id
        for known in cls._arrow_types:
            if known.id == type_id:
                return cls()
        return None

    def to_arrow(self, column: Any, raw: bool) -> Any:
        buffers = [None, as_buffer(column.offsets), as_buffer(column.items)]
        return pa.Array.from_buffers(self._arrow_types[0], len(column), buffers)

    def from_arrow(self, array: Any, fill: Any, trusted: bool) -> Nested:
        large = self._arrow_types[0]
        array = array if array.type == large else array.cast(large)
        offsets = offsets_from_arrow(array, np.int64)
        data = np.frombuffer(array.buffers()[2] or b"", np.uint8)[offsets[0] : offsets[-1]]
        column = Nested(self.tag, offsets - offsets[0], data)
        return column if trusted else self._checked(column)

    def _checked(self, column: Nested) -> Nested:
        return checked_text(column) if self.tag == "text" else column

    def _decoded(self, items: Any, offsets: Array) -> list[Any]:
        data, bounds = memoryview(items), pairwise(offsets.tolist())
        if self.tag == "text":
            return [str(data[start:stop], "utf-8") for start, stop in bounds]
        return [bytes(data[start:stop]) for start, stop in bounds]


@dataclass(frozen=True, repr=False)
class Text(_Strings):
    """The type of a field whose rows are `str`. They are held as UTF-8."""

    tag = "text"
    fill_example = '""'
    blank = ""
    _classes = (str,)
    _arrow_types = (pa.large_string(), pa.string(), pa.string_view())

    def __repr__(self) -> str:
        return "rf.text()"


@dataclass(frozen=True, repr=False)
class Binary(_Strings):
    """The type of a field whose rows are `bytes`."""

    tag = "binary"
    fill_example = 'b""'
    blank = b""
    _classes = (bytes, bytearray, memoryview)
    _arrow_types = (pa.large_binary(), pa.binary(), pa.binary_view(), pa.binary(1))

    def __repr__(self) -> str:
        return "rf.binary()"


def text() -> Text:
    """Return the field type of a `str`.

    In a batch, such a field is a list of `str`.

    Returns:
        A field type, for `schema=`.

    Example:
        >>> rf.from_arrays({"name": ["cat", "dog"]}, schema={"name": rf.text()}).schema
        {'name': rf.text()}
    """
    return Text()


def binary() -> Binary:
    """Return the field type of a `bytes` value.

    In a batch, such a field is a list of `bytes`.

    Returns:
        A field type, for `schema=`.

    Example:
        >>> rf.from_arrays({"data": [b"RIFF", b""]}).schema == {"data": rf.binary()}
        True
    """
    return Binary()
