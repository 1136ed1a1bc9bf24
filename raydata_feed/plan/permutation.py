"""A random order of any size, of which any part can be computed alone."""

import functools
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from raydata_feed.plan.keys import key_of, keys_of

Ints = npt.NDArray[np.int64]

_SORTED_UP_TO = 2**14
_ROUNDS = 6


@dataclass(frozen=True)
class Permutation:
    """A random order of the rows 0 to `size - 1`, which `key` decides.

    A small order comes from sorting random keys. A large one is computed by a Feistel network, and
    so needs no table of all rows.
    """

    size: int
    key: int

    def __getitem__(self, places: Ints) -> Ints:
        """Return the rows at these places."""
        if self.size <= _SORTED_UP_TO:
            return _sorted_order(self.size, self.key)[places]
        return self._walk(places, backwards=False)

    def places_of(self, rows: Ints) -> Ints:
        """Return the places of these rows, which is the inverse of indexing."""
        if self.size <= _SORTED_UP_TO:
            return np.argsort(_sorted_order(self.size, self.key))[rows]
        return self._walk(rows, backwards=True)

    def whole(self) -> Ints:
        return self[np.arange(self.size)]

    @property
    def _tables(self) -> list[Ints]:
        bits = (self.size - 1).bit_length()
        return _round_tables(bits - bits // 2, bits // 2, self.key)

    def _walk(self, values: Ints, backwards: bool) -> Ints:
        # The network permutes a power of two of values. Applying it again and again brings any
        # value back into range (cycle walking).
        values = self._network(values, backwards)
        outside = np.flatnonzero(values >= self.size)
        while outside.size:
            values[outside] = again = self._network(values[outside], backwards)
            outside = outside[again >= self.size]
        return values

    def _network(self, values: Ints, backwards: bool) -> Ints:
        low_bits = (self.size - 1).bit_length() // 2
        halves = [values >> low_bits, values & (2**low_bits - 1)]
        rounds = list(enumerate(self._tables))
        for number, table in reversed(rounds) if backwards else rounds:
            halves[number % 2] ^= table.take(halves[1 - number % 2])
        return halves[0] << low_bits | halves[1]


@dataclass(frozen=True)
class Reordering:
    """The order `wanted`, for rows that are already stored in the order `stored`."""

    wanted: Permutation
    stored: Permutation

    def __getitem__(self, places: Ints) -> Ints:
        return self.stored.places_of(self.wanted[places])


@functools.lru_cache(maxsize=4)
def _sorted_order(size: int, key: int) -> Ints:
    return np.argsort(keys_of(key, np.arange(size)))


@functools.lru_cache(maxsize=4)
def _round_tables(high_bits: int, low_bits: int, key: int) -> list[Ints]:
    """Return the look-up table of each round of the network.

    Even rounds mix the low half into the high one, and odd rounds do the reverse.
    """
    tables = []
    for number in range(_ROUNDS):
        bits_in, bits_out = (high_bits, low_bits) if number % 2 else (low_bits, high_bits)
        keys = keys_of(key_of(key, number), np.arange(2**bits_in))
        tables.append((keys >> np.uint64(64 - bits_out)).astype(np.int64))
    return tables
