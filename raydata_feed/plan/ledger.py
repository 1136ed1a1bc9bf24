"""What a position knows of the run before it: its last change, and what each feed has given.

The rule of a change is this. Each feed goes on from its mark, and passes over what the mark lists
as used. Whatever was made of the feeds' rows stays as it is if nothing beneath it has changed, and
otherwise begins anew from those marks. So the run after a change depends on its `Origin` alone, and
not on the changes before.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from raydata_feed.plan.marks import NO_ROWS, NOTHING, Mark, union, whole_rows
from raydata_feed.plan.permutation import Ints
from raydata_feed.plan.position import Position
from raydata_feed.plan.provenance import Path, Taken, Use, count_tokens, mark_of

UNCOUNTED = -(2**62)
"""A feed's count of tokens goes on from this if those of its earlier rows are unknown."""


class Seeds(NamedTuple):
    """What keys a feed's order and draws. A mix derives both from the feed's name or number."""

    shuffle: int | None
    salt: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Origin:
    """How the rows of a source, or those made of others, go on after the run's last change."""

    at: Position = field(default_factory=Position)
    used: Ints = field(default_factory=lambda: NOTHING)
    """The rows and pieces in this table are passed over."""
    rows: int = 0
    """A feed of a mix had given this many rows."""
    seeds: Seeds | None = None
    """A feed keeps those that it began with."""
    first_pass: int | None = None
    """The passes after this one have a fresh order even with no shuffle."""
    anchor: tuple[int, int] = (0, 0)
    """A mix's feeds stand at their origins when the mix is at this epoch and place."""
    parts: tuple["Origin", ...] = ()

    @cached_property
    def passes_over(self) -> bool:
        """Whether it or any of its parts has a table."""
        return bool(len(self.used)) or any(part.passes_over for part in self.parts)


@dataclass(frozen=True, eq=False)
class Change:
    """A run's last change."""

    at: Position
    origin: Origin
    marks: Mark
    key: str
    """It is equal for equal changes, so that ranks can share the work that follows."""
    retired: str
    """It has the feeds that were removed, as JSON that only another change reads."""


@dataclass(frozen=True, eq=False)
class Ledger:
    """What a run has used up to some step."""

    blank: Mark
    """These are the marks of a run that has not begun."""
    marks: Mark
    rows: int = 0
    tokens: Mapping[Path, int] = field(default_factory=dict)
    change: Change | None = None
    is_known: bool = True
    """It is False after a state with no marks was loaded, until a step is made."""
    steps_to_skip: int = 0
    """If it is set, the consumer wants no batch, but only the position after that many steps."""
    follows_skip: bool = False

    @property
    def base(self) -> "Ledger":
        return self

    def ledger_at(self, step: int) -> "Ledger":
        return self

    def start_of(self, now: Position, start: Position) -> Position:
        return _start_of(self, now, start)


@dataclass(frozen=True, eq=False)
class Trace:
    """The rows of some consecutive steps, from which the ledger after any of them is computed."""

    base: Ledger
    """Its counts are those before step `first_counted`, and its marks may be older."""
    rows: Taken
    epoch: int
    first_step: int
    first_counted: int
    offsets: Ints
    """They divide the rows, or their `order`, into steps."""
    has_tokens: bool
    order: Ints | None = None
    weights: Ints | None = None
    """They follow `order`."""
    floors: Ints | None = None
    """With an `order`, it tells for each step how many of the first rows are used up after it."""

    def counts_at(self, step: int) -> Ledger:
        """Return the ledger before that step, but with the marks of `base`."""
        start, stop = (int(self.offsets[n - self.first_step]) for n in (self.first_counted, step))
        tokens = self.base.tokens
        if self.has_tokens and stop > start:
            rows = np.arange(start, stop) if self.order is None else self.order[start:stop]
            weights = None if self.weights is None else self.weights[start:stop]
            count_tokens(self.rows, rows, weights, (), tokens := Counter(tokens))
        return replace(self.base, rows=self.base.rows + stop - start, tokens=tokens)

    def ledger_at(self, step: int) -> Ledger:
        count, table = int(self.offsets[step - self.first_step]), NO_ROWS
        if self.order is not None and self.floors is not None:
            rows, count = self.order[:count], int(self.floors[step - self.first_step - 1])
            table = union([whole_rows(rows[rows >= count])])
        marks = mark_of([Use(self.rows, count, table)], self.base.marks, self.epoch)
        return replace(self.counts_at(step), marks=marks, is_known=True, follows_skip=False)

    def start_of(self, now: Position, start: Position) -> Position:
        return _start_of(self, now, start)


class _EpochStart(NamedTuple):
    """The ledger at the start of an epoch, which is computed only if someone asks for it."""

    earlier: Ledger | Trace
    step: int
    start: Position
    rewinds: bool

    @property
    def base(self) -> Ledger:
        return self.earlier.base

    def ledger_at(self, step: int) -> Ledger:
        ledger = self.earlier.ledger_at(self.step)
        marks = ledger.marks
        if self.rewinds:
            marks = ledger.change.marks if ledger.change else ledger.blank
        if not (ledger.change and ledger.change.at == self.start):
            marks = marks.moved_to(self.start)
        return replace(ledger, marks=marks, follows_skip=False)

    def start_of(self, now: Position, start: Position) -> Position:
        return _start_of(self, now, start)


def ledger_of(at: Position) -> Ledger:
    """Return the ledger of a loader's position."""
    assert at.history is not None
    return cast(Ledger, at.history.ledger_at(at.step))


def _start_of(history: Ledger | Trace | _EpochStart, now: Position, start: Position) -> Position:
    """Return the start of an epoch with its ledger. A change's epoch starts at that change."""
    if now.is_migrated:  # Version 1 numbered the passes in another way.
        history = Ledger(history.base.blank, history.base.blank, is_known=False)
    elif start.epoch == now.epoch and not now.step:
        return now
    if (change := history.base.change) and start.epoch <= change.at.epoch:
        start = change.at
    step, rewinds = now.step, start.epoch <= now.epoch
    if isinstance(history, _EpochStart):
        step, rewinds = history.step, rewinds or history.rewinds
        history = history.earlier
    return start._replace(history=_EpochStart(history, step, start, rewinds))


def change_of(position: Position) -> Change | None:
    """Return the last change of the position's run, if it has had one."""
    return position.history.base.change if position.history else None
