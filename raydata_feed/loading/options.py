"""The checked arguments of a loader that say in what form one rank wants its batches."""

import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from raydata_feed.columns.output import FRAMEWORKS
from raydata_feed.errors import ArgumentError, ResourceError
from raydata_feed.loading.loaded_steps import LoadedStep
from raydata_feed.loading.stats.counters import LoaderStats
from raydata_feed.plan.batches import Share
from raydata_feed.primitives.arguments import amount, one_of, whole_number
from raydata_feed.usercode.function import UserCode
from raydata_feed.worker.collate import CollateFunction


@dataclass(frozen=True)
class BatchOptions:
    framework: str
    devices: int
    """This is the number of devices if they were given as a list, and otherwise 0."""
    to_device: Callable[[Iterator[LoadedStep], LoaderStats], Iterator[LoadedStep]]
    collate: CollateFunction | None
    micro_batch_size: int | None
    timeout: float | None
    most_ahead: int

    @classmethod
    def of(
        cls,
        framework: str,
        device: Any,
        collate: Any,
        micro_batch_size: Any,
        timeout: Any,
        is_remote: bool,
        prefetch_steps: Any = None,
    ) -> "BatchOptions":
        is_torch = one_of("framework", framework, FRAMEWORKS) == "torch"
        if is_torch and not importlib.util.find_spec("torch"):
            raise ResourceError('framework="torch" needs torch; install it with pip install torch')
        if micro_batch_size is not None:
            micro_batch_size = whole_number("micro_batch_size", micro_batch_size, 1)
        by_device = isinstance(device, list | tuple)
        function = (
            None if collate is None else CollateFunction(UserCode(collate, "collate"), framework)
        )
        return cls(
            framework,
            len(device) if by_device else 0,
            _device_copier(device, framework, by_device, micro_batch_size is not None),
            function.shipped() if function and is_remote else function,
            micro_batch_size,
            amount("timeout", timeout) or None,
            Share.most_ahead
            if prefetch_steps is None
            else whole_number("prefetch_steps", prefetch_steps, 1),
        )


def _device_copier(
    device: Any, framework: str, by_device: bool, by_micro_batch: bool
) -> Callable[[Iterator[LoadedStep], LoaderStats], Iterator[LoadedStep]]:
    if device is None:
        return lambda steps, counters: steps
    if framework != "torch":
        raise ArgumentError(
            f'device={device!r} needs framework="torch", which has the CUDA support'
        )
    if by_device and not device:
        raise ArgumentError("device=[] names no device")
    from raydata_feed.loading.device import DeviceCopier, find_device

    devices = list(map(find_device, device if by_device else [device]))
    return DeviceCopier(devices, by_device, by_micro_batch).ahead_of
