"""The copying of batches to a device ahead of the consumer. It needs torch, but not Ray."""

import atexit
import copy
import dataclasses
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from itertools import chain, pairwise
from operator import methodcaller
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence

from raydata_feed.columns.batch import Batch, BatchInfo, holds_pixels
from raydata_feed.columns.graph_batch import GraphBatch, map_graphs
from raydata_feed.columns.ragged import Ragged, map_arrays
from raydata_feed.columns.sparse import Sparse, map_sparse
from raydata_feed.errors import ArgumentError, ResourceError
from raydata_feed.loading.loaded_steps import Group, LoadedStep
from raydata_feed.loading.staging import StagingMemory, Transfer, is_plain
from raydata_feed.loading.stats.counters import DEVICE, LoaderStats
from raydata_feed.primitives.waiting import Promise, in_thread
from raydata_feed.scheduler.retry import BlockLostError

_GROUPS_AHEAD = 1
_EXIT_SECONDS = 5
_THREAD_SAFE = ("cuda", "cpu", "meta")
"""Other kinds of device, such as Apple's, may crash if a second thread uses them."""
_ATOMS = {str, bytes, int, float, bool, type(None)}
Move = Callable[[torch.Tensor], torch.Tensor]


def find_device(given: Any) -> torch.device:
    """Return the torch device that `device=` names, or raise if it cannot be used.

    A CUDA device with no index stays so, since the program may not have chosen its GPU yet.
    """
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
        return device
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ResourceError(f"device={given!r} cannot be used: {str(error)[:200]}") from None
    return device


_under_way: set[Promise] = set()


@atexit.register
def _finish_copies() -> None:
    """Wait for the copying threads, since one that is inside torch at exit aborts the process."""
    for promise in _under_way.copy():
        promise.wait(_EXIT_SECONDS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_under_way.clear)


class _Arrived(NamedTuple):
    """The steps of a group that have reached their devices, and the error that came after them."""

    steps: deque[LoadedStep]
    tensors: deque[list[list[torch.Tensor]]]
    """For each step, this has the tensors on each device."""
    error: Exception | None


