"""Saved loader state: a position, and a fingerprint of the feed that it is a position in."""

from collections.abc import Mapping
from typing import Any

from raydata_feed.errors import StateError
from raydata_feed.plan.position import PLAN_VERSION, Position

_HINTS = {
    "data": " (a digest of the files' names and sizes, or of the rows' count and types)",
    "feed ": " (digests of its data, its set of rows, its steps, its shuffle and its packing)",
}


def save_state(position: Position, fingerprint: dict[str, str], stop: int | None) -> dict[str, Any]:
    """`stop` is where the feed's `take` ends, which spares a resumed run the search for it."""
    state = {"version": PLAN_VERSION, **position.to_json(), "feed": dict(fingerprint)}
    # As text, since it may be too large for readers of JSON that keep numbers as doubles.
    return state if stop is None else {**state, "take": str(stop)}


def load_state(state: Any, fingerprint: dict[str, str]) -> tuple[Position, int | None]:
    if not isinstance(state, Mapping) or not isinstance(state.get("feed"), Mapping):
        raise StateError(f"this is not what a loader's state_dict() returns: {repr(state)[:200]}")
    if state.get("version") != PLAN_VERSION:
        raise StateError(
            f"the state has version {state.get('version')!r}, but this release reads version "
            f"{PLAN_VERSION}; upgrade raydata_feed"
        )
    theirs = state["feed"]
    differences = [
        f"{name}{_HINTS.get(str(name).rstrip('0123456789'), '')} is "
        f"{fingerprint.get(name, 'absent')} here but was {theirs.get(name, 'absent')}"
        for name in {**fingerprint, **theirs}
        if theirs.get(name) != fingerprint.get(name)
    ]
    if differences:
        raise StateError(
            f"the state is of another feed: {'; '.join(differences)}. To go on with this feed from "
            "the start of an epoch, call set_epoch instead"
        )
    try:
        position = Position.from_json(state)
    except (ValueError, RecursionError) as error:
        raise StateError(f"the state's {error}") from None
    stop = state.get("take")
    if stop is not None and not (isinstance(stop, str) and stop.isdecimal() and int(stop) < 2**63):
        raise StateError(f"the state's take must be a row id, not {stop!r}")
    return position, None if stop is None else int(stop)
