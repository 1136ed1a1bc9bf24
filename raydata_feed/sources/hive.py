"""Hive partitions: folders named `key=value`, which give their files a column."""

import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from raydata_feed.columns.decimals import whole_number, widest_integer
from raydata_feed.columns.types import Dense, Schema
from raydata_feed.storage.file import File

_NULL = "__HIVE_DEFAULT_PARTITION__"
_PLAIN = re.compile(r"0|-?[1-9][0-9]{0,17}")
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_TWO_DIGITS = re.compile(r"[0-9]{2}")
_DECIMAL = re.compile(r"[-+]?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")


def partition_columns(files: list[File], declared: Schema) -> dict[str, Any]:
    """Return, for each key, an Arrow array of each file's value.

    It is int64 if all values are whole numbers, and otherwise text. A leading zero marks a code,
    and so makes it text, except in the two digits of a month, day or hour.
    """
    found = list(map(_pairs, files))
    keys = dict.fromkeys(key for pairs in found for key in pairs)
    return {
        key: _typed([pairs.get(key, _NULL) for pairs in found], declared.get(key)) for key in keys
    }


def keys_of_digits(files: Iterable[File]) -> set[str]:
    """Return the keys whose values are all whole numbers, with or without leading zeros."""
    pairs = {pair for file in files for pair in _pairs(file).items()}
    others = {key for key, text in pairs if text != _NULL and not _INTEGER.fullmatch(text)}
    return {key for key, _ in pairs} - others


def _pairs(file: File) -> dict[str, str]:
    parts = (folder.partition("=") for folder in file.name.split("/")[:-1])
    return {_unquoted(key): _unquoted(value) for key, equals, value in parts if equals}


def _unquoted(text: str) -> str:
    """Decode percent escapes. Bytes that are not UTF-8 stay distinct, instead of being replaced."""
    return unquote(text, errors="backslashreplace")


def _typed(texts: list[str], declared: Any) -> Any:
    values = pa.array([None if text == _NULL else text for text in texts], pa.string())
    present = [text for text in texts if text != _NULL]
    if declared is None:
        is_whole = all(map(_PLAIN.fullmatch, present)) or all(map(_TWO_DIGITS.fullmatch, present))
        return values.cast(pa.int64()) if is_whole else values
    if not isinstance(declared, Dense) or not all(map(_DECIMAL.fullmatch, present)):
        return values
    dtype = widest_integer(declared.dtype)
    numbers = {text: whole_number(text, dtype) for text in present}
    if None not in numbers.values():
        return pa.array(list(map(numbers.get, texts)), pa.from_numpy_dtype(dtype))
    # As a float, a value that is not quite whole could pass for a whole one.
    return values.cast(pa.float64()) if declared.dtype.kind in "fc" else values
