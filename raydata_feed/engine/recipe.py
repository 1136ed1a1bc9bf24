"""`Recipe`: all that a feed says, as plain immutable data."""

import hashlib
from dataclasses import dataclass, field

from raydata_feed.plan.batches import Batching
from raydata_feed.plan.selection import Selection
from raydata_feed.plan.windows import Shuffle
from raydata_feed.sources.protocol import Chunked, Source
from raydata_feed.steps.protocol import Step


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

    def fingerprint(self) -> dict[str, str]:
        """What must be equal for saved state to apply. Each part is kept short."""
        steps = ", ".join(step.settings() for step in self.steps) or "none"
        shuffle, batching = self.shuffle, self.batching
        assert batching is not None
        return {
            "data": digest(self.source.identity()),
            "subset, take or split": digest(self.row_set()),
            "steps": _shortened(steps),
            "shuffle": _shortened(
                f"seed={shuffle.seed} window_bytes={shuffle.window_bytes}" if shuffle else "none"
            ),
            "batch": f"size={batching.size} drop_last={batching.drop_last}",
        }


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _shortened(text: str) -> str:
    text = text.encode("ascii", "backslashreplace").decode().replace('"', "'")
    return text if len(text) <= 200 else f"{text[:180]}... {digest(text)}"
