"""Where a consumer stands."""

from collections.abc import Mapping
from typing import Any, NamedTuple

PLAN_VERSION = 2
"""Changes whenever the same feed would be cut or ordered otherwise. Saved state records it."""

_ALWAYS = ("epoch", "step", "window", "place")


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
    """With buckets, `place` starts a span, and this many of its batches are past."""
    bookmark: "Bookmark | None" = None

    @property
    def is_migrated(self) -> bool:
        return self.bookmark is not None and self.bookmark.is_migrated

    def start_of(self, epoch: int) -> "Position":
        """Return the start of that epoch, with what is known of the feeds of a mix before it."""
        return Position(epoch, bookmark=self.bookmark and self.bookmark.after(epoch - self.epoch))

    def to_json(self) -> dict[str, Any]:
        plain: dict[str, Any] = dict(zip(_ALWAYS, self, strict=False))
        if self.emitted:
            plain["emitted"] = self.emitted
        if self.bookmark:
            plain["bookmark"] = self.bookmark.to_json()
        return plain

    @classmethod
    def from_json(cls, plain: Mapping[str, Any]) -> "Position":
        """Raises `ValueError` with the key that cannot be right."""
        epoch, step, window, place = (_number(name, plain.get(name)) for name in _ALWAYS)
        emitted = _number("emitted", plain.get("emitted", 0))
        if emitted > step:
            raise ValueError("emitted lies past its step")
        return cls(epoch, step, window, place, emitted, _bookmark(plain.get("bookmark")))


class PackBookmark(NamedTuple):
    """Where the feed behind `pack` stood when the span that starts at `place` began."""

    place: int
    source: Position
    """Its epoch is that of the packed rows, and is stored as 0."""

    @property
    def is_migrated(self) -> bool:
        return self.source.is_migrated

    def after(self, epochs: int) -> "PackBookmark | None":
        """Return the bookmark for the start of the epoch that is so many later."""
        inner = self.source.start_of(epochs).bookmark
        return inner and PackBookmark(0, Position(bookmark=inner))

    def to_json(self) -> list[Any]:
        return [self.place, _part_to_json(self.source)]


class MixBookmark(NamedTuple):
    """Where the feeds of a mix stood at `place`, in this epoch or an earlier one.

    The mix's turns tell how many rows each feed has given since, and those are read again.
    """

    place: int
    feeds: tuple[tuple[str, Position], ...]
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
        plain = {"place": self.place, "feeds": {name: _part_to_json(at) for name, at in self.feeds}}
        rare = {"epochs_ago": self.epochs_ago, "migrated": self.is_migrated}
        return plain | {name: value for name, value in rare.items() if value}


Bookmark = PackBookmark | MixBookmark


def _bookmark(plain: Any) -> Bookmark | None:
    match plain:
        case None:
            return None
        case [place, source]:
            return PackBookmark(_number("bookmark", place), _part(source))
        case {"place": place, "feeds": {**feeds}}:
            parts = tuple(sorted((str(name), _part(at)) for name, at in feeds.items()))
            ago = _number("bookmark", plain.get("epochs_ago", 0))
            return MixBookmark(_number("bookmark", place), parts, ago, "migrated" in plain)
    raise ValueError(f"bookmark cannot be {repr(plain)[:60]}")


def _part_to_json(at: Position) -> list[Any]:
    return [at.epoch, at.window, at.place, *([at.bookmark.to_json()] if at.bookmark else [])]


def _part(plain: Any) -> Position:
    match plain:
        case [epoch, window, place, *inner] if len(inner) < 2:
            epoch, window, place = (_number("bookmark", each) for each in (epoch, window, place))
            return Position(epoch, 0, window, place, 0, *map(_bookmark, inner))
    raise ValueError(f"bookmark cannot hold {repr(plain)[:60]}")


def _number(name: str, value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    return value
