"""Checks of tensors' values that do not make the host wait for a GPU."""

from typing import Any

from raydata_feed.columns.arrays import are_offsets, as_array

_CHECKING_DEVICES = ("cuda", "meta")


def is_found(fault: Any, text: str) -> bool:
    """Return whether any element of a bool tensor is set, if the host can tell without a wait.

    A CUDA device checks the tensor itself, and the result is False. A fault then ends the program's
    use of that device with an assertion that says `text`, as an index out of range does in torch.
    """
    if fault.device.type not in _CHECKING_DEVICES:
        return bool(fault.any())
    import torch

    torch._assert_async(~fault.any(), f"raydata_feed: {text}")
    return False


def rise_to(offsets: Any, total: int, text: str) -> bool:
    """Return whether an array or a tensor rises from 0 to `total`, as far as `is_found` tells."""
    if getattr(offsets, "is_cpu", True):
        return are_offsets(as_array(offsets), total)
    if offsets.ndim != 1 or not len(offsets) or offsets.is_floating_point():
        return False
    fault = (offsets[0] != 0) | (offsets[-1] != total) | (offsets[1:] < offsets[:-1]).any()
    return not is_found(fault, text)
