"""Where a consumer stands."""

from collections.abc import Mapping
from typing import Any, NamedTuple

PLAN_VERSION = 1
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
        emitted, bookmark = _number("emitted", plain.get("emitted", 0)), plain.get("bookmark")
        bookmark = None if bookmark is None else Bookmark.from_json(bookmark)
        if emitted > step or (bookmark and bookmark.place > place):
            raise ValueError("emitted or bookmark lies past its step or place")
        return cls(epoch, step, window, place, emitted, bookmark)


class Bookmark(NamedTuple):
    """For rows that are made from other feeds: where those stood at some earlier `place`."""

    place: int
    parts: tuple[Position, ...]
    """Their epochs count from the first that this epoch reads."""

    def to_json(self) -> list[Any]:
        return [
            self.place,
            *(
                [at.epoch, at.window, at.place, *([at.bookmark.to_json()] if at.bookmark else [])]
                for at in self.parts
            ),
        ]

    @classmethod
    def from_json(cls, plain: Any) -> "Bookmark":
        match plain:
            case [place, *parts] if parts:
                return cls(_number("bookmark", place), tuple(map(_part, parts)))
        raise ValueError(f"bookmark cannot be {repr(plain)[:60]}")


def _part(plain: Any) -> Position:
    match plain:
        case [epoch, window, place, *inner] if len(inner) < 2:
            epoch, window, place = (_number("bookmark", each) for each in (epoch, window, place))
            return Position(epoch, 0, window, place, 0, *map(Bookmark.from_json, inner))
    raise ValueError(f"bookmark cannot hold {repr(plain)[:60]}")


def _number(name: str, value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"{name} must be a whole number, not {value!r}")
    return value
