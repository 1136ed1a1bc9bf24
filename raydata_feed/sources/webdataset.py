"""`read_webdataset`: tar archives in which neighbouring files of one name make a sample."""

import re
from collections.abc import Iterator, Mapping
from itertools import groupby
from operator import itemgetter
from typing import Any

from raydata_feed.columns.column import Columns
from raydata_feed.columns.fit import Declared, Sample, declaration, fit_samples, wanted_fields
from raydata_feed.columns.types import Binary, Dense, FieldType, Schema, Text, dense
from raydata_feed.errors import ArgumentTypeError, DataError, SchemaError
from raydata_feed.formats.tar import members
from raydata_feed.plan.selection import INDEX_BITS
from raydata_feed.sources.protocol import Streamed, first_of
from raydata_feed.storage.file import File
from raydata_feed.storage.listing import CLUTTER

KEY = "__key__"
_BESIDE_ARCHIVES = (".json", ".jsonl", ".parquet", ".csv", ".tsv", ".txt", ".md", ".idx", ".yaml")
"""The tables and statistics that tools leave there. Any other file must be an archive."""
_GROUP_BYTES, _GROUP_ROWS = 2**20, 256
_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
_METADATA = re.compile(r"__[^/]*__(/.*)?")
_TYPES: dict[str, FieldType] = {
    **dict.fromkeys(["cls", "cls2", "class", "count", "index", "inx", "id"], dense("int64")),
    **dict.fromkeys(["txt", "text", "transcript", "json", "jsn"], Text()),
}
_SCATTERED = "If the archive's files are not in order, make it again with tar --sort=name"


class WebDataset(Streamed):
    schema: Schema
    batched = True

    def __init__(
        self,
        files: list[File],
        columns: tuple[str, ...] | None,
        rename: Mapping[str, str] | None,
        declared: Declared,
    ) -> None:
        rename = {} if rename is None else rename
        if not isinstance(rename, Mapping) or not all(
            isinstance(name, str) for pair in rename.items() for name in pair
        ):
            raise ArgumentTypeError(f"rename must be a dict of extension to name, not {rename!r}")
        files = [
            file for file in files if not file.path.lower().endswith(_BESIDE_ARCHIVES)
        ] or files
        self.files, self._rename, self._given = files, dict(rename), declared
        self.num_shards = len(files)
        first = next((sample for file in files for sample in self._samples(file)), {KEY: ""})
        named = [*first, *(() if len(first) > 1 else declared.types), *declared.fills]
        self._known = None if columns else set(named)
        """A sample with another field is an error, unless the user picked the fields."""
        declared.require_in(named, files[0].path)
        self.schema = {
            name: declared.types.get(name) or _usual_type(name)
            for name in wanted_fields(columns, dict.fromkeys(named), files[0].path)
        }
        self._identity = [(f.name, f.size) for f in files], repr((self.schema, rename, declared))

    def __str__(self) -> str:
        return f"read_webdataset({first_of(self.files)})"

    def identity(self) -> object:
        return self._identity

    def name_row(self, row_id: int) -> str:
        shard, row = divmod(row_id, 2**INDEX_BITS)
        return f"sample {row} of {self.files[shard].path}"

    def open(self, shard: int) -> Iterator[dict[str, Any]]:
        file, nbytes = self.files[shard], 0
        group: list[Sample] = []
        for sample in self._samples(file):
            group.append(sample)
            nbytes += sum(map(len, sample.values()))
            if nbytes >= _GROUP_BYTES or len(group) == _GROUP_ROWS:
                yield self._columns(group, file)
                group, nbytes = [], 0
        if group:
            yield self._columns(group, file)

    def _samples(self, file: File) -> Iterator[Sample]:
        for key, parts in groupby(self._parts(file), itemgetter(0)):
            sample: Sample = {KEY: key}
            for _, field, data in parts:
                if field in sample:
                    raise DataError(f"sample {key!r} of {file.path} has two files for {field!r}")
                sample[field] = data
            yield sample

    def _parts(self, file: File) -> Iterator[tuple[str, str, bytes]]:
        """The key, field and bytes of each file."""
        for name, data in members(file):
            name = name.removeprefix("./")
            is_clutter = CLUTTER.fullmatch(name.rpartition("/")[2]) or _METADATA.fullmatch(name)
            if not is_clutter and (found := _NAME.fullmatch(name)):
                yield found[1], self._rename.get(found[2].lower(), found[2].lower()), data

    def _columns(self, group: list[Sample], file: File) -> Columns:
        def name_row(row: int) -> str:
            return f"sample {group[row][KEY]!r} of {file.path}"

        samples = [self._decoded(sample, name_row(row)) for row, sample in enumerate(group)]
        return fit_samples(samples, self.schema, self._given, name_row)

    def _decoded(self, sample: Sample, where: str) -> Sample:
        for name in sample.keys() - (self._known or sample.keys()):
            raise SchemaError(
                f"{where} has a .{name} file, which the first sample lacks. {_SCATTERED}; "
                "else pick fields with columns=, or join extensions with rename="
            )
        for name in self.schema.keys() - sample.keys() - self._given.fills.keys():
            raise SchemaError(
                f"{where} has no .{name} file. {_SCATTERED}; else give a value with fill_null=, "
                "or join extensions with rename="
            )
        values = {}
        for name, kind in self.schema.items():
            try:
                values[name] = _value(sample.get(name), kind)
            except ValueError:
                raise SchemaError(
                    f"{where} has {sample[name][:40]!r} in its .{name} file, which is read as "
                    f"{kind!r}; to keep the bytes, pass {declaration(name, Binary())}"
                ) from None
        return values


def _usual_type(name: str) -> FieldType:
    return Text() if name == KEY else _TYPES.get(name.rpartition(".")[2], Binary())


def _value(data: Any, kind: FieldType) -> Any:
    if not isinstance(data, bytes) or not isinstance(kind, Text | Dense):
        return data
    text = data.decode("utf-8-sig")
    if isinstance(kind, Text):
        return text
    return float(text) if kind.dtype.kind == "f" else int(text)
