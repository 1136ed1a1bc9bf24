"""The format of `read_jsonl`: a JSON object on each line, parsed by pyarrow."""

import json
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import islice
from typing import Any

import pyarrow as pa

from raydata_feed.columns.advice import declaration
from raydata_feed.columns.arrow import leaves, to_arrow
from raydata_feed.columns.decimals import widest_integer
from raydata_feed.columns.fit import Declared, schema_of_columns, wanted_fields
from raydata_feed.columns.infer import infer, widen
from raydata_feed.columns.types import (
    Binary,
    Dense,
    FieldType,
    Schema,
    Sequence,
    SparseType,
    dense,
    innermost,
)
from raydata_feed.errors import SchemaError
from raydata_feed.sources.far_dates import may_hold_far_date
from raydata_feed.sources.jsonl_numbers import (
    Inexact,
    exact,
    exact_fraction,
    holds_numbers,
    may_be_rounded,
    retyped,
    vast_number,
    with_small_integers,
)
from raydata_feed.sources.text import BadLine, TextFormat
from raydata_feed.storage.file import File

_HALF_PAIR = re.compile(rb"\\u[dD][89a-fA-F]")
_OBJECT_FIRST = re.compile(rb"(?:\xef\xbb\xbf)?[ \t\r\n]*+\{")
_NULL_LINE = re.compile(rb"null[ \t]*+(?![^\r\n{])")
_NOT_CONVERTED = (pa.ArrowException, OverflowError, UnicodeError)


