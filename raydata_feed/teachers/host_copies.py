"""Copies of a submitted batch's CUDA tensors, which are made without waiting for the GPU."""

import sys
from typing import Any

import numpy as np

from raydata_feed.columns.arrays import as_array
from raydata_feed.columns.ragged import Ragged, unchecked


def is_on_cuda(column: Any) -> bool:
    """Tell whether a column is a dense CUDA tensor, or a `Ragged` or a list of such tensors."""
    if isinstance(column, list | tuple):
        return bool(column) and all(map(_is_cuda_tensor, column))
    return _is_cuda_tensor(column.values if isinstance(column, Ragged) else column)


class HostCopies:
    """Copies of tensors on the host, for which the thread that asks for them does not wait.

    Each is queued on its device's current stream, so it has the values from before any later write
    on that stream. Call `record` after the last copy, and `wait` before reading any.
    """

    def __init__(self) -> None:
        self._devices: set[Any] = set()
        self._events: list[Any] = []

    def of(self, values: Any) -> Any:
        """Return a copy of an array, or of a column that `is_on_cuda`."""
        if _is_cuda_tensor(values):
            self._devices.add(values.device)
            return values.detach().to("cpu", non_blocking=True)  # Torch pins the copy's memory.
        if isinstance(values, Ragged):
            return unchecked(self.of(values.values), list(map(self.of, values.offsets)))
        return list(map(self.of, values)) if is_on_cuda(values) else np.array(as_array(values))

    def record(self) -> None:
        for device in self._devices:
            cuda = sys.modules["torch"].cuda
            self._events.append(cuda.current_stream(device).record_event(cuda.Event(blocking=True)))

    def wait(self) -> None:
        for event in self._events:
            event.synchronize()


def _is_cuda_tensor(value: Any) -> bool:
    return getattr(value, "is_cuda", False) is True and str(value.layout) == "torch.strided"
