"""Detection of draws from the global random generators, by user code or by other threads."""

import logging
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Literal

from raydata_feed.errors import PicklingError, ReaderError
from raydata_feed.usercode.pickling import dumps
from raydata_feed.usercode.seeding import Seed, States, get_states
from raydata_feed.usercode.threads import OtherThreads

Notes = dict[int, States]
"""It maps the key that seeded a call of user code to the states of the generators that it moved."""
SeedUse = Literal["changes the result", "is replaced", "changes nothing"]

_MORE_REPEATS = _OTHER_SEEDS = 4
_SEED_STEP = 0x9E3779B97F4A7C15
_log = logging.getLogger("raydata_feed")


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
        if same and before != after and not is_disturbed and not self.is_alone:
            # The code may not be repeatable, or the other thread drew equally often in both calls.
            is_disturbed = any(self._notes_of(again) != repeated for _ in range(_MORE_REPEATS))
        # If the repeat left no note, the code did not draw in it, or drew only to build something.
        if is_disturbed and repeated and (before is None or before != after):
            raise ReaderError(
                f"another thread drew from the global generator of random, NumPy or torch while "
                f"{who} was drawing from it, so the batches would not repeat. Set num_workers, so "
                "that readers run it; or give that thread a generator of its own; or draw from the "
                "rng of random_map"
            )
        if is_disturbed:
            _warn_of_shared_generators()
        self._others.have_run()
        return same

    def use_of_seed(self, notes: Notes, made: Any, again: Callable[[Seed], Any]) -> SeedUse:
        """Tell what the seed does in calls that have moved a generator, by trying other seeds.

        It "is replaced" if the code seeds the generators itself. Unless it "changes the result",
        the last repeat has the true seed again, since the code may keep something from each call.
        """
        before = _pickled(made)
        use: SeedUse = "changes nothing"
        for number in range(1, _OTHER_SEEDS + 1):
            detector = DrawDetector(partial(self._seed_otherwise, number), math.inf)
            if before is None or _pickled(again(detector)) != before:
                return "changes the result"
            if notes.items() <= detector.notes().items():
                use = "is replaced"
                break
        again(self._seed)
        self._others.have_run()
        return use

    def _notes_of(self, again: Callable[[Seed], Any]) -> Notes:
        again(detector := DrawDetector(self._seed, math.inf))
        return detector.notes()

    def _seed_otherwise(self, number: int, key: int) -> None:
        self._seed((key + number * _SEED_STEP) % 2**64)

    def _end_call(self) -> None:
        key, self._key = self._key, None
        has_run = self._others.have_run()
        if key is not None and (has_run or self._first_calls > 0):
            self._first_calls -= 1
            self._others_ran |= has_run
            states = get_states()
            self._seed(key)
            seeded = get_states()
            if moved := {name: state for name, state in states.items() if state != seeded[name]}:
                self._notes[key] = moved


@cache
def _warn_of_shared_generators() -> None:
    _log.warning(
        "Another thread draws from the global generator of random, NumPy or torch while a feed "
        "seeds it in this process, so that thread may get some numbers twice. Set num_workers, or "
        "give that thread a generator of its own."
    )


def _pickled(value: Any) -> bytes | None:
    try:
        return dumps(value, "a result")
    except PicklingError:
        return None
