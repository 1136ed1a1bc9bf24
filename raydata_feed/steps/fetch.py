"""The step behind `from_items`. Looking an item up is user code, which runs for each row."""

import hashlib
import pickle
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from raydata_feed.columns.arrays import is_pyg
from raydata_feed.columns.column import Columns
from raydata_feed.columns.pyg import names_of_nodes, sample_of
from raydata_feed.columns.samples import as_sample
from raydata_feed.sources.value_sample import sample_of_data_set
from raydata_feed.steps.lists import PlainList, stored_list
from raydata_feed.steps.protocol import RowCall, RowStep
from raydata_feed.usercode.pickling import dumps_apart
from raydata_feed.usercode.seeding import states_kept

_SAMPLED_GRAPHS = 32


class Items:
    """A user's data set, pickled in such a way that all readers share one copy of its buffers."""

    def __init__(self, items: Any) -> None:
        self.items = items

    def __getitem__(self, row: int) -> Any:
        item = self.items[row]
        return sample_of(item, self._is_of_nodes) if is_pyg(item) else item

    def _is_of_nodes(self, name: str) -> bool:
        return name in self._names_of_nodes

    @cached_property
    def _names_of_nodes(self) -> set[str]:
        """The names of the attributes that have a value for each node, judged by the first graphs.

        One graph is not enough: it may have one node, or as many nodes as its label has numbers.
        """
        with states_kept():
            first = (self.items[row] for row in range(min(len(self.items), _SAMPLED_GRAPHS)))
            return names_of_nodes(filter(is_pyg, first))

    def __reduce__(self) -> tuple[Any, ...]:
        what = f"the {type(self.items).__name__} given to from_items"
        if type(self.items) in (list, tuple):
            return Items, (stored_list(self.items, f"an item of {what}"),)
        return _load, dumps_apart(self.items, what)


def _load(data: bytes, buffers: list[Any]) -> Items:
    return Items(pickle.loads(data, buffers=buffers))


@dataclass(frozen=True, kw_only=True, eq=False)
class Fetch(RowStep):
    """The step that turns each row id into the sample at that index of `data`."""

    data: Items
    names: tuple[str, ...] | None
    content: str = ""
    """This is a digest of a sample of the items, taken before any of them was looked up."""

    rewrites = True

    def __post_init__(self) -> None:
        if not self.content:
            sample = ascii(sample_of_data_set(self.data.items)).encode()
            object.__setattr__(self, "content", hashlib.sha256(sample).hexdigest())

    def __str__(self) -> str:
        return "from_items"

    def sampled_content(self) -> str:
        return self.content

    def settings(self) -> str:
        return super().settings() + (f" names={self.names}" if self.names else "")

    def held_data(self) -> list[Any]:
        return [self.data.items]

    def stored_columns(self) -> Columns:
        items = self.data.items
        return items.fields(self.names) if isinstance(items, PlainList) else {}

    def bind(self, fn: Any) -> RowCall:
        names = self.names
        items = self.data.items if names and len(names) == 1 else self.data
        return lambda sample, row_id, key: as_sample(items[row_id], names, "from_items")
