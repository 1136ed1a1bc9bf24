"""Hive partitions: folders named `key=value`, which give their files a column."""

import re
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from raydata_feed.columns.types import Schema, Text
from raydata_feed.storage.file import File

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"-?\d{1,18}")
_DECIMAL = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d+)?")


def partition_columns(files: list[File], declared: Schema) -> dict[str, Any]:
    """For each key, an Arrow array with each file's value: int64 if all are whole, else text."""
    found = list(map(_pairs, files))
    keys = dict.fromkeys(key for pairs in found for key in pairs)
    return {
        key: _typed([pairs.get(key, _NULL) for pairs in found], declared.get(key)) for key in keys
    }


def _pairs(file: File) -> dict[str, str]:
    parts = (folder.partition("=") for folder in file.name.split("/")[:-1])
    return {unquote(key): unquote(value) for key, equals, value in parts if equals}


def _typed(texts: list[str], declared: Any) -> Any:
    values = pa.array([None if text == _NULL else text for text in texts], pa.string())
    present = [text for text in texts if text != _NULL]
    if isinstance(declared, Text):
        return values
    if all(map(_INTEGER.fullmatch, present)):
        return values.cast(pa.int64())
    if declared is not None and all(map(_DECIMAL.fullmatch, present)):
        return values.cast(pa.float64())
    return values
