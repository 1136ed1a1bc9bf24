"""The checked arguments of a loader that say in what form one rank wants its batches."""

import importlib.util
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from raydata_feed.columns.output import FRAMEWORKS
from raydata_feed.columns.padding import checked_pad
from raydata_feed.errors import ArgumentError, ResourceError
from raydata_feed.loading.loaded_steps import BatchForm
from raydata_feed.plan.batches import Share
from raydata_feed.primitives.arguments import amount, one_of, whole_number
from raydata_feed.primitives.batch_memory import BatchMemory
from raydata_feed.usercode.function import UserCode
from raydata_feed.worker.collate import CollateFunction

if TYPE_CHECKING:
    from raydata_feed.loading.device import DeviceCopier


@dataclass(frozen=True)
class BatchOptions:
    form: BatchForm
    devices: int
    """This is the number of devices if they were given as a list, and otherwise 0."""
    copier: "DeviceCopier | None"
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
        pad: Any = None,
        teachers: dict[str, str] | None = None,
    ) -> "BatchOptions":
        is_torch = one_of("framework", framework, FRAMEWORKS) == "torch"
        if is_torch and not importlib.util.find_spec("torch"):
            raise ResourceError('framework="torch" needs torch; install it with pip install torch')
        if micro_batch_size is not None:
            micro_batch_size = whole_number("micro_batch_size", micro_batch_size, 1)
        by_device = isinstance(device, list | tuple)
        pad, function = checked_pad(pad, framework), None
        if collate is not None:
            function = CollateFunction(UserCode(collate, "collate"), framework, pad=pad)
        copier = _device_copier(device, framework, micro_batch_size is not None, bool(function))
        memory = copier.memory if copier else BatchMemory()
        return cls(
            BatchForm(framework, by_device, pad, memory, teachers or {}),
            len(device) if by_device else 0,
            copier,
            function.shipped() if function and is_remote else function,
            micro_batch_size,
            amount("timeout", timeout) or None,
            Share.most_ahead
            if prefetch_steps is None
            else whole_number("prefetch_steps", prefetch_steps, 1),
        )


def _device_copier(
    device: Any, framework: str, by_micro_batch: bool, collates: bool
) -> "DeviceCopier | None":
    if device is None:
        return None
    if framework != "torch":
        raise ArgumentError(
            f'device={device!r} needs framework="torch", which has the CUDA support'
        )
    if (by_device := isinstance(device, list | tuple)) and not device:
        raise ArgumentError("device=[] names no device")
    from raydata_feed.loading.device import DeviceCopier, find_device

    devices = list(map(find_device, device if by_device else [device]))
    if devices[0].type == "cpu" and not (by_device or collates):
        return None  # The batches are there already.
    return DeviceCopier(devices, by_device, by_micro_batch)
