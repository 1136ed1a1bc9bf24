"""`Recipe`, which is all that a feed says, and `Composed`, a source that is made of recipes."""

import copy
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Self

from raydata_feed.columns.block import Block
from raydata_feed.columns.types import Schema
from raydata_feed.plan.batches import Batching
from raydata_feed.plan.selection import Selection
from raydata_feed.plan.windows import Shuffle
from raydata_feed.recipe.sampling import Sampling
from raydata_feed.sources.protocol import Source
from raydata_feed.steps.chain import cached_count
from raydata_feed.steps.protocol import Step
from raydata_feed.steps.weigher import Weigher


@dataclass(frozen=True, eq=False)
class Limit:
    """A `take` whose last row only reading can find: the first `rows` that pass `steps` steps."""

    rows: int
    steps: int
    selection: Selection


@dataclass(frozen=True, eq=False)
class Recipe:
    """A source, the set and order of its rows, the steps that they pass, and their batching."""

    source: Source
    steps: tuple[Step, ...] = ()
    selection: Selection = field(default_factory=Selection)
    limits: tuple[Limit, ...] = ()
    unsplit: Selection | None = None
    """The rows before the first `split`. Types come from these, so that all splits agree."""
    shuffle: Shuffle | None = None
    batching: Batching | None = None
    weigher: Weigher | None = None
    """It is set if the batches are cut or shared by weight."""
    sampling: Sampling | None = None
    """It is set if an epoch's rows are drawn by weight. There is then a shuffle too."""

    def __str__(self) -> str:
        steps = [str(step) for step in self.steps if str(step) != str(self.source)]
        steps += [f"take({limit.rows})" for limit in self.limits]
        steps += [str(self.sampling)] if self.sampling else []
        steps += [f"shuffle(seed={self.shuffle.seed})"] if self.shuffle else []
        return ".".join([str(self.source), *steps, *([self.batch_step()] if self.batching else [])])

    def batch_step(self) -> str:
        """Return the call of `batch` as the user might have written it."""
        batching = self.batching
        assert batching is not None
        settings = [
            str(batching.size) if batching.size else f"budget={batching.budget}",
            f"weight={code.name}"
            if (code := self.weigher and self.weigher.code)
            else str(self.weigher or ""),
            "bucket=True" * batching.bucket,
            "drop_last=True" * batching.drop_last,
        ]
        return f"batch({', '.join(filter(None, settings))})"

    @property
    def composed(self) -> "Composed | None":
        """The source, if it is made of other feeds."""
        return self.source if isinstance(self.source, Composed) else None

    @property
    def parts(self) -> tuple["Recipe", ...]:
        """The feeds of which the source is made."""
        return self.composed.parts if self.composed else ()

    def teacher_labels(self) -> dict[str, str]:
        """Return the teacher that makes each output, among its own steps and its parts'."""
        found = (step.teacher_labels() for recipe in self.family() for step in recipe.steps)
        return {name: label for labels in found for name, label in labels.items()}

    def family(self) -> Iterator["Recipe"]:
        """Yield this recipe, and then all that it is made of, at any depth."""
        yield self
        for part in self.parts:
            yield from part.family()

    @property
    def has_packed_rows(self) -> bool:
        """Whether any of its rows come from `pack`."""
        return any(member.source.access == "packed" for member in self.family())

    @property
    def is_as_in_version_1(self) -> bool:
        """Whether state version 1 surely had its rows in the same order."""
        is_shuffled = any(member.shuffle for member in self.family())
        has_mix = any(member.source.repeats_rows for member in self.family())
        return not has_mix and not (is_shuffled and self.has_packed_rows)

    @property
    def num_rows(self) -> int | None:
        """The rows of an epoch, or None if only reading can tell."""
        if self.limits or any(step.changes_row_count for step in self.steps):
            return None
        return self.sampling.rows if self.sampling else self.source.count_rows(self.selection)

    def expansion_ends(self) -> list[int]:
        """Return the counts of steps after which siblings get places of their own.

        That happens after each step that expands rows, or else after a `cache()` that follows it.
        """
        cached = cached_count(self.steps)
        ends = (number + 1 for number, step in enumerate(self.steps) if step.expands)
        return sorted({max(end, cached) for end in ends})

    def plain_schema(self) -> Schema | None:
        """Return the schema, or None if code must run to tell it."""
        if not self.source.schema or any(step.rewrites for step in self.steps):
            return None
        schema = self.source.schema
        for step in self.steps:
            schema = dict(step.pick(schema))
        return dict(schema)

    def row_set(self) -> object:
        """Return plain data that tells which of the source's rows are selected."""
        limits = [(limit.rows, limit.steps, limit.selection.identity()) for limit in self.limits]
        return self.selection.identity(), limits


class Composed(Source):
    """A source whose rows are made from those of other feeds, its parts, as by `mix` and `pack`.

    Its epoch is one window, whose places number the rows that it makes. So whatever can follow a
    source can follow it, and a position in it needs only a bookmark for its parts.
    """

    method: ClassVar[str]
    """The name of the public function that makes it."""
    parts: tuple[Recipe, ...]
    part_keys: tuple[int, ...] = (0,)
    """They keep the seeds and draws of its parts apart."""
    weigher: Weigher | None = None
    """It is set if the planner needs the weights of the parts' rows."""

    def with_parts(self, parts: Iterable[Recipe], fraction: float = 1.0) -> Self:
        """Return a copy whose parts have the same fields, and that `fraction` of the rows."""
        changed = copy.copy(self)
        changed.parts = tuple(parts)
        return changed

    @property
    def depth(self) -> int:
        """How many composed sources are nested here, counting this one."""
        return 1 + max((part.composed.depth for part in self.parts if part.composed), default=0)

    def settings(self) -> str:
        """Return all that decides its rows beside its parts, for the fingerprint."""
        raise NotImplementedError

    def schema_of(self, schemas: Sequence[Schema]) -> Schema:
        """Return its schema, given those of its parts. A part that made no row has an empty one."""
        raise NotImplementedError

    def first_rows(self, parts: Sequence[Iterator[Block]], schema: Schema) -> Iterator[Block]:
        """Yield rows like its own for the probe, given the first rows of its parts."""
        raise NotImplementedError


def digest(value: object) -> str:
    """Return a short hash of plain data. Saved state holds such hashes."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def shortened(text: str, most: int = 200) -> str:
    """Return the text in ASCII, with a digest in place of its end if it is longer than `most`."""
    text = text.encode("ascii", "backslashreplace").decode().replace('"', "'")
    return text if len(text) <= most else f"{text[: most - 20]}... {digest(text)}"
