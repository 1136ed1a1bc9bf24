"""Paths, listing and reading, on `pyarrow.fs`."""

import contextlib
import fnmatch
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import pyarrow as pa

from raydata_feed.errors import (
    ArgumentError,
    ArgumentTypeError,
    DataError,
    FeedError,
    PathNotFoundError,
    StorageError,
)

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]

_WILDCARD = re.compile(r"[*?\[]")
# What Spark, Hadoop, editors and people leave beside data. `_key=value` is a Hive partition.
_NOT_DATA = re.compile(r"\..*|_[^=]*|.*\.crc|.*_\$folder\$|(README|LICEN[CS]E)(\.\w+)?")


@dataclass(frozen=True)
class File:
    filesystem: Any
    path: str
    size: int
    name: str
    """The path below the folder that was asked for, which stays the same when data is moved."""

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        """A seekable handle. Any failure inside becomes an error that names the file."""
        try:
            with self.filesystem.open_input_file(self.path) as handle:
                if handle.size() != self.size:
                    raise DataError(
                        f"{self.path} has {handle.size()} bytes but had {self.size} when the feed "
                        "was built; build the feed again once the file is complete"
                    )
                yield handle
        except FeedError:
            raise
        except FileNotFoundError as error:
            raise PathNotFoundError(f"{self.path} is gone, or this node cannot see it") from error
        except (OSError, pa.ArrowException) as error:
            if getattr(error, "errno", None):
                raise StorageError(f"{self.path} cannot be read: {error}") from error
            raise DataError(f"{self.path} is cut, damaged or in another format: {error}") from error


def list_files(paths: Paths, filesystem: Any = None) -> list[File]:
    """The files of a path, folder, glob or URL, sorted; or of each item of a list in turn."""
    given = list(paths) if isinstance(paths, list | tuple) else [paths]
    if not given:
        raise ArgumentError("the list of paths is empty")
    found = [_expand(path, filesystem) for path in given]
    depth = _common_depth([root.split("/") for root, _ in found])
    return [
        replace(file, name="/".join(file.path.split("/")[depth:]) or file.name)
        for _, files in found
        for file in files
    ]


def below_common_folder(paths: list[str]) -> list[str]:
    parts = [path.split("/") for path in paths]
    depth = _common_depth([names[:-1] for names in parts])
    return ["/".join(names[depth:]) for names in parts]


def _common_depth(folders: list[list[str]]) -> int:
    return len(list(takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))))


def _expand(given: Any, filesystem: Any) -> tuple[str, list[File]]:
    """The folder that `given` starts from, and its files."""
    from pyarrow import fs

    if not isinstance(given, str | os.PathLike):
        raise ArgumentTypeError(f"a path must be a str or a Path, not {given!r}")
    shown = os.fspath(given)
    try:
        filesystem, path = _resolve(shown, filesystem)
        info = filesystem.get_file_info(path)
        if info.type == fs.FileType.File:
            root, infos = posixpath.dirname(path), [info]
        elif info.type == fs.FileType.Directory:
            root, infos = path, _walk(filesystem, path)
        elif wildcard := _WILDCARD.search(path):
            root = path[: wildcard.start()].rpartition("/")[0]
            infos = _glob(filesystem, root, path[len(root) :].strip("/").split("/"))
        else:
            raise PathNotFoundError(f"{shown} does not exist")
    except FeedError:
        raise
    except (OSError, pa.ArrowException) as error:
        raise StorageError(f"{shown} cannot be listed: {error}") from error
    if not infos:
        raise PathNotFoundError(f"no data file is in or matches {shown}")
    by_path = {info.path: info for info in infos}
    return root, [
        File(filesystem, p, by_path[p].size, by_path[p].base_name) for p in sorted(by_path)
    ]


def _resolve(path: str, filesystem: Any) -> tuple[Any, str]:
    from pyarrow import fs

    if not isinstance(filesystem, fs.FileSystem | None):
        raise ArgumentTypeError(f"filesystem must be a pyarrow.fs.FileSystem, not {filesystem!r}")
    if filesystem is not None:
        return filesystem, path.rpartition("://")[2].rstrip("/")
    if "://" in path:
        filesystem, path = fs.FileSystem.from_uri(path)
        return filesystem, path.rstrip("/")
    if not path:
        raise ArgumentError("the path is empty")
    # Absolute, since a reader has a working folder of its own.
    return fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(path)).replace(os.sep, "/")


def _children(filesystem: Any, folder: str, recursive: bool = False) -> list[Any]:
    from pyarrow import fs

    selector = fs.FileSelector(folder or "/", allow_not_found=True, recursive=recursive)
    return [
        info
        for info in filesystem.get_file_info(selector)
        if not any(map(_NOT_DATA.fullmatch, info.path[len(folder) :].split("/")))
    ]


def _walk(filesystem: Any, folder: str) -> list[Any]:
    return [info for info in _children(filesystem, folder, recursive=True) if info.is_file]


def _glob(filesystem: Any, folder: str, parts: list[str]) -> list[Any]:
    if not parts:
        return _walk(filesystem, folder)
    pattern, *rest = parts
    found = _glob(filesystem, folder, rest) if pattern == "**" else []
    for child in _children(filesystem, folder):
        if pattern == "**":
            found += _glob(filesystem, child.path, parts) if rest and not child.is_file else []
        elif fnmatch.fnmatchcase(child.base_name, pattern):
            if not child.is_file:
                found += _glob(filesystem, child.path, rest)
            elif not rest:
                found.append(child)
    return found
