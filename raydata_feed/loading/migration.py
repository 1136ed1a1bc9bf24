"""The conversion of saved state from version 1 to version 2.

The two differ in their order only for a mix. The bookmark of a mix is marked as migrated, and the
planner then ends that epoch with the rows that version 1 would have given.
"""

from collections.abc import Mapping
from typing import Any

from raydata_feed.recipe.fingerprint import Fingerprint, Nesting
from raydata_feed.recipe.recipe import shortened


def from_version_1(state: Mapping[str, Any], fingerprint: Fingerprint) -> dict[str, Any]:
    """Return the state in the form of version 2.

    The digests that version 1 lacks are taken from `fingerprint`, and so are not checked.
    """
    saved = state["feed"]
    entries = {**saved}
    for name, ours in fingerprint.items():
        is_new = name in ("content", "bound values", "turns")
        as_then = shortened(ours, 120) if name == "mix" else ours.partition(" ")[0]
        if is_new or (name.startswith(("mix", "feed ")) and saved.get(name) == as_then):
            entries[name] = ours
    bookmark = _bookmark(state.get("bookmark"), fingerprint.nesting)
    return {**state, "feed": entries, "bookmark": bookmark}


def _bookmark(saved: Any, nesting: Nesting) -> Any:
    """Convert a bookmark. One that does not fit the feed is left for later checks to refuse."""
    match saved, nesting:
        case None, [inner]:
            first = _bookmark(None, inner)
            return first and [0, [0, 0, 0, first]]
        case None, {}:
            return {"place": 0, "feeds": {}, "migrated": True}
        case [place, source], [inner]:
            return [place, _position(source, inner)]
        case [place, *feeds], dict() as named if len(feeds) == len(named):
            positions = dict(zip(named, map(_position, feeds, named.values()), strict=True))
            return {"place": place, "feeds": positions, "migrated": True}
    return saved


def _position(saved: Any, nesting: Nesting) -> Any:
    match saved:
        case [epoch, window, place, *inner] if len(inner) < 2:
            return [epoch, window, place, _bookmark(next(iter(inner), None), nesting)]
    return saved
