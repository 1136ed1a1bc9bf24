"""`Recipe`: all that a feed says, as plain immutable data."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from raydata_feed.engine.composed import Composed
from raydata_feed.plan.batches import Batching
from raydata_feed.plan.selection import Selection
from raydata_feed.plan.windows import Shuffle
from raydata_feed.sources.protocol import Chunked, Source
from raydata_feed.steps.protocol import Step
from raydata_feed.steps.scale import Scale


@dataclass(frozen=True, eq=False)
class Limit:
    """A `take` whose last row only reading can find: the first `rows` that pass `steps` steps."""

    rows: int
    steps: int
    selection: Selection


@dataclass(frozen=True, eq=False)
class Recipe:
    source: Source
    steps: tuple[Step, ...] = ()
    selection: Selection = field(default_factory=Selection)
    limits: tuple[Limit, ...] = ()
    unsplit: Selection | None = None
    """The rows before the first `split`. Types come from these, so that all parts agree."""
    shuffle: Shuffle | None = None
    batching: Batching | None = None
    scale: Scale | None = None
    """For batches by weight."""

    def __str__(self) -> str:
        steps = [str(step) for step in self.steps if str(step) != str(self.source)]
        steps += [f"take({limit.rows})" for limit in self.limits]
        steps += [f"shuffle(seed={self.shuffle.seed})"] if self.shuffle else []
        return ".".join([str(self.source), *steps, *([self.batch_step()] if self.batching else [])])

    def batch_step(self) -> str:
        batching = self.batching
        assert batching is not None
        settings = [
            str(batching.size) if batching.size else f"budget={batching.budget}",
            f"weight={code.name}"
            if (code := self.scale and self.scale.code)
            else str(self.scale or ""),
            "bucket=True" * batching.bucket,
            "drop_last=True" * batching.drop_last,
        ]
        return f"batch({', '.join(filter(None, settings))})"

    @property
    def parts(self) -> tuple["Recipe", ...]:
        return self.source.parts if isinstance(self.source, Composed) else ()

    def family(self) -> Iterator["Recipe"]:
        """Itself, and all that it is composed of."""
        yield self
        for part in self.parts:
            yield from part.family()

    @property
    def num_rows(self) -> int | None:
        source = self.source
        if source.num_rows is None or self.limits or any(step.drops_rows for step in self.steps):
            return None
        if isinstance(source, Chunked):
            below = self.selection.count_below
            return int((below(source.chunks.stop_ids) - below(source.chunks.first_ids)).sum())
        return int(self.selection.count_below(source.num_rows))

    def row_set(self) -> object:
        """Plain data that tells which of the source's rows are selected."""
        limits = [(limit.rows, limit.steps, limit.selection.identity()) for limit in self.limits]
        return self.selection.identity(), limits


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def shortened(text: str, most: int = 200) -> str:
    text = text.encode("ascii", "backslashreplace").decode().replace('"', "'")
    return text if len(text) <= most else f"{text[: most - 20]}... {digest(text)}"
