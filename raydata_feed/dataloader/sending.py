"""How a data set reaches the readers, where it must behave as it would in a fork."""

import importlib
import mmap
import os
import sys
from dataclasses import dataclass, replace
from typing import IO, Any

import torch

from raydata_feed.errors import PicklingError
from raydata_feed.runtime.gateway.serialized import Serialized, write_buffers
from raydata_feed.shipping import Shipment

_LIBRARY_SETTINGS = (
    ("PIL.Image", "MAX_IMAGE_PIXELS"),
    ("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"),
    ("torch.utils.data._utils.collate", "default_collate_fn_map"),
)
"""Training scripts often set these globals of installed modules, which a fork would inherit."""


def with_library_settings(value: Any) -> tuple[Any, ...]:
    """Return what `shipment_of` takes."""
    settings = {
        (module, name): getattr(sys.modules[module], name)
        for module, name in _LIBRARY_SETTINGS
        if module in sys.modules
    }
    return value, settings, torch.get_default_dtype()


def shipment_of(value: tuple[Any, ...]) -> Shipment:
    try:
        return Shipment.of(value, "the data set")
    except PicklingError as error:
        raise PicklingError(
            f"the data set, collate_fn or worker_init_fn cannot be pickled for the workers "
            f"({error.__cause__ or error}). They are not forks, so open files and connections at "
            "their first use or in worker_init_fn, or pass num_workers=0"
        ) from error


@dataclass(frozen=True)
class SentValue:
    """A pickled value, whose large arrays may lie in a file in the sender's memory."""

    shipment: Shipment
    path: str = ""
    extents: tuple[tuple[int, int], ...] = ()
    """These give the offset and size of each array in that file."""

    @classmethod
    def of(cls, shipment: Shipment, is_local: bool) -> tuple["SentValue", IO[bytes] | None]:
        """Return it with its file, which must stay open. `is_local` readers can open that."""
        can_share = sys.platform == "linux" and os.stat("/proc/self/fd").st_uid == os.geteuid()
        if not (shipment.buffers and is_local and can_share):
            return cls(shipment), None
        file = os.fdopen(os.memfd_create("raydata_feed data set"), "r+b")
        extents = write_buffers(Serialized(shipment.buffers, []), file)
        path = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        return cls(replace(shipment, buffers=[]), path, tuple(extents)), file

    def private_copy(self) -> Any:
        """Load the value. It may be written to, and shares the file's pages until then."""
        buffers = [buffer.copy() for buffer in self.shipment.buffers]
        if self.path:
            with open(self.path, "rb") as file:
                whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
            buffers = [whole[start : start + size] for start, size in self.extents]
        value, settings, dtype = replace(self.shipment, buffers=buffers).unpack()
        for (module, name), setting in settings.items():
            setattr(importlib.import_module(module), name, setting)
        torch.set_default_dtype(dtype)
        return value
