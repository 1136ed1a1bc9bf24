"""The records of `read_csv`: CSV and TSV, parsed by pyarrow with the types of the first piece."""

import codecs
import re
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.arrow import to_arrow
from raydata_feed.columns.cast import empty
from raydata_feed.columns.fit import Declared, declaration, schema_of_columns, wanted_fields
from raydata_feed.columns.infer import infer
from raydata_feed.columns.types import Dense, FieldType, Schema, Text
from raydata_feed.errors import SchemaError
from raydata_feed.sources.csv_dialect import Dialect
from raydata_feed.sources.text import BadLine
from raydata_feed.storage import File

# Those of pyarrow, less the spellings of NaN, which is a float like any other.
_NULLS = ["", "NA", "N/A", "n/a", "#N/A", "#NA", "NULL", "null", "None"]
# Codes that parsing as a number would change: a leading zero, hexadecimal, or beyond int64.
_CODE = r"^\s*(0\d+|0[xX]\w+)\s*$"
_WHOLE = r"^\s*-?\d+\s*$"
_LOCAL_NUMBER = r"^\s*[-+]?\d+([,.' \x{a0}\x{202f}]\d+)*\s*$"


class Csv:
    name = "read_csv"

    def __init__(
        self,
        dialect: Dialect,
        names: tuple[str, ...] | None,
        columns: tuple[str, ...] | None,
        decimal: str,
        declared: Declared,
    ) -> None:
        self._dialect, self._names, self._columns = dialect, names, columns
        self._decimal, self._declared = decimal, declared
        self._types: dict[str, Any] = {}
        self._first = ""

    @property
    def multiline(self) -> bool:
        return bool(self._dialect.multiline)

    def identity(self) -> object:
        return repr(self._dialect), self._names, list(self._types), self._decimal

    def header_size(self, start: bytes, file: File) -> int:
        if not self._first:
            self._dialect = self._dialect.settled(start, file.path, self._names)
        return self._dialect.header_size(start, has_names=self._names is None)

    def whole_records(self, data: bytes) -> int:
        return self._dialect.whole_records(data)

    def line_of(self, piece: bytes, row: int) -> int:
        return self._dialect.line_of(piece, row)

    def learn(self, header: bytes, piece: bytes, file: File) -> Schema:
        self._first = file.path
        names = self._header_names(header)
        if not names:
            return dict(self._declared.types)
        wanted = wanted_fields(self._columns, names, file.path)
        self._declared.require_in(names, file.path)
        texts = self._read(names, piece, dict.fromkeys(wanted, pa.string()))
        inferred = self._read(names, piece, dict.fromkeys(wanted))
        self._types = {
            name: self._type(name, inferred[name], texts[name], piece) for name in wanted
        }
        arrays = {name: pa.nulls(0, kind) for name, kind in self._types.items()}
        return schema_of_columns(arrays, self._declared, file.path)

    def parse(self, header: bytes, piece: bytes, file: File) -> dict[str, Any]:
        names = self._header_names(header)
        for name in {**self._types, **dict.fromkeys(names if self._columns is None else [])}:
            if (name in names) != (name in self._types):
                has, lacks = (file.path, self._first) if name in names else (self._first, file.path)
                raise SchemaError(
                    f"field {name!r} is in {has} but not in {lacks}; read the fields that all files "
                    "have with columns="
                )
        return self._read(names, piece, self._types)

    def _header_names(self, header: bytes) -> list[str]:
        if self._names is not None:
            return list(self._names)
        names = self._dialect.names(header.removeprefix(codecs.BOM_UTF8))
        if names and not names[0] and all(names[1:]):
            names[0] = "index"  # As pandas and R write it.
        shown = [name for name in names if self._columns is None or name in self._columns]
        if not all(shown) or len(set(shown)) < len(shown):
            raise BadLine(
                -1,
                f"has an empty or repeated column name: {names}; if it is a title, pass skip_rows=, "
                "and otherwise pick columns with columns= or name them with names= and skip_rows=1",
                SchemaError,
            )
        return names

    def _type(self, name: str, inferred: Any, texts: Any, piece: bytes) -> Any:
        """The Arrow type to parse a column as."""
        import pyarrow.compute as pc

        def matches(values: Any, pattern: str) -> Any:
            return pc.match_substring_regex(values, pattern)

        kind, declared = inferred.type, self._declared.types.get(name)
        if declared is None and pa.types.is_null(kind):
            declared = infer([], self._declared.fills.get(name, ""))
        if declared is not None:
            return _parsed_as(declared, kind)
        present = texts.filter(inferred.is_valid())
        if pa.types.is_string(kind):
            present = present.filter(pc.invert(pc.is_in(present, pa.array(_NULLS))))
            if (
                pc.all(matches(present, _LOCAL_NUMBER)).as_py()
                and pc.any(matches(present, ",")).as_py()
            ):
                row = pc.index(matches(texts, ","), True).as_py()
                raise BadLine(
                    self.line_of(piece, row),
                    f'has {texts[row].as_py()!r} in field {name!r}; pass decimal="," if that is a '
                    f"decimal comma, or read it as text with {declaration(name, Text())}",
                    SchemaError,
                )
        elif pa.types.is_integer(kind) or pa.types.is_floating(kind):
            too_large = pa.types.is_floating(kind) and pc.all(matches(present, _WHOLE)).as_py()
            if too_large or pc.any(matches(present, _CODE)).as_py():
                return pa.string()
        return kind

    def _read(self, names: list[str], piece: bytes, types: dict[str, Any]) -> dict[str, Any]:
        from pyarrow import csv

        if not piece.strip():
            return {name: pa.nulls(0, kind or pa.null()) for name, kind in types.items()}
        self._dialect.check_quotes(piece)
        convert = csv.ConvertOptions(
            column_types={name: kind for name, kind in types.items() if kind is not None},
            include_columns=list(types),
            null_values=_NULLS,
            decimal_point=self._decimal,
            check_utf8=False,
        )
        read = csv.ReadOptions(column_names=names, use_threads=False, block_size=len(piece) + 1)
        try:
            table = csv.read_csv(pa.BufferReader(piece), read, self._dialect.options(), convert)
        except pa.ArrowInvalid as error:
            raise self._explained(str(error), names, piece) from None
        return dict(zip(table.schema.names, table.columns, strict=True))

    def _explained(self, message: str, names: list[str], piece: bytes) -> BadLine:
        row = re.search(r"Row #(\d+)", message)
        line = self.line_of(piece, int(row[1]) - 1) if row else 0
        if counts := re.search(r"Expected (\d+) columns, got (\d+)", message):
            return BadLine(
                line,
                f"has {counts[2]} values, but the header has {counts[1]}: {names}; if a title stands "
                f"above the header pass skip_rows=, and check {self._dialect}",
            )
        if value := re.search(r"column #(\d+).*?'(.*)'", message, re.DOTALL):
            name = names[int(value[1])]
            is_number = re.fullmatch(r"\s*[-+]?\d*\.?\d+([eE][-+]?\d+)?\s*", value[2])
            wider = Dense(np.dtype(np.float64)) if is_number else Text()
            return BadLine(
                line,
                f"has {value[2][:60]!r} in field {name!r}, which is read as {self._types[name]}; "
                f"declare it with {declaration(name, wider)}",
                SchemaError,
            )
        return BadLine(line, f"cannot be read: {message}")


def _parsed_as(declared: FieldType, inferred: Any) -> Any:
    """The widest type of the declared kind, so that the cast to it can name what does not fit."""
    if not isinstance(declared, Dense):
        return pa.string()
    if declared.dtype.kind in "fc" or (declared.dtype.kind in "iu" and inferred == pa.float64()):
        return pa.uint64() if declared.dtype == np.uint64 else pa.float64()
    if declared.dtype.kind in "iu":
        return pa.uint64() if declared.dtype == np.uint64 else pa.int64()
    if pa.types.is_temporal(inferred) and declared.dtype.kind in "mM":
        return inferred
    return to_arrow(empty(Dense(declared.dtype))).type
