"""How stored Arrow columns become fields, given what Hugging Face's `features` say about them.

The features are plain data, as `datasets` writes them into a schema's metadata.
"""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.arrow import is_list
from raydata_feed.columns.column import offsets_of
from raydata_feed.columns.fit import Declared, NameRow
from raydata_feed.columns.mismatch import InvalidValue
from raydata_feed.columns.types import Array, Binary, Dense, Json, Schema, Text, innermost
from raydata_feed.errors import DataError, SchemaError

ReadPath = Callable[[str], bytes]
"""It returns the bytes of the file that a data set names in place of an image or a recording."""

_is = pa.types
_TEXT = pa.string(), pa.large_string(), pa.string_view()


@dataclass(frozen=True)
class ArrowFields:
    """The rules for the columns of one table."""

    features: Mapping[str, Any]
    declared: Declared
    columns: tuple[str, ...] | None
    """This is the user's `columns=`."""
    read_path: ReadPath

    def empty(self, schema: Any, holder: str) -> dict[str, tuple[str, Any]]:
        """Return each field of an Arrow schema, with its column's name and an array of no rows."""
        fields: dict[str, tuple[str, Any]] = {}
        for column in schema:
            kind = getattr(column.type, "storage_type", None)
            kind = kind if isinstance(column.type, pa.ExtensionType) else column.type
            for name, array in self._split(column.name, pa.nulls(0, kind), ()):
                if name in fields:
                    raise SchemaError(
                        f"{holder} has two columns named {name!r}; rename one of them"
                    )
                fields[name] = column.name, array
        return fields

    def of(
        self, arrays: Mapping[str, Any], wanted: Collection[str], row: NameRow
    ) -> dict[str, Any]:
        """Return those of the `wanted` fields that these columns hold."""
        fields: dict[str, Any] = {}
        for column, array in arrays.items():
            try:
                fields.update(self._split(column, array, wanted))
            except InvalidValue as error:
                raise DataError(
                    f"column {column!r} in {row(error.row)} has {error.found}"
                ) from error.__cause__
        return {name: fields[name] for name in wanted if name in fields}

    def label_names(self, fields: Collection[str]) -> list[str] | None:
        """Return the class names of the field `label`, or else of the only field that has any."""
        found = {}
        for name in fields:
            feature: Any = self.features.get(name)
            while (item := _item_feature(feature)) is not None:
                feature = item
            if _type_of(feature) == "ClassLabel" and isinstance(feature.get("names"), list):
                found[name] = list(map(str, feature["names"]))
        return found.get("label") or (next(iter(found.values())) if len(found) == 1 else None)

    def holds_files(self, schema: Any, columns: Iterable[str]) -> bool:
        """Tell whether any of these columns has images, recordings or the like, at any level."""
        return any(_holds_files(schema.field(n).type, self.features.get(n)) for n in columns)

    def _split(self, name: str, array: Any, wanted: Collection[str]) -> Iterator[tuple[str, Any]]:
        feature = self.features.get(name)
        if _needs_work(array.type, feature):
            array = self._plain(name, _one_array(array), feature, wanted)
        return self.declared.leaves(name, array, self.columns)

    def _plain(self, name: str, array: Any, feature: Any, wanted: Collection[str]) -> Any:
        """Return the array with bytes for files, shapes for arrays, and JSON for nested JSON."""
        if not _needs_work(array.type, feature):
            return array
        array = array.storage if isinstance(array.type, pa.ExtensionType) else array
        kind, named = (
            array.type,
            (*self.declared.types, *self.declared.fills, *(self.columns or ())),
        )
        is_divided = any(each.startswith(f"{name}.") for each in named)
        if _is_file(kind, feature):
            data, paths = (array.flatten()[kind.get_field_index(n)] for n in ("bytes", "path"))
            if name + ".bytes" * is_divided in wanted:
                data = self._with_files(data, paths)
            return _struct({"bytes": data, "path": paths}, array) if is_divided else data
        if shape := _shape_of(feature):
            return _shaped(array, shape)
        is_whole = isinstance(self.declared.types.get(name), Json)
        is_whole |= is_list(kind) and not is_divided and _holds_json(kind)
        if is_whole and _fits_json(kind):
            texts = [None if v is None else _json_text(v, kind) for v in array.to_pylist()]
            return pa.array(texts, pa.large_string()).cast(pa.json_(pa.large_string()))
        if _is.is_struct(kind):
            members = {
                each.name: self._plain(
                    f"{name}.{each.name}", values, _member_feature(feature, each.name), wanted
                )
                for each, values in zip(kind, array.flatten(), strict=True)
            }
            return _struct(members, array)
        offsets, items = items_of(array)
        try:
            items = self._plain(name, items, _item_feature(feature), wanted)
        except InvalidValue as error:
            raise error.within(offsets) from error.__cause__
        return pa.LargeListArray.from_arrays(offsets, items, mask=array.is_null())

    def _with_files(self, data: Any, paths: Any) -> Any:
        if not data.null_count:
            return data
        values = data.to_pylist()
        for row, path in enumerate(paths.to_pylist()):
            if values[row] is None and path is not None:
                try:
                    values[row] = self.read_path(path)
                except (OSError, ValueError) as error:
                    found = f"only the path {path!r:.300}, which cannot be read: {error}"
                    raise InvalidValue(row, found) from error
        return pa.array(values, pa.large_binary())


