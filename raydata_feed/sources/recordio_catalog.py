"""Which RecordIO files some paths mean, and what a manifest or their own headers tell of them."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, TypeGuard

from raydata_feed.errors import DataError
from raydata_feed.formats import manifest as manifests
from raydata_feed.formats.files import (
    PADDLE,
    Extent,
    dialect_of,
    mxnet_extents,
    paddle_extents,
)
from raydata_feed.formats.manifest import SHARD_NAME, Manifest, Shard, read_manifest
from raydata_feed.storage.cache import ChunkCache
from raydata_feed.storage.clutter import NOT_A_TABLE
from raydata_feed.storage.file import File, each_of
from raydata_feed.storage.folder import Folder
from raydata_feed.storage.listing import Paths, list_files, resolve

_BESIDE_RECORDS = (".idx", ".lst", "/property")
"""MXNet's tools and face data sets keep these files beside a `.rec`."""
_MARK = re.compile(manifests.unfinished_name(manifests.ATTEMPT))
_NOT_RECORDS = replace(NOT_A_TABLE, marks=_MARK)
_UNFINISHED = (
    "belongs to a job that has not finished, and is no data set yet; wait for the job, or run it "
    "again"
)


@dataclass(frozen=True, eq=False)
class Listed:
    """Some or all of the shards that one manifest lists."""

    folder: Folder
    manifest: Manifest
    shards: list[Shard]
    found: dict[str, File]
    """These are the files that the folder holds."""
    cache: ChunkCache | None = None

    def file_of(self, shard: Shard) -> File:
        """Return a shard's file, or raise if it is missing or has another size than is listed."""
        listed = f"{self.folder / manifests.NAME} lists"
        if (file := self.found.get(shard.name)) is None:
            raise DataError(f"{self.folder / shard.name} is missing, though {listed} it")
        if file.size != shard.size:
            raise DataError(
                f"{file.path} ends at offset {file.size}, but {listed} {shard.size:,} bytes; it is "
                "cut, or was swapped for another file"
            )
        return replace(file, cache=self.cache)


@dataclass(frozen=True, eq=False)
class Scanned:
    """A file with no manifest, whose chunks were found by scanning it."""

    file: File
    dialect: str
    extents: list[Extent]


def find_recordio(
    paths: Paths, filesystem: Any, cache: ChunkCache | None = None
) -> list[Listed | File]:
    """Return, in the paths' order, the data sets, single shards and files with no manifest."""
    found: list[Listed | File] = []
    beside: dict[str, Listed | None] = {}
    manifests_named: set[str] = set()
    for path in paths if isinstance(paths, list | tuple) and paths else [paths]:
        files = record_files(path, filesystem, cache)
        roots = {posixpath.dirname(f.path) for f in files if _is_manifest(f)}
        picked: list[Listed | File] = []
        for file in files:
            if _is_manifest(file) and not roots & set(_folders_above(file.path)[1:]):
                picked.append(_complete(_data_set(file), files))
            elif not roots & set(_folders_above(file.path)):
                picked.append(_as_shard(file, beside) or file)
        pattern = posixpath.basename(resolve(path, filesystem)[1])
        if pattern == manifests.NAME:
            manifests_named |= roots
        found += picked + _missed_by(pattern, picked)
    # A shell turns folder/* into the manifest and all its shards, which are the same rows.
    return [item for item in found if not _is_part(item) or item.folder.path not in manifests_named]


def record_files(paths: Paths, filesystem: Any, cache: ChunkCache | None = None) -> list[File]:
    """List the files of records, or raise if they belong to a job that has not finished."""
    files = list_files(paths, filesystem, _NOT_RECORDS, cache)
    marks = [file for file in files if _MARK.fullmatch(posixpath.basename(file.path))]
    for mark in marks:
        folder = Folder(mark.filesystem, posixpath.dirname(mark.path))
        is_within = any(
            _is_manifest(f) and mark.path.startswith(f.path.removesuffix(manifests.NAME))
            for f in files
        )
        if not is_within and not folder.find(manifests.NAME):
            raise DataError(f"{folder.path} {_UNFINISHED}")
    files = [file for file in files if file not in marks]
    return [file for file in files if not file.path.endswith(_BESIDE_RECORDS)] or files


