"""`Rows`, which is a block together with where its rows stand in the epoch's order."""

from dataclasses import dataclass

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.types import Array
from raydata_feed.plan.runs import Run


@dataclass(frozen=True, eq=False)
class Rows:
    """What one operation passes to the next. `places` and `siblings` are as in a `Run`."""

    block: Block
    places: Array
    siblings: Array | None = None

    def __len__(self) -> int:
        return len(self.block)

    @classmethod
    def of_run(cls, block: Block, run: Run, indices: Array) -> "Rows":
        """Return the rows of a block that holds the run's rows with these indices."""
        siblings = None if run.siblings is None else run.siblings[indices]
        return cls(block, run.places_of(indices), siblings)

    def replaced(self, block: Block, kept: Array | slice = slice(None)) -> "Rows":
        """Return the rows of a block that has one row for each of these that is `kept`."""
        return Rows(
            block, self.places[kept], None if self.siblings is None else self.siblings[kept]
        )

    def expanded(self, block: Block, parents: Array) -> "Rows":
        """Return the rows of a block whose row i was made from row `parents[i]` of these.

        All rows of a place must be here, since they are numbered anew.
        """
        places = self.places[parents]
        return Rows(block, places, np.arange(len(places)) - places.searchsorted(places))
