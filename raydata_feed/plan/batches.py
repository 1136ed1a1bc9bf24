"""The arithmetic that decides which rows of each global batch a consumer gets."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from raydata_feed.plan.permutation import Ints


@dataclass(frozen=True)
class Batching:
    """The settings that divide rows into global batches. Either `size` or `budget` is 0."""

    size: int
    drop_last: bool = False
    budget: int = 0
    bucket: bool = False
    overshoot: bool = False
    heavy: str = "raise"

    def settings(self) -> str:
        """Return the settings as text, for the fingerprint of saved state."""
        limit = f"size={self.size}"
        if self.budget:
            limit = f"budget={self.budget} overshoot={self.overshoot} heavy={self.heavy}"
        return f"{limit} drop_last={self.drop_last}" + " bucket=True" * self.bucket

    def steps(self, rows: int) -> int:
        return rows // self.size if self.drop_last else -(-rows // self.size)

    def sizes(self, rows: int) -> Ints:
        """Return the sizes of the batches that `rows` rows make, if the epoch ends with them."""
        return np.minimum(self.size, rows - self.size * np.arange(self.steps(rows)))


@dataclass(frozen=True, eq=False)
class Layout:
    """Where a consumer's batches lie in the rows of some consecutive steps.

    The batches are ordered by step, then by micro-batch, then by device.
    """

    global_rows: Ints
    """It holds the number of rows in each step's global batch."""
    steps: Ints
    """It holds the index of each batch's step."""
    starts: Ints
    """It holds the index of each batch's first row among all rows of the steps."""
    valid_rows: Ints
    """It holds each batch's row count. An empty batch is padded with the first row of its step."""
    global_weights: Ints
    """It holds the total weight of each step. Without weights, each row weighs 1."""
    weights: Ints
    """It holds the total weight of each batch."""

    @property
    def offsets(self) -> Ints:
        """The offsets of the batches among the consumer's own rows."""
        return np.concatenate([[0], np.cumsum(np.maximum(self.valid_rows, 1))])

    def rows(self) -> Ints:
        """Return the indices of the consumer's rows among all rows of the steps."""
        offsets = self.offsets
        return np.repeat(self.starts - offsets[:-1], np.diff(offsets)) + np.arange(offsets[-1])


@dataclass(frozen=True)
class Share:
    """One consumer's part of every global batch."""

    rank: int = 0
    world_size: int = 1
    devices: int = 1
    micro_batch_size: int | None = None
    most_ahead: int = 2**40
    """At most this many steps may be made and not yet taken by the consumer."""

    def lay_out(self, sizes: Ints, weights: Ints | None = None) -> Layout:
        """Return this consumer's batches in global batches of these sizes.

        Given the rows' `weights`, ranks and devices get about equal weight instead of equal rows.
        """
        totals = None if weights is None else np.append(0, weights.cumsum())
        firsts = np.cumsum(sizes) - sizes
        starts, counts, largest = _part(firsts, sizes, totals, self.world_size, self.rank)
        at_once = largest
        if self.micro_batch_size:
            at_once = np.full_like(sizes, self.micro_batch_size * self.devices)
        batches = -(-largest // at_once) * self.devices
        steps = np.repeat(np.arange(len(sizes)), batches)
        within = np.arange(len(steps)) - (np.cumsum(batches) - batches)[steps]
        micro, device = np.divmod(within, self.devices)
        skipped = np.minimum(micro * at_once[steps], counts[steps])
        left = np.minimum(counts[steps] - skipped, at_once[steps])
        # Splitting by weight could give a device more rows than a micro-batch may have.
        by = None if self.micro_batch_size else totals
        starts, valid, _ = _part(starts[steps] + skipped, left, by, self.devices, device)
        starts = np.where(valid > 0, starts, firsts[steps])
        if totals is None:
            return Layout(sizes, steps, starts, valid, sizes, valid)
        whole, own = (
            totals[firsts + sizes] - totals[firsts],
            totals[starts + valid] - totals[starts],
        )
        return Layout(sizes, steps, starts, valid, whole, own)

    def needs(self, batching: Batching, total: int, start: int, stop: int) -> npt.NDArray[np.bool_]:
        """Return a mask of the rows `start` to `stop`, of an epoch's `total`, that it gets."""
        first = start // batching.size * batching.size
        last = min(-(-stop // batching.size) * batching.size, total)
        needed = np.zeros(last - first, bool)
        needed[self.lay_out(batching.sizes(last - first)).rows()] = True
        return needed[start - first : stop - first]


def _part(
    firsts: Ints, rows: Ints, totals: Ints | None, parts: int, number: Any
) -> tuple[Ints, Ints, Ints]:
    """Split each range of rows into `parts`, by weight if there are running `totals`.

    Return, for each range, the start and size of part `number`, and the size of the largest part.
    """
    if totals is None or parts == 1:
        each, extra = np.divmod(rows, parts)  # The first parts take one more row each.
        starts = firsts + number * each + np.minimum(number, extra)
        return starts, each + (number < extra), each + (extra > 0)
    cuts, stretch = _cuts_by_weight(firsts, rows, totals, parts), np.arange(len(rows))
    sizes = np.diff(cuts)
    return firsts + cuts[stretch, number], sizes[stretch, number], sizes.max(axis=1, initial=0)


def _cuts_by_weight(firsts: Ints, rows: Ints, totals: Ints, parts: int) -> Ints:
    """Return the offsets that split each range of rows into parts of nearly equal weight.

    No part is empty while another has two rows.
    """
    numbers, firsts, rows = np.arange(parts + 1), firsts[:, None], rows[:, None]
    start, weight = totals[firsts], totals[firsts + rows] - totals[firsts]
    # Weights are counted in units of 1/parts, so that no rounding depends on where the block
    # starts.
    scaled, targets = totals * parts, start * parts + weight * numbers
    above = scaled.searchsorted(targets)
    cuts = above - (targets - scaled[np.maximum(above - 1, 0)] < scaled[above] - targets) - firsts
    cuts = np.where(weight > 0, cuts, rows * numbers // parts)
    spare = np.maximum.accumulate(np.clip(cuts - numbers, 0, np.maximum(rows - parts, 0)), axis=1)
    cuts = np.minimum(spare + numbers, rows)
    cuts[:, :1], cuts[:, -1:] = 0, rows
    return cuts
