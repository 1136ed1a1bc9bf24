"""The expansion of paths, folders, globs and URLs into lists of files."""

import contextlib
import fnmatch
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import pyarrow as pa

from raydata_feed.errors import (
    ArgumentError,
    ArgumentTypeError,
    FeedError,
    PathNotFoundError,
    StorageError,
)
from raydata_feed.storage.cache import ChunkCache
from raydata_feed.storage.clutter import NOT_A_TABLE, Clutter
from raydata_feed.storage.credentials import safe_cause, without_credentials
from raydata_feed.storage.file import File, is_remote
from raydata_feed.storage.filesystems import (
    from_url,
    impatient,
    info_of,
    infos_in,
    is_fsspec_url,
    refreshed,
)

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]

_WILDCARD = re.compile(r"[*?\[]")
_NUMBERS = re.compile(r"\{(\d{1,7})\.\.(\d{1,7})\}")
_CONTAINER_AFTER = re.compile(r"(?!.*@.*\.core\.windows\.net)(.*@)?[^@]*[.:][^@]*")
"""It matches the hosts in Azure's URLs that do not name the container, which then follows them."""
_USER = re.compile(r"^[^/]*:[^/]*@")


def list_files(
    paths: Paths,
    filesystem: Any = None,
    skip: Clutter = NOT_A_TABLE,
    cache: ChunkCache | None = None,
) -> list[File]:
    """Return the sorted files of a path, folder, glob or URL, or of each item of a list in turn.

    Those that are remote are read through the `cache`.
    """
    given: list[Any] = list(paths) if isinstance(paths, list | tuple) else [paths]
    if not given:
        raise ArgumentError("the list of paths is empty")
    seen: dict[int, Any] = {}
    found = []
    for item in given:
        home, path = resolve(item, filesystem)
        if filesystem is not None and is_remote(filesystem):
            filesystem = home  # The paths share it, even if it was given other settings.
        found.append(_expand(refreshed(home, seen), path, skip, is_fsspec_url(os.fspath(item))))
    if cache and any(each[0].is_remote for _, each in found):
        cache.require_usable()
    depth = _common_depth([root.split("/") for root, _ in found])
    files = [file for _, each in found for file in each]
    for file in files:
        file.name = "/".join(file.path.split("/")[depth:]) or file.name
        file.cache = cache
    return files


def one_file(path: PathLike, filesystem: Any) -> File:
    filesystem, path = resolve(path, filesystem)
    with naming_failures(path, "looked up"):
        info = info_of(filesystem, path)
    if not info.is_file:
        raise PathNotFoundError(f"{path} does not exist, or is not a file")
    return File.of(filesystem, info)


def below_common_folder(paths: list[str]) -> list[str]:
    """Return each path relative to the deepest folder that holds them all."""
    parts = [path.split("/") for path in paths]
    depth = _common_depth([names[:-1] for names in parts])
    return ["/".join(names[depth:]) for names in parts]


def resolve(given: Any, filesystem: Any) -> tuple[Any, str]:
    """Return the file system of a path or URL, and the path within that file system."""
    from pyarrow import fs

    if not isinstance(given, str | os.PathLike):
        raise ArgumentTypeError(f"a path must be a str or a Path, not {given!r}")
    if not isinstance(filesystem, fs.FileSystem | None):
        raise ArgumentTypeError(f"filesystem must be a pyarrow.fs.FileSystem, not {filesystem!r}")
    path = os.fspath(given)
    if filesystem is not None and filesystem.type_name != "local":
        if "://" in path:
            path = _USER.sub("", path.rpartition("://")[2])
        return impatient(filesystem), path.rstrip("/")
    if "://" in path:
        with naming_failures(path, "opened"):
            filesystem, path = from_url(path)
        return filesystem, path.rstrip("/")
    if not path:
        raise ArgumentError("the path is empty")
    # The path is made absolute, since a reader has a working folder of its own.
    path = os.path.abspath(os.path.expanduser(path)).replace(os.sep, "/")
    return filesystem or fs.LocalFileSystem(), path


def times_of_change(files: Sequence[File]) -> list[int | None]:
    """Return the time at which each file last changed, as storage reports it now.

    For a local file that is the inode's time of change, which a copy cannot preserve. Where a
    remote folder has many of the files, one listing serves for them all.
    """
    by_folder: dict[tuple[int, str], list[File]] = {}
    for file in files:
        by_folder.setdefault((id(file.filesystem), posixpath.dirname(file.path)), []).append(file)
    times: dict[str, int | None] = {}
    for (_, folder), group in by_folder.items():
        filesystem = group[0].filesystem
        with naming_failures(folder, "listed"):
            if not is_remote(filesystem):
                times.update({file.path: _inode_time(file.path) for file in group})
                continue
            few = (info_of(filesystem, file.path) for file in group)
            infos = infos_in(filesystem, folder) if len(group) > 4 else few
            times.update({info.path: info.mtime_ns for info in infos})
    return [times.get(file.path) for file in files]


def _inode_time(path: str) -> int | None:
    with contextlib.suppress(FileNotFoundError):
        status = os.stat(path)
        return status.st_ctime_ns if os.name == "posix" else status.st_mtime_ns
    return None


