"""What a task sees of the process that it runs in."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from raydata_feed.columns.types import Array, Schema
from raydata_feed.errors import ArgumentError
from raydata_feed.plan.keys import KeyPurpose, key_of
from raydata_feed.plan.selection import NO_STOP
from raydata_feed.primitives.timing import count, meter
from raydata_feed.recipe.recipe import Recipe
from raydata_feed.sources.protocol import Source
from raydata_feed.steps.chain import SOURCE
from raydata_feed.usercode.draw_detector import DrawDetector, SeedUse
from raydata_feed.usercode.function import UserCode
from raydata_feed.usercode.seeding import Seed, Seeder
from raydata_feed.usercode.threads import own_turn
from raydata_feed.worker.placed_rows import Rows

NOT_CACHEABLE = "calls that draw, or follow a draw, in "
"""With a stage's label it names a count, and `stats()` then advises no `cache()` after it."""
_CHECKS, _CALLS_PER_CHECK = 4, 32
"""A reader checks this often whether code draws, where only that advice depends on the answer."""
_SELF_SEEDED_CALLS = 32
"""Code that must not draw is trusted once this many of its calls have seeded the generators."""

T = TypeVar("T")


@dataclass(frozen=True)
class RemoteProbe:
    """What the first rows showed of a remote step."""

    span: int
    """The step would like to choose the rows of a call from this many places."""
    most_rows: int
    """At most this many of its rows may be held for that."""
    known: object
    """The step gets this back with each block, and nothing else reads it."""


@dataclass(frozen=True, eq=False)
class LastTaken:
    """What a `take` keeps of the rows that were made from its last source row."""

    after: int
    """The `take` counts the rows that have passed this many steps."""
    row_id: int
    draw_numbers: Array


@dataclass
class ProbeResult:
    """What the probe found. Every task carries it, so that all readers agree."""

    schemas: dict[int, Schema] = field(default_factory=dict)
    """The schema after each operation that makes columns, by its `schema_key`."""
    stop: int = NO_STOP
    """The row id at which the feed's `take` ends.

    In a program that `is_expanded` only saved state uses it, and its higher bits lead to
    `last_taken`.
    """
    last_taken: LastTaken | None = None
    row_bytes: int = 0
    """About the size of the largest row that it met before or after any step."""
    remote: dict[int, RemoteProbe] = field(default_factory=dict)
    """The result for each remote operation, by its `schema_key`."""
    parts: tuple["ProbeResult", ...] = ()
    """The results for the parts of a composed source."""
    draws: "DrawRules | None" = None
    """A cursor sets it for a feed that keeps the draws that it had before its run was changed."""


@dataclass
class WorkerCache:
    """What one worker keeps between tasks. None of it changes a task's result."""

    responders: dict[str, Any] = field(default_factory=dict)
    """In a reader actor, this has a handle of each remote backend, by the backend's key."""
    instances: dict[Any, Any] = field(default_factory=dict)
    """These are objects that are costly to build, such as the instances of users' classes."""
    collates: dict[str, UserCode] = field(default_factory=dict)
    seeders: dict[Any, Seeder] = field(default_factory=dict)
    draw_checks: Counter[int] = field(default_factory=Counter)
    """How often the code at each index was checked for draws from a global generator."""
    harmless_draws: Counter[int] = field(default_factory=Counter)
    """How often the code at each index has moved a generator with no effect on its result."""
    drawing: set[int] = field(default_factory=set)
    """These are the indices of the code that was found to draw."""
    row_seconds: dict[int, float] = field(default_factory=dict)
    """For each chain of per-row steps, this is what a row of its latest block took."""
    open_shards: OrderedDict[Any, Any] = field(default_factory=OrderedDict)
    first_item: str | None = None
    """A sample of what a stream yielded first, to notice a stream that does not start afresh."""
    parts: dict[int, "WorkerCache"] = field(default_factory=dict)

    @property
    def has_drawn(self) -> bool:
        """Whether any code has been seen to use a global generator."""
        return bool(self.drawing) or any(seeder.has_learned for seeder in self.seeders.values())

    def part(self, number: int) -> "WorkerCache":
        """Return the cache for that part of a composed source."""
        return self.parts.setdefault(number, WorkerCache(self.responders))


@dataclass(frozen=True)
class DrawRules:
    """How the random draws of a program's user code are keyed, and where they are errors."""

    seed: int
    """It keys the draws of code that has no seed of its own."""
    salt: tuple[int, ...] = ()
    """It keeps the draws apart from those of the other programs of a composed source."""
    forbidden: Mapping[int, str] = field(default_factory=dict)
    """For each code index that must not draw from a global generator, this has the error."""
    cacheable: int = 0
    """`cache()` may follow the code below this index, unless that code draws."""


