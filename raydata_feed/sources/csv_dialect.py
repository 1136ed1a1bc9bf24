"""How a CSV file separates records and values: its delimiter, its quote and its header line."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import pyarrow as pa

from raydata_feed.sources.csv_shape import DELIMITERS, find_title, is_spaced, steady_delimiters
from raydata_feed.sources.text import BadLine, count_lines

AUTO = "auto"
_TSV = re.compile(r".*\.(tsv|tab)(\.\w+)?", re.IGNORECASE)
_BLANK = rb"[\r\n][ \tD]++(?![^\r\n])"
_LINE = rb"[^\r\n]*+(?:\r\n?|\n|\Z)"


@dataclass(frozen=True)
class Dialect:
    """The syntax of a CSV file. What the user left open is settled from the first file's start."""

    delimiter: str | None
    quote: str | None
    skip_rows: int
    multiline: bool | None
    title_lines: int = 0
    """If the file seems to start with a title, this is the `skip_rows` that it would need."""
    may_quote: bool = False
    """Whether this is TSV whose start had no value that shows if its writer quotes."""
    seems_quoted: bool = False
    """Whether this is TSV whose quoting was inferred from its start, and not given by the user."""
    spaced: bool = False
    """Whether a space follows each delimiter, and is no part of the value."""
    null_row: int = 0
    """If a line of empty values counts as a row of nulls, this is how many values it has."""

    def identity(self) -> str:
        """Return the dialect as text. Saved state holds its digest, so it must never change."""
        return (
            f"Dialect(delimiter={self.delimiter!r}, quote={self.quote!r}, "
            f"skip_rows={self.skip_rows!r}, multiline={self.multiline!r})"
        )

    @property
    def title_advice(self) -> str:
        return f"if a title stands above the header pass skip_rows={self.title_lines or ''}"

    def __str__(self) -> str:
        return f"delimiter={self.delimiter!r} and quote={self.quote!r}"

    def settled(self, start: bytes, path: str, names: tuple[str, ...] | None) -> "Dialect":
        """Return the dialect with its open choices decided from the start of a file."""
        skipped = self._skipped(start)
        body = start[skipped:]
        if not body:
            return self
        title = find_title(body)
        dialect = replace(self, title_lines=count_lines(start[:skipped]) + title[0] if title else 0)
        if dialect.delimiter is None:
            usual = "\t" if _TSV.fullmatch(path) else ","
            line = re.sub(rb'"[^"]*"', b"", re.split(rb"[\r\n]", body, maxsplit=1)[0])
            found = [mark for mark in DELIMITERS if mark.encode() in line]
            if len(found) > 1 and not (usual == "\t" and usual in found):
                found = steady_delimiters(body, found) or found[:1]
                if len(found) > 1:
                    raise BadLine(
                        count_lines(start[:skipped]),
                        f"and those after it can be parted in two ways; pass "
                        f"delimiter={found[0]!r} or delimiter={found[1]!r}",
                    )
            is_other = len(found) == 1 and (names is None or len(names) > 1)
            dialect = replace(dialect, delimiter=found[0] if is_other else usual)
            if title and not found and title[1] != usual and (names is None or len(names) > 1):
                raise BadLine(
                    count_lines(start[:skipped]),
                    f"has one value, but later lines are parted by {title[1]!r}; "
                    f"{dialect.title_advice}, or if the file has one column, delimiter={usual!r}",
                )
        dialect = replace(dialect, spaced=is_spaced(body, dialect.delimiter or ","))
        if dialect.quote == AUTO:
            try:
                quote = dialect._usual_quote(body)
                is_sound = replace(dialect, quote='"')._sound_until(body) == len(body)
                dialect = replace(dialect, quote=quote, may_quote=quote is None and is_sound)
                dialect = replace(dialect, seems_quoted=bool(quote) and dialect.delimiter == "\t")
            except BadLine as bad:
                raise BadLine(count_lines(start[:skipped]) + bad.line, bad.problem) from None
        if dialect.multiline is None:
            quoted = dialect._quoted_values(body) if dialect.quote else []
            dialect = replace(dialect, multiline=any(count_lines(value[0]) for value in quoted))
        return dialect

    def _usual_quote(self, body: bytes, is_start: bool = True) -> str | None:
        """Return the quote that the text uses, or raise if that is ambiguous.

        CSV has quotes. TSV has none by its standard, yet pandas, R and Excel write them.
        """
        if self.delimiter != "\t":
            return '"'
        quoting = replace(self, quote='"')
        lines = body[: body.rfind(b"\n") + 1] or body
        end = quoting._sound_until(lines)
        is_open = re.fullmatch(rb'"(?:[^"]++|"")*+', lines[end:]) and len(lines) < len(body)
        values = quoting._quoted_values(lines[:end])
        if not values or (end < len(lines) and not is_open):
            return None
        if is_start and (values[0].start() == 0 or any(b'""' in v[0][1:-1] for v in values)):
            return '"'
        raise BadLine(
            count_lines(lines[: values[0].start()]),
            f"has the value {values[0][0][:60].decode(errors='replace')!r}; pass quote='\"' if the "
            "quotes only enclose it, or quote=None if they are part of the text",
        )

    def options(self) -> Any:
        from pyarrow import csv

        return csv.ParseOptions(
            delimiter=self.delimiter,
            quote_char=self.quote or False,
            newlines_in_values=True,
            ignore_empty_lines=self.null_row != 1,
        )

    def header_size(self, start: bytes, has_names: bool, keeps_blanks: bool) -> int:
        skipped = self._skipped(start, passes_blanks=has_names or not keeps_blanks)
        if not has_names or skipped == len(start):
            return skipped
        header = self._record().match(start, skipped)
        assert header is not None
        return header.end()

    def names(self, header: bytes) -> list[str]:
        from pyarrow import csv

        line = self._unspaced(header[self._skipped(header) :])
        if not line:
            return []
        read = csv.ReadOptions(use_threads=False, block_size=len(line) + 2)
        try:
            table = csv.read_csv(pa.BufferReader(line + b"\n"), read, self.options())
        except pa.ArrowInvalid as error:
            raise BadLine(-1, f"is not a header ({error}); check {self}") from None
        return [name.strip() for name in table.schema.names]

    def whole_records(self, data: bytes) -> int:
        end = len(data)
        while True:
            end = data.rfind(b"\n", 0, end) + 1 or data.rfind(b"\r", 0, max(end - 1, 0)) + 1
            sound = self._sound_until(data[:end])
            if sound == end or self._pattern(rb"Q(?:[^Q]++|QQ)*+Q").match(data, sound, end):
                return end  # The parser reports a quote that closes too early or late.
            end = sound

    def check_quotes(self, piece: bytes) -> None:
        """Raise at a stray quote, after which pyarrow would take whole rows for one value."""
        if self.may_quote and b'"' in piece:
            self._usual_quote(piece, is_start=False)
        for value in self._quoted_values(piece) if self.seems_quoted else ():
            if b"\t" in value[0] and count_lines(value[0]):
                raise BadLine(
                    count_lines(piece[: value.start()]),
                    "opens a quote that takes in what may be further rows; pass quote='\"' if they "
                    "are one value, or quote=None if quotes are part of the text",
                )
        if (end := self._sound_until(piece)) < len(piece):
            raise BadLine(
                count_lines(piece[:end]),
                "opens a quote that does not close at the end of its value; pass quote=None if "
                "quotes are part of the text"
                + ("" if self.multiline else ", or multiline=True if values hold line breaks"),
            )

    def tidied(self, piece: bytes) -> bytes:
        """Empty the lines that have only spaces and delimiters, as spreadsheets mean them.

        A row of nulls stays, and every line keeps its number.
        """
        piece = self._unspaced(piece)
        if not self._pattern(_BLANK).search(b"\n" + piece):
            return piece
        mark = (self.delimiter or ",").encode()

        def kept(found: re.Match[bytes]) -> bytes:
            marks = found[0].count(mark)
            return found[1] or mark * (marks if marks + 1 == self.null_row else 0)

        blank = rb"(?<![^\r\n])[ \tD]++(?![^\r\n])"
        return self._pattern(rb"(%b)|%b" % (self._quoted(), blank)).sub(kept, piece)

    def _unspaced(self, piece: bytes) -> bytes:
        mark = (self.delimiter or ",").encode()
        if not self.spaced:
            return piece
        if not self.quote or self.quote.encode() not in piece:
            return piece.replace(mark + b" ", mark)
        value = rb"Q(?:[^Q]++|QQ)*+Q"
        return self._pattern(rb"(%b)|(?<=D) (%b)?" % (self._quoted(), value)).sub(rb"\1\2", piece)

    def _quoted(self) -> bytes:
        return rb"(?<![^D\r\n])Q(?:[^Q]++|QQ)*+Q" if self.quote else rb"(?!)"

    def has_null_row(self, piece: bytes) -> bool:
        empty = rb"\n[ \t]*+[\r\n]|\r[ \t]*+\r" if self.null_row == 1 else _BLANK
        if not self._pattern(empty).search(b"\n" + piece):
            return False
        marks = b"\r\n" + (self.delimiter or ",").encode()
        return any(not row[0].strip(marks) for row in self._rows(self.tidied(piece)))

    def _rows(self, piece: bytes) -> Iterator[re.Match[bytes]]:
        ends = b"" if self.null_row == 1 else b"\r\n"
        return (found for found in self._record().finditer(piece) if found[0].strip(ends))

    def line_of(self, piece: bytes, row: int) -> int:
        piece = self.tidied(piece)
        found = next(islice(self._rows(piece), row, None), None)
        return count_lines(piece[: found.start()] if found else piece)

    def _skipped(self, start: bytes, passes_blanks: bool = True) -> int:
        blanks = rb"(?:[ \t]*+[\r\n])*+" * passes_blanks
        found = re.match(rb"(?:%b){%d}%b" % (_LINE, self.skip_rows, blanks), start)
        assert found is not None
        return found.end()

    def _sound_until(self, data: bytes) -> int:
        """Return the offset of the first quote that is not closed properly, or else the length."""
        if not self.quote or self.quote.encode() not in data:
            return len(data)
        sound = rb"(?:[^Q]++|(?<=[^D\r\n])Q|Q(?:[^Q]++|QQ)*+Q(?![^D\r\n]))*+"
        found = self._pattern(sound).match(data)
        assert found is not None
        return found.end()

    def _quoted_values(self, data: bytes) -> list[re.Match[bytes]]:
        return list(self._pattern(rb"(?<![^D\r\n])Q(?:[^Q]++|QQ)*+(?:Q|\Z)").finditer(data))

    def _record(self) -> re.Pattern[bytes]:
        if not self.quote:
            return re.compile(_LINE)
        return self._pattern(rb"(?:(?<![^D\r\n])Q(?:[^Q]++|QQ)*+Q|[^\r\n])*+(?:\r\n?|\n|\Z)")

    def _pattern(self, template: bytes) -> re.Pattern[bytes]:
        """Compile `template`, with the delimiter in place of D and the quote in place of Q."""
        marks = {b"D": self.delimiter or ",", b"Q": self.quote or '"'}
        return re.compile(re.sub(rb"[DQ]", lambda mark: rb"\x%02x" % ord(marks[mark[0]]), template))
