"""The manifest: a data set's fields, its shards and the index of their chunks."""

import hashlib
import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from raydata_feed.columns.field_type import FIELD_TYPES
from raydata_feed.columns.flat import flat_types
from raydata_feed.columns.types import (
    Array,
    Dense,
    FieldType,
    Schema,
    Sequence,
)
from raydata_feed.errors import DataError, SchemaError
from raydata_feed.formats.damage import LARGEST_CHUNK
from raydata_feed.formats.files import DIALECTS, PADDLE
from raydata_feed.formats.layouts import BYTES, IMAGES, KINDS, MOST_EMPTY_ROWS, RecordLayout
from raydata_feed.formats.tensors import MOST_DIMS, MOST_LEVELS
from raydata_feed.storage.file import File

NAME = "manifest.json"
VERSION = 2
"""Version 2 adds nulls. A data set that has none is written as version 1."""
LARGEST_MANIFEST = 2**30

_FORMAT = "raydata_feed"
ATTEMPT = r"[0-9a-f]{12}"
SHARD_NAME = re.compile(rf"part-\d{{5,}}-({ATTEMPT})\.recordio")


def shard_name(number: int, attempt: str) -> str:
    return f"part-{number:05}-{attempt}.recordio"


def unfinished_name(attempt: str) -> str:
    """Return the name of the file that says that the attempt's shards may be in no manifest."""
    return f"_unfinished-{attempt}"


class ForeignManifestError(DataError):
    """The file is another program's, or a later release's, and must be left alone."""


class _UnknownError(ValueError):
    """The checksum is right but an entry is unknown, so a later release must have written it."""


@dataclass(frozen=True, eq=False)
class Shard:
    name: str
    dialect: str
    chunks: Array
    """This has a row for each chunk: its size, CRC32, number of rows and decoded size."""
    has_nulls: bool = False

    @classmethod
    def of(
        cls, name: str, chunks: list[Any], dialect: str = PADDLE, has_nulls: bool = False
    ) -> "Shard":
        return cls(name, dialect, np.array(chunks, np.int64).reshape(-1, 4), has_nulls)

    @property
    def chunk_sizes(self) -> Array:
        return self.chunks[:, 0]

    @property
    def size(self) -> int:
        return int(self.chunk_sizes.sum())

    @property
    def rows(self) -> int:
        return int(self.chunks[:, 2].sum())

    def to_json(self) -> dict[str, Any]:
        entry = {"name": self.name, "dialect": self.dialect, "chunks": self.chunks.tolist()}
        return entry | ({"nulls": True} if self.has_nulls else {})

    @classmethod
    def from_json(cls, entry: Any) -> "Shard":
        name, dialect, chunks = entry["name"], entry["dialect"], np.array(entry["chunks"])
        if not is_inside(name):
            raise ValueError(f"the shard {name!r} does not lie inside the manifest's folder")
        if chunks.size and (chunks.dtype != np.int64 or chunks.shape[1:] != (4,)):
            raise ValueError(f"the chunks of {name!r} are not lists of four whole numbers")
        shard = cls.of(name, chunks.tolist(), dialect, entry.get("nulls") is True)
        sizes, _, rows, nbytes = shard.chunks.T
        is_vast = np.maximum(sizes, nbytes) > 2 * LARGEST_CHUNK
        is_vast |= rows > np.maximum(nbytes, MOST_EMPTY_ROWS)
        if dialect not in DIALECTS or (shard.chunks < 0).any() or is_vast.any():
            raise ValueError(f"{name!r} has an unknown dialect, or a chunk of an impossible size")
        return shard


@dataclass(frozen=True, eq=False)
class Manifest:
    layout: RecordLayout
    shards: list[Shard]
    attempt: str | None = None
    """This names the attempt that committed the shards. It is None for files only indexed."""
    code_version: str | int | None = None
    """This is the `version=` of the job that wrote the shards."""

    @property
    def num_rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    @cached_property
    def by_name(self) -> dict[str, Shard]:
        return {shard.name: shard for shard in self.shards}

    def encode(self) -> bytes:
        data = sealed(
            {
                "format": _FORMAT,
                "version": 2 if any(shard.has_nulls for shard in self.shards) else 1,
                "attempt": self.attempt,
                "code_version": self.code_version,
                "records": self.layout.kind,
                "num_rows": self.num_rows,
                "fields": fields_to_json(self.layout.schema),
                "shards": [shard.to_json() for shard in self.shards],
            }
        )
        if len(data) > LARGEST_MANIFEST:
            raise DataError(
                f"the manifest would be over {LARGEST_MANIFEST:,} bytes; split the feed"
            )
        return data