def like_given(given: PathLike, filesystem: Any, path: str) -> str:
    """Return a resolved path as a URL with the scheme and settings of `given`, if that is a URL."""
    url = urlsplit(os.fspath(given), allow_fragments=False)
    if filesystem is not None or "://" not in os.fspath(given):
        return path
    if is_fsspec_url(text := os.fspath(given)):
        # Only the protocol's own rules tell where the path starts, so this swaps what differs.
        own = resolve(text, None)[1]
        shared = _common_depth([list(own), list(path)])
        return text.rstrip("/").removesuffix(own[shared:]) + path[shared:]
    # An object store's paths start with the bucket, but other file systems leave the host out.
    below = path if path.startswith("/") else "/" + path.partition("/")[2]
    if url.scheme.startswith("abfs") and _CONTAINER_AFTER.fullmatch(url.netloc):
        below = "/" + path
    return f"{url.scheme}://{url.netloc}{quote(below)}" + f"?{url.query}" * bool(url.query)


@contextlib.contextmanager
def naming_failures(path: str, verb: str) -> Iterator[None]:
    """Turn a failure into a `StorageError`, "`path` cannot be `verb`", with no credentials."""
    try:
        yield
    except FeedError:
        raise
    except (OSError, UnicodeError, pa.ArrowException) as error:
        message = f"{path} cannot be {verb}: {error}"
        if isinstance(error, UnicodeDecodeError):
            message = f"{path} cannot be {verb}: the name {error.object[-200:]!r} is not UTF-8"
        failure = StorageError(without_credentials(message))
        failure.errno = getattr(error, "errno", None)
        raise failure from safe_cause(error)


def _common_depth(folders: list[list[str]]) -> int:
    return len(list(takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))))


def _expand(filesystem: Any, path: str, skip: Clutter, is_raw: bool) -> tuple[str, list[File]]:
    """Return the folder that the path starts from, and the files that it names.

    A path that `is_raw` is from a URL whose escapes are still in it, or are part of a name.
    """
    if is_raw and unquote(path) != path:
        try:
            return _expand(filesystem, path, skip, False)
        except PathNotFoundError as error:
            with contextlib.suppress(PathNotFoundError):
                return _expand(filesystem, unquote(path), skip, False)
            raise error
    with naming_failures(path, "listed"):
        root, infos = _Lister(filesystem, skip).find(path)
        by_path = {info.path: info for info in infos}
    if not infos:
        raise PathNotFoundError(f"no data file is in or matches {path}")
    for info in infos:
        if info.size is None and os.path.islink(info.path):
            raise PathNotFoundError(f"{info.path} is a link to a file that is not there")
    return root, [File.of(filesystem, by_path[path]) for path in sorted(by_path)]


@dataclass(frozen=True)
class _Lister:
    filesystem: Any
    skip: Clutter

    def find(self, path: str) -> tuple[str, list[Any]]:
        from pyarrow import fs

        info = info_of(self.filesystem, path)
        if info.type == fs.FileType.File:
            return posixpath.dirname(path), [info]
        if info.type == fs.FileType.Directory:
            return path, self.skip.data_among(self._walk(path), path)
        if not (open_part := _NUMBERS.search(path) or _WILDCARD.search(path)):
            raise PathNotFoundError(
                f"{path} does not exist"
                + ", as a regular file" * (info.type == fs.FileType.Unknown)
            )
        root = path[: open_part.start()].rpartition("/")[0]
        if open_part.re is _WILDCARD:
            parts = path[len(root) :].strip("/").split("/")
            return root, self.skip.data_among(self._glob(root, parts), root, parts)
        first, last = open_part.groups()
        before, after = path[: open_part.start()], path[open_part.end() :]
        numbers = range(int(first), int(last) + 1)
        paths = (f"{before}{number:0{len(first)}}{after}" for number in numbers)
        return root, [info for path in paths for info in self.find(path)[1]]

    def _children(self, folder: str, recursive: bool = False, pattern: str = "") -> list[Any]:
        """List a folder without its clutter.

        Clutter is kept if the pattern names it or, as in a shell, starts with a dot.
        """
        infos = infos_in(self.filesystem, folder, recursive)
        if not is_remote(self.filesystem) and os.path.isdir(folder or "/"):
            inner = [i.path for i in infos if not i.is_file] if recursive else []
            infos += _broken_links([folder or "/", *inner])
        return [
            info
            for info in infos
            if not any(map(self.skip.hides, info.path[len(folder) :].split("/")))
            or pattern.startswith(".")
            or pattern == info.base_name
        ]

    def _walk(self, folder: str) -> list[Any]:
        return [info for info in self._children(folder, recursive=True) if info.is_file]

    def _glob(self, folder: str, parts: list[str]) -> list[Any]:
        if not parts:
            return self._walk(folder)
        pattern, *rest = parts
        found = self._glob(folder, rest) if pattern == "**" else []
        for child in self._children(folder, pattern=pattern):
            if pattern == "**":
                found += self._glob(child.path, parts) if rest and not child.is_file else []
            elif fnmatch.fnmatchcase(child.base_name, pattern):
                if not child.is_file:
                    found += self._glob(child.path, rest)
                elif not rest:
                    found.append(child)
        return found


def _broken_links(folders: list[str]) -> list[Any]:
    """Return the folders' broken links. pyarrow omits them, which would shorten an epoch."""
    from pyarrow import fs

    return [
        fs.FileInfo(entry.path, fs.FileType.File)
        for folder in filter(os.path.isdir, folders)
        for entry in list(os.scandir(folder))
        if entry.is_symlink() and not os.path.exists(entry.path)
    ]
