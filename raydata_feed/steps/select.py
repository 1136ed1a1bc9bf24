"""The step behind `Feed.select`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from raydata_feed.primitives.arguments import require_fields
from raydata_feed.steps.protocol import RowCall, RowStep

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True, eq=False)
class Select(RowStep):
    names: tuple[str, ...]

    only_selects = True

    def __str__(self) -> str:
        return f"select({', '.join(self.names)})"

    def bind(self, fn: Any) -> RowCall:
        return lambda sample, row_id, key: self.pick(sample)

    def pick(self, fields: Mapping[str, T]) -> dict[str, T]:
        require_fields(self.names, fields, "select", "the feed")
        return {name: fields[name] for name in self.names}
