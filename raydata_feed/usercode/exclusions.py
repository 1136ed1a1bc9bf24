"""What fingerprints leave out: credentials, devices, and what differs between ranks or runs."""

import enum
import functools
import re
from collections.abc import Container
from typing import Any

_CREDENTIAL = (
    r"token|(.*_)?((hf|hub|api|auth|access|session|bearer|private)_?(token|key)(_id)?"
    r"|secret(_.*)?|passw(or)?d|credentials?|auth(orization)?)"
)
_OF_A_PROCESS = (
    r"verbose|verbosity|quiet|(.*_)?(device(s|_map|_ids?)?|gpu(s|_ids?)?|world_size|workers|pid"
    r"|(local|global|node|world|process|ddp)_rank|process_index|num_processes|is_main_process)"
)
_EXCLUDED = re.compile(f"{_CREDENTIAL}|{_OF_A_PROCESS}", re.IGNORECASE)
_RANK = re.compile(r"(?!.*lora)(.*_)?rank", re.IGNORECASE)
_DEVICE_OR_TOKEN = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?|hf_[A-Za-z0-9]{30,}|Bearer \S+")
_TAKES_A_DEVICE = ("to", "cuda")
_URL = re.compile(r"(?<=://)(?:[^/\s]*@)?([^\s?]*)(?:\?(\S*))?")
_SIGNING = re.compile(
    r"x-(amz|goog)-.*|.*(sig|signature|token|key|key.*id|accessid|secret|credential)"
    r"|auth(orization)?|passw(or)?d|expires|policy|s[eprtv]|spr|srt|ss|sk[a-z]{1,3}",
    re.IGNORECASE,
)


class Purpose(enum.Enum):
    """What a fingerprint identifies, which decides what counts towards it."""

    ROWS = enum.auto()
    """Fields of any name count, and a path counts by its file's name."""
    STEP = enum.auto()
    """A path counts by its file's name and content. Weights do not, since training changes them."""
    SOURCE = enum.auto()
    """This is as for a step, and the content of a folder counts too."""
    MODEL = enum.auto()
    """Whole paths, weights, globals and environment variables count."""


def is_excluded(name: str, value: Any, purpose: Purpose, beside: Container[Any] = ()) -> bool:
    """Tell whether a value of this name is left out. `beside` has the names that are next to it."""
    kind = None if purpose is Purpose.ROWS else _kind_of_name(name)
    if kind == "rank":
        # For a model, a rank on its own may be that of an adapter.
        others = ("world_size", "local_rank", "WORLD_SIZE", "LOCAL_RANK")
        return purpose is not Purpose.MODEL or any(other in beside for other in others)
    return kind is not None and not (name.lower() == "token" and type(value) is int)


def is_excluded_argument(receiver: str, value: Any, purpose: Purpose) -> bool:
    """Tell whether a value that is passed to this keyword or function is left out."""
    if receiver in _TAKES_A_DEVICE:
        return type(value) is int
    # A library's `rank=` need not be a process's, and the value's own name has been checked.
    return _kind_of_name(receiver) != "rank" and is_excluded(receiver, value, purpose)


def without_secrets(text: str) -> str | None:
    """Return text without the users and signatures of its URLs, or None for a device or token."""
    if _DEVICE_OR_TOKEN.fullmatch(text):
        return None
    return _URL.sub(_unsigned, text) if "://" in text else text


@functools.lru_cache(4096)
def _kind_of_name(name: str) -> str | None:
    name = name.strip("_").replace("-", "_")[-64:]
    return "excluded" if _EXCLUDED.fullmatch(name) else "rank" if _RANK.fullmatch(name) else None


def _unsigned(url: re.Match[str]) -> str:
    parameters = url[2].split("&") if url[2] else []
    kept = [each for each in parameters if not _SIGNING.fullmatch(each.partition("=")[0])]
    return url[1] + ("?" + "&".join(kept) if kept else "")
