"""The manifest: a data set's fields, its shards and the index of their chunks."""

import hashlib
import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from raydata_feed.columns import types
from raydata_feed.columns.types import (
    Array,
    Binary,
    Dense,
    FieldType,
    GraphType,
    Schema,
    Sequence,
    SparseType,
    Text,
)
from raydata_feed.errors import DataError, SchemaError
from raydata_feed.formats.damage import LARGEST_CHUNK
from raydata_feed.formats.files import DIALECTS, PADDLE
from raydata_feed.formats.layouts import BYTES, IMAGES, KINDS, MOST_EMPTY_ROWS, RecordLayout
from raydata_feed.formats.tensors import MOST_DIMS, MOST_LEVELS
from raydata_feed.storage.file import File

NAME = "manifest.json"
VERSION = 1
LARGEST_MANIFEST = 2**30

_FORMAT = "raydata_feed"
ATTEMPT = r"[0-9a-f]{12}"
SHARD_NAME = re.compile(rf"part-\d{{5,}}-({ATTEMPT})\.recordio")


def shard_name(number: int, attempt: str) -> str:
    return f"part-{number:05}-{attempt}.recordio"


def unfinished_name(attempt: str) -> str:
    """A file of this name says that the attempt's shards may be in no manifest."""
    return f"_unfinished-{attempt}"


class ForeignManifestError(DataError):
    """The file is another program's, or a later release's, and must be left alone."""


class _UnknownError(ValueError):
    """Under a sound checksum, it is something that a later release wrote."""


@dataclass(frozen=True, eq=False)
class Shard:
    name: str
    dialect: str
    chunks: Array
    """For each chunk in turn: its size, CRC32, rows and decoded size."""

    @classmethod
    def of(cls, name: str, chunks: list[Any], dialect: str = PADDLE) -> "Shard":
        return cls(name, dialect, np.array(chunks, np.int64).reshape(-1, 4))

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
        return {"name": self.name, "dialect": self.dialect, "chunks": self.chunks.tolist()}

    @classmethod
    def from_json(cls, entry: Any) -> "Shard":
        name, dialect, chunks = entry["name"], entry["dialect"], np.array(entry["chunks"])
        if not is_inside(name):
            raise ValueError(f"the shard {name!r} does not lie inside the manifest's folder")
        if chunks.size and (chunks.dtype != np.int64 or chunks.shape[1:] != (4,)):
            raise ValueError(f"the chunks of {name!r} are not lists of four whole numbers")
        shard = cls.of(name, chunks.tolist(), dialect)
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
    """Which attempt at a job committed it. None if the files were only indexed, so are not ours."""
    code_version: str | int | None = None
    """The `version=` of that job."""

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
                "version": VERSION,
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
            type_from_json(type_to_json(kind), MOST_LEVELS - 1)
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
    """Whether a path stays below its folder, on any system."""
    if not isinstance(name, str) or re.search(r"[\\\0]|^\w:", name):
        return False
    return not {"", ".", ".."} & set(name.split("/"))


def sealed(document: dict[str, Any]) -> bytes:
    """JSON with a checksum, and a line for each key and each item of a list."""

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
    """Of the values, so that a change of line ends or indentation is no damage."""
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
        "version": document["version"] == VERSION,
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
    return [{"name": name, **type_to_json(kind)} for name, kind in schema.items()]


def fields_from_json(fields: Any) -> Schema:
    return {field["name"]: type_from_json(field, MOST_LEVELS) for field in fields}


def type_to_json(kind: FieldType) -> dict[str, Any]:
    if isinstance(kind, Dense):
        return {"type": "dense", "dtype": kind.dtype.name, "shape": list(kind.shape)}
    if isinstance(kind, Sequence):
        return {"type": "sequence", "item": type_to_json(kind.item)}
    if isinstance(kind, SparseType):
        return {"type": "sparse", "dim": kind.dim, "value": kind.value and type_to_json(kind.value)}
    if isinstance(kind, GraphType):
        return {
            "type": "graph",
            "node_feat": {name: type_to_json(item) for name, item in kind.of_nodes},
            "edge_feat": {name: type_to_json(item) for name, item in kind.of_edges},
        }
    return {"type": {Text: "text", Binary: "binary"}[type(kind)]}


def type_from_json(entry: Any, levels: int) -> FieldType:
    match entry:
        case {"type": "dense", "dtype": str(dtype), "shape": list(shape)} if len(
            shape
        ) + 1 < MOST_DIMS and re.fullmatch(r"[a-z]{3,}\d*(\[\w+\])?", dtype):
            return types.dense(dtype, shape)
        case {"type": "sequence", "item": item} if levels:
            return types.sequence(type_from_json(item, levels - 1))
        case {"type": "sparse", "dim": int(dim), "value": None} if levels:
            return types.sparse(dim)
        case {"type": "sparse", "dim": int(dim), "value": {"type": "dense", "shape": []}} if levels:
            value: Any = type_from_json(entry["value"], 0)
            return types.sparse(dim, value.dtype)
        case {"type": "graph", "node_feat": dict(nodes), "edge_feat": dict(edges)}:
            return types.graph(
                *({n: type_from_json(k, 0) for n, k in each.items()} for each in (nodes, edges))
            )
        case {"type": "text"}:
            return types.text()
        case {"type": "binary"}:
            return types.binary()
    raise _UnknownError(f"the field type {repr(entry)[:80]}")
