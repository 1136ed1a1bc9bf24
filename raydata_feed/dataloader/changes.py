"""A checksum that tells whether a data set has changed, in far less time than sending it takes."""

import marshal
import pickle
from contextlib import suppress
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import xxhash

from raydata_feed.steps.lists import is_mostly_mapped
from raydata_feed.usercode.memmaps import LEAST_MAPPED_BYTES
from raydata_feed.usercode.pickling import SharingPickler

_LONG = 256
_PIECE_BYTES = 2**18


def checksum_of(value: Any, is_thorough: bool) -> str | None:
    """Return a hash of all that a pickle would hold, or None if the value cannot be pickled.

    Unless it `is_thorough`, long lists and large arrays count only with their lengths.
    """
    state = xxhash.xxh3_128()
    try:
        _Hasher(state, is_thorough).dump(value)
    except Exception:
        return None
    return state.hexdigest()


class _Hasher(SharingPickler):
    def __init__(self, state: xxhash.xxh3_128, is_thorough: bool) -> None:
        def hash_buffer(buffer: pickle.PickleBuffer) -> None:
            if is_thorough or buffer.raw().nbytes < LEAST_MAPPED_BYTES:
                state.update(buffer.raw())

        file = SimpleNamespace(write=state.update)
        super().__init__(file, protocol=5, buffer_callback=hash_buffer)
        self._state, self._is_thorough = state, is_thorough

    def persistent_id(self, value: Any) -> int | None:
        """Hash what is slow to pickle, and return a number that stands for it in the pickle."""
        kind = type(value)
        if kind is torch.Tensor or kind is np.ndarray:
            with suppress(TypeError, ValueError, RuntimeError):
                array = value if kind is np.ndarray else value.numpy()
                if array.nbytes < LEAST_MAPPED_BYTES and not array.dtype.hasobject:
                    self._state.update(marshal.dumps((array.shape, array.dtype.num, array), 2))
                    return 0
        elif (kind is list or kind is tuple or kind is dict) and len(value) > _LONG:
            with suppress(ValueError):
                if self._is_thorough:
                    for items in (list(value), list(value.values())) if kind is dict else [value]:
                        self._hash_plain(items)
                return len(value)
        return None

    def _hash_plain(self, items: Any) -> None:
        """Hash built-in values and arrays at the speed of `marshal`, or raise a `ValueError`."""
        if is_mostly_mapped(items):
            raise ValueError("it would read the files behind the items")
        rest, count = iter(items), 1
        while piece := list(islice(rest, count)):
            # Later versions of the format depend on reference counts.
            self._state.update(data := marshal.dumps(piece, 2))
            count = max(min(2 * count, count * _PIECE_BYTES // len(data)), 1)
