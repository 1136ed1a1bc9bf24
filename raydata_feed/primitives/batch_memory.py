"""The memory that batches keep, which is reused once nothing refers to it any more.

New memory costs a page fault for each page, which takes longer than the copy that fills it. So a
task in the trainer's process gathers rows into a `BatchMemory`, and the batches are views of that.
"""

import math
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

LEAST_BUFFER_BYTES = 2**19
"""The system's allocator reuses smaller arrays well enough."""
_LEAST_VIEW_BYTES = 2**13
"""A batch gets its own copy of a smaller field, so that kept labels hold no buffer."""
_MOST_SHARED_BYTES = 2**28
"""Buffers that several batches share may take this much together."""
_MOST_FREE_BYTES, _LEAST_FREE = 2**27, 4
"""Free buffers are kept up to this size together, or else this many of them."""
_MOST_UNSHARED = 16
"""If more batches that each have a whole buffer are kept, the oldest buffers are not taken back."""
_ALIGNMENT = 64

_threads = threading.local()


@dataclass(eq=False)
class _Loan:
    array: "weakref.ref[Array]"
    """Every view and tensor of the loan refers to this array."""
    address: int
    nbytes: int
    buffer: Array | None
    """It is None for memory that another allocator owns."""
    batches: int = 0
    """This many batches have been given parts of it."""


class BatchMemory:
    """The buffers of one loader, which any thread may use.

    A buffer serves several batches, so one kept batch holds all of it. Once such buffers reach
    their limit, each further batch gets a copy of just its own rows.
    """

    def __init__(self) -> None:
        self._loans: list[_Loan] = []
        self._lock = threading.Lock()
        _memories.add(self)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """Return an array with arbitrary values, which `shared` will not have to copy."""
        if (nbytes := math.prod(shape) * dtype.itemsize) < LEAST_BUFFER_BYTES:
            return np.empty(shape, dtype)
        with self._lock:
            if (buffer := self._free_buffer(nbytes)) is None:
                # The spare eighth lets the buffer serve blocks whose sizes vary.
                buffer = np.empty(nbytes + nbytes // 8 + _ALIGNMENT, np.uint8)
                buffer = buffer[-address_of(buffer) % _ALIGNMENT :]
            # NumPy makes the base of a view the first array that has no array as its own base.
            lent = np.frombuffer(buffer.data, np.uint8, nbytes)
            self._add(_Loan(weakref.ref(lent), address_of(lent), len(buffer), buffer))
        return lent.view(dtype).reshape(shape)

    def adopt(self, array: Array) -> None:
        """Let batches keep a new array, whose base must be no other array."""
        if array.nbytes >= LEAST_BUFFER_BYTES and array.flags.writeable:
            with self._lock:
                self._add(_Loan(weakref.ref(array), address_of(array), array.nbytes, None))

    def shared(self, array: Array, batches: int) -> Array | None:
        """Return the values in memory of which that many batches may each keep a part.

        It copies them unless they lie in this memory. It returns None if each batch should copy its
        own part instead.
        """
        if array.nbytes < max(_LEAST_VIEW_BYTES * batches, LEAST_BUFFER_BYTES):
            return None
        found = self._find(array)
        is_alone = batches == 1 and (found is None or found[1].nbytes == array.nbytes)
        if not is_alone and self._shared_bytes() > _MOST_SHARED_BYTES:
            return None
        if found is None:
            copied = self.empty(array.shape, array.dtype)
            copied[...] = array
            array, found = copied, self._find(copied)
        if found is None:  # The loader has just been closed.
            return array
        loan, whole = found
        loan.batches = 1 if is_alone else max(batches, 2)
        return np.ndarray(array.shape, array.dtype, whole, address_of(array) - loan.address)

    def clear(self) -> None:
        """Let go of all buffers. It takes no lock, so a finaliser may call it."""
        self._loans, self._lock = [], threading.Lock()

    def _find(self, array: Array) -> tuple[_Loan, Array] | None:
        """Return the loan in which the array lies, and the array that was lent."""
        address = address_of(array)
        for loan in self._loans if array.flags.c_contiguous else ():
            if 0 <= address - loan.address < loan.nbytes and (whole := loan.array()) is not None:
                return loan, whole
        return None

    def _shared_bytes(self) -> int:
        return sum(n.nbytes for n in self._loans if n.batches > 1 and n.array() is not None)

    def _free_buffer(self, nbytes: int) -> Array | None:
        """Take the buffer that was lent last, since it may still be in the processor's cache."""
        for loan in reversed(self._loans):
            fits = loan.buffer is not None and nbytes <= loan.nbytes <= 2 * nbytes
            if fits and loan.array() is None:
                buffer, loan.buffer = loan.buffer, None
                return buffer
        return None

    def _add(self, new: _Loan) -> None:
        """Note a loan, and forget old ones. The list is replaced, since others read it unlocked."""
        loans, free, free_bytes, unshared = [new], 0, 0, 0
        for loan in reversed(self._loans):
            if loan.array() is not None:
                unshared += loan.batches == 1
                if loan.batches != 1 or unshared <= _MOST_UNSHARED:
                    loans.append(loan)
            elif loan.buffer is not None:
                free, free_bytes = free + 1, free_bytes + loan.nbytes
                if free <= _LEAST_FREE or free_bytes <= _MOST_FREE_BYTES:
                    loans.append(loan)
        self._loans = loans[::-1]


_memories: "weakref.WeakSet[BatchMemory]" = weakref.WeakSet()


def _clear_all() -> None:
    for memory in _memories:
        memory.clear()


if hasattr(os, "register_at_fork"):  # A thread that the fork lacks may have held a lock.
    os.register_at_fork(after_in_child=_clear_all)


@contextmanager
def gathering_into(memory: BatchMemory | None) -> Iterator[None]:
    """Make `new_array` and `adopted` use that memory, on this thread."""
    outer, _threads.memory = getattr(_threads, "memory", None), memory
    try:
        yield
    finally:
        _threads.memory = outer


def new_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return an array for the result of a gather, which nothing else may keep or be a view of."""
    memory: BatchMemory | None = getattr(_threads, "memory", None)
    return np.empty(shape, dtype) if memory is None else memory.empty(shape, dtype)


def adopted(array: Array) -> Array:
    """Return the result of a gather that Arrow has allocated, which batches may now keep."""
    if (memory := getattr(_threads, "memory", None)) is not None:
        memory.adopt(array)
    return array


def address_of(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address