def orphan_problem(file: File) -> str | None:
    """Return an error message if this file, which no manifest lists, is named like a shard."""
    if not SHARD_NAME.fullmatch(posixpath.basename(file.path)):
        return None
    return (
        f"{file.path} is a shard whose {manifests.NAME} is missing, so nothing tells its types, or "
        "whether other shards are missing too"
    )


def _is_part(item: Listed | File) -> TypeGuard[Listed]:
    return isinstance(item, Listed) and item.shards is not item.manifest.shards


def _missed_by(pattern: str, picked: list[Listed | File]) -> list[Listed | File]:
    """Return the listed shards that the pattern would have matched, were they not missing."""
    data_sets = {item.folder.path: item for item in picked if _is_part(item)}
    return [
        replace(data, shards=[shard])
        for data in (data_sets.values() if re.search(r"[*?\[]", pattern) else ())
        for shard in data.manifest.shards
        if shard.name not in data.found and fnmatchcase(shard.name, pattern)
    ]


def scan(files: list[File]) -> Iterator[Scanned]:
    return each_of(scanned, files, any(file.is_remote for file in files))


def scanned(file: File) -> Scanned:
    with file.open() as handle:
        dialect = dialect_of(file, handle)
        is_paddle = dialect == PADDLE
        extents = list(paddle_extents(file, handle)) if is_paddle else mxnet_extents(file)
    return Scanned(file, dialect, extents)


def _is_manifest(file: File) -> bool:
    return posixpath.basename(file.path) == manifests.NAME


def _folders_above(path: str) -> list[str]:
    """Return the folders above a path, with the nearest first."""
    parts = path.split("/")
    return ["/".join(parts[:depth]) for depth in range(len(parts) - 1, -1, -1)]


def _data_set(listed: File) -> Listed:
    folder = Folder(listed.filesystem, posixpath.dirname(listed.path))
    file = listed
    while True:
        try:
            manifest = read_manifest(file)
            # The folder is listed again, since an earlier listing may be of a data set that this
            # one replaced.
            found = folder.files(recursive=any("/" in shard.name for shard in manifest.shards))
        except DataError:
            if (now := folder.find(manifests.NAME)) is None or _is_same(now, file):
                raise
        else:
            if (now := found.get(manifests.NAME)) is None or _is_same(now, file):
                return Listed(folder, manifest, manifest.shards, found, listed.cache)
        file = now  # A job replaced the data set just now.


def _is_same(file: File, other: File) -> bool:
    return (file.size, file.modified) == (other.size, other.modified)


def _complete(data: Listed, files: list[File]) -> Listed:
    """Return the data set, or raise if its index omits a file like those that it lists.

    A file that was added after indexing would otherwise go unread.
    """
    if data.manifest.attempt is None:
        named = {data.folder / name for name in (manifests.NAME, *(s.name for s in data.shards))}
        kinds = {posixpath.splitext(shard.name)[1] for shard in data.shards}
        for file in files:
            is_alike = posixpath.splitext(file.path)[1] in kinds
            if is_alike and file.path.startswith(data.folder / "") and file.path not in named:
                raise DataError(
                    f"{file.path} is not listed in {data.folder / manifests.NAME}. To read it too, "
                    "index the folder again with overwrite=True; to read only the listed files, "
                    "pass the manifest's path"
                )
    return data


def _as_shard(file: File, beside: dict[str, Listed | None]) -> Listed | None:
    """Return the file as a shard of the manifest beside it, if that lists it.

    A file that was named by itself thus still gets the manifest's field names and checksums.
    """
    path, name = posixpath.split(file.path)
    folder = Folder(file.filesystem, path)
    if path not in beside:
        listed = folder.find(manifests.NAME)
        try:
            beside[path] = _data_set(replace(listed, cache=file.cache)) if listed else None
        except manifests.ForeignManifestError:
            if SHARD_NAME.fullmatch(name):
                raise
            beside[path] = None
    if (data := beside[path]) and (shard := data.manifest.by_name.get(name)):
        return Listed(folder, data.manifest, [shard], data.found, file.cache)
    refuse_unfinished(file)
    return None


def refuse_unfinished(file: File) -> None:
    """Raise if the file is a shard of a job that has not finished."""
    path, name = posixpath.split(file.path)
    ours = SHARD_NAME.fullmatch(name)
    if ours and Folder(file.filesystem, path).find(manifests.unfinished_name(ours[1])):
        raise DataError(f"{file.path} {_UNFINISHED}")
