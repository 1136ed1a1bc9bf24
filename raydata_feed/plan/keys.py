"""Random 64-bit keys, computed from numbers.

Saved state depends on every bit here, so this is SplitMix64's finaliser and not one of NumPy's
generators, whose streams may change between releases.
"""

import enum
import hashlib

import numpy as np
import numpy.typing as npt

_MASK = 2**64 - 1
_GAMMA, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


class KeyPurpose(enum.IntEnum):
    """What a key is for. Including it in a key keeps the different uses of one seed unrelated."""

    ROWS = 1
    CHUNKS = 2
    SPLIT = 3
    CODE = 4
    BUILD = 5
    BUCKETS = 6
    BATCHES = 7
    TURNS = 8
    SAMPLE = 9
    SIBLINGS = 10
    PIECES = 11
    DRAWS = 12
    CLASSES = 13


def key_of(*parts: int) -> int:
    """Return a key for these numbers.

    Their order matters, so seed 1 of epoch 0 differs from seed 0 of epoch 1.
    """
    key = 0
    for part in parts:
        key = (key + (int(part) + 1) * _GAMMA) & _MASK
        key = (key ^ key >> 30) * _FIRST & _MASK
        key = (key ^ key >> 27) * _SECOND & _MASK
        key ^= key >> 31
        if part > _MASK:  # The pass numbers of a mix within a mix can exceed 64 bits.
            key = key_of(key, part >> 64)
    return key


def key_of_name(name: str) -> int:
    """Return a key of 63 bits that depends on the name alone."""
    return (
        int.from_bytes(hashlib.sha256(name.encode("utf-8", "surrogatepass")).digest()[:8], "little")
        >> 1
    )


def keys_of(
    key: int | npt.NDArray[np.uint64], numbers: npt.NDArray[np.int64]
) -> npt.NDArray[np.uint64]:
    """Return a key for each number. Under one key, distinct numbers get distinct keys."""
    keys = (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(_GAMMA) + np.uint64(key)
    keys = (keys ^ keys >> np.uint64(30)) * np.uint64(_FIRST)
    keys = (keys ^ keys >> np.uint64(27)) * np.uint64(_SECOND)
    return keys ^ keys >> np.uint64(31)
