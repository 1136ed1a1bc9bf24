"""`Weigher`, which finds each row's weight for batches by weight and for `pack`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_feed.columns.advice import require_no_nulls
from raydata_feed.columns.arrays import as_array
from raydata_feed.columns.column import Columns, byte_bounds, take
from raydata_feed.columns.fit import Sample
from raydata_feed.columns.nulls import has_nulls
from raydata_feed.columns.types import Array, Dense, Schema
from raydata_feed.columns.weights import weights_of
from raydata_feed.errors import SchemaError
from raydata_feed.primitives.arguments import require_fields
from raydata_feed.steps.protocol import RowCall, RowStep

SIZES = "\0sizes"
"""A column of this name replaces all others, and holds the sizes that a weigher found in them."""
HEAVIEST = 2**40


@dataclass(frozen=True, kw_only=True, eq=False)
class Weigher(RowStep):
    """It reads a row's weight from `field`, or runs `code` and returns the weight as a sample."""

    field: str | None = None
    most: int | None = None
    """A row that weighs more is an error, which ends with `advice`."""
    advice: str = ""

    def __str__(self) -> str:
        return str(self.code) if self.field is None else f"weight={self.field!r}"

    def bind(self, fn: Any) -> RowCall:
        def call(sample: Sample, row_id: int, key: int) -> Sample:
            weight = fn(sample)
            if type(weight) is not int:
                weight = np.asarray(as_array(weight))
                if weight.ndim or weight.dtype.kind not in "biuf":
                    raise SchemaError(
                        f"{self} must return a number, not {repr(weight.tolist())[:60]}"
                    )
            return {"weight": float(weight)}

        return call

    def require_in(self, schema: Schema) -> None:
        """Raise if the schema lacks the field, or if the field's type cannot be a weight."""
        if self.field is None or not schema:
            return
        require_fields([self.field], schema, "weight=", "the feed")
        kind = schema[self.field]
        if isinstance(kind, Dense) and not kind.shape and kind.dtype.kind not in "biuf":
            raise SchemaError(f"{self} is {kind!r}, which is no weight; pass a function")

    def sizes(
        self,
        columns: Columns,
        rows: Array,
        name_row: Callable[[int], str],
        weights: Array | None = None,
    ) -> Array:
        """Return an array of shape (2, rows), with these rows' weights and their sizes in bytes.

        `weights` are the results of `code`, if there is any. `name_row` names a row in an error.
        """
        if (known := columns.get(SIZES)) is not None:
            sizes = np.asarray(known)[rows].T
            self._check(sizes[0], name_row)
            return sizes
        if weights is None:
            assert self.field is not None
            require_fields([self.field], columns, "weight=", "the feed")
            column = columns[self.field]
            if has_nulls(column):
                weighed = {self.field: take(column, rows)}
                require_no_nulls(weighed, name_row, "a batch", for_batch=True)
            weights = weights_of(column, rows)
        self._check(weights, name_row)
        nbytes = np.full(len(rows), 8)
        for column in columns.values():
            nbytes += byte_bounds(column, rows + 1) - byte_bounds(column, rows)
        sizes = np.stack([weights.astype(np.int64), nbytes])
        return sizes.astype(np.min_scalar_type(sizes.max(initial=0)))

    def _check(self, weights: Array, name_row: Callable[[int], str]) -> None:
        is_sound = (weights >= 0) & (weights.astype(np.float64) < HEAVIEST)
        if weights.dtype.kind == "f":
            is_sound &= weights == np.floor(weights)
        if (wrong := np.flatnonzero(~is_sound)).size:
            raise SchemaError(
                f"{self} gives {weights[wrong[0]]:g} for {name_row(int(wrong[0]))}, but a weight "
                "is a whole number from 0 to 2**40; for fractions, count in a smaller unit"
            )
        if self.most is not None and (heavy := np.flatnonzero(weights > self.most)).size:
            row = int(heavy[0])
            raise SchemaError(f"{name_row(row)} weighs {int(weights[row]):,}, {self.advice}")