class DeviceCopier:
    """It copies steps to their devices from other threads, on a side stream for each GPU."""

    def __init__(self, devices: list[torch.device], by_device: bool, by_micro_batch: bool) -> None:
        self._devices, self._by_device, self._by_micro_batch = devices, by_device, by_micro_batch
        self._streams: dict[torch.device, Any] = {}
        self.memory = StagingMemory()

    def choose_gpus(self) -> None:
        """Give each GPU its stream, unless it has one. "cuda" means this thread's current GPU."""
        self._devices = [
            torch.device("cuda", torch.cuda.current_device()) if d == torch.device("cuda") else d
            for d in self._devices
        ]
        for device in self._devices:
            if device.type == "cuda" and device not in self._streams:
                self.memory.pinned_for = device
                self._streams[device] = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def steps(self, groups: Iterator[Group], counters: LoaderStats) -> Iterator[LoadedStep]:
        """Return the steps on their devices."""
        self.choose_gpus()
        if all(device.type in _THREAD_SAFE for device in self._devices):
            return self._copied_ahead(groups, counters)
        return self._copied_in_turn(groups, counters)

    def _copied_in_turn(
        self, groups: Iterator[Group], counters: LoaderStats
    ) -> Iterator[LoadedStep]:
        moves: list[Move] = [methodcaller("to", device) for device in self._devices]
        for step in chain.from_iterable(groups):
            with counters.timed(DEVICE):
                moved = self._mapped(step, moves)
            yield moved

    def _copied_ahead(self, groups: Iterator[Group], counters: LoaderStats) -> Iterator[LoadedStep]:
        """Copy each group on another thread, while the one before is in use."""
        ahead: deque[Promise] = deque()
        failure, pid = None, os.getpid()
        while True:
            try:
                while failure is None and len(ahead) <= _GROUPS_AHEAD:
                    ahead.append(promise := in_thread(self._copied, next(groups)))
                    _under_way.add(promise)
                    promise.when_done(_under_way.discard)
            except Exception as error:  # It is raised only after the steps that came before it.
                failure = error
            if not ahead:
                break
            with counters.timed(DEVICE):
                while not ahead[0].wait():
                    if os.getpid() != pid:
                        raise BlockLostError("the thread that copies batches is not in this fork")
            steps, tensors, error_after = ahead.popleft().result()
            while steps:
                self._hand_over(tensors.popleft())
                yield steps.popleft()
            if error_after is not None:
                raise error_after
        if failure is not None and not isinstance(failure, StopIteration):
            raise failure

    def _copied(self, group: Group) -> _Arrived:
        """Slice the group's steps, and send them in one transfer to each device."""
        transfers = [Transfer(device, self.memory) for device in self._devices]
        steps, counts, failure = [], [], None
        try:
            for step in group:
                self._mapped(step, [transfer.add for transfer in transfers])
                steps.append(step)
                counts.append(list(map(len, transfers)))
        except Exception as error:
            failure = error
        sent = [
            transfer.send(self._streams.get(device))
            for transfer, device in zip(transfers, self._devices, strict=True)
        ]
        # A second walk meets the tensors in the same order, and replaces each with its copy.
        moves = list(map(_in_turn, sent))
        tensors = (
            [own[start:stop] for own, start, stop in zip(sent, starts, stops, strict=True)]
            for starts, stops in pairwise([[0] * len(sent), *counts])
        )
        return _Arrived(deque(self._mapped(step, moves) for step in steps), deque(tensors), failure)

    def _mapped(self, step: LoadedStep, moves: list[Move]) -> LoadedStep:
        """Return the step with each device's function applied to the tensors of its batches."""
        value, info, position, rows = step
        if not (self._by_device or self._by_micro_batch):
            return LoadedStep(*_map_pair(value, info, moves[0]), position, rows)
        pairs = [
            list(map(_map_pair, values, infos, moves))
            for values, infos in zip(self._grid(value), self._grid(info), strict=True)
        ]
        return LoadedStep(self._nested(pairs, 0), self._nested(pairs, 1), position, rows)

    def _hand_over(self, tensors: list[list[torch.Tensor]]) -> None:
        """Keep the tensors' memory from returning to the side stream while a kernel reads it."""
        for device, own in zip(self._devices, tensors, strict=True):
            if device.type == "cuda":
                consumer = torch.cuda.current_stream(device)
                for tensor in filter(is_plain, own):
                    tensor.record_stream(consumer)

    def _grid(self, step: Any) -> list[list[Any]]:
        """Return a step's batches, indexed by micro-batch and then by device."""
        micros = step if self._by_micro_batch else [step]
        return [micro if self._by_device else [micro] for micro in micros]

    def _nested(self, pairs: list[list[tuple[Any, Any]]], which: int) -> Any:
        micros = [[pair[which] for pair in micro] for micro in pairs]
        step = micros if self._by_device else [micro[0] for micro in micros]
        return step if self._by_micro_batch else step[0]


def _in_turn(tensors: list[torch.Tensor]) -> Move:
    remaining = iter(tensors)
    return lambda _: next(remaining)


def _map_pair(value: Any, info: Any, move: Move) -> tuple[Any, Any]:
    if info is value:
        return (batch := _map_batch(value, move)), batch
    return map_tensors(value, move), map_tensors(info, move)


def _map_batch(batch: Batch, move: Move) -> Batch:
    """Move the loader's own batch in place. Its lists of text or JSON are not looked into."""
    for name, column in batch.items():
        if not isinstance(column, list) or holds_pixels(column):
            batch[name] = map_tensors(column, move)
    batch.row_ids = move(batch.row_ids)
    return batch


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
    if isinstance(value, PackedSequence):  # Its `batch_sizes` must stay on the host.
        data, *indices = map_tensors([value.data, *value[2:]], move)
        return PackedSequence(data, value.batch_sizes, *indices)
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
        # This serves PyG's Data, which also passes its numbers and text to the function.
        return copy.copy(value).apply(lambda item: map_tensors(item, move))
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
