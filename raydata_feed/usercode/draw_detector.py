"""Detection of draws from the global random generators, by user code or by other threads."""

import math
from collections.abc import Callable
from typing import Any

from raydata_feed.errors import PicklingError, ReaderError
from raydata_feed.usercode.pickling import dumps
from raydata_feed.usercode.seeding import Seed, States, get_states
from raydata_feed.usercode.threads import OtherThreads

Notes = dict[int, States]
"""It maps the key that seeded a call of user code to the generators' states after that call."""


class DrawDetector:
    """A wrapper of `seed` that notes where each call of user code has left the generators.

    No draw by another thread can be prevented, or told from the code's own. But a call that is made
    again with the same key must leave the generators in the same state.
    """

    def __init__(self, seed: Seed, first_calls: float) -> None:
        """Prepare to note the `first_calls` first calls, and all in which another thread ran."""
        self._seed, self._first_calls, self._others = seed, first_calls, OtherThreads()
        self._key: int | None = None
        self._notes: Notes = {}
        self._others_ran = False

    @property
    def is_needed(self) -> bool:
        return self._first_calls > 0 or bool(self._others)

    @property
    def is_alone(self) -> bool:
        """Whether no other thread has run during a call."""
        return not self._others_ran

    def __call__(self, key: int) -> None:
        self._end_call()
        self._key = key
        self._seed(key)

    def notes(self) -> Notes:
        """Return and forget the notes of those calls during which something drew."""
        self._end_call()
        notes, self._notes = self._notes, {}
        return notes

    def confirm(self, notes: Notes, made: Any, again: Callable[[Seed], Any], who: object) -> Notes:
        """Return the notes of the calls that draw, or raise if another thread has changed `made`.

        `again` repeats the calls that the notes are of, and returns what they make.
        """
        before, detector = _pickled(made), DrawDetector(self._seed, math.inf)
        after, repeated = _pickled(again(detector)), detector.notes()
        same = {key: states for key, states in notes.items() if repeated.get(key) == states}
        is_disturbed = len(same) < len(notes) and not (self.is_alone and detector.is_alone)
        # If the repeat left no note, the code did not draw in it, or drew only to build something.
        if is_disturbed and repeated and (before is None or before != after):
            raise ReaderError(
                f"another thread drew from the global generator of random, NumPy or torch while "
                f"{who} was drawing from it, so the batches would not repeat. Set num_workers, so "
                "that readers run it; or give that thread a generator of its own; or draw from the "
                "rng of random_map"
            )
        self._others.have_run()
        return same

    def _end_call(self) -> None:
        key, self._key = self._key, None
        has_run = self._others.have_run()
        if key is not None and (has_run or self._first_calls > 0):
            self._first_calls -= 1
            self._others_ran |= has_run
            states = get_states()
            self._seed(key)
            if get_states() != states:
                self._notes[key] = states


def _pickled(value: Any) -> bytes | None:
    try:
        return dumps(value, "a result")
    except PicklingError:
        return None
