"""Telling tables from the JSON files in which tools describe them."""

import os
import posixpath
import re
from typing import Any

from raydata_feed.storage.cache import ChunkCache
from raydata_feed.storage.file import File
from raydata_feed.storage.listing import Paths, list_files

_OF_HUGGING_FACE = re.compile(r"dataset_(infos?|dict)\.json")
_USUAL = re.compile(r"(config|info|meta|metadata|schema|state|stats|statistics)\.json")
"""Beside other `.json` files, one with such a name may well be data."""


def table_files(paths: Paths, filesystem: Any, cache: ChunkCache | None) -> list[File]:
    """Return the files of a source of tables, without those that only describe it."""
    return without_descriptions(list_files(paths, filesystem, cache=cache), paths)


def without_descriptions(files: list[File], paths: Paths) -> list[File]:
    """Leave out the descriptions that `paths` does not name, unless nothing else is there."""
    given: list[Any] = list(paths) if isinstance(paths, list | tuple) else [paths]
    asked = {posixpath.basename(os.fspath(path).partition("?")[0]) for path in given}

    def without(pattern: re.Pattern[str], files: list[File]) -> list[File]:
        names = ((file, file.path.rpartition("/")[2]) for file in files)
        return [file for file, name in names if name in asked or not pattern.fullmatch(name)]

    files = without(_OF_HUGGING_FACE, files) or files
    data = without(_USUAL, files)
    return files if not data or any(file.path.endswith(".json") for file in data) else data
