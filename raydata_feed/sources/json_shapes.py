"""`Shape`: what a sample of JSON records has shown of the values at one place in them."""

from collections import defaultdict
from collections.abc import Container
from itertools import chain
from typing import Any

_MOST_FIELDS = 2**14
"""An object with more members than this is never divided into fields."""
_MOST_LEVELS = 32
"""Values below this many lists and objects are not looked at. Arrow's formats end at 64."""


class Shape:
    """The classes of some values, with the shapes of their items and members.

    `name` is that of the field which the values would be, and None for whole records. The names in
    `named` are ones that the user has given, or lead to those, so they are never taken for data.
    """

    def __init__(self, name: str | None, named: Container[str], level: int = 0) -> None:
        self.name, self._named, self._level = name, named, level
        self.classes: set[type] = set()
        self.least = self.most = 0
        """These are the bounds of the whole numbers."""
        self.item: Shape | None = None
        self.members: dict[str, Shape] = {}
        self.has_data_keys = False
        self.width = 1
        """This is how many fields the values would be divided into."""
        self._mean_width = 1.0
        self._values = self._objects = 0

    @property
    def is_blank(self) -> bool:
        """Whether all values are nulls, empty objects or lists of these, which suit any type."""
        if self.classes == {list} and self.item:
            return self.item.is_blank
        return self.classes <= {dict} and not self.members and not self.has_data_keys

    @property
    def has_only_numbers(self) -> bool:
        parts = [part for part in (self.item, *self.members.values()) if part and part.classes]
        if self.classes in ({list}, {dict}):
            parts = [part for part in parts if not part.is_blank]
            return bool(parts) and not self.has_data_keys and all(p.has_only_numbers for p in parts)
        return self.classes in ({bool}, {int}, {float}, {int, float})

    def innermost(self) -> tuple["Shape", int]:
        """Return the shape inside all levels that are only lists, and the number of those."""
        shape, levels = self, 0
        while shape.classes == {list} and shape.item:
            shape, levels = shape.item, levels + 1
        return shape, levels

    def add(self, values: list[Any]) -> None:
        classes = set(map(type, values))

        def those(cls: type) -> list[Any]:
            return values if len(classes) == 1 else [v for v in values if type(v) is cls]

        self._values += len(values)
        self.classes |= classes - {type(None)}
        if int in classes:
            whole = those(int)
            self.least, self.most = min(self.least, min(whole)), max(self.most, max(whole))
        if self._level > _MOST_LEVELS and classes & {list, dict}:
            self.classes.add(object)
        if classes & {list, dict} and len(self.classes) > 1:
            self.item, self.members, self.width, self._mean_width = None, {}, 1, 1.0
        elif list in classes:
            self.item = self.item or Shape(self.name, self._named, self._level + 1)
            self.item.add(list(chain.from_iterable(those(list))))
            self.width, self._mean_width = self.item.width, self.item._mean_width
        elif dict in classes:
            self._add_objects(those(dict))

    def _add_objects(self, objects: list[dict[str, Any]]) -> None:
        self._objects += len(objects)
        groups = defaultdict(list)
        for each in objects:
            for key, value in each.items():
                groups[key].append(value)
        prefix = "" if self.name is None else f"{self.name}."
        self.has_data_keys |= len(groups) > _MOST_FIELDS
        for key, values in groups.items():
            if key not in self.members:
                is_usual = self.name is None and len(values) > max(self._objects // 2, 1)
                is_kept = is_usual and len(self.members) < _MOST_FIELDS
                if self.has_data_keys and not is_kept and prefix + key not in self._named:
                    continue
                self.members[key] = Shape(prefix + key, self._named, self._level + 1)
            self.members[key].add(values)
        self._judge_keys()

    def _judge_keys(self) -> None:
        """Decide whether the keys are data, and if so forget those that will not be fields."""
        free = {key: m for key, m in self.members.items() if m.name not in self._named}
        width = sum(member.width for member in free.values())
        mean = sum(m._mean_width * m._values for m in free.values()) / self._objects
        self.width, self._mean_width = max(width, 1), max(mean, 1)
        self.has_data_keys |= width > _most_keys(self._mean_width, self.name is None)
        if self.has_data_keys:
            self.width, self._mean_width = 1, 1.0
            for key, member in free.items():
                if self.name is not None or member._values <= max(self._objects // 2, 1):
                    del self.members[key]


def _most_keys(mean: float, is_record: bool) -> float:
    """Return how many different keys objects with `mean` keys may have, before those are data.

    Records get far more room, since a sparse table is better off with fields.
    """
    most = max(256, 32 * mean) if is_record else min(8 * mean, max(64, 4 * mean))
    return min(most, _MOST_FIELDS)
