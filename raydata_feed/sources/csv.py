"""The format of `read_csv`: CSV and TSV, parsed by pyarrow with the types of the first piece."""

import codecs
import copy
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.advice import declaration
from raydata_feed.columns.arrow import field_type
from raydata_feed.columns.fit import Declared, schema_of_columns, wanted_fields
from raydata_feed.columns.mismatch import Mismatch
from raydata_feed.columns.types import Dense, FieldType, Schema, Text
from raydata_feed.errors import SchemaError
from raydata_feed.sources.csv_dates import first_false_date, first_stray, fit_a_format
from raydata_feed.sources.csv_dialect import Dialect
from raydata_feed.sources.csv_files import CsvFiles, FirstHeader
from raydata_feed.sources.csv_numbers import (
    GROUPED,
    numbers_of,
    refuse_unclear_points,
    shows_decimal_point,
)
from raydata_feed.sources.csv_types import (
    NULLS,
    NUMBER,
    column_type,
    first_far_date,
    has_vast_floats,
    is_inferred_as_numbers,
    matches,
    may_hold_code,
    refuse_codes,
    refuse_rounded,
    refuse_total,
)
from raydata_feed.sources.far_dates import is_far_date, is_nanos, may_hold_far_date
from raydata_feed.sources.text import CHUNK_BYTES, BadLine, TextFormat, count_lines
from raydata_feed.storage.file import File

_UNNAMED = "unnamed column "
_OTHER_HEADER = "else pick columns with columns=, or name them with names= and skip_rows=1"
_NO_HEADER = "if the file has no header pass names="
_THREE_PLACES = re.compile(rb"\.\d{3}(?!\d)")
_TRUE, _FALSE = ["True", "TRUE", "true"], ["False", "FALSE", "false"]


