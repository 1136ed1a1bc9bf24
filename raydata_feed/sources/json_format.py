"""The `TextFormat` of `read_jsonl` and `read_json`."""

import copy
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from raydata_feed.columns.fit import Declared
from raydata_feed.columns.types import Dense, Json, Schema, innermost
from raydata_feed.errors import SchemaError
from raydata_feed.sources import json_documents as documents
from raydata_feed.sources.json_fields import Fields
from raydata_feed.sources.json_shapes import Shape
from raydata_feed.sources.jsonl import Learner, Parser, in_groups, line_of
from raydata_feed.sources.text import BadLine, TextFormat
from raydata_feed.storage.file import File


class JsonFormat:
    """It learns the fields from a sample of pieces, and then parses any piece into those."""

    multiline = False

    def __init__(
        self, name: str, columns: tuple[str, ...] | None, declared: Declared, skips: bool
    ) -> None:
        self.name, self._columns, self._declared, self.skips = name, columns, declared, skips
        self._parser: Parser | None = None
        self._wraps_items = False
        self._names: list[str] = []
        self._keys: set[str] = set()
        self._file_order: list[str] = []
        self.inferred_numbers: set[str] = set()
        self.first_schema: Schema = {}
        """It has the fields that state of version 1 means, which the first piece alone decided."""
        self.undeclared: Schema = {}
        """It has the types that those fields would have had without `schema=`."""

    @property
    def reads_documents(self) -> bool:
        return self.name == "read_json"

    def identity(self) -> object:
        return self._names

    def former_formats(self) -> list[TextFormat]:
        """The upgrade may have added a `columns=` that has all fields in another order."""
        former = copy.copy(self)
        former._names = self._file_order
        return [former] if former._names != self._names else []

    def widened(self, names: tuple[str, ...]) -> "JsonFormat | None":
        held = tuple(name for name in names if name in self._keys)
        if set(held) <= set(self._names):
            return None
        return JsonFormat(self.name, held, Declared(), self.skips)

    def header_size(self, start: bytes, file: File) -> int:
        size = documents.header_size(start)
        if size and not self.reads_documents:
            if self.skips and documents.may_be_a_broken_line(start):
                return 0
            is_array = documents.is_array(start[:size])
            found = "a JSON array" if is_array else "an object that takes several lines"
            problem = f"opens {found}, so it is not JSON Lines; read the file with rf.read_json"
            raise BadLine(start.count(b"\n", 0, size), problem)
        return size

    def whole_records(self, data: bytes) -> int:
        return data.rfind(b"\n") + 1

    def is_empty(self, piece: bytes) -> bool:
        return not piece or piece.isspace()

    def line_of(self, piece: bytes, row: int, header: bytes = b"") -> int:
        return documents.line_in(header, piece, line_of(self.as_lines(header, piece), row))

    def learn(
        self, header: bytes, piece: bytes, file: File, more: Iterable[tuple[bytes, bytes]] = ()
    ) -> Schema:
        """`more` has further headers and pieces, whose faults are left for reading to raise."""
        self._wraps_items = documents.is_array(header) and piece.lstrip()[:1] not in b"{]"
        learner, skipped = Learner(self._columns, self._declared), list[BadLine]()
        lines = self.as_lines(header, piece)
        with _in_lines_of(header, piece):
            learner.add(lines, skipped if self.skips else None)
        with suppress(SchemaError):
            self._note_first_fields(learner)
        for group in in_groups(self._sound_lines(more), len, learner.shape.width):
            learner.add(b"\n".join(group), [])
        if not learner.shape.classes:
            if skipped:
                problem = f"{skipped[0].problem}, and no line that was sampled is an object"
                raise BadLine(documents.line_in(header, piece, skipped[0].line), problem)
            return dict(self._declared.types)
        fields = learner.fields()
        schema = fields.picked(file.path)
        self._parser = Parser(fields, schema, self._columns, self._declared)
        self._names, self._keys = list(schema), set(learner.shape.members)
        self._file_order = [name for name in fields.types if name in schema]
        return schema

    def _sound_lines(self, pieces: Iterable[tuple[bytes, bytes]]) -> Iterator[bytes]:
        for header, piece in pieces:
            with suppress(BadLine):
                yield self.as_lines(header, piece)

    def _note_first_fields(self, learner: Learner) -> None:
        fields = learner.fields(as_version_1=True)
        self.first_schema = fields.picked()
        self.undeclared = {name: fields.inferred.get(name, Json()) for name in self.first_schema}
        self.inferred_numbers = {
            name
            for name, kind in self.undeclared.items()
            if isinstance(item := innermost(kind), Dense) and item.dtype.kind in "iuf"
        }

    def upgrade_step(self, schema: Schema, is_streamed: bool) -> str | None:
        """Return the arguments under which the rows and their order are those of version 1."""
        first, steps = self.first_schema, []
        if not first or self.reads_documents:
            return None
        if first.keys() != set(self._names):
            steps.append(f"columns={json.dumps(list(first), ensure_ascii=False)}")
        # The chunks of a stream end by the size of their columns, which follows from the types.
        blank = [name for name, kind in first.items() if schema.get(name, kind) == Json() != kind]
        if is_streamed and blank:
            types = {**self._declared.types, **{name: first[name] for name in blank}}
            steps.append(f"schema={types!r}")
        return " and ".join(steps) or None

    def parse(
        self, header: bytes, piece: bytes, file: File, skipped: list[BadLine] | None = None
    ) -> dict[str, Any]:
        """With `skipped`, broken records are added to that and not raised."""
        lines = self.as_lines(header, piece)
        if self._parser is None:  # The sample had no record, so only declared fields are known.
            fields = Fields(Shape(None, ()), None, self._declared)
            self._parser = Parser(fields, dict(self._declared.types), None, self._declared)
        with _in_lines_of(header, piece):
            columns = self._parser.parse(lines, skipped)
        if skipped:
            skipped[0].line = documents.line_in(header, piece, skipped[0].line)
        return columns

    def as_lines(self, header: bytes, piece: bytes) -> bytes:
        return documents.as_lines(header, piece, self._wraps_items)


@contextmanager
def _in_lines_of(header: bytes, piece: bytes) -> Iterator[None]:
    """Turn the line of an error, which counts records, into that of the piece."""
    try:
        yield
    except BadLine as bad:
        raise BadLine(documents.line_in(header, piece, bad.line), bad.problem, bad.kind) from None
