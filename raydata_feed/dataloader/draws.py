"""The seeds of a `DataLoader`, and the private random streams of samplers and data sets."""

import base64
import json
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from raydata_feed.plan.keys import KeyPurpose, key_of
from raydata_feed.usercode.seeding import seed_each
from raydata_feed.usercode.threads import own_turn

LIBRARIES = ("random", "numpy", "torch")


class Seeds(NamedTuple):
    """With an epoch's number, they decide all that is drawn in that epoch."""

    data: int
    """It seeds the data set and `collate_fn`."""
    order: dict[str, int]
    """It has a seed for each global generator from which the order of the rows may be drawn.

    Each comes from that library's own generator. So ranks agree on the order, or differ in it,
    exactly where they would with torch's loader, whichever library the program has seeded.
    """

    @classmethod
    def drawn(cls, generator: torch.Generator | None, libraries: Sequence[str]) -> "Seeds":
        """Draw the seeds. For torch's own samplers, that takes as many draws as torch takes."""
        draw: dict[str, Callable[[], int]] = {
            "random": lambda: random.getrandbits(62),
            "numpy": lambda: int(np.random.randint(2**62, dtype=np.int64)),
            "torch": lambda: _draw_from(None),
        }
        return cls(_draw_from(generator), {library: draw[library]() for library in libraries})

    def order_keys(self, epoch: int) -> dict[str, int]:
        """Return the keys of the global generators for that epoch's order."""
        seeds = {library: self.order.get(library, self.data) for library in LIBRARIES}
        return {library: key_of(KeyPurpose.ROWS, seed, epoch) for library, seed in seeds.items()}


def _draw_from(generator: torch.Generator | None) -> int:
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


class GlobalStates:
    """The states of the global generators now. With no workers, each batch takes this time."""

    def __init__(self) -> None:
        self._random, self._torch = random.getstate(), torch.default_generator.get_state()
        self._numpy: Any = np.random.get_state(legacy=False)
        if self._numpy["bit_generator"] == "MT19937":
            # NumPy reads the key item by item, which is 20 times faster from a list.
            self._numpy["state"]["key"] = self._numpy["state"]["key"].tolist()

    def restore(self) -> None:
        random.setstate(self._random)
        np.random.set_state(self._numpy)
        torch.default_generator.set_state(self._torch)


class OwnGenerator(NamedTuple):
    """A generator that a sampler or a data set holds, of whichever library."""

    get: Callable[[], Any]
    set: Callable[[Any], Any]
    seed: Callable[[int], Any]
    draw: Callable[[], int]

    @classmethod
    def of(cls, held: Any) -> "OwnGenerator | None":
        """Return None if `held` is a global generator, or none whose state can be saved."""
        kind = type(held)
        if issubclass(kind, torch.Generator) and held is not torch.default_generator:
            return cls(
                lambda: held.get_state().numpy(),
                lambda state: held.set_state(torch.as_tensor(state, dtype=torch.uint8)),
                held.manual_seed,
                lambda: _draw_from(held),
            )
        if kind is random.Random and held.random != random.random:
            return cls(
                held.getstate,
                lambda state: held.setstate((state[0], tuple(state[1]), state[2])),
                held.seed,
                lambda: held.getrandbits(62),
            )
        if issubclass(kind, np.random.RandomState) and held.rand != np.random.rand:
            return cls(
                lambda: held.get_state(legacy=False),
                held.set_state,
                lambda key: held.seed(divmod(key, 2**32)),
                lambda: int(held.randint(2**62, dtype=np.int64)),
            )
        if issubclass(kind, np.random.Generator):
            bits = held.bit_generator
            return cls(
                lambda: bits.state,
                lambda state: setattr(bits, "state", state),
                lambda key: setattr(bits, "state", type(bits)(key).state),
                lambda: int(held.integers(2**62)),
            )
        return None

    def to_text(self) -> str:
        plain = json.dumps(self.get(), default=np.ndarray.tolist, separators=(",", ":"))
        return base64.b64encode(zlib.compress(plain.encode())).decode()

    def load_text(self, text: str) -> None:
        self.set(json.loads(zlib.decompress(base64.b64decode(text))))


class PrivateStream:
    """The states of generators as one piece of code sees them, over many calls.

    What the code draws then depends neither on when it runs nor on what others draw meanwhile.
    """

    def __init__(self, keys: dict[str, int], own: Sequence[OwnGenerator] = ()) -> None:
        """`keys` seed the global generators. The `own` ones go on from their present states."""
        self._keys, self._own = keys, own
        self._global_states: GlobalStates | None = None
        self._own_states = [generator.get() for generator in own]
        # If the stream is left unfinished, the next must neither repeat it nor depend on how far
        # it was read ahead.
        for generator in own:
            generator.seed(generator.draw())

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with own_turn():
            outside = GlobalStates()
            self._swap_own()
            try:
                if self._global_states is None:
                    seed_each(self._keys)
                else:
                    self._global_states.restore()
                yield
            finally:
                self._global_states = GlobalStates()
                self._swap_own()
                outside.restore()

    def finish(self) -> None:
        """Leave the own generators where the code has left them."""
        self._swap_own()

    def _swap_own(self) -> None:
        states, self._own_states = self._own_states, [generator.get() for generator in self._own]
        for generator, state in zip(self._own, states, strict=True):
            generator.set(state)
