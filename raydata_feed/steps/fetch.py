"""The step behind `from_items`: looking an item up is user code, run on each row."""

import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_feed.columns.block import pickled
from raydata_feed.columns.column import Nested
from raydata_feed.columns.samples import as_sample
from raydata_feed.pickling import dumps_apart
from raydata_feed.steps.protocol import RowCall, RowStep


class Items:
    """A user's data set. It pickles so that all readers share one copy of its bulk."""

    def __init__(self, items: Any) -> None:
        self.items = items

    def __reduce__(self) -> tuple[Any, ...]:
        what = f"the {type(self.items).__name__} given to from_items"
        if type(self.items) in (list, tuple):
            return Items, (_PickledList(pickled(self.items, f"an item of {what}")),)
        return _load, dumps_apart(self.items, what)


def _load(data: bytes, buffers: list[Any]) -> Items:
    return Items(pickle.loads(data, buffers=buffers))


@dataclass(frozen=True)
class _PickledList:
    """Unpickled whole, a list would be private to each reader."""

    rows: Nested

    def __getitem__(self, index: int) -> Any:
        offsets, data = self.rows.offsets, self.rows.items
        assert isinstance(data, np.ndarray)
        return pickle.loads(data[offsets[index] : offsets[index + 1]].data)


@dataclass(frozen=True, kw_only=True, eq=False)
class Fetch(RowStep):
    data: Items
    names: tuple[str, ...] | None

    rewrites = True

    def __str__(self) -> str:
        return "from_items"

    def settings(self) -> str:
        return super().settings() + (f" names={self.names}" if self.names else "")

    def bind(self, fn: Any) -> RowCall:
        items, names = self.data.items, self.names
        return lambda sample, row_id, key: as_sample(items[row_id], names, "from_items")
