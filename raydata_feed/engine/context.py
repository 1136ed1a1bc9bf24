"""What a task sees of the process that it runs in."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from raydata_feed.columns.types import Array, Schema
from raydata_feed.plan.keys import Use, key_of
from raydata_feed.plan.selection import NO_STOP
from raydata_feed.sources.protocol import Source
from raydata_feed.steps.draws import Draws, Seed
from raydata_feed.timing import meter
from raydata_feed.usercode import UserCode

SOURCE = -1
"""The place of the source's own code, before the first step."""


@dataclass(frozen=True)
class Survey:
    """What the first rows showed of a step that consults services."""

    span: int
    """How many places it likes to choose the rows of a call from."""
    most_rows: int
    """How many of its rows may be held for that."""
    known: Any
    """For the step itself."""


@dataclass
class Facts:
    """What the probe found. Every task carries it, so that all readers agree."""

    schemas: dict[int, Schema] = field(default_factory=dict)
    """By the place of the step after which values become columns."""
    stop: int = NO_STOP
    """The row id at which the feed's `take` ends."""
    surveys: dict[int, Survey] = field(default_factory=dict)
    parts: tuple["Facts", ...] = ()
    """Of the feeds behind a composed source."""


@dataclass
class Memory:
    """What one reader keeps between tasks. None of it changes a task's result."""

    links: dict[str, Any] = field(default_factory=dict)
    """To the services of the program's steps, by key. Only a reader actor has them."""
    instances: dict[Any, Any] = field(default_factory=dict)
    collates: dict[str, UserCode] = field(default_factory=dict)
    draws: dict[Any, Draws] = field(default_factory=dict)
    row_seconds: dict[int, float] = field(default_factory=dict)
    """What a row of its latest block took, for each chain of per-row steps."""
    open_shards: OrderedDict[Any, Any] = field(default_factory=OrderedDict)
    first_item: bytes | None = None
    """A digest of what a stream yielded first, to notice one that does not start afresh."""
    parts: dict[int, "Memory"] = field(default_factory=dict)

    def part(self, number: int) -> "Memory":
        return self.parts.setdefault(number, Memory(self.links))


@dataclass
class Context:
    source: Source
    seed: int
    memory: Memory
    facts: Facts
    epoch: int
    salt: tuple[int, ...] = ()
    skipped: list[str] = field(default_factory=list)
    """A line for each row that `on_error="skip"` dropped."""
    warning: str = ""
    span: int = 0
    """A service's call takes its rows from one such stretch of places; 0 is the whole block."""

    def warn(self, text: str) -> None:
        """Of a task's warnings, the first reaches the user."""
        self.warning = self.warning or text

    def key(self, place: int, seed: int | None = None, *more: int) -> int:
        seed = self.seed if seed is None else seed
        return key_of(Use.CODE, seed, self.epoch, place, *more, *self.salt)

    def drawn_by(self, ids: Array, places: Array) -> Array:
        """What keys each row's draws."""
        return places if self.source.repeats_rows else ids

    def draws(self, site: Any, eager: bool) -> Draws:
        return self.memory.draws.setdefault(site, Draws(eager))

    def function(self, code: UserCode | None, place: int, which: str = "") -> Any:
        """The user's function, or this reader's one instance of the user's class.

        `which` tells apart the functions that ranks have for one place.
        """
        if code is None or not code.is_class:
            return code and code.fn

        def build(seed: Seed) -> Any:
            seed(key_of(Use.BUILD, self.seed, place))
            with meter().timed(code.label):
                return code.fn()

        if (place, which) not in self.memory.instances:
            try:
                self.memory.instances[place, which] = Draws(eager=True).run(build)
            except Exception as error:
                error.add_note(f"Raised while building the class of {code}.")
                raise
        return self.memory.instances[place, which]
