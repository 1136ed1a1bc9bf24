"""Repeatable draws from the global generators of `random`, NumPy and torch inside user code."""

import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")
Seed = Callable[[int], None]
States = dict[str, Any]


class _GlobalGenerator(NamedTuple):
    seed: Callable[[int], Any]
    get: Callable[[], Any]
    """It returns the generator's state, as a value that can be compared with `==`."""
    set: Callable[[Any], Any]


_RANDOM = _GlobalGenerator(random.seed, random.getstate, random.setstate)
_NUMPY = _GlobalGenerator(
    lambda key: np.random.seed(key >> 32),
    lambda: pickle.dumps(np.random.get_state(legacy=False)),
    lambda state: np.random.set_state(pickle.loads(state)),
)


def _loaded() -> dict[str, _GlobalGenerator]:
    loaded = {"random": _RANDOM, "numpy": _NUMPY}
    torch: Any = sys.modules.get("torch")
    if generator := getattr(torch, "default_generator", None):
        # Torch keeps the low 32 bits of a key, so NumPy gets the high ones: with equal seeds, the
        # two would give equal streams.
        loaded["torch"] = _GlobalGenerator(
            generator.manual_seed,
            lambda: generator.get_state().numpy().tobytes(),
            lambda state: generator.set_state(
                torch.frombuffer(bytearray(state), dtype=torch.uint8)
            ),
        )
    return loaded


def get_states() -> States:
    return {name: generator.get() for name, generator in _loaded().items()}


def set_states(states: States) -> None:
    loaded = _loaded()
    for name, state in states.items():
        loaded[name].set(state)


def seed_all(key: int) -> None:
    for generator in _loaded().values():
        generator.seed(key)


def seed_each(keys: dict[str, int]) -> None:
    """Seed each library's global generator with the key that has its name."""
    for name, generator in _loaded().items():
        generator.seed(keys[name])


@contextmanager
def states_kept() -> Iterator[None]:
    """Restore the states of the global generators when the `with` block ends."""
    before = get_states()
    try:
        yield
    finally:
        set_states(before)


class Seeder:
    """It runs one piece of user code with seeded generators, and then restores their states.

    Seeding all three for each row costs more than a cheap function does. So a generator is seeded
    only once the code is known to use it: when its state has moved, the work is done again.
    `eager` seeds all of them from the start, for code that sees many rows for each seed.
    """

    def __init__(self, eager: bool) -> None:
        self._eager = eager
        self._seeds: dict[str, Callable[[int], Any]] = {}

    @property
    def is_seeding(self) -> bool:
        """Whether it seeds any generator. If not, the work may leave out its calls of `seed`."""
        return bool(self._seeds)

    @property
    def has_learned(self) -> bool:
        """Whether it seeds a generator because the code was seen to use it."""
        return self.is_seeding and not self._eager

    def run(self, work: Callable[[Seed], T]) -> T:
        """Return the result of `work(seed)`, repeating it if it used an unseeded generator."""
        before = get_states()
        if self._eager:
            self._seeds = {name: generator.seed for name, generator in _loaded().items()}
        try:
            while True:
                try:
                    result = work(self._seed)
                except Exception:
                    # An unseeded draw may be what raised.
                    if not self._learn(before):
                        raise
                else:
                    if not self._learn(before):
                        return result
        finally:
            set_states({name: state for name, state in before.items() if name in self._seeds})

    def _seed(self, key: int) -> None:
        for seed in self._seeds.values():
            seed(key)

    def _learn(self, before: States) -> bool:
        """Start to seed each unseeded generator that was used, and tell whether there was any.

        A generator whose library was imported meanwhile counts as used.
        """
        moved = {
            name: generator.seed
            for name, generator in _loaded().items()
            if name not in self._seeds and generator.get() != before.get(name)
        }
        self._seeds.update(moved)
        return bool(moved)
