"""Finding the files of `read_tokens`, and pairing each `.bin` with its `.idx`."""

import posixpath
import re
from dataclasses import replace
from typing import Any, NamedTuple

from raydata_feed.errors import DataError, PathNotFoundError
from raydata_feed.storage.cache import ChunkCache
from raydata_feed.storage.clutter import CLUTTER
from raydata_feed.storage.file import File, each_of
from raydata_feed.storage.filesystems import info_of
from raydata_feed.storage.listing import (
    Paths,
    below_common_folder,
    list_files,
    naming_failures,
    resolve,
)

_KNOWN = (".bin", ".npy", ".idx")
_COMPRESSED = (".gz", ".zst", ".bz2", ".xz", ".lz4")
_PACKED_TOKENS = re.compile(rf".*\.(bin|npy)({'|'.join(map(re.escape, _COMPRESSED))})", re.I)


class TokenFile(NamedTuple):
    data: File
    idx: File | None


def list_token_files(paths: Paths, filesystem: Any, cache: ChunkCache | None) -> list[TokenFile]:
    """Return the files of ids that the paths name, in order, each with its index if it has one."""
    given = list(paths) if isinstance(paths, list | tuple) and paths else [paths]
    listed = [file for path in given for file in _files_at(path, filesystem, cache)]
    by_path = {file.path: file for file in listed}

    def beside(file: File, extension: str) -> File | None:
        if (path := file.path[:-4] + extension) in by_path:
            return by_path[path]
        with naming_failures(path, "looked up"):
            info = info_of(file.filesystem, path)
        return replace(File.of(file.filesystem, info), cache=file.cache) if info.is_file else None

    def paired(file: File) -> TokenFile:
        if not file.path.endswith(".idx"):
            return TokenFile(file, beside(file, ".idx") if file.path.endswith(".bin") else None)
        if (data := beside(file, ".bin")) is None:
            raise PathNotFoundError(f"{file.path} is an index, but its .bin is not beside it")
        return TokenFile(data, file)

    named = [f for f in listed if not (f.path.endswith(".idx") and f.path[:-3] + "bin" in by_path)]
    found = list(each_of(paired, named, any(file.is_remote for file in named)))
    files = [file for pair in found for file in pair if file]
    for file, name in zip(files, below_common_folder([f.path for f in files]), strict=True):
        file.name = name
    return found


def _files_at(given: Any, filesystem: Any, cache: ChunkCache | None) -> list[File]:
    """Return a file, the files of ids and the indexes in a folder or a glob, or a prefix's file."""
    try:
        files = list_files(given, filesystem, CLUTTER, cache)
    except PathNotFoundError as error:
        filesystem, prefix = resolve(given, filesystem)
        try:
            return list_files(f"{prefix}.bin", filesystem, CLUTTER, cache)
        except PathNotFoundError:
            raise error from None
    chosen = [file for file in files if file.path.lower().endswith(_KNOWN)]
    paths = {file.path for file in chosen}
    for file in files:
        is_data = _PACKED_TOKENS.fullmatch(file.path) or not chosen
        stem, extension = posixpath.splitext(file.path)
        if is_data and extension.lower() in _COMPRESSED and stem not in paths:
            raise DataError(
                f"{file.path} is compressed; unpack it, so that it can be read by range"
            )
    if not chosen and files[0].path.startswith(f"{resolve(given, filesystem)[1]}/"):
        raise PathNotFoundError(
            f"no file in the folder ends in .bin or .npy; one is {files[0].path}. To read files "
            "with other names, give a pattern that matches only them"
        )
    return chosen or files
