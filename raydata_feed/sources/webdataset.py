"""The source of `read_webdataset`: tar archives whose adjacent files of one name are a sample."""

import json
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from raydata_feed.columns.advice import declaration
from raydata_feed.columns.column import Columns
from raydata_feed.columns.fit import Declared, Sample, fit_samples, wanted_fields
from raydata_feed.columns.mismatch import Mismatch
from raydata_feed.columns.types import Binary, Dense, FieldType, Json, Schema, Text, dense
from raydata_feed.columns.types.json_type import parsed
from raydata_feed.errors import ArgumentTypeError, SchemaError
from raydata_feed.plan.selection import INDEX_BITS
from raydata_feed.primitives.arguments import one_of
from raydata_feed.sources.extensions import SPELLINGS
from raydata_feed.sources.protocol import Streamed, first_of
from raydata_feed.sources.tar_samples import (
    DOTS,
    KEY_ENDS,
    LAST_DOT,
    SORTING,
    Members,
    Naming,
    ScatterDetector,
    refuse_dotted_names,
)
from raydata_feed.storage.file import File

KEY = "__key__"
_BESIDE_ARCHIVES = (".json", ".jsonl", ".parquet", ".csv", ".tsv", ".txt", ".md", ".idx", ".yaml")
"""Tools leave such tables and statistics beside archives. Any other file must be an archive."""
_GROUP_BYTES, _GROUP_ROWS = 2**20, 256
_TYPES: dict[str, FieldType] = {
    **dict.fromkeys(["cls", "cls2", "class", "count", "index", "inx", "id"], dense("int64")),
    **dict.fromkeys(["txt", "text", "transcript", "json", "jsn"], Text()),
}
_SCATTERED = f"If the archive's files are not in order, {SORTING}"


