"""Where a consumer stands in a feed, which is what saved state records."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple, Protocol

PLAN_VERSION = 2
"""It changes whenever the same feed would be cut or ordered otherwise. Saved state records it."""

_ALWAYS = ("epoch", "step", "window", "place")


class History(Protocol):
    """It knows what a run has used before a position. `plan/ledger.py` has its kinds."""

    @property
    def base(self) -> Any:
        """A `Ledger` of the run at no later step, which costs nothing to get."""

    def ledger_at(self, step: int) -> Any:
        """Return the `Ledger` of the position that has this history and that step."""

    def start_of(self, now: "Position", start: "Position") -> "Position":
        """Return the `start` of an epoch with the history that follows from `now`."""


class Position(NamedTuple):
    """The next batch is `step` of `epoch`, and starts at or after `place` in `window`'s order.

    Places count the window's rows before any filter, so a position says where to read again
    without knowing how many rows were dropped.
    """

    epoch: int = 0
    step: int = 0
    window: int = 0
    place: int = 0
    emitted: int = 0
    """With buckets, `place` starts a span, and this many of the span's batches were delivered."""
    bookmark: "Bookmark | None" = None
    """For a pack, a mix or a `flat_map`, it records the positions of the feeds that are read."""
    sibling: int = 0
    """If a step has made several rows of the one at `place`, those numbered below this are past."""
    history: History | None = None
    """Only a loader's own position has one."""

    @property
    def is_migrated(self) -> bool:
        return self.bookmark is not None and self.bookmark.is_migrated

    def start_of(self, epoch: int) -> "Position":
        """Return the start of that epoch, with what is known of the feeds of a mix before it."""
        start = Position(epoch, bookmark=self.bookmark and self.bookmark.after(epoch - self.epoch))
        return start if self.history is None else self.history.start_of(self, start)

    def to_json(self) -> dict[str, Any]:
        plain: dict[str, Any] = dict(zip(_ALWAYS, self, strict=False))
        if self.emitted:
            plain["emitted"] = self.emitted
        if self.sibling:
            plain["sibling"] = self.sibling
        if self.bookmark:
            plain["bookmark"] = self.bookmark.to_json()
        return plain

    @classmethod
    def from_json(cls, plain: Mapping[str, Any]) -> "Position":
        """Return the position, or raise a `ValueError` that names the key that cannot be right."""
        epoch, step, window, place = (_number(name, plain.get(name)) for name in _ALWAYS)
        emitted = _number("emitted", plain.get("emitted", 0))
        if emitted > step:
            raise ValueError("emitted lies past its step")
        sibling = _number("sibling", plain.get("sibling", 0))
        return cls(epoch, step, window, place, emitted, _bookmark(plain.get("bookmark")), sibling)


class ResumePoints(NamedTuple):
    """The positions after some steps of one epoch, with a list for each field that varies.

    They travel from a service in this form, since a list of positions is slow to pickle.
    """

    windows: Sequence[int]
    places: Sequence[int]
    emitted: Sequence[int] = ()
    bookmarks: "Sequence[Bookmark | None]" = ()
    siblings: Sequence[int] = ()
    history: History | None = None

    @classmethod
    def of(cls, positions: Sequence[Position]) -> "ResumePoints":
        _, _, windows, places, emitted, bookmarks, siblings, _ = zip(*positions, strict=True)
        return cls(windows, places, emitted, bookmarks, siblings)

    def positions(self, epoch: int, steps: Iterable[int]) -> list[Position]:
        """Return them as positions in that epoch, at these steps."""
        rare = self.emitted or repeat(0), self.bookmarks or repeat(None), self.siblings or repeat(0)
        columns = repeat(epoch), steps, self.windows, self.places, *rare, repeat(self.history)
        return list(map(Position._make, zip(*columns, strict=False)))


class PackBookmark(NamedTuple):
    """Where the feed behind `pack` or `flat_map` stood when the span at `place` began."""

    place: int
    source: Position
    """Its epoch is always that of the new rows, so it is stored as 0."""
    tokens: int = 0
    """With `pack(whole=False)`, this many tokens of the sequence there are in earlier rows."""
    is_unparted: bool = False
    """Whether its epoch was begun under state version 1, whose `pack` parted no pieces."""

    @property
    def is_migrated(self) -> bool:
        return self.is_unparted or self.source.is_migrated

    def after(self, epochs: int) -> "PackBookmark | None":
        """Return the bookmark for the start of the epoch that is so many later."""
        inner = self.source.start_of(epochs).bookmark
        return inner and PackBookmark(0, Position(bookmark=inner))

    def to_json(self) -> list[Any]:
        rare = {"tokens": self.tokens, "unparted": self.is_unparted}
        rare = {name: value for name, value in rare.items() if value}
        return [self.place, part_to_json(self.source), *([rare] if rare else [])]


class NamedPositions(Protocol):
    """The position of each feed of a mix with its name, such as a tuple of those pairs."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[tuple[str, Position]]: ...


class MixBookmark(NamedTuple):
    """Where the feeds of a mix stood at `place`, in this epoch or an earlier one.

    The mix's turns tell how many rows each feed has given since, and those are read again.
    """

    place: int
    feeds: "NamedPositions"
    """They are keyed by name. A feed whose position can be computed has no entry."""
    epochs_ago: int = 0
    is_migrated: bool = False
    """Whether its epoch was begun under state version 1, and so ends with that version's rows."""

    def after(self, epochs: int) -> "MixBookmark | None":
        """Return the bookmark for the start of the epoch that is so many later, if it can serve."""
        ago = self.epochs_ago + epochs
        is_earlier = ago > 0 or (ago == 0 and not self.place and not self.is_migrated)
        return self._replace(epochs_ago=ago) if is_earlier and self.feeds else None

    def to_json(self) -> dict[str, Any]:
        plain = {"place": self.place, "feeds": {name: part_to_json(at) for name, at in self.feeds}}
        rare = {"epochs_ago": self.epochs_ago, "migrated": self.is_migrated}
        return plain | {name: value for name, value in rare.items() if value}


Bookmark = PackBookmark | MixBookmark


def _bookmark(plain: Any) -> Bookmark | None:
    match plain:
        case None:
            return None
        case [place, source]:
            return PackBookmark(_number("bookmark", place), part_from_json(source))
        case [place, source, {**rare}]:
            tokens = _number("bookmark", rare.get("tokens", 0))
            place = _number("bookmark", place)
            return PackBookmark(place, part_from_json(source), tokens, "unparted" in rare)
        case {"place": place, "feeds": {**feeds}}:
            parts = tuple(sorted((str(name), part_from_json(at)) for name, at in feeds.items()))
            ago = _number("bookmark", plain.get("epochs_ago", 0))
            return MixBookmark(_number("bookmark", place), parts, ago, "migrated" in plain)
    raise ValueError(f"bookmark cannot be {repr(plain)[:60]}")


def part_to_json(at: Position) -> list[Any]:
    place = [at.place, at.sibling] if at.sibling else at.place
    return [at.epoch, at.window, place, *([at.bookmark.to_json()] if at.bookmark else [])]


def part_from_json(plain: Any) -> Position:
    match plain:
        case [epoch, window, place, *inner] if len(inner) < 2:
            numbers = epoch, window, *(place if isinstance(place, list) else (place, 0))
            epoch, window, place, sibling = (_number("bookmark", each) for each in numbers)
            return Position(epoch, 0, window, place, 0, _bookmark(next(iter(inner), None)), sibling)
    raise ValueError(f"bookmark cannot hold {repr(plain)[:60]}")


def _number(name: str, value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    return value
