"""Saved loader state: a position, and a fingerprint of the feed that it is a position in."""

import json
import logging
from collections.abc import Callable, Mapping
from typing import Any

from raydata_feed.errors import StateError
from raydata_feed.loading.ledger_text import SavedRun, run_of, text_of
from raydata_feed.loading.matching import refusal
from raydata_feed.loading.migration import from_version_1, needs_upgrade
from raydata_feed.loading.steering import changed
from raydata_feed.plan.ledger import Ledger, ledger_of
from raydata_feed.plan.marks import Mark
from raydata_feed.plan.position import PLAN_VERSION, Bookmark, MixBookmark, PackBookmark, Position
from raydata_feed.recipe.fingerprint import BOUND_VALUES, CONTENT, Fingerprint, Nesting
from raydata_feed.recipe.recipe import digest

_log = logging.getLogger("raydata_feed")
_HINTS = {
    "data": "a digest of the files' names and sizes, or of the rows' count and types",
    CONTENT: "a digest of a sample of the data",
    BOUND_VALUES: "a digest of the functions' bound arguments, defaults and closures",
}


def first_position(fingerprint: Fingerprint) -> Position:
    """Return the position of a run that has not begun."""
    blank = fingerprint.outline.blank()
    return Position(history=Ledger(blank, blank))


def save_state(position: Position, fingerprint: Fingerprint, stop: int | None) -> dict[str, Any]:
    """Return the state as JSON data.

    `stop` is where the feed's `take` ends, which spares a resumed run the search for it.
    """
    plain = position.to_json()
    state = {"version": PLAN_VERSION, **plain, "feed": dict(fingerprint)}
    if stop is not None:
        # It is stored as text, since some JSON parsers keep numbers as doubles.
        state["take"] = str(stop)
    check = _check_of(plain, stop)
    if not position.is_migrated:
        state["ledger"] = text_of(SavedRun(fingerprint.outline, ledger_of(position), check))
    return {**state, "check": check}


def load_changed_state(
    state: Any, fingerprint: Fingerprint, same_feed: bool
) -> tuple[Position, list[str]] | None:
    """Return where this feed goes on from the state of another, and what has changed.

    It returns None if nothing has that a run may change, and raises `StateError` to refuse.
    """
    _require_state(state)
    run = _run_in(state)
    if run is None or not run.ledger.is_known:
        if (early := _early_run(state, fingerprint, same_feed)) is None:
            return None
        position, run = early
    else:
        position, stop = _position_in(state)
        if not run.check == state.get("check") == _check_of(position.to_json(), stop):
            raise _edited(position)
    start, notes = changed(run.outline, run.ledger, position, fingerprint.outline, same_feed)
    if (batch := state["feed"].get("batch")) != fingerprint["batch"]:
        notes.insert(0, f"the batch is {fingerprint['batch']}, was {batch}")
    elif run.outline.weigher != fingerprint.outline.weigher:
        notes.insert(0, "the function that weighs the rows has changed")
    if not notes:
        return None
    _log.warning("The run changes at step %d of epoch %d: %s.", *position[1::-1], "; ".join(notes))
    return start, notes


def _early_run(
    state: Mapping[str, Any], fingerprint: Fingerprint, same_feed: bool
) -> tuple[Position, SavedRun] | None:
    """Return the position and the run of a state with no marks, or None if nothing has changed.

    Such a state can take other batches if its position alone says which rows are used.
    """
    outline, batch = fingerprint.outline, fingerprint["batch"]
    rebatches = not (outline.parts or state.get("emitted") or state["feed"].get("batch") == batch)
    if rebatches:
        state = {**state, "feed": {**state["feed"], "batch": batch}}
    try:
        position = load_state(state, fingerprint, same_feed, lambda position: None)[0]
    except StateError as error:
        raise refusal(
            "the state is of a run that an earlier release began, and does not say what each "
            "feed has given. Resume it with the feed that saved it, and save it again after a "
            f"step, or in the next epoch if it mixes or packs. As it is, {error}"
        ) from None
    if not rebatches:
        return None
    at = position._replace(step=0, history=None)
    rows = at.epoch * (outline.rows or 0) + at.place
    return position, SavedRun(outline, Ledger(outline.blank(), Mark(at), rows), "")


