"""The source of `read_files`, which has a row for each file."""

import hashlib
import posixpath
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.build import build
from raydata_feed.columns.column import Columns, Nested, cut, offsets_of, take
from raydata_feed.columns.fit import Declared, fit_columns, schema_of_columns, wanted_fields
from raydata_feed.columns.types import Array, Binary, Schema, Text
from raydata_feed.columns.values import values_of
from raydata_feed.errors import ArgumentError, ArgumentTypeError, DataError, PathNotFoundError
from raydata_feed.sources.extensions import SPELLINGS
from raydata_feed.sources.protocol import Indexed
from raydata_feed.storage.changes import Originals
from raydata_feed.storage.file import File, each_of, is_remote

LARGEST_FILE = 2**30


class WholeFiles(Indexed):
    """A source with a row for each file.

    The listing may have millions of files, so it is kept as columns, which the readers share.
    """

    schema: Schema

    def __init__(
        self, files: list[File], columns: tuple[str, ...] | None, label: Any, declared: Declared
    ) -> None:
        self._filesystems = list({id(f.filesystem): f.filesystem for f in files}.values())
        numbers = {id(filesystem): n for n, filesystem in enumerate(self._filesystems)}
        self._homes = np.array([numbers[id(file.filesystem)] for file in files], np.int32)
        self._cache = files[0].cache
        self._paths = build([file.path for file in files], Text())
        self._sizes = np.array([file.size for file in files], np.int64)
        self._times = np.array([file.modified or 0 for file in files], np.int64)
        self._listed: Columns = {"path": build([file.name for file in files], Text())}
        self.label_names: list[str] | None = None
        """If the field `label` holds numbers, this has the name for each of them."""
        if label is not None and label is not False:
            self._listed["label"], self.label_names = _labels(files, label)
        self._path_bytes = np.array([len(file.name) for file in files], np.int32)
        self.num_rows = self.id_range = len(files)
        types: Schema = {"path": Text(), "data": Binary()}
        types |= schema_of_columns(self._listed, Declared(), "read_files")
        declared.require_in(types, "read_files")
        self.schema = {
            n: declared.types.get(n, types[n]) for n in wanted_fields(columns, types, "read_files")
        }
        if "data" in self.schema and (largest := files[self._sizes.argmax()]).size > LARGEST_FILE:
            raise DataError(f"{largest.path} is over the limit of {LARGEST_FILE:,} bytes for a row")
        self._shown = files[0].path[: -len(files[0].name)] or files[0].path
        self._identity = _digest([(f.name, f.size) for f in files], label, self.schema)
        self._originals = Originals(files) if "data" in self.schema else None

    def __str__(self) -> str:
        return f"read_files({self._shown})"

    @property
    def row_bytes(self) -> Array:  # type: ignore[override]
        return self._sizes if "data" in self.schema else self._path_bytes

    def identity(self) -> object:
        return self._identity

    def sampled_content(self) -> object:
        return super().sampled_content() if "data" in self.schema else None

    def stored_files(self) -> Sequence[File]:
        return _Listing(self)

    def name_row(self, row_id: int) -> str:
        return f"row {row_id} ({values_of(cut(self._paths, row_id, row_id + 1))[0]})"

    def take(self, ids: Array) -> Block:
        columns = {
            name: self._data(ids) if name == "data" else take(self._listed[name], ids)
            for name in self.schema
        }
        fitted = fit_columns(columns, self.schema, Declared(), lambda row: self.name_row(ids[row]))
        return Block(fitted, ids)

    def _files(self, ids: Array) -> list[File]:
        homes, sizes = self._homes[ids].tolist(), self._sizes[ids].tolist()
        paths, times = values_of(take(self._paths, ids)), self._times[ids].tolist()
        originals, cache = self._originals, self._cache
        return [
            File(self._filesystems[home], path, size, "", time or None, originals, number, cache)
            for home, path, size, time, number in zip(
                homes, paths, sizes, times, ids.tolist(), strict=True
            )
        ]

    def _data(self, ids: Array) -> Nested:
        remote = any(map(is_remote, self._filesystems))
        data = b"".join(each_of(File.read, self._files(ids), remote))
        return Nested("binary", offsets_of(self._sizes[ids]), np.frombuffer(data, np.uint8))


class _Listing(Sequence[File]):
    """The source's files, made only as they are asked for."""

    def __init__(self, source: WholeFiles) -> None:
        self._source = source

    def __len__(self) -> int:
        return self._source.num_rows

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        files = self._source._files(np.array(chosen, np.int64, ndmin=1))
        return files if isinstance(index, slice) else files[0]

    def __iter__(self) -> Iterator[File]:
        return iter(self._source._files(np.arange(len(self))))


def chosen_files(files: list[File], extensions: tuple[str, ...] | None) -> list[File]:
    """Return the files with one of the extensions, without shards that were written among them."""
    from raydata_feed.formats.manifest import NAME, SHARD_NAME, unfinished_name

    split = [posixpath.split(file.path) for file in files]
    ours = {
        pair
        for pair in split
        if SHARD_NAME.fullmatch(pair[1]) or pair[1].startswith(unfinished_name(""))
    }
    ours |= {(folder, NAME) for folder, _ in ours}
    given = [extension.lower().lstrip(".") for extension in extensions or ()]
    alike = [name for names in SPELLINGS if set(names) & set(given) for name in names]
    endings = tuple(f".{name}" for name in dict.fromkeys(given + alike)) or ""
    chosen = [
        file
        for file, pair in zip(files, split, strict=True)
        if pair not in ours and file.path.lower().endswith(endings)
    ]
    if not chosen:
        wanted = f"ends in {' or '.join(endings)}" if endings else "is there but our own shards"
        raise PathNotFoundError(f"no file {wanted}; one is {files[0].path}")
    return chosen


def _labels(files: list[File], label: Any) -> tuple[Any, list[str] | None]:
    folders = [posixpath.basename(posixpath.dirname(file.path)) for file in files]
    if isinstance(label, str) and label == "name":
        return build(folders, Text()), None
    classes = sorted(set(folders)) if label is True else label
    if not isinstance(classes, list | tuple) or not all(isinstance(c, str) for c in classes):
        raise ArgumentTypeError(
            f'label must be True, "name" or a list of folder names, not {repr(label)[:60]}'
        )
    if label is True:
        _check_depths(files, classes)
    numbers = {name: number for number, name in enumerate(classes)}
    if len(numbers) < len(classes):
        raise ArgumentError("label names a folder twice")
    for file, folder in zip(files, folders, strict=True):
        if folder not in numbers:
            raise ArgumentError(
                f"{file.path} lies in a folder {folder!r}, which label= lacks; add that name to "
                "the end of the list, or leave the folder out with a pattern"
            )
    return np.array([numbers[folder] for folder in folders], np.int64), list(classes)


def _check_depths(files: list[File], classes: Any) -> None:
    depths = [file.name.count("/") for file in files]
    if min(depths) == 0 < max(depths):
        raise ArgumentError(
            f"{files[depths.index(0)].path} lies beside the folders that give the labels, and "
            "would be a class of its own; pick the files with extensions=, or with a pattern"
        )
    if len(classes) == 1 < len({posixpath.dirname(file.path) for file in files}):
        raise ArgumentError(
            f"every file lies in a folder named {classes[0]!r}, so all would get one label; leave "
            "label= out, and make it from the field 'path' in a map"
        )


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()
