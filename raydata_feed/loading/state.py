"""Saved loader state: a position, and a fingerprint of the feed that it is a position in."""

from collections.abc import Mapping
from typing import Any

from raydata_feed.errors import StateError
from raydata_feed.plan.position import PLAN_VERSION, Position

_HINTS = {"data": " (a digest of the files' names and sizes, or of the rows' count and types)"}


def save_state(position: Position, fingerprint: dict[str, str], stop: int | None) -> dict[str, Any]:
    """`stop` is where the feed's `take` ends, which spares a resumed run the search for it."""
    state = {"version": PLAN_VERSION, **position._asdict(), "feed": dict(fingerprint)}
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
    differences = [
        f"{name}{_HINTS.get(name, '')} is {ours} here but was {state['feed'].get(name)}"
        for name, ours in fingerprint.items()
        if state["feed"].get(name) != ours
    ]
    if differences:
        raise StateError(
            f"the state is of another feed: {'; '.join(differences)}. To go on with this feed from "
            "the start of an epoch, call set_epoch instead"
        )
    for name in Position._fields:
        if type(state.get(name)) is not int or not 0 <= state[name] < 2**63:
            raise StateError(f"the state's {name} must be a whole number, not {state.get(name)!r}")
    stop = state.get("take")
    if stop is not None and not (isinstance(stop, str) and stop.isdecimal() and int(stop) < 2**63):
        raise StateError(f"the state's take must be a row id, not {stop!r}")
    return Position(*(state[name] for name in Position._fields)), None if stop is None else int(
        stop
    )
