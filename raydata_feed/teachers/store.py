"""One folder of a knowledge cache, which holds outputs under the hashes of their inputs.

A folder holds the types of the knowledge, and cache segments, which are files that never change.
Each appears whole, and is deleted only once another holds its entries. So any number of processes
can use the folder with no lock, and the worst that a race or a kill does is to store an entry
twice.
"""

import json
import math
import re
import secrets
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import cramjam
import numpy as np
import pyarrow as pa
import xxhash

from raydata_feed.columns.block import Block
from raydata_feed.columns.column import Columns
from raydata_feed.columns.types import Array, Schema
from raydata_feed.errors import DataError, PathNotFoundError, StorageError
from raydata_feed.formats import segments
from raydata_feed.formats.damage import Damage
from raydata_feed.formats.manifest import check_seal, fields_from_json, fields_to_json, sealed
from raydata_feed.formats.rows import decode_rows, encode_rows
from raydata_feed.formats.segments import ENTRY, Piece, Segment
from raydata_feed.storage.copies import Copies
from raydata_feed.storage.file import File
from raydata_feed.storage.folder import Folder, final_name
from raydata_feed.storage.mapping import Mapper
from raydata_feed.teachers.remote_segment import RemoteSegment

Warn = Callable[[str], None]

_PLAIN, _COMPRESSED = 1, 2
"""These are the format versions. In the second, each entry's value is a Zstandard frame."""
_FORMAT = "raydata_feed knowledge"
_TYPES = "knowledge.json"
_LARGEST_TYPES = 2**24
_CACHE_SEGMENT = re.compile(r"\d{20}-[0-9a-f]{16}\.segment")
"""A name starts with the time, so that all merging processes choose the same oldest files."""
_MERGED_TOGETHER = 8
_SMALL_BYTES, _LARGE_BYTES = 2**15, 2**27
_ABANDONED_NS = 6 * 3600 * 10**9
_MOST_LISTINGS = 5


