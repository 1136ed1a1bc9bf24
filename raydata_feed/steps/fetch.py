"""The step behind `from_items`. Looking an item up is user code, which runs for each row."""

import hashlib
import pickle
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

from raydata_feed.columns.arrays import is_pyg
from raydata_feed.columns.column import Columns, take
from raydata_feed.columns.field_type import type_of
from raydata_feed.columns.pyg import names_of_nodes, sample_of
from raydata_feed.columns.samples import as_sample
from raydata_feed.columns.types import Array, Schema
from raydata_feed.sources.value_sample import sample_of_data_set
from raydata_feed.steps.bulk import Bulk, has_bulk_method, tried_bulk
from raydata_feed.steps.lists import PlainList, is_mostly_mapped, stored_list
from raydata_feed.steps.plain_dataset import PlainDataset, PlainDatasetCache
from raydata_feed.steps.protocol import RowCall, RowStep
from raydata_feed.usercode.pickling import dumps_apart
from raydata_feed.usercode.seeding import states_kept

_SAMPLED_GRAPHS = 32
_MOST_KEYS = 1024
"""Dicts with more keys among them have data as their keys, and are passed on as they are."""


class Items:
    """A user's data set, pickled in such a way that all readers share one copy of its buffers."""

    def __init__(self, items: Any, nulls: dict[str, None] | None = None) -> None:
        self.items = items
        self._nulls = _nulls_for(items) if nulls is None else nulls
        self._plain = PlainDatasetCache()

    def __getitem__(self, row: int) -> Any:
        return self.as_row(self.items[row])

    def as_row(self, item: Any) -> Any:
        if self._nulls:
            return self._nulls | item
        return sample_of(item, self._is_of_nodes) if is_pyg(item) else item

    def plain_dataset(self) -> PlainDataset | None:
        """Return the Arrow data of a Hugging Face `Dataset` whose rows are just what it stores."""
        return self.items if isinstance(self.items, PlainDataset) else self._plain.of(self.items)

    def bulk(self) -> Bulk | None:
        """Return the way to look many items up at once, if there is one."""
        if (plain := self.plain_dataset()) and plain.gives_python:
            return plain.bulk
        return self._own_bulk if has_bulk_method(self.items) else None

    @cached_property
    def _own_bulk(self) -> Bulk | None:
        return tried_bulk(self.items)

    @property
    def differs_in_keys(self) -> bool:
        return bool(self._nulls)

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
        if type(self.items) in (list, tuple) and not is_mostly_mapped(self.items):
            return Items, (stored_list(self.items, f"an item of {what}"), self._nulls)
        if (plain := self.plain_dataset()) and plain.gives_python:
            return Items, (plain,)
        return _load, dumps_apart(self.items, what)


def _nulls_for(items: Any) -> dict[str, None]:
    """Return None for each key, if the items are a list of dicts that differ in their keys."""
    if type(items) not in (list, tuple) or set(map(type, items)) != {dict}:
        return {}
    nulls = dict.fromkeys(chain.from_iterable(items))
    return nulls if min(map(len, items)) < len(nulls) <= _MOST_KEYS else {}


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

    def looked_up(self, ids: Array, schema: Schema) -> Columns | None:
        if not schema.keys() <= set(self.names or schema):
            return None
        if plain := self.data.plain_dataset():
            return plain.columns(ids, schema, self.declared)
        items = self.data.items
        columns = items.fields(self.names) if isinstance(items, PlainList) else {}
        if any(name not in columns or type_of(columns[name]) != schema[name] for name in schema):
            return None
        return {name: take(columns[name], ids) for name in schema}

    def bind(self, fn: Any) -> RowCall:
        names = self.names
        is_plain = names and len(names) == 1 and not self.data.differs_in_keys
        items = self.data.items if is_plain else self.data
        return lambda sample, row_id, key: as_sample(items[row_id], names, "from_items")

    def bind_for(self, fn: Any, ids: list[int]) -> RowCall:
        data, names = self.data, self.names
        if (bulk := data.bulk()) is None:
            return self.bind(fn)
        item_at = bulk.looking_ahead(ids)
        if names and len(names) == 1:
            return lambda sample, row_id, key: as_sample(item_at(row_id), names, "from_items")
        return lambda sample, row_id, key: as_sample(
            data.as_row(item_at(row_id)), names, "from_items"
        )
