"""Sending many tensors to a device in one transfer, through pinned memory. It needs torch."""

import ctypes
import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from raydata_feed.columns.arrays import Array
from raydata_feed.primitives.batch_memory import LEAST_BUFFER_BYTES, BatchMemory, address_of

_ALIGNMENT = 64


class _Buffer(NamedTuple):
    tensor: "weakref.ref[torch.Tensor]"
    """Every view of the gathered rows keeps this alive."""
    address: int
    used: int
    """The rows take this many bytes, and the rest is free for the other fields of their batches."""


class StagingMemory(BatchMemory):
    """The host's memory for batches that are bound for a device, and that no user will see.

    With a CUDA device it is pinned. Torch's allocator then reuses it, once nothing refers to it.
    """

    def __init__(self, pinned_for: torch.device | None) -> None:
        super().__init__()
        self._pinned_for = pinned_for
        self._buffers: list[_Buffer] = []

    def allocate(self, nbytes: int) -> torch.Tensor:
        if self._pinned_for is None:
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        with torch.cuda.device(self._pinned_for):  # A new thread would start a context on GPU 0.
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        if (nbytes := math.prod(shape) * dtype.itemsize) < LEAST_BUFFER_BYTES:
            return np.empty(shape, dtype)
        tensor = self.allocate(nbytes + nbytes // 2)
        array = _array_at(tensor.data_ptr(), (nbytes,), np.dtype(np.uint8), tensor)
        buffer = _Buffer(weakref.ref(tensor), tensor.data_ptr(), nbytes)
        with self._lock:
            self._buffers = [*(each for each in self._buffers if each.tensor() is not None), buffer]
        return array.view(dtype).reshape(shape)

    def adopt(self, array: Array) -> None:
        pass

    def shared(self, array: Array, batches: int) -> Array | None:
        """Return the array itself, since a `Transfer` only reads it. Torch wants it writable."""
        if not (array.size and array.flags.c_contiguous):
            return None
        return _array_at(address_of(array), array.shape, array.dtype, array)

    def buffer_at(self, address: int, nbytes: int) -> tuple[torch.Tensor, int] | None:
        """Return the buffer that holds these bytes, and the offset of its free part.

        They must be over half of its rows, so that no other transfer can claim the free part.
        """
        for buffer in self._buffers:
            is_inside = 0 <= address - buffer.address <= buffer.used - nbytes < nbytes
            if is_inside and (tensor := buffer.tensor()) is not None:
                return tensor, buffer.used
        return None


@dataclass
class _Stretch:
    """Tensors that follow each other in memory, as the rows of one. Most are a field of a block."""

    address: int
    nbytes: int = 0
    tensors: list[torch.Tensor] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    """This has each tensor's number in the transfer."""

    def copies(self, arrived: torch.Tensor, offset: int) -> Sequence[torch.Tensor]:
        """Return its tensors, given the bytes on the device and its offset in them."""
        first = self.tensors[0]
        values = arrived[offset : offset + self.nbytes].view(first.dtype)
        if len(self.tensors) == 1:
            return [values.as_strided(first.shape, first.stride()).clone()]
        rows = [tensor.shape[0] for tensor in self.tensors]
        split: Any = torch.split_with_sizes_copy  # Its annotation says that it returns None.
        return list(split(values.view(-1, *first.shape[1:]), rows))


class Transfer:
    """It sends the tensors that were added to one device, all at once.

    There each gets memory of its own, so that keeping a label does not keep an image.
    """

    def __init__(self, device: torch.device, memory: StagingMemory) -> None:
        self._device, self._memory = device, memory
        self._stretches: list[_Stretch] = []
        self._by_end: dict[tuple[int, torch.dtype, torch.Size], _Stretch] = {}
        self._moved: list[Any] = []

    def __len__(self) -> int:
        return len(self._moved)

    def add(self, tensor: torch.Tensor) -> torch.Tensor:
        """Note a tensor, and return it."""
        number = len(self._moved)
        self._moved.append(None)
        if not is_plain(tensor) or not tensor.is_cpu or not tensor.nbytes:
            self._moved[number] = tensor.to(self._device)
            return tensor
        source, has_rows = tensor, tensor.is_contiguous() and tensor.ndim > 0
        if not has_rows or tensor.is_conj() or tensor.is_neg():
            # This closes any gaps, and keeps the order of the axes, such as channels last.
            source = torch.empty_like(tensor).copy_(tensor)
        address, dtype, shape = source.data_ptr(), source.dtype, source.shape[1:]
        stretch = self._by_end.pop((address, dtype, shape), None) if has_rows else None
        if stretch is None:
            self._stretches.append(stretch := _Stretch(address))
        stretch.nbytes += source.nbytes
        stretch.tensors.append(source)
        stretch.numbers.append(number)
        if has_rows:
            self._by_end[stretch.address + stretch.nbytes, dtype, shape] = stretch
        return tensor

    def send(self, stream: Any) -> list[torch.Tensor]:
        """Return the tensors on the device, in the order in which they were added.

        A CUDA device needs a side `stream`. It is done with the host's memory when this returns.
        """
        if self._stretches:
            staged, offsets = self._packed()
            with _under(stream):
                arrived = staged.to(self._device, non_blocking=stream is not None)
                for stretch, offset in zip(self._stretches, offsets, strict=True):
                    copies = stretch.copies(arrived, offset)
                    for number, tensor in zip(stretch.numbers, copies, strict=True):
                        self._moved[number] = tensor
                if stream is not None:
                    # A blocking event lets the thread sleep, where a plain one would spin.
                    done = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
                    stream.record_event(done).synchronize()
        return self._moved

    def _packed(self) -> tuple[torch.Tensor, list[int]]:
        """Return one buffer with all the stretches, and the offset of each.

        If the largest was gathered into staging memory it stays there, and the others follow it.
        """
        largest = max(self._stretches, key=attrgetter("nbytes"))
        others = sum(_aligned(each.nbytes) for each in self._stretches if each is not largest)
        buffer, used = self._memory.buffer_at(largest.address, largest.nbytes) or (None, 0)
        if buffer is None or _aligned(used) + others > len(buffer):
            buffer, used = self._memory.allocate(_aligned(largest.nbytes) + others), 0
        address, offsets, end = buffer.data_ptr(), [], _aligned(used)
        for stretch in self._stretches:
            if used and stretch is largest:
                offsets.append(stretch.address - address)
            else:
                # Torch's own copy would start a team of threads.
                ctypes.memmove(address + end, stretch.address, stretch.nbytes)
                offsets.append(end)
                end += _aligned(stretch.nbytes)
        return buffer[:end], offsets


@contextmanager
def _under(stream: Any) -> Iterator[None]:
    if stream is None:
        yield
    else:  # Without the device, a new thread would start a context on GPU 0.
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            yield


def is_plain(tensor: torch.Tensor) -> bool:
    """Tell whether the tensor is no more than an array of numbers."""
    is_dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    return is_dense and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested)


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT


def _array_at(address: int, shape: tuple[int, ...], dtype: np.dtype[Any], owner: object) -> Array:
    """Return a writable array at that address, which keeps `owner` alive."""
    interface = {"data": (address, False), "shape": shape, "typestr": dtype.str, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
