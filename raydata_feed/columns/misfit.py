"""Faults in a column whose field is not known yet."""

from typing import Self

import numpy as np

from raydata_feed.columns.types import Array


class Misfit(Exception):
    """Row `row` of a column does not fit. Whoever knows the field's name turns it into an error."""

    def __init__(self, row: int, found: str) -> None:
        super().__init__(row, found)
        self.row, self.found = row, found

    def within(self, offsets: Array) -> Self:
        """The same fault, counted in the sequences that hold the items."""
        return type(self)(int(np.searchsorted(offsets, self.row, "right")) - 1, self.found)


class Null(Misfit):
    """The misfit is a missing value."""


class Invalid(Misfit):
    """The value is wrong in itself, so no other declaration would help. `found` says it all."""