@dataclass
class Context:
    """The surroundings of one task. User code is known here by its code index (`steps.chain`)."""

    recipe: Recipe
    rules: DrawRules
    cache: WorkerCache
    probe: ProbeResult
    epoch: int
    skipped: list[str] = field(default_factory=list)
    """It has a line for each row that `on_error="skip"` dropped."""
    warning: str = ""
    span: int = 0
    """A remote call takes its rows from one span of this many places; 0 means the whole block."""

    @property
    def source(self) -> Source:
        return self.recipe.source

    def warn(self, text: str) -> None:
        """Pass a warning on to the user, if it is the task's first."""
        self.warning = self.warning or text

    def key(self, code_index: int, seed: int | None = None, *more: int) -> int:
        """Return the random key of that code in this epoch."""
        seed = self.rules.seed if seed is None else seed
        return key_of(KeyPurpose.CODE, seed, self.epoch, code_index, *more, *self.rules.salt)

    def draw_numbers(self, rows: Rows) -> Array:
        """Return the number that keys each row's draws, which no other row of the epoch has."""
        if rows.draw_numbers is not None:
            return rows.draw_numbers
        return rows.places if self.source.repeats_rows else rows.block.ids

    def seeder(self, site: Any, eager: bool) -> Seeder:
        """Return this worker's seeder of the global generators for that site of user code."""
        return self.cache.seeders.setdefault(site, Seeder(eager))

    def calls_to_check(self, code_index: int) -> float:
        """Return how many of the next calls must show whether that code draws."""
        cache = self.cache
        if code_index in self.rules.forbidden:
            return math.inf if cache.harmless_draws[code_index] < _SELF_SEEDED_CALLS else 0
        cache.draw_checks[code_index] += 1
        is_open = cache.draw_checks[code_index] <= _CHECKS and code_index not in cache.drawing
        return _CALLS_PER_CHECK * is_open

    def note_draw(self, code_index: int) -> None:
        """Record that the code has drawn from a global generator, and raise if it must not."""
        self.cache.drawing.add(code_index)
        if error := self.rules.forbidden.get(code_index):
            raise ArgumentError(error)

    def is_harmless(self, code_index: int, use: SeedUse, detector: DrawDetector) -> bool:
        """Tell whether code that must not draw may go on, although it has moved a generator.

        A few equal results prove little of code that draws for each row. They are enough where
        another thread may have drawn, and for a source's chunk: a torch DataLoader draws a seed
        even if it has no use for one.
        """
        if use == "is replaced" or (use == "changes nothing" and code_index == SOURCE):
            self.cache.harmless_draws[code_index] += 1
            return True
        return use == "changes nothing" and not detector.is_alone

    def count_call(self, code_index: int, label: str) -> None:
        """Tell `stats()` if a `cache()` after this call would freeze random draws."""
        drawing = (index for index in self.cache.drawing if index >= SOURCE)
        if code_index >= min([self.rules.cacheable, *drawing]):
            count(NOT_CACHEABLE + label)

    def seeded(
        self, code_index: int, label: str, call: Callable[[Seed], T], may_repeat: bool = True
    ) -> T:
        """Make a call of user code that sees many rows, with the global generators seeded.

        If it `may_repeat`, it is made again where that tells which thread has drawn from them.
        """
        is_forbidden = code_index in self.rules.forbidden

        def work(seed: Seed) -> T:
            detector = DrawDetector(seed, self.calls_to_check(code_index))
            must_check = is_forbidden and not self.cache.harmless_draws[code_index]
            if not (detector.is_needed and (may_repeat or must_check)):
                return call(seed)
            made = call(detector)
            if (notes := detector.notes()) and (is_forbidden or not detector.is_alone):
                notes = detector.confirm(notes, made, call, label)
            use = detector.use_of_seed(notes, made, call) if notes and is_forbidden else None
            if notes and not (use and self.is_harmless(code_index, use, detector)):
                self.note_draw(code_index)
            return made

        with own_turn():
            made = self.seeder(("many rows", code_index), eager=True).run(work)
        self.count_call(code_index, label)
        return made

    def function(self, code: UserCode | None, code_index: int, variant: str = "") -> Any:
        """Return the user's function, or this worker's one instance of the user's class.

        `variant` tells apart the functions that several ranks have for one code index.
        """
        if code is None or not code.is_class:
            return code and code.fn

        def build(seed: Seed) -> Any:
            seed(key_of(KeyPurpose.BUILD, self.rules.seed, code_index))
            with meter().timed(code.label):
                return code.fn()

        if (code_index, variant) not in self.cache.instances:
            try:
                self.cache.instances[code_index, variant] = Seeder(eager=True).run(build)
            except Exception as error:
                error.add_note(f"Raised while building the class of {code}.")
                raise
        return self.cache.instances[code_index, variant]