class Csv:
    """The `TextFormat` of CSV. It learns the dialect and the types from the first file."""

    name = "read_csv"

    def __init__(
        self,
        dialect: Dialect,
        names: tuple[str, ...] | None,
        columns: tuple[str, ...] | None,
        header: bool,
        decimal: str | None,
        dates: tuple[str, ...],
        declared: Declared,
        files: CsvFiles,
    ) -> None:
        self._dates, self._files = dates, files
        self._dialect, self._names, self._columns = dialect, names, columns
        self._is_sure, self._decimal, self._declared = header, decimal or ".", declared
        self._knows_decimal = decimal is not None
        self._has_null_rows = self._shows_point = False
        self.inferred_numbers: set[str] = set()
        self._types: dict[str, Any] = {}
        self._first = ""
        self._first_header = FirstHeader([], "", columns)

    @property
    def multiline(self) -> bool:
        return bool(self._dialect.multiline)

    def identity(self) -> object:
        settings = self._dialect.identity(), self._names, list(self._types), self._decimal
        parts = *settings, *self._dates
        # State that was saved by a release which skipped rows of nulls counts other rows, so this
        # makes it be refused.
        return (*parts, "rows of nulls") if self._has_null_rows else parts

    def former_formats(self) -> list[TextFormat]:
        """Return the format with a decimal point, which `12.500` was taken to have by default."""
        if self._decimal != "," or self._shows_point:
            return []
        former = copy.copy(self)
        former._decimal = "."
        return [former]

    def header_size(self, start: bytes, file: File) -> int:
        if not self._first:
            self._dialect = self._dialect.settled(start, file.path, self._names)
        return self._dialect.header_size(start, self._names is None, bool(self._declared.fills))

    def is_empty(self, piece: bytes) -> bool:
        return not (piece if self._dialect.null_row else piece.strip())

    def whole_records(self, data: bytes) -> int:
        return self._dialect.whole_records(data)

    def widened(self, names: tuple[str, ...]) -> None:
        """Return nothing, since a cell holds no sequence."""

    def line_of(self, piece: bytes, row: int) -> int:
        return self._dialect.line_of(piece, row)

    def learn(self, header: bytes, piece: bytes, file: File) -> Schema:
        self._first, self._types = file.path, {}
        names = self._header_names(header)
        if not names:
            return dict(self._declared.types)
        self._first_header = FirstHeader(_named(names), file.path, self._columns)
        later = self._later_types(header, file)
        fields = [*self._first_header.names, *later]
        wanted = wanted_fields(self._columns, fields, file.path)
        self._declared.require_in(fields, file.path)
        own = set(names)
        texts = self._learn_types(names, piece, [name for name in wanted if name in own])
        self._shows_point = self._decimal == "," and any(map(shows_decimal_point, texts.values()))
        self._refuse_numbers_as_names(names)
        self._knows_decimal |= self._dialect.delimiter == "," or any(
            shows_decimal_point(texts[name]) for name in self._numbers()
        )
        self._refuse_unclear_points(names, piece)
        types = later | self._types
        self._types = {name: types[name] for name in wanted}
        self._keep_null_rows(names, piece)
        arrays = {name: pa.nulls(0, kind) for name, kind in self._types.items()}
        return schema_of_columns(arrays, self._declared, file.path)

    def _learn_types(self, names: list[str], piece: bytes, wanted: list[str]) -> dict[str, Any]:
        """Settle the types of the wanted columns from a piece, and return their texts."""
        texts = self._read(names, piece, dict.fromkeys(wanted, pa.string())) if wanted else {}
        inferred = self._read(names, piece, dict.fromkeys(wanted)) if wanted else {}
        kinds = {name: self._kind(inferred[name], texts[name]) for name in wanted}
        line_of = partial(self.line_of, piece)
        for name, kind in kinds.items():
            is_text = kind == pa.string() and name not in self._declared.types
            if (
                self._dates
                and is_text
                and (row := first_stray(texts[name], self._dates)) is not None
            ):
                raise BadLine(
                    line_of(row),
                    f"has {texts[name][row].as_py()[:60]!r} in field {name!r}, which is no time of "
                    f"date_format=; mend it, or read the column with {declaration(name, Text())}",
                    SchemaError,
                )
            kind = column_type(name, kind, texts[name], self._declared, line_of)
            if self._dates and kind == pa.date32() and name in self._declared.types:
                kind = pa.timestamp("s")  # pyarrow applies formats to timestamps alone.
            self._types[name] = kind
        self.inferred_numbers = {
            name
            for name in self._declared.types.keys() & self._numbers()
            if is_inferred_as_numbers(kinds[name], texts[name])
        }
        return texts

    def _later_types(self, header: bytes, first: File) -> dict[str, Any]:
        """Return the type of each column that only other files have, or None if it is unwanted."""
        types: dict[str, Any] = {}
        known, named = set(self._first_header.names), {*self._declared.types, *self._declared.fills}
        if self._names or (self._columns and known >= {*self._columns, *named}):
            return types
        for start, file in self._files.starts_unlike(header, first):
            start = start.removeprefix(codecs.BOM_UTF8)
            size = self.header_size(start, file)
            try:
                names = self._header_names(start[:size])
                self._first_header.require_related(_named(names), file)
            except (BadLine, SchemaError, UnicodeError):  # Reading the file's rows reports this.
                continue
            new = [name for name in _named(names) if name not in known and name not in types]
            types |= dict.fromkeys(new)
            piece, other = start[size:], self._with_types({})
            if len(start) >= CHUNK_BYTES - len(codecs.BOM_UTF8):
                piece = piece[: self.whole_records(piece)]
            try:
                piece = piece.decode(errors="replace").encode()
                other._learn_types(names, piece, [n for n in new if n in (self._columns or new)])
            except BadLine as bad:
                line = count_lines(start[:size]) + bad.line + 1
                raise bad.kind(f"line {line} of {file.path} {bad.problem}") from None
            types |= other._types
        return types

    def _with_types(self, types: dict[str, Any]) -> "Csv":
        other = copy.copy(self)
        other._types = types
        return other

    def parse(self, header: bytes, piece: bytes, file: File) -> dict[str, Any]:
        names = self._header_names(header)
        if (own := set(names)).issuperset(self._types):
            return self._parse(names, piece)
        self._first_header.require_related(_named(names), file)
        # Some column must be read, to count the rows.
        types = {n: kind for n, kind in self._types.items() if n in own} or {names[0]: pa.string()}
        columns = self._with_types(types)._parse(names, piece)
        rows = len(columns[next(iter(types))])
        return {n: columns[n] if n in own else pa.nulls(rows, k) for n, k in self._types.items()}

    def _parse(self, names: list[str], piece: bytes) -> dict[str, Any]:
        self._refuse_unclear_points(names, piece)
        columns = self._typed(names, piece)
        refuse_total(columns, self._declared, partial(self.line_of, piece))
        self._refuse_far_dates(names, piece)
        self._refuse_false_dates(names, piece, columns)
        numbers = self._guessed_numbers()
        if numbers and may_hold_code(
            piece, f"{self._dialect.delimiter}{self._dialect.quote or ''}"
        ):
            texts = self._read(names, piece, dict.fromkeys(numbers, pa.string()))
            for name in numbers:
                refuse_codes(name, self._types[name], texts[name], partial(self.line_of, piece))
        for name, column in columns.items():
            declared = self._declared.types.get(name)
            may_round = isinstance(declared, Dense) and declared.dtype.kind in "fc"
            if not may_round and has_vast_floats(column):
                vast = self._read(names, piece, {name: pa.string()})[name]
                refuse_rounded(name, vast, self._decimal, partial(self.line_of, piece))
        return columns

    def _kind(self, inferred: Any, texts: Any) -> Any:
        """Return a column's type. With decimal commas, pyarrow takes `1.234,5` for text."""
        if inferred.type == pa.date32() and fit_a_format(texts, self._dates):
            return pa.timestamp("s")  # pyarrow would take year, day and month for ISO's order.
        if self._decimal == "," and inferred.type == pa.string() and matches(texts, GROUPED).any():
            for kind in (pa.int64(), pa.float64()):
                with suppress(Mismatch):
                    return numbers_of(texts, kind, self._decimal, is_declared=False).type
        return inferred.type

    def _keep_null_rows(self, names: list[str], piece: bytes) -> None:
        """Make a line of empty values count as a row, if `fill_null` covers all its nulls."""
        nullable = {name for name, kind in self._types.items() if kind != pa.string()}
        if self._declared.fills and nullable <= self._declared.fills.keys():
            self._dialect = replace(self._dialect, null_row=len(names))
            self._has_null_rows = self._dialect.has_null_row(piece)

    def _refuse_unclear_points(self, names: list[str], piece: bytes) -> None:
        if not self._knows_decimal and self._numbers() and _THREE_PLACES.search(piece):
            texts = self._read(names, piece, dict.fromkeys(self._numbers(), pa.string()))
            refuse_unclear_points(
                texts, self._dialect.delimiter or ",", partial(self.line_of, piece)
            )

    def _refuse_far_dates(self, names: list[str], piece: bytes) -> None:
        times = {name: pa.string() for name, kind in self._types.items() if is_nanos(kind)}
        if times and may_hold_far_date(piece):
            for name, texts in self._read(names, piece, times).items():
                if (row := first_far_date(texts)) is not None:
                    raise self._misfit(self.line_of(piece, row), name, texts[row].as_py())

    def _refuse_false_dates(self, names: list[str], piece: bytes, columns: dict[str, Any]) -> None:
        times = [name for name, kind in self._types.items() if pa.types.is_timestamp(kind)]
        if self._dates and times:
            for name, texts in self._read(names, piece, dict.fromkeys(times, pa.string())).items():
                if (row := first_false_date(columns[name], texts, self._dates)) is not None:
                    raise self._misfit(self.line_of(piece, row), name, texts[row].as_py())

    def _typed(self, names: list[str], piece: bytes) -> dict[str, Any]:
        """Parse the piece into columns of the learnt types.

        pyarrow parses the numbers itself, unless it cannot, or would let a hexadecimal one
        overflow.
        """
        numbers, declared = self._numbers(), self._declared.types
        has_integers = any(pa.types.is_integer(self._types[n]) for n in declared.keys() & numbers)
        if not (has_integers and (b"0x" in piece or b"0X" in piece)):
            with suppress(BadLine):
                return self._read(names, piece, self._types)
        columns = self._read(names, piece, self._types | dict.fromkeys(numbers, pa.string()))
        for name in numbers:
            texts = columns[name]
            try:
                columns[name] = numbers_of(
                    texts, self._types[name], self._decimal, name in declared
                )
            except Mismatch as mismatch:
                line = self.line_of(piece, mismatch.row)
                raise self._misfit(line, name, texts[mismatch.row].as_py()) from None
        return columns

    def _numbers(self) -> list[str]:
        kinds = pa.int64(), pa.uint64(), pa.float64()
        return [name for name, kind in self._types.items() if kind in kinds]

    def _guessed_numbers(self) -> list[str]:
        return [name for name in self._numbers() if name not in self._declared.types]

    def _refuse_numbers_as_names(self, names: list[str]) -> None:
        """Raise if the header looks like data, since a file with none would lose its first row.

        The names 0, 1, 2 and so on are accepted, since pandas writes them for unnamed columns.
        """
        numbers = self._guessed_numbers()
        unindexed = [name for name in names if name != "index"]
        is_counted = unindexed == list(map(str, range(len(unindexed))))
        is_named = self._is_sure or self._names or self._columns or self._declared or is_counted
        if numbers and not is_named and all(re.fullmatch(NUMBER, name) for name in numbers):
            raise BadLine(
                -1,
                f"names a column {numbers[0]}, a number; {_NO_HEADER}, or else header=True",
                SchemaError,
            )

    def _header_names(self, header: bytes) -> list[str]:
        if self._names is not None:
            return list(self._names)
        names = self._dialect.names(header.removeprefix(codecs.BOM_UTF8))
        if names and not names[0] and all(names[1:]):
            names[0] = "index"  # pandas and R write the index column with no name.
        wanted = set(self._columns or names)
        shown = [name for name in names if name and name in wanted]
        if len(set(shown)) < len(shown):
            advice = f"{_NO_HEADER}; {self._dialect.title_advice}; {_OTHER_HEADER}"
            raise BadLine(-1, f"has a repeated column name: {names}; {advice}", SchemaError)
        return [name or f"{_UNNAMED}{number}" for number, name in enumerate(names)]

    def _read(self, names: list[str], piece: bytes, types: dict[str, Any]) -> dict[str, Any]:
        from pyarrow import csv

        piece = self._dialect.tidied(piece)
        if self.is_empty(piece):
            return {name: pa.nulls(0, kind or pa.null()) for name, kind in types.items()}
        self._dialect.check_quotes(piece)
        # A delimiter at the end of each line makes a column with no name, which must be empty.
        unnamed = [n for n in names if n.startswith(_UNNAMED)] if self._columns is None else []
        types = types | dict.fromkeys(unnamed, pa.string())
        has_flags = Dense(np.dtype(bool)) in self._declared.types.values()
        convert = csv.ConvertOptions(
            column_types={name: kind for name, kind in types.items() if kind is not None},
            include_columns=list(types),
            null_values=NULLS,
            true_values=_TRUE + ["1"] * has_flags,
            false_values=_FALSE + ["0"] * has_flags,
            decimal_point=self._decimal,
            timestamp_parsers=[*self._dates, csv.ISO8601] if self._dates else None,
            check_utf8=False,
        )
        read = csv.ReadOptions(column_names=names, use_threads=False, block_size=len(piece) + 1)
        try:
            table = csv.read_csv(pa.BufferReader(piece), read, self._dialect.options(), convert)
        except pa.ArrowInvalid as error:
            raise self._explained(str(error), names, piece) from None
        for name in unnamed:
            if (filled := matches(table[name], r"\S")).any():
                problem = "has a value in a column with no name in the header; "
                problem += f"{self._dialect.title_advice}; {_OTHER_HEADER}"
                raise BadLine(self.line_of(piece, int(filled.argmax())), problem, SchemaError)
        return dict(zip(table.schema.names, table.columns, strict=True))

    def _explained(self, message: str, names: list[str], piece: bytes) -> BadLine:
        row = re.search(r"Row #(\d+)", message)
        line = self.line_of(piece, int(row[1]) - 1) if row else 0
        if counts := re.search(r"Expected (\d+) columns, got (\d+)", message):
            return BadLine(
                line,
                f"has {counts[2]} values, but the header has {counts[1]}: {names}; "
                + f"{self._dialect.title_advice}; else " * bool(self._dialect.title_lines)
                + f"mend the line, or check {self._dialect}",
            )
        if value := re.search(r"column #(\d+).*?'(.*)'", message, re.DOTALL):
            return self._misfit(line, names[int(value[1])], value[2])
        return BadLine(line, f"cannot be read: {message}")

    def _misfit(self, line: int, name: str, text: str) -> BadLine:
        if text.strip() == name:
            return BadLine(line, "repeats the header; remove it, or read the joined files apart")
        return BadLine(
            line,
            f"has {text[:60]!r} in field {name!r}, which is read as {self._types[name]}; "
            f"declare it with {declaration(name, self._wider(name, text))}",
            SchemaError,
        )

    def _wider(self, name: str, text: str) -> FieldType:
        """Return a type to suggest that keeps the value. A float would round a long integer."""
        is_inferred = name not in self._declared.types
        if is_nanos(self._types[name]) and is_far_date(text) and is_inferred:
            return Dense(np.dtype("M8[us]"))
        if not pa.types.is_integer(self._types[name]):
            return Text()
        for kind in (pa.int64(), pa.uint64(), pa.float64()):
            if kind != pa.float64() or not re.fullmatch(r"\s*[-+]?\d{16,}\s*", text):
                with suppress(Mismatch):
                    numbers_of(pa.array([text]), kind, self._decimal, is_declared=True)
                    return field_type(kind) or Text()
        return Text()


def _named(names: list[str]) -> list[str]:
    return [name for name in names if not name.startswith(_UNNAMED)]
