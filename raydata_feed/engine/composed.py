"""`Composed`: a source whose rows are made from those of other feeds, as by `mix` and `pack`.

Its epoch is one window, whose places number the rows that it makes. So whatever can follow a
source can follow it, and a position in it needs only a bookmark for the feeds behind it.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Self

from raydata_feed.columns.block import Block
from raydata_feed.columns.types import Schema
from raydata_feed.plan.position import Position
from raydata_feed.plan.runs import Run
from raydata_feed.sources.protocol import Source
from raydata_feed.steps.scale import Scale

if TYPE_CHECKING:
    from raydata_feed.engine.cursor import Cursor
    from raydata_feed.engine.recipe import Recipe


Planner = Callable[[Position], Iterator[Run | None]]
"""It cuts the rest of an epoch, from a position or some place before it."""


class Composed(Source):
    word: str
    """What users call it."""
    parts: tuple["Recipe", ...]
    part_keys: tuple[int, ...] = (0,)
    """They keep the seeds and draws of its parts apart."""
    scale: Scale | None = None
    """Weighs the rows of its parts, if it needs that."""

    def with_parts(self, parts: Iterable["Recipe"], fraction: float = 1.0) -> Self:
        """Of other rows with the same fields. `fraction` is how much of the old ones they hold."""
        changed = copy.copy(self)
        changed.parts = tuple(parts)
        return changed

    @property
    def depth(self) -> int:
        below = [part.source for part in self.parts if isinstance(part.source, Composed)]
        return 1 + max((source.depth for source in below), default=0)

    def settings(self) -> str:
        raise NotImplementedError

    def schema_of(self, schemas: Sequence[Schema]) -> Schema:
        """From those of its parts. One that made no row has an empty one."""
        raise NotImplementedError

    def first_rows(self, parts: Sequence[Iterator[Block]], schema: Schema) -> Iterator[Block]:
        """For the probe: rows like its own, from the first rows of its parts."""
        raise NotImplementedError

    def planner(self, cursor: "Cursor") -> Planner:
        """Return the planner that this cursor calls for each of its epochs in turn."""
        raise NotImplementedError
