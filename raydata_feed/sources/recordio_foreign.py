"""The layout of RecordIO files with no manifest, from the user's arguments and the first chunk."""

from dataclasses import dataclass
from typing import Any

from raydata_feed.columns.field_type import type_of
from raydata_feed.columns.fit import Declared
from raydata_feed.columns.types import Binary, Schema, Text
from raydata_feed.errors import NamesNeededError, SchemaError
from raydata_feed.formats.damage import Damage, located
from raydata_feed.formats.faces import find_images, images_among
from raydata_feed.formats.files import MXNET, read_chunk
from raydata_feed.formats.layouts import (
    BYTES,
    IMAGE_FIELDS,
    IMAGES,
    TENSORS,
    RecordLayout,
    first_columns,
    tensors_in,
)
from raydata_feed.formats.manifest import NAME
from raydata_feed.primitives.arguments import field_names, one_of
from raydata_feed.sources.recordio_catalog import Scanned


@dataclass(frozen=True)
class Foreign:
    """What the user has said of the records in files that have no manifest."""

    names: tuple[str, ...] | None
    declared: Declared
    kind: str | None

    @classmethod
    def of(cls, names: Any, schema: Any, records: Any, fill_null: Any = None) -> "Foreign":
        return cls(
            None if names is None else field_names("names", names),
            Declared.of(schema, fill_null),
            None if records is None else one_of("records", records, (TENSORS, BYTES, IMAGES)),
        )

    def layout(self, files: list[Scanned]) -> tuple[RecordLayout, float]:
        """Return the records' layout, and about how many times larger a chunk is once decoded."""
        first = next((scanned for scanned in files if scanned.extents), files[0])
        path, declared = first.file.path, self.declared.types
        names = self.names or tuple(declared)
        if not first.extents:
            if not names:
                raise _names_needed(path, BYTES, 1, names)
            kind = BYTES if len(names) == 1 else TENSORS
            return RecordLayout(kind, {name: declared.get(name, Binary()) for name in names}), 1.0
        with first.file.open() as handle:
            records, extent = read_chunk(first.file, handle, first.dialect, first.extents[0])
        with located(path, extent.offset):
            if not records:
                raise Damage("the chunk holds no record")
            kind = self.kind or _kind(first.dialect, records[0], names, declared)
            if kind == IMAGES and not names:
                raise _names_needed(path, kind, 2, names)
            stored = sum(map(len, records))
            if kind == IMAGES and first.dialect == MXNET:
                with first.file.open() as handle:
                    images = find_images(first.file, handle, first.extents)
                records = images_among(records, extent.offset, extent.size, images) or records
            types = list(map(type_of, first_columns(kind, records)))
        if len(names) != len(types) or not names:
            raise _names_needed(path, kind, len(types), names)
        if kind == IMAGES and (names[0] == "data" or names[1] == "label"):
            names = names[::-1]
        schema = {n: declared.get(n, seen) for n, seen in zip(names, types, strict=True)}
        return RecordLayout(kind, schema), stored / extent.size


def _kind(dialect: str, record: memoryview, names: tuple[str, ...], types: Schema) -> str:
    if tensors := tensors_in(record):
        wants_bytes = len(names) == 1 and isinstance(types.get(names[0]), Binary | Text)
        holds_bytes = len(tensors) == 1 and tensors[0].lod and tensors[0].array.dtype == "uint8"
        return BYTES if wants_bytes and not holds_bytes else TENSORS
    return IMAGES if dialect == MXNET and len(names) != 1 else BYTES


def _names_needed(path: str, kind: str, count: int, given: tuple[str, ...]) -> Exception:
    names = {BYTES: ("data",), IMAGES: IMAGE_FIELDS}.get(kind)
    names = names or tuple(f"tensor{number}" for number in range(count))
    shown = "names=[" + ", ".join(f'"{name}"' for name in names) + "]"
    fix = {
        TENSORS: f"its records hold {count} tensor(s), so pass a name for each, as in {shown}",
        BYTES: f"its records are plain bytes, so pass one name, as in {shown}",
        IMAGES: f'pass {shown} if its records are MXNet images, or names=["data"] for their bytes',
    }[kind]
    if given:
        return SchemaError(f"the names {list(given)} do not fit {path}; {fix}")
    error = NamesNeededError(f"{path} has no {NAME} to name its fields; {fix}")
    error.names = ("data",) if kind == IMAGES else names
    return error
