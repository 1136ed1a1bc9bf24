"""Looking up many items of a data set with one call, as PyTorch's `__getitems__` does.

Which rows share a call depends on timing, so a call is used only if that cannot change them.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from raydata_feed.columns.samples import detached, size_of
from raydata_feed.sources.hf_table import is_dataset, reads_its_table
from raydata_feed.sources.value_sample import sample_of_value
from raydata_feed.storage.sampling import spread
from raydata_feed.usercode.seeding import get_states, set_states, states_kept
from raydata_feed.usercode.threads import own_turn

_MOST_ROWS, _MOST_BYTES = 512, 8 * 2**20
_TRIED_ROWS = 4


@dataclass(frozen=True)
class Bulk:
    """The two ways to look items up, which give the same."""

    one: Callable[[int], Any]
    many: Callable[[list[int]], list[Any]] | None
    item_bytes: int

    def looking_ahead(self, ids: list[int]) -> Callable[[int], Any]:
        """Return a function like `one`, which is fast if it is called with these ids in turn."""
        at_once = min(_MOST_BYTES // max(self.item_bytes, 1), _MOST_ROWS)
        ready: deque[Any] = deque()
        at, is_usable = 0, at_once > 1 and self.many is not None

        def item_at(row_id: int) -> Any:
            nonlocal at, is_usable
            if is_usable and (at == len(ids) or ids[at] != row_id):  # The loop repeats some rows.
                at = ids.index(row_id)
                ready.clear()
            if is_usable and not ready:
                ready.extend(self.undrawn(ids[at : at + at_once]))
                is_usable = bool(ready)
            at += 1
            return ready.popleft() if is_usable else self.one(row_id)

        return item_at

    def undrawn(self, ids: list[int]) -> list[Any]:
        """Return the items, or none if the call draws or fails.

        They are then looked up one by one, so that each has its own seed and an error its row.
        """
        # The ids go in rising order, which h5py demands and SQL's `WHERE id IN` answers in anyway.
        order = sorted(range(len(ids)), key=ids.__getitem__)
        items, before = None, get_states()
        with suppress(Exception):
            items = self.many and self.many([ids[at] for at in order])
        if get_states() != before:
            set_states(before)
            return []
        if not isinstance(items, list) or len(items) != len(ids):
            return []
        by_place = dict(zip(order, items, strict=True))
        return [by_place[at] for at in range(len(ids))]


def has_bulk_method(items: Any) -> bool:
    """Tell whether the data set has a `__getitems__` that stands for its `__getitem__`."""
    for cls in type(items).__mro__:
        if "__getitems__" in vars(cls):
            break
        if "__getitem__" in vars(cls):  # The inherited method would pass this one by.
            return False
    else:
        return False
    if items.__getitems__ is None:
        return False
    if is_dataset(items):
        # A transform would see the whole group, and other formats choose one dtype for it.
        return items.format["type"] is None and reads_its_table(items)
    if cls.__module__ == "torch.utils.data.dataset":  # It only passes the call on.
        inner = getattr(items, "datasets", None) or [getattr(items, "dataset", None)]
        return all(map(has_bulk_method, inner.values() if isinstance(inner, dict) else inner))
    return True


def tried_bulk(items: Any) -> Bulk | None:
    """Try a data set's `__getitems__` on a few rows, and return None if it is of no use.

    Some return a collated batch, and some pad their items to the longest.
    """
    alone, one = {}, partial(_only_item, items)
    # An error is left to the loop over rows, which may never meet that row.
    with own_turn(), states_kept():
        for row in spread(len(items), _TRIED_ROWS):
            with suppress(Exception):
                alone[row] = detached(one(row))
        if not alone:
            return None
        with suppress(Exception):  # Some data sets have only the one method.
            items[min(alone)]
            one = items.__getitem__
        bulk = Bulk(one, items.__getitems__, max(map(size_of, alone.values())))
        together = bulk.undrawn(list(alone))
    is_same = list(map(sample_of_value, together)) == list(map(sample_of_value, alone.values()))
    return bulk if is_same else replace(bulk, many=None)


def _only_item(items: Any, row: int) -> Any:
    found = items.__getitems__([row])
    if not isinstance(found, list) or len(found) != 1:
        raise TypeError(f"__getitems__ must return a list with each item, not {found!r:.60}")
    return found[0]