def load_state(
    state: Any, fingerprint: Fingerprint, same_feed: bool, is_at_step: Callable[[Position], Any]
) -> tuple[Position, int | None]:
    """Return the state's position and the end of the feed's `take`, or raise `StateError`.

    `is_at_step` tells whether a position's place is that of its step, or None if it cannot.
    """
    _require_state(state)
    if (version := state["version"]) == 1:
        state = from_version_1(state, fingerprint)
    elif state["feed"] == fingerprint.with_former_chunks:
        raise needs_upgrade("the state's run began with an earlier release", fingerprint)
    _require_same_feed(fingerprint, state["feed"], same_feed)
    position, stop = _position_in(state)
    if not _fits(position.bookmark, fingerprint.nesting, position):
        raise StateError("the state's bookmark does not fit its place, or the feeds that need one")
    run, check = _run_in(state), _check_of(position.to_json(), stop)
    if state.get("check") != check:
        is_right = is_at_step(position)
        if is_right is False or (version != 1 and (not is_right or position.bookmark)):
            raise _edited(position)
    if run and run.check == check:
        return position._replace(history=run.ledger), stop
    if run and run.ledger.change:
        raise _edited(position)
    blank = fingerprint.outline.blank()
    return position._replace(history=Ledger(blank, blank, is_known=False)), stop


def _require_state(state: Any) -> None:
    if not isinstance(state, Mapping) or not isinstance(state.get("feed"), Mapping):
        raise StateError(f"this is not what a loader's state_dict() returns: {repr(state)[:200]}")
    if (version := state.get("version")) not in (1, PLAN_VERSION):
        raise StateError(
            f"the state has version {version!r}, but this release reads versions up to "
            f"{PLAN_VERSION}; upgrade raydata_feed"
        )


def _position_in(state: Mapping[str, Any]) -> tuple[Position, int | None]:
    try:
        position = Position.from_json(state)
    except (ValueError, RecursionError) as error:
        raise StateError(f"the state's {error}") from None
    stop = state.get("take")
    if stop is not None and not (isinstance(stop, str) and stop.isdecimal() and int(stop) < 2**160):
        raise StateError(f"the state's take must be a row id, not {stop!r}")
    return position, None if stop is None else int(stop)


def _run_in(state: Mapping[str, Any]) -> SavedRun | None:
    try:
        return run_of(state["ledger"]) if "ledger" in state and state["version"] != 1 else None
    except ValueError as error:
        raise StateError(f"the state's {error}") from None


def _edited(position: Position) -> StateError:
    return StateError(
        f"the state was changed after it was saved, so step {position.step} of epoch "
        f"{position.epoch} may not be the batch that it leads to. Load it as state_dict() "
        "returned it, and call set_epoch to choose another epoch"
    )


def _check_of(position: dict[str, Any], stop: int | None) -> str:
    return digest(json.dumps([position, stop], sort_keys=True))[:8]


def _require_same_feed(ours: Mapping[str, str], theirs: Mapping[str, Any], same_feed: bool) -> None:
    settings: list[str] = []
    samples: list[str] = []
    for name in {**ours, **theirs}:
        here, there = ours.get(name, "absent"), str(theirs.get(name, "absent"))
        if here == there:
            continue
        hint, is_sample = _HINTS.get(name), name in (CONTENT, BOUND_VALUES)
        if str(name).startswith("feed ") and "absent" not in (here, there):
            is_sample = here.split()[:1] == there.split()[:1]
            hint = "digests of its data, set of rows, steps, shuffle and packing; then of a sample "
            hint += "of its content, and of its functions' bound values"
        text = f"{name}{f' ({hint})' if hint else ''} is {here} here but was {there}"
        (samples if is_sample else settings).append(text)
    if settings:
        raise StateError(
            f"the state is of another feed: {'; '.join(settings)}. To go on where it stood with "
            "other weights, feeds, functions or batches, call load_state_dict(state, "
            "allow_changes=True). To go on with this feed from the start of an epoch, call "
            "set_epoch instead"
        )
    if samples and not same_feed:
        raise StateError(
            f"the state is of another feed: {'; '.join(samples)}. If this feed has the same rows "
            "after all, call load_state_dict(state, same_feed=True), and if a function has "
            "changed, pass allow_changes=True. To go on with it from the "
            "start of an epoch, call set_epoch instead"
        )


def _fits(bookmark: Bookmark | None, nesting: Nesting, at: Position) -> bool:
    """Tell whether the bookmark has the feed's nesting, and does not lie past the position."""
    match bookmark, nesting:
        case None, _:
            return True
        case PackBookmark(place, source), [inner]:
            return place <= at.place and _fits(source.bookmark, inner, source)
        case MixBookmark(place, feeds, epochs_ago), dict() as named:
            is_earlier = bool(epochs_ago or at.window) or place <= at.place
            is_whole = dict(feeds).keys() == named.keys() or not (feeds or place)
            return is_earlier and is_whole and all(_fits(p.bookmark, named[n], p) for n, p in feeds)
    return False
