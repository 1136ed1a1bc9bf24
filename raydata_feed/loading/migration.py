"""The conversion of saved state from version 1 to version 2.

The two differ in their order only for a mix, and for a shuffled `pack` of long sequences. Their
bookmarks are marked, and the planners then end that epoch with the rows that version 1 gave.
"""

from collections.abc import Mapping
from typing import Any

from raydata_feed.errors import StateError
from raydata_feed.plan.position import Position
from raydata_feed.recipe.fingerprint import Fingerprint, Nesting
from raydata_feed.recipe.recipe import shortened


def from_version_1(state: Mapping[str, Any], fingerprint: Fingerprint) -> dict[str, Any]:
    """Return the state in the form of version 2.

    The digests that version 1 lacks are taken from `fingerprint`, and so are not checked. A
    digest of the feed as it was before a step of the upgrade counts as equal to the present one.
    """
    if fingerprint.upgrade_steps:
        raise needs_upgrade("the state is of an earlier release", fingerprint)
    saved = state["feed"]
    entries = {**saved}
    for name, ours in fingerprint.items():
        is_new = name in ("content", "bound values", "turns")
        as_then = shortened(ours, 120) if name == "mix" else ours.partition(" ")[0]
        if is_new or (name.startswith(("mix", "feed ")) and saved.get(name) == as_then):
            entries[name] = ours
    unmatched = {n for n in fingerprint.keys() & entries.keys() if entries[n] != fingerprint[n]}
    for former in fingerprint.former if unmatched else ():
        matched = {name for name in unmatched & former.keys() if former[name] == saved[name]}
        entries |= {name: fingerprint[name] for name in matched}
        if not (unmatched := unmatched - matched):
            break
    bookmark = _bookmark(state.get("bookmark"), fingerprint.nesting)
    return {**state, "feed": entries, "bookmark": bookmark}


def start_in_version_1(epoch: int, nesting: Nesting) -> Position:
    """Return the start of an epoch that has the rows of version 1."""
    return Position.from_json({**Position(epoch).to_json(), "bookmark": _bookmark(None, nesting)})


def needs_upgrade(problem: str, fingerprint: Fingerprint) -> StateError:
    """Return the error that names what the feed must change to take the state."""
    return StateError(
        f"{problem}: {'; '.join(fingerprint.upgrade_steps)}. To go on with this feed from the "
        "start of an epoch, call set_epoch instead"
    )


def _bookmark(saved: Any, nesting: Nesting) -> Any:
    """Convert a bookmark. One that does not fit the feed is left for later checks to refuse."""
    match saved, nesting:
        case None, [inner]:
            return [0, [0, 0, 0, _bookmark(None, inner)], {"unparted": True}]
        case None, {}:
            return {"place": 0, "feeds": {}, "migrated": True}
        case [place, source], [inner]:
            return [place, _position(source, inner), {"unparted": True}]
        case [place, *feeds], dict() as named if len(feeds) == len(named):
            positions = dict(zip(named, map(_position, feeds, named.values()), strict=True))
            return {"place": place, "feeds": positions, "migrated": True}
    return saved


def _position(saved: Any, nesting: Nesting) -> Any:
    match saved:
        case [epoch, window, place, *inner] if len(inner) < 2:
            return [epoch, window, place, _bookmark(next(iter(inner), None), nesting)]
    return saved
