"""The fixed set of source rows that `subset`, `take` and `split` leave."""

import hashlib
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt

from raydata_feed.plan.keys import Use, key_of, keys_of
from raydata_feed.plan.permutation import Ints, Permutation

NO_STOP = 2**63 - 1
INDEX_BITS = 40
"""Where counts are unknown, a row id is its chunk or shard, shifted by this, plus its index."""


@dataclass(frozen=True, eq=False)
class Selection:
    """The rows with an id below `stop`, among `ids` if given, and inside every band."""

    ids: Ints | None = None
    """Sorted."""
    stop: int = NO_STOP
    bands: tuple[tuple[int, float, float], ...] = ()
    """A key and a part of [0, 1) that a row's hash must fall in: a split of unknown rows."""

    def before(self, stop: int) -> "Selection":
        return replace(self, stop=min(stop, self.stop))

    def mask(self, ids: Ints) -> npt.NDArray[np.bool_]:
        keep = ids < self.stop
        if self.ids is not None:
            keep &= np.searchsorted(self.ids, ids, "right") > np.searchsorted(self.ids, ids)
        for key, low, high in self.bands:
            share = (keys_of(key, ids) >> np.uint64(11)) / 2.0**53
            keep &= (low <= share) & (share < high)
        return keep

    def count_below(self, bound: Any) -> Any:
        """How many selected ids are below `bound`: at most that many, if ids may not exist."""
        bound = np.minimum(bound, self.stop)
        return bound if self.ids is None else np.searchsorted(self.ids, bound)

    def at(self, index: Ints) -> Ints:
        """The ids of the selected rows with these numbers, where rows are numbered from 0."""
        return index if self.ids is None else self.ids[index]

    def first(self, count: int) -> "Selection":
        return self.before(count) if self.ids is None else replace(self, ids=self.ids[:count])

    def split(self, fractions: list[float], seed: int, id_range: int | None) -> list["Selection"]:
        """Parts of exact sizes if the ids are 0 to `id_range`; else by each row's own hash."""
        edges = np.concatenate([[0.0], np.cumsum(fractions)[:-1], [1.0]])
        # A second split with the same seed must not find all its rows in one band.
        key = key_of(Use.SPLIT, seed, len(self.bands))
        if id_range is None:
            bands = pairwise(edges.tolist())
            return [replace(self, bands=(*self.bands, (key, *band))) for band in bands]
        count = int(self.count_below(id_range))
        order = Permutation(count, key)
        return [
            replace(self, ids=self.at(np.sort(order[np.arange(start, stop)])))
            for start, stop in pairwise(np.floor(edges * count + 0.5).astype(np.int64))
        ]

    def identity(self) -> object:
        ids = None if self.ids is None else hashlib.sha256(self.ids.astype("<i8").data).hexdigest()
        return ids, self.stop, self.bands
