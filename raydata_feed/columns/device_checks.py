"""Checks of tensors' values that do not make the host wait for a GPU."""

from typing import Any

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
