"""`Sampling`, which holds the settings of `sample` and the weights that it has found."""

from dataclasses import dataclass

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.types import Array
from raydata_feed.plan.keys import KeyPurpose, key_of
from raydata_feed.plan.sampling import Draws, draws_of
from raydata_feed.plan.selection import Selection
from raydata_feed.plan.windows import Windows


@dataclass(frozen=True, eq=False)
class Sampling:
    """An epoch's `rows` draws from the selected rows of a source."""

    rows: int
    seed: int
    content: str
    """This is a digest of the weights."""
    bounds: Array | None = None
    """Selected row i weighs `bounds[i + 1] - bounds[i]`, unless there is a `field`."""
    field: str | None = None
    """It is set if the weights are read from each chunk, so that none is held for each row."""
    chunk_weights: Array | None = None
    """For a chunked source, this has the total weight of each chunk."""
    implies_shuffle: bool = False
    """Whether the recipe's shuffle comes from `sample`, so that a later one may replace it."""

    def __str__(self) -> str:
        return f"sample(rows={self.rows}, seed={self.seed})"

    def settings(self) -> str:
        """Return all that decides its draws, for the fingerprint."""
        return f"rows={self.rows} seed={self.seed} weights={self.content}"

    def of_epoch(self, epoch: int) -> Draws:
        """Return the draws of an epoch that is one window."""
        return draws_of(np.ones(1), self.rows, self._key(epoch))[0]

    def of_windows(self, epoch: int, chunks: Array, windows: Windows) -> list[Draws]:
        """Return the draws of each window. `chunks` has the numbers of the chunks that are read."""
        assert self.chunk_weights is not None
        totals = np.add.reduceat(self.chunk_weights[chunks[windows.order]], windows.offsets[:-1])
        return draws_of(totals, self.rows, self._key(epoch))

    def weights_in(self, block: Block, selection: Selection) -> Array:
        """Return the weights of a loaded block's rows."""
        if self.field is not None:
            return np.asarray(block.columns[self.field], np.float64)
        assert self.bounds is not None
        rows = selection.count_below(block.ids)
        return np.asarray(self.bounds[rows + 1] - self.bounds[rows])

    def _key(self, epoch: int) -> int:
        return key_of(KeyPurpose.DRAWS, self.seed, epoch)