def require_storable(schema: Schema) -> None:
    for name, kind in schema.items():
        try:
            type_from_json(kind.to_json(), MOST_LEVELS - 1)
        except _UnknownError:
            raise SchemaError(
                f"field {name!r} has over {MOST_DIMS - 2} dims or {MOST_LEVELS - 1} levels, the "
                "most that a shard holds"
            ) from None


def read_manifest(file: File) -> Manifest:
    if file.size > LARGEST_MANIFEST:
        raise ForeignManifestError(f"{file.path} is over the limit of {LARGEST_MANIFEST:,} bytes")
    data = file.read()
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        if f'"{_FORMAT}"'.encode() in data[:64]:
            raise DataError(f"{file.path} is cut or damaged: {error}") from None
        document = None
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise ForeignManifestError(f"{file.path} is not a manifest of raydata_feed, or is damaged")
    if type(version := document.get("version")) is int and version > VERSION:
        raise ForeignManifestError(
            f"{file.path} has format version {version}, but this release reads up to version "
            f"{VERSION}; upgrade raydata_feed"
        )
    try:
        check_seal(document)
        manifest = _from_json(document)
    except _UnknownError as error:
        raise ForeignManifestError(
            f"{file.path} has {error}, which this release does not know; upgrade raydata_feed"
        ) from None
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise DataError(f"{file.path} is damaged: {problem}") from None
    return manifest


def is_inside(name: Any) -> bool:
    """Return whether a relative path stays inside its folder on every operating system."""
    if not isinstance(name, str) or re.search(r"[\\\0]|^\w:", name):
        return False
    return not {"", ".", ".."} & set(name.split("/"))


def sealed(document: dict[str, Any]) -> bytes:
    """Return the document as JSON with a checksum, with a line for each key and list item."""

    def text(value: Any) -> str:
        if isinstance(value, list) and value:
            return "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in value) + "\n  ]"
        return json.dumps(value)

    pairs = {**document, "checksum": _checksum(document)}.items()
    return (
        "{\n" + ",\n".join(f'  "{key}": {text(value)}' for key, value in pairs) + "\n}\n"
    ).encode()


def check_seal(document: dict[str, Any]) -> None:
    if document["checksum"] != _checksum(document):
        raise ValueError("its checksum does not match its content")


def _checksum(document: dict[str, Any]) -> str:
    """Return a hash of the values, which a change of line ends or indentation leaves alone."""
    content = {key: value for key, value in document.items() if key != "checksum"}
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _from_json(document: dict[str, Any]) -> Manifest:
    kind, attempt, fields = document["records"], document["attempt"], document["fields"]
    if kind not in KINDS:
        raise _UnknownError(f"records of the kind {repr(kind)[:80]}")
    schema = fields_from_json(fields)
    manifest = Manifest(
        RecordLayout(kind, schema),
        list(map(Shard.from_json, document["shards"])),
        attempt,
        document["code_version"],
    )
    count = {BYTES: 1, IMAGES: 2}.get(kind, len(fields))
    checks = {
        "version": document["version"] in (1, VERSION),
        "attempt": attempt is None or re.fullmatch(ATTEMPT, attempt),
        "fields": len(schema) == count and all(isinstance(name, str) for name in schema),
        "shards": len(manifest.by_name) == len(manifest.shards),
        "num_rows": document["num_rows"] == manifest.num_rows and (schema or not manifest.num_rows),
    }
    for key, holds in checks.items():
        if not holds:
            raise ValueError(f"its {key!r} cannot be right")
    return manifest


def fields_to_json(schema: Schema) -> list[dict[str, Any]]:
    return [{"name": name, **kind.to_json()} for name, kind in schema.items()]


def fields_from_json(fields: Any) -> Schema:
    return {field["name"]: type_from_json(field, MOST_LEVELS) for field in fields}


def type_from_json(entry: Any, levels: int) -> FieldType:
    """Return the type of a manifest's entry, which may have at most `levels` of sequences."""

    def unknown() -> _UnknownError:
        return _UnknownError(f"the field type {repr(entry)[:80]}")

    def parse_inner(inner: Any) -> FieldType:
        if not levels:
            raise unknown()
        return type_from_json(inner, levels - 1)

    match entry:
        case {"type": str(tag)} if tag in FIELD_TYPES:
            kind = FIELD_TYPES[tag].from_json(entry, parse_inner)
            if kind and all(_fits_tensor(part, levels) for part in flat_types(kind)):
                return kind
    raise unknown()


def _fits_tensor(kind: FieldType, levels: int) -> bool:
    """Return whether a plain type has few enough levels and dimensions for one tensor."""
    if isinstance(kind, Sequence):
        return levels > 0 and _fits_tensor(kind.item, levels - 1)
    return not isinstance(kind, Dense) or len(kind.shape) + 1 < MOST_DIMS