class WebDataset(Streamed):
    """A source with a shard for each archive. The first samples decide its fields."""

    schema: Schema
    batched = True

    def __init__(
        self,
        files: list[File],
        columns: tuple[str, ...] | None,
        rename: Mapping[str, str] | None,
        key_until: str | None,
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
        self.files, self._given, self.num_shards = files, declared, len(files)
        key_until = None if key_until is None else one_of("key_until", key_until, KEY_ENDS)
        naming = Naming(key_until, dict(rename))
        head = naming.head(files)
        usual = naming.usual(head)
        self._usual = first = list(usual[0].fields) if usual else []
        spelt_out = {*(columns or ()), *declared.types, *declared.fills}
        if usual and key_until is None and not any("." in name for name in spelt_out & {*first}):
            refuse_dotted_names(usual, files[0].path)
        named = [KEY, *(first or declared.types), *declared.fills]
        # A name that is bare, dotted or another spelling is more likely a stray than a new field.
        strays = {
            naming.bare_field,
            *(n for names in SPELLINGS if {*names} & {*first} for n in names),
        }
        later = (name for sample in usual for name in sample.fields)
        named += [name for name in later if "." not in name and name not in strays]
        self._naming = replace(naming, keeps_bare=not columns or naming.bare_field in named)
        self._head = [sample for sample in head if not self._is_note(sample)]
        self._known = None if columns else set(named)
        """A sample with another field is an error, unless the user picked the fields."""
        declared.require_in(named, files[0].path)
        self.schema = {
            name: declared.types.get(name) or _usual_type(name)
            for name in wanted_fields(columns, dict.fromkeys(named), files[0].path)
        }
        settings: list[Any] = [repr((self.schema, rename, declared))]
        settings += [key_until] * (key_until == LAST_DOT)
        settings += [sample.key for sample in self._head if sample.is_named_as_note]
        self._identity = [(f.name, f.size) for f in files], *settings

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
        for key, fields in self._samples(shard):
            group.append({**fields, KEY: key})
            nbytes += sum(map(len, fields.values())) + len(key)
            if nbytes >= _GROUP_BYTES or len(group) == _GROUP_ROWS:
                yield self._columns(group, file)
                group, nbytes = [], 0
        if group:
            yield self._columns(group, file)

    def _is_note(self, sample: Members) -> bool:
        return sample.is_note(self._usual, self._given.fills)

    def _samples(self, shard: int) -> Iterator[Members]:
        file = self.files[shard]
        samples = (sample for sample in self._naming.samples(file) if not self._is_note(sample))
        scatter, wanted = self._scatter(shard), self.schema.keys() - {KEY}
        for number, sample in enumerate(samples):
            is_whole = wanted <= sample.fields.keys()
            if not (is_whole and self._known):
                scatter.add(sample)
            if not number and not is_whole:
                self._require_together(shard)
            yield sample

    def _require_together(self, shard: int) -> None:
        """Check all names of a shard whose first sample lacks a file, before that becomes a null.

        The file may come later, or at the end of the archive before.
        """
        scatter = self._scatter(shard)
        before = deque(self._naming.samples(self.files[shard - 1]) if shard else (), 1)
        for sample in chain(before, self._naming.samples(self.files[shard])):
            if not self._is_note(sample):
                scatter.add(sample)

    def _scatter(self, shard: int) -> ScatterDetector:
        """Return a check for scattered samples in that shard.

        It starts with the first archive's first keys, whose other files may lie in a later archive.
        """
        scatter = ScatterDetector(self.files[shard].path)
        for sample in self._head if shard else ():
            scatter.add(sample)
        return scatter

    def _columns(self, group: list[Sample], file: File) -> Columns:
        def name_row(row: int) -> str:
            return f"sample {group[row][KEY]!r} of {file.path}"

        samples = [self._decoded(sample, name_row(row)) for row, sample in enumerate(group)]
        return fit_samples(samples, self.schema, self._given, name_row)

    def _decoded(self, sample: Sample, where: str) -> Sample:
        if sample.keys() != self.schema.keys():
            self._check_fields(sample, where)
        values = {}
        for name, kind in self.schema.items():
            try:
                values[name] = _value(sample.get(name), kind)
            except (ValueError, Mismatch):
                raise SchemaError(
                    f"{where} has {sample[name][:40]!r} in its .{name} file, which is read as "
                    f"{kind!r}; to keep the bytes, pass {declaration(name, Binary())}"
                ) from None
        return values

    def _check_fields(self, sample: Sample, where: str) -> None:
        missing = sorted(self.schema.keys() - sample.keys())
        strange = sorted(sample.keys() - (self._known or {KEY, *self._usual, *self.schema}))
        # With columns= and fill_null=, a file with a slightly different name would be silently
        # lost.
        for name in missing:
            for other in strange:
                if self._naming.key_until is None and other.endswith(f".{name}"):
                    raise SchemaError(f"{where} has a .{other} file, and no .{name} file. {DOTS}")
                if any({name, other} <= set(names) for names in SPELLINGS):
                    raise SchemaError(
                        f"{where} has a .{other} file, and no .{name} file; pass "
                        f'rename={{"{other}": "{name}"}}'
                    )
        for name in strange if self._known else ():
            if name == self._naming.bare_field:
                fields = ", ".join(f'"{field}"' for field in self.schema)
                raise SchemaError(
                    f"{where} has a file with no extension, which the first sample lacks; to "
                    f"leave such files out pass columns=[{fields}], and to read them name their "
                    'field, as in rename={"": "txt"}'
                )
            raise SchemaError(
                f"{where} has a .{name} file, which the first samples lack. {_SCATTERED}; "
                f"else make it None in the others with fill_null={{{json.dumps(name)}: None}}, "
                "pick fields with columns=, or join extensions with rename="
                + self._about_dots(name)
            )

    def _about_dots(self, field: str) -> str:
        is_possible = "." in field and self._naming.key_until is None
        return '. If the dots are part of the names, pass key_until="last dot"' * is_possible


def _usual_type(name: str) -> FieldType:
    return Text() if name == KEY else _TYPES.get(name.rpartition(".")[2], Binary())


def _value(data: Any, kind: FieldType) -> Any:
    if not isinstance(data, bytes) or not isinstance(kind, Text | Dense | Json):
        return data
    text = data.decode("utf-8-sig")
    if isinstance(kind, Text):
        return text
    if isinstance(kind, Json):
        return parsed(text)
    return float(text) if kind.dtype.kind == "f" else int(text)