class JsonLines:
    """The `TextFormat` of JSON Lines. It learns the keys and types from the first piece."""

    name = "read_jsonl"
    multiline = False

    def __init__(self, columns: tuple[str, ...] | None, declared: Declared) -> None:
        self._columns, self._declared = columns, declared
        self._first_keys: set[str] = set()
        self._types: dict[str, Any] = {}
        self._schema: Schema = {}
        self.inferred_numbers: set[str] = set()
        self._integers = {
            name: widest_integer(item.dtype)
            for name, kind in declared.types.items()
            if isinstance(item := innermost(kind), Dense) and item.dtype.kind in "iu"
        }
        """It has the widest integer dtype for each field that is declared as integers."""

    def identity(self) -> object:
        return list(self._schema)

    def former_formats(self) -> list[TextFormat]:
        return []

    def header_size(self, start: bytes, file: File) -> int:
        return 0

    def whole_records(self, data: bytes) -> int:
        return data.rfind(b"\n") + 1

    def is_empty(self, piece: bytes) -> bool:
        return not piece.strip()

    def widened(self, names: tuple[str, ...]) -> "JsonLines | None":
        held = tuple(name for name in names if name in self._first_keys)
        return None if self._types.keys() >= set(held) else JsonLines(held, Declared())

    def line_of(self, piece: bytes, row: int) -> int:
        lines = (number for number, line in enumerate(piece.splitlines()) if line.strip())
        return next(islice(lines, row, None), 0)

    def learn(self, header: bytes, piece: bytes, file: File) -> Schema:
        # pyarrow's own inference would take date-like strings for times, and fail on unwanted keys.
        records = list(_records(piece))
        if not records:
            return dict(self._declared.types)
        named = [*self._declared.types, *self._declared.fills]
        keys = dict.fromkeys(key for _, record in records for key in record)
        self._first_keys = set(keys)
        keys |= dict.fromkeys(name for name in named if name.partition(".")[0] not in keys)
        asked = self._columns or keys
        for key in keys:
            if any(f"{name}.".startswith(f"{key}.") for name in asked):
                kind = self._first_type(key, records)
                self._types[key] = self._resolved(key, kind)
                self.inferred_numbers |= {
                    name
                    for name, array in leaves(key, pa.nulls(0, kind))
                    if name in self._declared.types and holds_numbers(array.type)
                }
        arrays: dict[str, Any] = {}
        for key, kind in self._types.items():
            for name, array in leaves(key, pa.nulls(0, kind)):
                if arrays.setdefault(name, array) is not array:
                    raise SchemaError(f"{file.path} has both a key and a nested key {name!r}")
        fields = [*arrays, *(key for key in keys if key not in self._types)]
        wanted = wanted_fields(self._columns, fields, file.path)
        self._schema = schema_of_columns({n: arrays[n] for n in wanted}, self._declared, file.path)
        return self._schema

    def parse(self, header: bytes, piece: bytes, file: File) -> dict[str, Any]:
        # Some releases of pyarrow crash the process at a `null` that comes before any object.
        if not _OBJECT_FIRST.match(piece):
            raise self._explained(piece, "it starts with no object")
        try:
            table = self._table(piece, self._types)
        except pa.ArrowException as error:
            table = self._table_with_floats(piece, str(error))
        # A later `null` becomes a row of nulls, so Python's parser must look for it.
        if all(column.null_count for column in table.columns) and _NULL_LINE.search(piece):
            deque(_records(piece, parse_constant=float), 0)
        fields: dict[str, Any] = {}
        for key in self._types:
            arrays = dict(leaves(key, table[key]))
            if any(self._is_in_doubt(name, array, piece) for name, array in arrays.items()):
                arrays = dict(leaves(key, self._exactly(key, table[key].type, piece)))
            fields |= arrays
        return fields

    def _table(self, piece: bytes, types: dict[str, Any]) -> Any:
        from pyarrow import json as arrow_json

        read = arrow_json.ReadOptions(use_threads=False, block_size=len(piece) + 1)
        options = arrow_json.ParseOptions(
            explicit_schema=pa.schema(types),
            unexpected_field_behavior="ignore" if self._columns else "error",
        )
        return arrow_json.read_json(pa.BufferReader(piece), read, options)

    def _table_with_floats(self, piece: bytes, message: str) -> Any:
        """Parse again with floats for the fields declared as integers, which may have `1.0`."""
        types = {
            key: retyped(key, kind, self._integers, lambda _: pa.float64())
            for key, kind in self._types.items()
        }
        if types != self._types:
            with suppress(pa.ArrowException):
                return self._table(piece, types)
        raise self._explained(piece, message, types) from None

    def _is_in_doubt(self, name: str, array: Any, piece: bytes) -> bool:
        """Tell whether pyarrow may have changed a value that must stay exact."""
        if "timestamp[ns" in str(array.type):
            return may_hold_far_date(piece)
        if name in self._integers:
            return may_be_rounded(array, piece, as_integers=True)
        return self._refuses_rounding(name) and may_be_rounded(array, piece, as_integers=False)

    def _refuses_rounding(self, name: str) -> bool:
        """Tell whether a field must stay exact. Declaring it as floats accepts rounding."""
        declared = self._declared.types.get(name)
        item = declared and innermost(declared)
        is_floats = isinstance(item, Dense) and item.dtype.kind in "fc"
        return name in self._schema and not is_floats

    def _exactly(self, key: str, kind: Any, piece: bytes) -> Any:
        """Return a key's values from Python's parser, which is slow but keeps every digit."""
        kind = retyped(key, kind, self._integers, pa.from_numpy_dtype)
        values = []
        for line, record in _records(piece, parse_float=exact_fraction, parse_constant=Decimal):
            try:
                values.append(exact(key, record.get(key), kind, self._refuses_rounding))
            except Inexact as inexact:
                raise BadLine(line, inexact.problem(self._schema), SchemaError) from None
        return pa.array(values, kind)

    def _first_type(self, key: str, records: list[tuple[int, dict[str, Any]]]) -> Any:
        """Return a key's type. If its values clash, the earliest win, so parsing names the line."""
        values = [record.get(key) for _, record in records]
        with suppress(*_NOT_CONVERTED):
            return pa.array(values).type
        # pyarrow infers no type for a large whole number beside a fraction.
        values = with_small_integers(values)
        while values:
            try:
                return pa.array(values).type
            except _NOT_CONVERTED:
                values = values[: len(values) // 2]
        return pa.null()

    def _resolved(self, name: str, kind: Any, depth: int = 0) -> Any:
        """Return `kind`, with declared types applied and unknown ones taken from `fill_null`.

        `depth` counts the lists around it, which are levels of a declared sequence too.
        """
        if pa.types.is_struct(kind):
            members = [(m.name, self._resolved(f"{name}.{m.name}", m.type, depth)) for m in kind]
            return pa.struct(members)
        declared = self._declared.types.get(name)
        if pa.types.is_list(kind) and (declared is None or "struct" in str(kind)):
            return pa.list_(self._resolved(name, kind.value_type, depth + 1))
        for _ in range(depth):
            declared = declared.item if isinstance(declared, Sequence) else declared
        if declared is None and pa.types.is_null(kind):
            fill = self._declared.fills.get(name)
            return _parsed_as(infer([], fill), kind) if not isinstance(fill, list) else pa.int64()
        return kind if declared is None else _parsed_as(declared, kind)

    def _explained(
        self, piece: bytes, message: str, types: dict[str, Any] | None = None
    ) -> BadLine:
        """Return an error that names the line and the reason for which pyarrow failed."""
        for line, record in _records(piece):
            for key, value in record.items():
                if key not in self._types:
                    if self._columns is None:
                        problem = f"has the key {key!r}, which the first lines lack; declare it "
                        problem += "with schema= and fill_null=, or pick fields with columns="
                        return BadLine(line, problem, SchemaError)
                elif not _fits(value, (types or self._types)[key]):
                    known = self._schema.get(key)
                    wider = known and widen(known, value)
                    fix = f"declare it with {declaration(key, wider)}" if wider else _LEAVE_OUT
                    problem = f"has {json.dumps(value)[:60]} in field {key!r}, whose type is "
                    return BadLine(
                        line, f"{problem}{known or self._types[key]}; {fix}", SchemaError
                    )
            if "BIGINT" in message and (vast := vast_number(record)):
                problem = f"has {vast}, which pyarrow cannot parse, and a float would round; "
                return BadLine(line, f"{problem}write it as a string", SchemaError)
        return BadLine(0, f"starts a stretch that cannot be read: {message}")


_LEAVE_OUT = "mend the line, or leave the field out with columns="


def _records(piece: bytes, **options: Any) -> Iterator[tuple[int, dict[str, Any]]]:
    decoder = json.JSONDecoder(**{"parse_constant": _refuse_constant, **options})
    for number, line in enumerate(piece.splitlines()):
        if not line.strip():
            continue
        try:
            record = decoder.decode(line.decode().removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            problem = (
                f"is not JSON ({getattr(error, 'msg', error)}); each line must be one whole object"
            )
            if line.lstrip().startswith(b"["):
                problem = "opens a JSON array; write each of its objects on a line of its own"
            raise BadLine(number, problem) from None
        if _HALF_PAIR.search(line) and not _is_text(record):
            raise BadLine(number, "has half of a surrogate pair, such as a cut emoji; mend it")
        if not isinstance(record, dict):
            found = "null" if record is None else f"a {type(record).__name__}"
            raise BadLine(number, f"holds {found}; each line must be one object")
        yield number, record


def _is_text(record: Any) -> bool:
    return not re.search("[\ud800-\udfff]", json.dumps(record, ensure_ascii=False, default=str))


def _refuse_constant(name: str) -> None:
    raise ValueError(f"it has {name}, for which write null and pass fill_null=")


def _fits(value: Any, kind: Any) -> bool:
    if value is None:
        return True
    if pa.types.is_struct(kind):
        types = {member.name: member.type for member in kind}
        return isinstance(value, dict) and all(
            k in types and _fits(v, types[k]) for k, v in value.items()
        )
    if pa.types.is_list(kind):
        return isinstance(value, list) and all(_fits(item, kind.value_type) for item in value)
    if pa.types.is_integer(kind):
        return type(value) is int and -(2**63) <= value < 2**63 + 2**63 * (kind == pa.uint64())
    if pa.types.is_floating(kind):
        return type(value) in (int, float)
    return isinstance(value, bool if pa.types.is_boolean(kind) else str)


def _parsed_as(declared: FieldType, seen: Any) -> Any:
    """Return the type to parse a declared field as, so that a later cast can name a bad row."""
    if isinstance(declared, SparseType):
        declared = Sequence(dense("float64", 2)) if declared.value else declared.parts["indices"]
    if isinstance(declared, Dense) and declared.shape:
        declared = Sequence(Dense(declared.dtype, declared.shape[1:]))
    if isinstance(declared, Sequence):
        return pa.list_(_parsed_as(declared.item, getattr(seen, "value_type", seen)))
    if not isinstance(declared, Dense):
        return pa.binary() if isinstance(declared, Binary) else pa.string()
    if declared.dtype.kind in "fc" or seen == pa.float64():
        return pa.float64()
    if seen in (pa.bool_(), pa.int64()) and declared.dtype != "uint64":
        return seen
    if declared.dtype.kind in "iu":
        return pa.uint64() if declared.dtype == "uint64" else pa.int64()
    return to_arrow(declared.empty()).type
