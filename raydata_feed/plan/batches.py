"""The batch and rank cutters: which rows of each global batch a consumer gets."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from raydata_feed.plan.permutation import Ints


@dataclass(frozen=True)
class Batching:
    size: int
    drop_last: bool = False

    def steps(self, rows: int) -> int:
        return rows // self.size if self.drop_last else -(-rows // self.size)

    def sizes(self, rows: int) -> Ints:
        """The sizes of the batches that `rows` rows make, if the epoch ends with them."""
        return np.minimum(self.size, rows - self.size * np.arange(self.steps(rows)))


@dataclass(frozen=True, eq=False)
class Layout:
    """A consumer's batches in some consecutive steps, by step, then micro-batch, then device."""

    global_rows: Ints
    """For each step."""
    steps: Ints
    """For each batch, which of the steps it belongs to."""
    starts: Ints
    """For each batch, its first row among all rows of the steps."""
    valid_rows: Ints
    """For each batch. One with none gets a padding row: the first row of its step."""

    @property
    def offsets(self) -> Ints:
        """The offsets of the batches among the consumer's own rows."""
        return np.concatenate([[0], np.cumsum(np.maximum(self.valid_rows, 1))])

    def rows(self) -> Ints:
        """The consumer's rows among all rows of the steps."""
        offsets = self.offsets
        return np.repeat(self.starts - offsets[:-1], np.diff(offsets)) + np.arange(offsets[-1])


@dataclass(frozen=True)
class Share:
    """One consumer's part of every global batch."""

    rank: int = 0
    world_size: int = 1
    devices: int = 1
    micro_batch_size: int | None = None

    def lay_out(self, sizes: Ints) -> Layout:
        firsts = np.cumsum(sizes) - sizes
        starts, counts = _part(sizes, self.world_size, self.rank)
        largest = -(-sizes // self.world_size)
        at_once = largest
        if self.micro_batch_size:
            at_once = np.full_like(sizes, self.micro_batch_size * self.devices)
        batches = -(-largest // at_once) * self.devices
        steps = np.repeat(np.arange(len(sizes)), batches)
        within = np.arange(len(steps)) - (np.cumsum(batches) - batches)[steps]
        micro, device = np.divmod(within, self.devices)
        skipped = micro * at_once[steps]
        left = np.clip(counts[steps] - skipped, 0, at_once[steps])
        inner, valid = _part(left, self.devices, device)
        starts = firsts[steps] + np.where(valid > 0, starts[steps] + skipped + inner, 0)
        return Layout(sizes, steps, starts, valid)

    def needs(self, batching: Batching, total: int, start: int, stop: int) -> npt.NDArray[np.bool_]:
        """Which of the rows `start` to `stop`, in an epoch of `total`, this consumer gets."""
        first = start // batching.size * batching.size
        last = min(-(-stop // batching.size) * batching.size, total)
        needed = np.zeros(last - first, bool)
        needed[self.lay_out(batching.sizes(last - first)).rows()] = True
        return needed[start - first : stop - first]


def _part(rows: Ints, parts: int, number: Any) -> tuple[Ints, Ints]:
    """Where part `number` starts, and its size. The first parts take one more row each."""
    each, extra = np.divmod(rows, parts)
    return number * each + np.minimum(number, extra), each + (number < extra)
