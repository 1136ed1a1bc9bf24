"""`Rows`, which is a block together with where its rows stand in the epoch's order."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raydata_feed.columns.block import Block, join
from raydata_feed.columns.types import Array
from raydata_feed.plan.runs import Run


@dataclass(frozen=True, eq=False)
class Rows:
    """What one operation passes to the next. `places` and `draw_numbers` are as in a `Run`."""

    block: Block
    places: Array
    draw_numbers: Array | None = None

    def __len__(self) -> int:
        return len(self.block)

    @classmethod
    def of_run(cls, block: Block, run: Run, indices: Array) -> "Rows":
        """Return the rows of a block that holds the run's rows with these indices."""
        return cls(block, run.places_of(indices), run.draw_numbers_of(indices))

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        """Return the rows of one or more parts, in order."""
        numbers = [part.draw_numbers for part in parts if part.draw_numbers is not None]
        places = np.concatenate([part.places for part in parts])
        block = join([part.block for part in parts])
        return cls(block, places, np.concatenate(numbers) if numbers else None)

    def replaced(self, block: Block, kept: Array | slice = slice(None)) -> "Rows":
        """Return the rows of a block that has one row for each of these that is `kept`."""
        numbers = None if self.draw_numbers is None else self.draw_numbers[kept]
        return Rows(block, self.places[kept], numbers)

    def cut(self, start: int, stop: int) -> "Rows":
        return self.replaced(self.block.cut(start, stop), slice(start, stop))
