"""The exceptions for a row that does not fit its type, raised where the field's name is unknown."""

from typing import Any, Self

import numpy as np

from raydata_feed.columns.arrays import Array

MOST_DEPTH = 100
"""A value may have this many levels of lists and dicts."""
TOO_DEEP = f"a value that is nested more than {MOST_DEPTH} levels deep, which is the limit"


NOT_TEXT = "bytes that are not UTF-8"


class Mismatch(Exception):
    """Row `row` of a column does not fit its type.

    `found` describes the value, as in "shape (9,)". A caller that knows the field's name turns
    this exception into an error for the user.
    """

    def __init__(self, row: int, found: str) -> None:
        super().__init__(row, found)
        self.row, self.found = row, found

    @classmethod
    def of_value(cls, value: Any) -> Self:
        """Return the exception for a first row whose value is of the wrong Python class."""
        return cls(0, f"the {type(value).__name__} value {repr(value)[:60]}")

    def within(self, offsets: Array) -> Self:
        """Return the same exception, with the row of the sequence that holds the faulty item."""
        return type(self)(int(np.searchsorted(offsets, self.row, "right")) - 1, self.found)

    def among(self, valid: Array) -> Self:
        """Return the same exception for a column that also has nulls, where `valid` is False."""
        return type(self)(int(np.flatnonzero(valid)[self.row]), self.found)


class NullValue(Mismatch):
    """The row has a null where none can be held."""


class InvalidValue(Mismatch):
    """The value is wrong in itself, so the error does not suggest declaring another type."""
