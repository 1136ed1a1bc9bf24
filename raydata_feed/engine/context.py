"""What a task sees of the process that it runs in."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from raydata_feed.columns.types import Array, Schema
from raydata_feed.errors import ArgumentError
from raydata_feed.plan.keys import Use, key_of
from raydata_feed.plan.selection import NO_STOP
from raydata_feed.sources.protocol import Source
from raydata_feed.steps.draws import Draws, Seed
from raydata_feed.steps.threads import own_turn
from raydata_feed.steps.witness import Witness
from raydata_feed.timing import count, meter
from raydata_feed.usercode import UserCode

SOURCE = -1
"""The place of the source's own code, before the first step."""
NOT_CACHEABLE = "calls that draw, or follow a draw, in "
"""With a stage's label it names a count, and `stats()` then advises no `cache()` after it."""
_LOOKS, _CALLS_IN_A_LOOK = 4, 32
"""A reader looks this often whether code draws, where only that advice depends on it."""

T = TypeVar("T")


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
    looks: Counter[int] = field(default_factory=Counter)
    """How often it has looked whether the code at each place draws from a global generator."""
    drawing: set[int] = field(default_factory=set)
    """The places of the code that does."""
    row_seconds: dict[int, float] = field(default_factory=dict)
    """What a row of its latest block took, for each chain of per-row steps."""
    open_shards: OrderedDict[Any, Any] = field(default_factory=OrderedDict)
    first_item: str | None = None
    """A sample of what a stream yielded first, to notice one that does not start afresh."""
    parts: dict[int, "Memory"] = field(default_factory=dict)

    @property
    def has_drawn(self) -> bool:
        """Whether any code has been seen to use a global generator."""
        return bool(self.drawing) or any(draws.has_learned for draws in self.draws.values())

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
    refusals: Mapping[int, str] = field(default_factory=dict)
    """For each place whose code must not draw from a global generator, the error if it does."""
    cacheable_places: int = 0
    """`cache()` may follow the code before this place, unless that draws."""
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

    def calls_to_note(self, place: int) -> float:
        """Return how many of the next calls must show whether the code at that place draws."""
        if place in self.refusals:
            return math.inf
        self.memory.looks[place] += 1
        is_open = self.memory.looks[place] <= _LOOKS and place not in self.memory.drawing
        return _CALLS_IN_A_LOOK * is_open

    def drew(self, place: int) -> None:
        self.memory.drawing.add(place)
        if refusal := self.refusals.get(place):
            raise ArgumentError(refusal)

    def count_call(self, place: int, label: str) -> None:
        drawing = (at for at in self.memory.drawing if at >= SOURCE)
        if place >= min([self.cacheable_places, *drawing]):
            count(NOT_CACHEABLE + label)

    def seeded(
        self, place: int, label: str, call: Callable[[Seed], T], may_repeat: bool = True
    ) -> T:
        """Make a call of user code that sees many rows, with the global generators seeded.

        If it `may_repeat`, it is made again where that tells who has drawn from them.
        """

        def work(seed: Seed) -> T:
            witness = Witness(seed, self.calls_to_note(place))
            if not (witness.is_needed and (may_repeat or place in self.refusals)):
                return call(seed)
            made = call(witness)
            if notes := witness.notes():
                is_sure = witness.is_alone and place not in self.refusals
                if is_sure or witness.confirm(notes, made, call, label):
                    self.drew(place)
            return made

        with own_turn():
            made = self.draws(("many rows", place), eager=True).run(work)
        self.count_call(place, label)
        return made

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
