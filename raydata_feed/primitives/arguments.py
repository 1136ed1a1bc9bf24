"""Checks of the arguments that users pass, with messages that name them."""

import codecs
import difflib
import operator
from collections.abc import Collection, Iterable
from numbers import Real
from typing import Any

from raydata_feed.errors import ArgumentError, ArgumentTypeError, UnknownFieldError


def whole_number(name: str, value: Any, least: int = 0, bits: int = 62) -> int:
    """Return the value as an int, or raise unless it is from `least` to below `2**bits`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ArgumentTypeError(f"{name} must be a whole number, not {value!r}")
    number = operator.index(value)
    if number < least:
        raise ArgumentError(f"{name} must be at least {least}, not {number}")
    if number >= 2**bits:
        raise ArgumentError(f"{name} must be less than 2**{bits}, not {number}")
    return number


def amount(name: str, value: float | None) -> float | None:
    """Return the value, or raise unless it is None or a number from 0 up."""
    if value is not None and not (isinstance(value, Real) and float(value) >= 0):
        raise ArgumentError(f"{name} must be a number from 0 up, not {value!r}")
    return value


def seconds(name: str, value: Any) -> float:
    """Return the value as a float, or raise unless it is a number above 0."""
    if not (isinstance(value, Real) and float(value) > 0):
        raise ArgumentError(f"{name} must be a number of seconds above 0, not {value!r}")
    return float(value)


def one_of(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ArgumentError(f"{name} must be one of {_listed(choices)}, not {value!r}")
    return str(value)


def text_encoding(encoding: Any) -> str:
    """Return the canonical name of a text encoding, or raise if there is no such encoding."""
    try:
        "text".encode(encoding)  # Unlike a look-up, this refuses codecs such as hex.
    except (LookupError, TypeError):
        raise ArgumentError(f"encoding={encoding!r} is not an encoding") from None
    return codecs.lookup(encoding).name


def field_names(name: str, value: Any) -> tuple[str, ...]:
    """Return one field name or several as a tuple, or raise if there is none or one is repeated."""
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not names or not all(isinstance(item, str) for item in names):
        raise ArgumentTypeError(f"{name} must be a list of one or more field names, not {value!r}")
    if len(set(names)) < len(names):
        raise ArgumentError(f"{name} names a field twice: {_listed(names)}")
    return names


def require_fields(names: Iterable[str], fields: Collection[str], asker: str, holder: str) -> None:
    """Raise if a name is not among `fields`. The error says that `asker` sought it in `holder`."""
    for name in names:
        if name not in fields:
            near = difflib.get_close_matches(str(name), list(fields), n=1)
            raise UnknownFieldError(
                f"{asker} names {name!r}, but the fields of {holder} are {_listed(fields)}"
                + (f"; did you mean {near[0]!r}?" if near else "")
            )


def _listed(names: Collection[str], most: int = 30) -> str:
    shown = ", ".join(map(repr, list(names)[:most]))
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")
