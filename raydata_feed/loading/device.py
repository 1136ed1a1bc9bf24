"""The copying of batches to a device ahead of the consumer. It needs torch, but not Ray."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch

from raydata_feed.columns.batch import Batch, BatchInfo
from raydata_feed.columns.graph_batch import GraphBatch, map_graphs
from raydata_feed.columns.ragged import Ragged, map_arrays
from raydata_feed.columns.sparse import Sparse, map_sparse
from raydata_feed.errors import ArgumentError, ResourceError
from raydata_feed.loading.loaded_steps import LoadedStep
from raydata_feed.loading.stats.counters import DEVICE, LoaderStats

_STEPS_AHEAD = 1
_ATOMS = {str, bytes, int, float, bool, type(None)}
Move = Callable[[torch.Tensor], torch.Tensor]


def find_device(given: Any) -> torch.device:
    """Return the torch device that `device=` names, or raise if it cannot be used."""
    try:
        device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(f"device={given!r} is not a torch device: {error}") from None
    if device.type == "cuda":
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (device.index or 0) >= count:
            raise ResourceError(
                f"device={given!r} needs a CUDA GPU, but torch {torch.__version__} sees {count}; "
                "check the driver, the build of torch and CUDA_VISIBLE_DEVICES, or leave device out"
            )
        if device.index is None:
            return torch.device("cuda", torch.cuda.current_device())
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ResourceError(f"device={given!r} cannot be used: {str(error)[:200]}") from None
    return device


class _Copy:
    """The copy of one batch to one device, which starts when this object is made."""

    def __init__(self, device: torch.device, stream: Any, value: Any, info: Any) -> None:
        self._device, self._stream = device, stream
        self._tensors: list[torch.Tensor] = []
        if info is value:
            self._value = self._info = _map_batch(value, self._move)
        else:
            self._value, self._info = map_tensors(value, self._move), map_tensors(info, self._move)
        self._arrived: Any = None if stream is None else stream.record_event()

    def _move(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._stream is None or not tensor.is_cpu or tensor.layout != torch.strided:
            return tensor.to(self._device)
        with torch.cuda.stream(self._stream):
            # Torch's allocator reuses pinned memory only once the copies from it have ended.
            moved = tensor.pin_memory().to(self._device, non_blocking=True)
        self._tensors.append(moved)
        return moved

    def hand_over(self) -> tuple[Any, Any]:
        """Return the copied value and info. The consumer's stream waits for them, not the CPU."""
        if self._stream is not None:
            consumer = torch.cuda.current_stream(self._device)
            consumer.wait_event(self._arrived)
            for tensor in self._tensors:
                # Otherwise its memory could return to the side stream while a kernel still reads
                # it.
                tensor.record_stream(consumer)
        return self._value, self._info


class DeviceCopier:
    """It copies steps to their devices, on a side stream for each CUDA device."""

    def __init__(self, devices: list[torch.device], by_device: bool, by_micro_batch: bool) -> None:
        self._devices, self._by_device, self._by_micro_batch = devices, by_device, by_micro_batch
        self._streams = [
            torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
            for device in devices
        ]

    def ahead_of(self, steps: Iterator[LoadedStep], counters: LoaderStats) -> Iterator[LoadedStep]:
        """Yield the steps on their devices. Each is copied while the one before is in use."""
        under_way: deque[tuple[list[list[_Copy]], Any, int]] = deque()
        failure = None
        while True:
            try:
                while failure is None and len(under_way) <= _STEPS_AHEAD:
                    value, info, position, rows = next(steps)
                    with counters.timed(DEVICE):
                        under_way.append((self._start(value, info), position, rows))
            except Exception as error:  # It is raised only after the steps that came before it.
                failure = error
            if not under_way:
                break
            copies, position, rows = under_way.popleft()
            with counters.timed(DEVICE):
                pairs = [[one.hand_over() for one in micro] for micro in copies]
            yield LoadedStep(self._nested(pairs, 0), self._nested(pairs, 1), position, rows)
        if failure is not None and not isinstance(failure, StopIteration):
            raise failure

    def _start(self, value: Any, info: Any) -> list[list[_Copy]]:
        return [
            list(map(_Copy, self._devices, self._streams, values, infos))
            for values, infos in zip(self._grid(value), self._grid(info), strict=True)
        ]

    def _grid(self, step: Any) -> list[list[Any]]:
        """Return a step's batches, indexed by micro-batch and then by device."""
        micros = step if self._by_micro_batch else [step]
        return [micro if self._by_device else [micro] for micro in micros]

    def _nested(self, pairs: list[list[tuple[Any, Any]]], which: int) -> Any:
        micros = [[pair[which] for pair in micro] for micro in pairs]
        step = micros if self._by_device else [micro[0] for micro in micros]
        return step if self._by_micro_batch else step[0]


def _map_batch(batch: Batch, move: Move) -> Batch:
    """Move a batch as the loader made it. Its lists hold text or JSON, and are not looked into."""
    moved = batch.copy()
    for name, column in batch.items():
        if not isinstance(column, list):
            moved[name] = map_tensors(column, move)
    moved.row_ids = move(batch.row_ids)
    return moved


def map_tensors(value: Any, move: Move) -> Any:
    """Return a copy of `value` with `move` applied to each tensor in it, however it is nested."""
    if type(value) is dict:
        return {k: v if type(v) in _ATOMS else map_tensors(v, move) for k, v in value.items()}
    if type(value) is list:
        return [item if type(item) in _ATOMS else map_tensors(item, move) for item in value]
    if isinstance(value, torch.Tensor):
        return move(value)
    if isinstance(value, Ragged):
        return map_arrays(value, move)
    if isinstance(value, Sparse):
        return map_sparse(value, move)
    if isinstance(value, GraphBatch):
        return map_graphs(value, move)
    if isinstance(value, list | tuple):
        items = map_tensors(list(value), move)
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping | BatchInfo):
        moved: Any = (
            copy.copy(value) if isinstance(value, MutableMapping | BatchInfo) else dict(value)
        )
        for name, item in value.items() if isinstance(value, Mapping) else ():
            moved[name] = map_tensors(item, move)
        if isinstance(value, BatchInfo):
            moved.row_ids = move(value.row_ids)
        return moved
    if (
        callable(getattr(value, "apply", None))
        and hasattr(value, "to_dict")
        and hasattr(value, "to")
    ):
        return copy.copy(value).apply(move)  # This serves PyG's Data, and TensorDict.
    return _map_attributes(value, move)


def _map_attributes(value: Any, move: Move) -> Any:
    """Apply `map_tensors` to the attributes of a dataclass or of a plain object.

    A plain object's references to other plain objects are not followed.
    """
    if isinstance(value, type | torch.nn.Module) or callable(value):
        return value
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
    else:
        holders = (torch.Tensor, Ragged, Sparse, GraphBatch, list, tuple, dict)
        names = [
            n for n, item in getattr(value, "__dict__", {}).items() if isinstance(item, holders)
        ]
    moved = copy.copy(value) if names else value
    for name in names:
        object.__setattr__(moved, name, map_tensors(getattr(value, name), move))
    return moved
