"""The operation that ends a `take` between siblings, which no range of row ids can do."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raydata_feed.steps.protocol import Step
from raydata_feed.worker.context import Context
from raydata_feed.worker.operations import Operation
from raydata_feed.worker.placed_rows import Rows


@dataclass(frozen=True)
class Cutoff(Operation):
    """It drops the rows past the end of a `take` that were made from its last source row."""

    after: int
    """The `take` counts the rows that have passed this many steps."""
    schema_key: int

    @property
    def steps(self) -> Sequence[Step]:
        return ()

    def apply(self, rows: Rows, context: Context) -> Rows:
        last = context.probe.last_taken
        if last is None or last.after != self.after:
            return rows
        is_past = rows.block.ids == last.row_id
        is_past[is_past] = ~np.isin(context.draw_numbers(rows)[is_past], last.draw_numbers)
        return rows.replaced(rows.block.where(~is_past), np.flatnonzero(~is_past))
