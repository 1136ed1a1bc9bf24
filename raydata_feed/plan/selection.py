"""The fixed set of source rows that `subset`, `take` and `split` leave."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt

from raydata_feed.errors import OutOfRangeError
from raydata_feed.plan.keys import KeyPurpose, key_of, keys_of
from raydata_feed.plan.permutation import Ints, Permutation

NO_STOP = 2**63 - 1
INDEX_BITS = 40
"""Where row counts are unknown, a row id is `(chunk or shard number << INDEX_BITS) + index`."""


@dataclass(frozen=True, eq=False)
class Selection:
    """The rows with an id below `stop`, among `ids` if given, and inside every band."""

    ids: Ints | None = None
    """The ids are sorted."""
    stop: int = NO_STOP
    bands: tuple[tuple[int, float, float], ...] = ()
    """Each band is a key, and the part of [0, 1) in which a row's hash under that key must fall.

    Bands split a feed whose rows are not known in advance.
    """
    is_named: bool = False
    """Whether `subset` named the ids, so that each must exist."""

    def before(self, stop: int) -> "Selection":
        return replace(self, stop=min(stop, self.stop))

    def mask(self, ids: Ints) -> npt.NDArray[np.bool_]:
        """Return which of these row ids are selected."""
        keep = ids < self.stop
        if self.ids is not None:
            keep &= np.searchsorted(self.ids, ids, "right") > np.searchsorted(self.ids, ids)
        for key, low, high in self.bands:
            share = (keys_of(key, ids) >> np.uint64(11)) / 2.0**53
            keep &= (low <= share) & (share < high)
        return keep

    def count_below(self, bound: Any) -> Any:
        """Return how many selected ids are below `bound`. Ids that no row has are counted too."""
        bound = np.minimum(bound, self.stop)
        return bound if self.ids is None else np.searchsorted(self.ids, bound)

    def require_none_between(self, start: int, stop: int) -> None:
        """Raise if `subset` named an id in this range, in which the feed has no row."""
        if self.is_named and self.ids is not None:
            self.require_among(self.ids[:0], start, stop)

    def require_among(self, found: Ints, start: int, stop: int) -> None:
        """Raise if `subset` named an id in this range that is not one of those `found` there."""
        if self.is_named and self.ids is not None:
            named = self.ids[slice(*self.ids.searchsorted([start, stop]))]
            if (missing := named[self.mask(named) & ~np.isin(named, found)]).size:
                raise OutOfRangeError(
                    f"subset names row {missing[0]}, which is not in the feed. Take the ids from "
                    "batch.row_ids: where a source does not know its number of rows, they do not "
                    "count from 0 up. For the first n rows, use take(n)"
                )

    def at(self, index: Ints) -> Ints:
        """Return the ids at these indices among the selected rows."""
        return index if self.ids is None else self.ids[index]

    def first(self, count: int) -> "Selection":
        return self.before(count) if self.ids is None else replace(self, ids=self.ids[:count])

    def identity(self) -> object:
        """Return plain values that stand for the selection in a fingerprint."""
        ids = None if self.ids is None else hashlib.sha256(self.ids.astype("<i8").data).hexdigest()
        return ids, self.stop, self.bands


def split_alike(
    selections: Sequence[Selection], fractions: list[float], seed: int, id_range: int | None
) -> list[list[Selection]]:
    """Split each selection. A row that several of them hold is in the same part of each.

    Parts have exact sizes if the ids are 0 to `id_range`; else each row's own hash decides.
    """
    edges = np.concatenate([[0.0], np.cumsum(fractions)[:-1], [1.0]])
    # A second split with the same seed must not find all its rows in one band.
    key = key_of(KeyPurpose.SPLIT, seed, max(len(selection.bands) for selection in selections))
    if id_range is None:
        bands = [(key, *band) for band in pairwise(edges.tolist())]
        return [[replace(own, bands=(*own.bands, band)) for band in bands] for own in selections]
    parts = np.zeros(id_range, np.min_scalar_type(len(fractions)))
    for ids in _held_alike(selections, id_range):
        sizes = np.diff(np.floor(edges * len(ids) + 0.5).astype(np.int64))
        parts[ids[Permutation(len(ids), key).whole()]] = np.arange(len(sizes)).repeat(sizes)
    held = ((own, own.at(np.arange(own.count_below(id_range)))) for own in selections)
    return [
        [replace(own, ids=ids[parts[ids] == part]) for part in range(len(fractions))]
        for own, ids in held
    ]


def _held_alike(selections: Sequence[Selection], id_range: int) -> list[Ints]:
    """Return the selected ids, grouped by the set of selections that hold them."""
    groups: list[Ints] = []
    for number, selection in enumerate(selections):
        groups = [ids[selection.mask(ids) == side] for ids in groups for side in (True, False)]
        new = selection.at(np.arange(selection.count_below(id_range)))
        for earlier in selections[:number]:
            new = new[~earlier.mask(new)]
        groups = [ids for ids in (*groups, new) if len(ids)]
    return groups
