"""JSON files whose records are not lines: one array, or objects that each take several lines.

Such a file's header ends with its first bracket, which tells the two apart. It is cut into pieces
just after a separator, which is the comma between two items or the brace that opens an object. A
piece is then rewritten as JSON Lines, so that one parser serves all files.
"""

import re
from itertools import pairwise

import numpy as np

from raydata_feed.columns.types import Array
from raydata_feed.sources.json_syntax import outline
from raydata_feed.sources.text import BadLine

ITEM_FIELD = "text"
"""This field holds the items of an array of strings or other values, as in `datasets`."""

_ARRAY = re.compile(
    rb'\s*+\[(?=\s*+(?:[][{"]|(?:[\d.eE+-]++|true|false|null|NaN|-?Infinity)\s*+[],]|\Z))'
)
_OPEN_OBJECT = re.compile(rb'\s*+\{(?=(?:[^\r\n]*[\[{,:])?[ \t]*+[\r\n]++(?:[ \t]++\S|["}]))')
"""Its first line leaves the object open, and the next goes on with it and starts no other."""
_BREAKS_AS_TABS = bytes.maketrans(b"\r\n", b"\t\t")
_BLANK = re.compile(rb"\s*+")
_CUT = "ends before its JSON does, so the file is cut or has a bracket or quote that never closes"


def header_size(start: bytes) -> int:
    """Return where the first bracket of such a file ends, or 0 if the file has JSON Lines."""
    found = _ARRAY.match(start) or _OPEN_OBJECT.match(start)
    return found.end() if found else 0


def may_be_a_broken_line(start: bytes) -> bool:
    """Tell whether a file that opens like an array may be JSON Lines with a bad first line."""
    first, _, rest = start.lstrip().partition(b"\n")
    return first.rstrip()[-1:] not in b"[," and rest.startswith(b"{")


def is_array(header: bytes) -> bool:
    return header.endswith(b"[")


def is_document(header: bytes) -> bool:
    return header.endswith((b"[", b"{"))


def whole_records(header: bytes, data: bytes) -> int:
    """Return where the last separator of `data` ends, or 0 if it has none."""
    separators, _ = _separators(header, data)
    return int(separators[-1]) + 1 if len(separators) else 0


def require_end(header: bytes, last_piece: bytes) -> None:
    """Raise if a file's last piece ends with a separator, as only an earlier piece may."""
    if is_document(header) and last_piece.rstrip()[-1:] in b",{":
        raise BadLine(last_piece.rstrip().count(b"\n"), _CUT)


def as_lines(header: bytes, piece: bytes, wraps_items: bool) -> bytes:
    """Return a piece with one record on each line.

    With `wraps_items`, each item of an array becomes an object's `ITEM_FIELD`.
    """
    if not is_document(header):
        return piece
    separators, end = _separators(header, piece)
    # A tab, like a line break, is a space between values and an error inside a string.
    text = piece.translate(_BREAKS_AS_TABS)
    if is_array(header):
        if end is None and not (len(separators) and separators[-1] == len(piece.rstrip()) - 1):
            raise BadLine(piece.rstrip().count(b"\n"), _CUT)
        if end is not None and piece[end:].rstrip() != b"]":
            problem = "closes the array, but the file goes on; it must be one array, or have an "
            raise BadLine(piece.count(b"\n", 0, end), f"{problem}object on each line")
        lines = np.frombuffer(text, np.uint8)[:end].copy()
        lines[separators] = ord("\n")
        if not wraps_items:
            return lines.tobytes()
        start, items = b'{"%s":' % ITEM_FIELD.encode(), lines.tobytes().split(b"\n")
        return b"\n".join(start + item + b"}" if item.strip() else b"" for item in items)
    bounds = pairwise([-1, *separators.tolist(), len(text)])
    return b"\n".join(b"{" + text[start + 1 : stop] for start, stop in bounds).removesuffix(b"\n{")


def line_in(header: bytes, piece: bytes, line: int) -> int:
    """Return the index of the piece's own line on which that line of `as_lines` starts."""
    if not is_document(header):
        return line
    start = int(_separators(header, piece)[0][line - 1]) + 1 if line else 0
    if is_array(header) and (blank := _BLANK.match(piece, start)):
        start = blank.end()
    return piece.count(b"\n", 0, start)


def _separators(header: bytes, data: bytes) -> tuple[Array, int | None]:
    """Return the offsets of the separators, and that of the array's end if `data` has it."""
    found, separator = [np.zeros(0, np.int64)], ord("," if is_array(header) else "{")
    for offsets, marks, depths in outline(data):
        found.append(offsets[(depths == 0) & (marks == separator)])
        if is_array(header) and (depths < 0).any():
            end = int(offsets[(depths < 0).argmax()])
            return np.concatenate([*found[:-1], found[-1][found[-1] < end]]), end
    return np.concatenate(found), None
