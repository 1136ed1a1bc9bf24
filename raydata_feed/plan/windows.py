"""The arithmetic of a shuffle: which chunks are decoded together, and the order of their rows."""

from dataclasses import dataclass, field

import numpy as np

from raydata_feed.plan.keys import KeyPurpose, key_of, keys_of
from raydata_feed.plan.permutation import Ints, Permutation

DEFAULT_WINDOW_BYTES = 256 * 2**20
UNSHUFFLED_WINDOW_BYTES = 4 * 2**20
FEWEST_CHUNKS = 8
"""A window with fewer chunks, or open shards, than this mixes sorted data badly."""
OPEN_SHARDS = 16
"""This many shards of a shuffled stream take turns."""


@dataclass(frozen=True)
class Shuffle:
    """The settings of `Feed.shuffle`, and the orders that follow from them."""

    seed: int
    window_bytes: int = DEFAULT_WINDOW_BYTES
    full: bool = False
    written_seed: int | None = field(default=None, compare=False, repr=False)
    """If a mix has derived `seed` for one of its feeds, this is the one that the user wrote."""

    def row_order(self, epoch: int, window: int, rows: int) -> Permutation:
        return Permutation(rows, key_of(KeyPurpose.ROWS, self.seed, epoch, window))

    def shard_order(self, epoch: int, shards: int) -> Ints:
        return Permutation(shards, key_of(KeyPurpose.CHUNKS, self.seed, epoch)).whole()


@dataclass(frozen=True, eq=False)
class Windows:
    """An epoch's chunks in the order that they are read, and the offsets of its windows there."""

    order: Ints
    offsets: Ints

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, window: int) -> Ints:
        return np.sort(self.order[self.offsets[window] : self.offsets[window + 1]])


def cut_windows(nbytes: Ints, shuffle: Shuffle | None, epoch: int) -> Windows:
    """Group chunks of these sizes into an epoch's windows.

    The windows are about equal in size, and each is within `window_bytes` plus one chunk.
    """
    nbytes = np.maximum(nbytes, 1)
    total, order = int(nbytes.sum()), np.arange(len(nbytes))
    if not total:
        return Windows(order, np.zeros(1, np.int64))
    count = -(-total // (shuffle.window_bytes if shuffle else UNSHUFFLED_WINDOW_BYTES))
    if shuffle and count > 1:
        order = _interleave(len(nbytes), count, key_of(KeyPurpose.CHUNKS, shuffle.seed, epoch))
    sizes = nbytes[order]
    middles = np.cumsum(sizes) - sizes // 2 - 1
    window = middles // -(-total // count)
    starts = np.flatnonzero(np.diff(window, prepend=-1))
    return Windows(order, np.append(starts, len(order)))


def _interleave(chunks: int, windows: int, key: int) -> Ints:
    """Return an order that gives each window one random chunk from every region of the data.

    Drawing chunks freely would often leave a window of sorted data without some label.
    """
    stretches = max(1, (2 * chunks + windows) // (2 * windows))
    number = np.arange(chunks)
    stretch = number * stretches // chunks
    drawn = np.lexsort((keys_of(key, number), stretch))
    sizes = np.bincount(stretch)
    turn = number - (np.cumsum(sizes) - sizes)[stretch]
    jitter = (keys_of(key_of(key), stretch) >> np.uint64(44)).astype(np.int64)
    return drawn[np.argsort((turn * 2**20 + jitter) // sizes[stretch], kind="stable")]
