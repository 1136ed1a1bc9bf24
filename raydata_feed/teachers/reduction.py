"""`Reduction` is the base of the forms that keep only a few numbers of each position's logits."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from raydata_feed.columns.arrays import as_array
from raydata_feed.columns.block import Block
from raydata_feed.columns.types import Array
from raydata_feed.errors import ArgumentError, SchemaError
from raydata_feed.teachers.logits import Logits, Reduced, largest

TEMPERATURE, CLASSES = "_temperature", "_classes"
DETAILS = (TEMPERATURE, CLASSES)
"""Fields with these suffixes have one value for each row, and are there for the losses to read."""


class Reduction:
    """A form that is computed from pieces of logits on their own device, and then on the host."""

    suffixes: ClassVar[tuple[str, ...]]
    """An output in this form becomes a field for each of these."""

    def _context(self, logits: Logits, rows: Block, what: str) -> Array | None:
        """Check the logits of these inputs, and return what `_of_piece` needs for each position."""
        raise NotImplementedError

    def _of_piece(self, logits: Any, context: Any) -> Sequence[Any]:
        """Return a few small arrays or tensors, each with a row for each position."""
        raise NotImplementedError

    def _fields(self, parts: Sequence[Array], classes: int) -> Sequence[Array]:
        """Return the values of the form's fields, given the joined results of `_of_piece`."""
        raise NotImplementedError


class Distribution(Reduction):
    """A reduction that stands for the whole distribution over the classes, at a temperature."""

    temperature: float

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, Real) and 0 < self.temperature < math.inf):
            raise ArgumentError(f"temperature must be above 0, not {self.temperature!r}")
        # Caches are keyed on the repr, so a temperature of 2 must print as one of 2.0 does.
        object.__setattr__(self, "temperature", float(self.temperature))

    @property
    def _is_compact(self) -> bool:
        """Whether its fields take the narrowest types, and a cache compresses them."""
        return True

    def _id_type(self, classes: int) -> type:
        return np.uint16 if self._is_compact and 0 < classes <= 2**16 else np.int32


def reduced(logits: Logits, forms: Sequence[Reduction], rows: Block, what: str) -> Reduced:
    """Return the logits of these input rows in all the forms, after one pass over them."""
    contexts = [form._context(logits, rows, what) for form in forms]
    tops, results = [], []
    with np.errstate(invalid="ignore", over="ignore"):
        for positions, piece in logits.pieces():
            tops.append(largest(piece))
            results.append(
                [
                    form._of_piece(piece, None if context is None else context[positions])
                    for form, context in zip(forms, contexts, strict=True)
                ]
            )
            del piece
    if (wrong := np.flatnonzero(~np.isfinite(_joined(tops)))).size:
        raise SchemaError(
            f"{what} has NaN, or logits with no finite largest, in row "
            f"{rows.ids[logits.layout.row_of(wrong[0])]}, so {forms[0]} has no answer"
        )
    fields = {}
    for form, pieces in zip(forms, zip(*results, strict=True), strict=True):
        parts = list(map(_joined, zip(*pieces, strict=True)))
        fields[form] = list(map(logits.layout.arranged, form._fields(parts, logits.classes)))
    return Reduced(fields, logits.classes)


def _joined(pieces: Sequence[Any]) -> Array:
    return np.concatenate(list(map(as_array, pieces)))