class KnowledgeStore:
    """The reader and writer of one folder of cache segments."""

    def __init__(
        self, folder: Folder, teacher: dict[str, Any], name: str, copy_bytes: int, compresses: bool
    ) -> None:
        """Take `teacher`, which is stored for people who look into the folder, and its `name`.

        `copy_bytes` is the limit on this node's copies of remote cache segments.
        """
        self.folder, self._teacher, self._name = folder, teacher, name
        self._copies = Copies(folder, copy_bytes, _CACHE_SEGMENT) if folder.is_remote else None
        self._mapper = self._copies or Mapper()
        self._cache_segments: dict[str, Segment] = {}
        self._salt, self._version = 0, _COMPRESSED if compresses else _PLAIN

    def schema(self, warn: Warn) -> Schema | None:
        """Return the types of the knowledge, if some is stored."""
        if (file := self.folder.find(_TYPES)) is None:
            return None
        try:
            document = json.loads(file.read() if file.size < _LARGEST_TYPES else "")
            check_seal(document)
            if (document["format"], document["version"]) == (_FORMAT, self._version):
                return fields_from_json(document["fields"])
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            self._on_damage(_TYPES, warn)
            self._delete([_TYPES])
            return None
        raise DataError(
            f"{file.path} has format version {document['version']!r}, but this release reads "
            f"version {self._version}; upgrade raydata_feed"
        )

    def get(self, keys: Array, schema: Schema, warn: Warn) -> tuple[Array, Columns]:
        """Return the indices of the keys that it has, in any order, and their knowledge."""
        self._refresh(schema, warn)
        order = np.argsort(keys[:, 0])
        high, low = keys[order, 0], keys[order, 1]
        entries, homes = np.zeros(len(keys), ENTRY), np.full(len(keys), -1)
        searched = list(self._cache_segments.values())
        for number, segment in enumerate(searched):
            at, found = segment.search(high, low)
            is_first = (homes[at] < 0) | (found["check"] < entries["check"][at])
            entries[at[is_first]], homes[at[is_first]] = found[is_first], number
        hits = [order[:0]]
        values: list[bytes] = []
        for number in np.unique(homes[homes >= 0]).tolist():
            at = np.flatnonzero(homes == number)
            try:
                read, is_sound = searched[number].read(entries[at])
            except PathNotFoundError:  # It has no copy here, and was merged just now.
                self._cache_segments.clear()
                return self.get(keys, schema, warn)
            hits.append(order[at[is_sound]])
            values += read if is_sound.all() else [read[row] for row in np.flatnonzero(is_sound)]
        damaged = [name for name, segment in self._cache_segments.items() if segment.is_damaged]
        if [self._cache_segments.pop(name) for name in damaged if self._blames_copy(name)]:
            return self.get(keys, schema, warn)
        for name in damaged:
            self._on_damage(name, warn)
            with suppress(StorageError):  # A cache that cannot be written may still serve.
                self._merge([name], warn)
        if self._version == _COMPRESSED:
            values = [bytes(cramjam.zstd.decompress(value)) for value in values]
        return np.concatenate(hits), decode_rows(values, schema)

    def put(self, keys: Array, knowledge: Block, warn: Warn, records: Mapping[str, bytes]) -> None:
        """Add the entries as a new cache segment, and merge small ones that have become many.

        `records` are small files, by name, that the folder must hold before any entry.
        """
        files = self._refresh(knowledge.schema, warn)
        if not files:
            self.folder.make()
        for name in records.keys() - files.keys():
            self.folder.put(name, records[name])
        if _TYPES not in files:
            about = {"format": _FORMAT, "version": self._version, "teacher": self._teacher}
            self.folder.put(_TYPES, sealed(about | {"fields": fields_to_json(knowledge.schema)}))
        values = encode_rows(knowledge.columns)
        if self._version == _COMPRESSED:
            values = [pa.compress(value, "zstd", asbytes=True) for value in values]
        piece = segments.piece_of(keys, values, self._salt)
        self._write(f"{time.time_ns():020}-{secrets.token_hex(8)}.segment", lambda: [piece])
        self._refresh(knowledge.schema, warn)
        while names := self._crowded():
            self._merge(names, warn)
            self._refresh(knowledge.schema, warn)
            # The merged files cannot be deleted, so merging again would never end.
            if names[0] in self._cache_segments:
                break
        long_ago = time.time_ns() - _ABANDONED_NS
        self._delete(
            name
            for name, file in files.items()
            if name != final_name(name) and (file.modified or long_ago) < long_ago
        )

    def _refresh(self, schema: Schema, warn: Warn) -> dict[str, File]:
        """Map the cache segments that the folder has now, and return all its files."""
        if (salt := hash_of(fields_to_json(schema))) != self._salt:
            self._salt, self._cache_segments = salt, {}
        for _ in range(_MOST_LISTINGS):
            files = self.folder.files()
            listed = {name: file for name, file in files.items() if _CACHE_SEGMENT.fullmatch(name)}
            if self._copies:
                self._copies.keep_only(listed)
            # A listing during a merge may lack both its result and some of its inputs.
            is_whole = self._cache_segments.keys() <= listed.keys()
            mapped, self._cache_segments = self._cache_segments, {}
            for name, file in listed.items():
                try:
                    segment = mapped.get(name)
                    if segment is None or not self._mapper.is_still(file, segment.size):
                        data = self._mapper.map(file)
                        segment = RemoteSegment(file, salt) if data is None else Segment(data, salt)
                    self._cache_segments[name] = segment
                except PathNotFoundError:
                    is_whole = False
                except Damage:
                    if self._blames_copy(name):
                        is_whole = False
                    else:
                        self._on_damage(name, warn)
                        self._delete([name])
            if is_whole:
                break
        return files

    def _blames_copy(self, name: str) -> bool:
        return self._copies is not None and self._copies.blames_copy(name)

    def _crowded(self) -> list[str]:
        """Return the cache segments to merge: the oldest in the smallest crowded size class."""
        tiers: dict[int, list[str]] = {}
        for name, segment in sorted(self._cache_segments.items()):
            if segment.size < _LARGE_BYTES:
                tier = math.ceil(math.log(max(segment.size / _SMALL_BYTES, 1), _MERGED_TOGETHER))
                tiers.setdefault(tier, []).append(name)
        crowded = (names for _, names in sorted(tiers.items()) if len(names) >= _MERGED_TOGETHER)
        return next(crowded, [])[:_MERGED_TOGETHER]

    def _merge(self, names: list[str], warn: Warn) -> None:
        """Replace these cache segments by one. Two processes that do so write the same file."""
        parts = [self._cache_segments[name] for name in names]
        merged = f"{names[-1][:20]}-{hash_of(names):016x}.segment"
        if not self.folder.find(merged):
            try:
                self._write(merged, partial(segments.merged, parts), durable=True)
            except PathNotFoundError:  # One has no copy here, and another process has merged it.
                return
        for name, segment in zip(names, parts, strict=True):
            if segment.is_damaged:
                self._on_damage(name, warn)
        self._delete(names)

    def _write(
        self, name: str, pieces: Callable[[], Iterable[Piece]], durable: bool = False
    ) -> None:
        self.folder.put(name, lambda stream: segments.write_segment(stream, pieces()), durable)

    def _delete(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(StorageError):
                self.folder.delete(name)

    def _on_damage(self, name: str, warn: Warn) -> None:
        warn(f"{self.folder / name} is damaged; {self._name} computes again what was lost")


def hash_of(data: Any) -> int:
    """Return a 64-bit hash of JSON data, whatever the order of its keys."""
    return xxhash.xxh3_64_intdigest(json.dumps(data, sort_keys=True).encode())
