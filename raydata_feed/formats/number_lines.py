"""Parsing a text file of numbers separated by spaces or commas, keeping their line numbers."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raydata_feed.columns.arrow import from_arrow
from raydata_feed.columns.cast import cast_numbers
from raydata_feed.columns.column import offsets_of
from raydata_feed.columns.mismatch import Mismatch
from raydata_feed.columns.types import Array
from raydata_feed.errors import DataError

_EXACT = 2**53


@dataclass(frozen=True, eq=False)
class NumberLines:
    """Row i is the i-th line that is not blank, and holds `values[offsets[i]:offsets[i + 1]]`."""

    path: str
    values: Array
    offsets: Array
    lines: Array
    is_ended: bool
    """This says whether the text ends with white space, so that its last number is surely whole."""

    @classmethod
    def parse(cls, texts: Iterable[str], path: str) -> "NumberLines":
        """Parse a file that is given in pieces, each of which but the last ends with a line."""
        parts, first, is_ended = [_parse("", path, 1)[:3]], 1, False
        for text in filter(None, texts):
            *part, count = _parse(text, path, first)
            parts.append(tuple(part))
            first, is_ended = first + count, text[-1].isspace()
        values, counts, lines = map(np.concatenate, zip(*parts, strict=True))
        return cls(path, values, offsets_of(counts), lines, is_ended)

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def counts(self) -> Array:
        return np.diff(self.offsets)

    def fault(self, row: int, problem: str) -> DataError:
        return DataError(f"line {self.lines[row]} of {self.path} {problem}")

    def whole(self, indices: Array, what: str) -> Array:
        """Return the values at those indices as int64."""
        values = self.values[indices]
        if (
            wrong := np.flatnonzero(~(np.abs(values) < _EXACT) | (values != np.floor(values)))
        ).size:
            row = int(self.offsets.searchsorted(indices.flat[wrong[0]], "right")) - 1
            raise self.fault(row, f"has {values.flat[wrong[0]]:g} for {what}, not a whole number")
        return values.astype(np.int64)

    def floats(self, indices: Array) -> Array:
        """Return the values at those indices as float32."""
        try:
            return cast_numbers(self.values[indices], np.dtype(np.float32))
        except Mismatch as mismatch:
            row = int(self.offsets.searchsorted(indices[mismatch.row, 0], "right")) - 1
            raise self.fault(row, f"has {mismatch.found}, which is too large for float32") from None

    def table(self, width: int | None = None) -> Array:
        """Return the indices of all values by row. Rows must have `width`, or the usual count."""
        counts = self.counts
        width = width or usual(counts)
        if (wrong := np.flatnonzero(counts != width)).size:
            row = int(wrong[0])
            cut = "; the file may be cut" * (row == len(self) - 1)
            raise self.fault(row, f"has {counts[row]} number(s), not {width}{cut}")
        return np.arange(len(self.values)).reshape(len(self), width)


def _parse(text: str, path: str, first: int) -> tuple[Any, ...]:
    """Parse the lines that begin with number `first`.

    It returns the numbers; for each line that is not blank, how many it has and its line number;
    and the count of all lines.
    """
    lines = pa.array(text.replace(",", " ").splitlines(), pa.large_string())
    lines = pc.utf8_trim_whitespace(lines)
    filled = np.flatnonzero(np.asarray(pc.binary_length(lines)))
    words = pc.utf8_split_whitespace(lines.take(filled))
    counts, words = np.asarray(pc.list_value_length(words)), words.flatten()
    try:
        return np.asarray(from_arrow(words.cast(pa.float64()))), counts, filled + first, len(lines)
    except pa.ArrowInvalid:
        at = _first_fault(words)
        line = filled[offsets_of(counts).searchsorted(at, "right") - 1] + first
        shown = repr(words[at].as_py()[:40])
        raise DataError(f"line {line} of {path} has {shown}, which is not a number") from None


def usual(counts: Array) -> int:
    """Return the most common count, or the first of several equally common ones."""
    values, firsts, times = np.unique(counts, return_index=True, return_counts=True)
    return int(values[np.lexsort((firsts, -times))[0]]) if len(values) else 1


def _first_fault(words: Any) -> int:
    start, stop = 0, len(words)
    while stop - start > 1:
        middle = (start + stop) // 2
        try:
            words[start:middle].cast(pa.float64())
            start = middle
        except pa.ArrowInvalid:
            stop = middle
    return start
