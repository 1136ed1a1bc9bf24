"""Sending many tensors to a device in one transfer, through pinned memory. It needs torch."""

import ctypes
import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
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

    def __init__(self) -> None:
        super().__init__()
        self.pinned_for: torch.device | None = None
        self._buffers: list[_Buffer] = []

    def allocate(self, nbytes: int) -> torch.Tensor:
        if self.pinned_for is None:
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        with torch.cuda.device(self.pinned_for):  # A new thread would start a context on GPU 0.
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

    def parcel_of(self, stretch: "_Stretch") -> "_Parcel | None":
        """Return a parcel of the stretch where it lies, if it is large and in this memory.

        Only a buffer's last rows get its free part, so that no two transfers write there.
        """
        for buffer in self._buffers if stretch.nbytes >= LEAST_BUFFER_BYTES else ():
            start = stretch.address - buffer.address
            stop = start + stretch.nbytes
            if start >= 0 and stop <= buffer.used and (tensor := buffer.tensor()) is not None:
                limit = len(tensor) if stop == buffer.used else stop
                lead = start % _ALIGNMENT
                return _Parcel(tensor, start - lead, stop, limit, [(stretch, lead)])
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


@dataclass
class _Parcel:
    """The bytes of a buffer from `start` to `stop`, which go to the device in one copy."""

    buffer: torch.Tensor
    start: int
    """It is aligned, so that the contents are aligned both here and on the device."""
    stop: int
    limit: int
    """It may grow up to this offset in the buffer."""
    contents: list[tuple[_Stretch, int]] = field(default_factory=list)
    """This has each stretch with its offset from `start`."""

    @property
    def room(self) -> int:
        return self.limit - _aligned(self.stop)

    def copy_in(self, stretch: _Stretch) -> None:
        at = _aligned(self.stop)
        # Torch's own copy would start a team of threads.
        ctypes.memmove(self.buffer.data_ptr() + at, stretch.address, stretch.nbytes)
        self.contents.append((stretch, at - self.start))
        self.stop = at + stretch.nbytes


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
        parcels = self._packed()
        with _under(stream):
            for parcel in parcels:
                staged = parcel.buffer[parcel.start : parcel.stop]
                arrived = staged.to(self._device, non_blocking=stream is not None)
                for stretch, offset in parcel.contents:
                    copies = stretch.copies(arrived, offset)
                    for number, tensor in zip(stretch.numbers, copies, strict=True):
                        self._moved[number] = tensor
            if stream is not None:
                # A blocking event lets the thread sleep, where a plain one would spin.
                done = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
                stream.record_event(done).synchronize()
        return self._moved

    def _packed(self) -> list[_Parcel]:
        """Return the parcels that hold all the stretches. There is usually one.

        A large stretch that was gathered into staging memory goes from where it lies. The others
        are copied behind one of those, or else into a new buffer.
        """
        parcels, loose = [], []
        for stretch in self._stretches:
            if parcel := self._memory.parcel_of(stretch):
                parcels.append(parcel)
            else:
                loose.append(stretch)
        if nbytes := sum(_aligned(stretch.nbytes) for stretch in loose):
            carrier = next((parcel for parcel in parcels if parcel.room >= nbytes), None)
            if carrier is None:
                parcels.append(carrier := _Parcel(self._memory.allocate(nbytes), 0, 0, nbytes))
            for stretch in loose:
                carrier.copy_in(stretch)
        return parcels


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