def are_stored_plainly(schema: Schema) -> bool:
    """Tell whether Arrow holds these fields as blocks do, so that no row needs converting."""
    return all(isinstance(innermost(kind), Dense | Text | Binary) for kind in schema.values())


def features_in(schema: Any) -> dict[str, Any]:
    """Return the features that `datasets` has noted in an Arrow schema, if it wrote the file."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
    except (TypeError, KeyError, ValueError, RecursionError):
        return {}
    return features if isinstance(features, dict) else {}


def items_of(lists: Any) -> tuple[Array, Any]:
    """Return the items of the lists that are not null, after the offsets of all lists in them."""
    offsets = offsets_of(lists.value_lengths().fill_null(0).to_numpy())
    # Arrow cannot flatten lists of an extension type into no item.
    return offsets, lists.flatten() if offsets[-1] else lists.values.slice(0, 0)


def read_any_path(path: str) -> bytes:
    """Return the bytes at a local path, or at any URL that `datasets` opens, as in an archive."""
    if "://" not in path:
        return Path(path).read_bytes()
    from datasets.utils.file_utils import xopen

    with xopen(path, "rb") as file:
        data: bytes = file.read()
    return data


def _holds_files(kind: Any, feature: Any) -> bool:
    return _is_file(kind, feature) or any(_holds_files(*inner) for inner in _inner(kind, feature))


def _needs_work(kind: Any, feature: Any) -> bool:
    if _is_file(kind, feature) or _shape_of(feature):
        return True
    return any(
        isinstance(inner, pa.JsonType) or _needs_work(inner, own)
        for inner, own in _inner(kind, feature)
    )


def _inner(kind: Any, feature: Any) -> list[tuple[Any, Any]]:
    """Return the type and the feature of a list's items, or of each of a struct's members."""
    if _is.is_struct(kind):
        return [(member.type, _member_feature(feature, member.name)) for member in kind]
    return [(kind.value_type, _item_feature(feature))] if is_list(kind) else []


def _type_of(feature: Any) -> str:
    name = feature.get("_type") if isinstance(feature, dict) else None
    return name if isinstance(name, str) else ""


def _item_feature(feature: Any) -> Any:
    if isinstance(feature, list):
        return next(iter(feature), None)
    return feature.get("feature") if _type_of(feature) else None


def _member_feature(feature: Any, name: str) -> Any:
    if _type_of(feature) == "Sequence":  # Before `datasets` 4, this stored a list for each member.
        return [_member_feature(_item_feature(feature), name)]
    return feature.get(name) if isinstance(feature, dict) and not _type_of(feature) else None


def _is_file(kind: Any, feature: Any) -> bool:
    """Tell whether it is an image, a recording, a video, a PDF or any other kind of file."""
    is_pair = _is.is_struct(kind) and sorted(member.name for member in kind) == ["bytes", "path"]
    return bool(is_pair and _type_of(feature) not in ("", "Sequence"))


def _shape_of(feature: Any) -> Any:
    is_array = _type_of(feature) in ("Array2D", "Array3D", "Array4D", "Array5D")
    return feature.get("shape") if is_array else None


def _shaped(array: Any, shape: Any) -> Any:
    """Return nested lists as lists of fixed sizes. A first size of None varies."""

    def fixed(kind: Any, sizes: Any) -> Any:
        if not sizes or not is_list(kind):
            return kind
        item = fixed(kind.value_type, sizes[1:])
        return pa.list_(item, sizes[0]) if type(sizes[0]) is int else pa.large_list(item)

    kind = fixed(array.type, shape)
    try:
        return array.cast(kind)
    except pa.ArrowInvalid:
        pass
    for row in range(len(array)):
        try:
            array.take([row]).cast(kind)
        except pa.ArrowInvalid:
            raise InvalidValue(row, f"an array whose shape is not {tuple(shape)}") from None
    return array.take(np.arange(len(array))).cast(kind)


def _holds_json(kind: Any) -> bool:
    return isinstance(kind, pa.JsonType) or any(_holds_json(k) for k, _ in _inner(kind, None))


def _fits_json(kind: Any) -> bool:
    if _is.is_struct(kind) or is_list(kind):
        return all(_fits_json(inner) for inner, _ in _inner(kind, None))
    is_number = _is.is_integer(kind) or _is.is_floating(kind) or _is.is_boolean(kind)
    return is_number or isinstance(kind, pa.JsonType) or kind in (*_TEXT, pa.null())


def _json_text(value: Any, kind: Any) -> str:
    """Return a value as JSON. Those of its parts that are of the JSON type are text already."""
    if isinstance(value, dict):
        pairs = (f"{json.dumps(m.name)}:{_json_text(value[m.name], m.type)}" for m in kind)
        return "{" + ",".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_json_text(item, kind.value_type) for item in value) + "]"
    return value if isinstance(kind, pa.JsonType) and value else json.dumps(value)


def _struct(members: Mapping[str, Any], like: Any) -> Any:
    return pa.StructArray.from_arrays(list(members.values()), list(members), mask=like.is_null())


def _one_array(array: Any) -> Any:
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
