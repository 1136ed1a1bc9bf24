"""What the first lines of a CSV file show of its shape: its delimiter, and a title above it."""

import re
from collections import Counter

DELIMITERS = ",\t;|"
_LINES_SEEN = 40
_FEWEST_RECORDS = 2


def find_title(body: bytes) -> tuple[int, str] | None:
    """Return the line count above the table and its delimiter, if the first line seems a title.

    The table starts with the first line that fills as many cells as most lines have.
    """
    lines, found = _first_lines(body), []
    for mark in DELIMITERS:
        rows = [line.split(mark.encode()) for line in lines]
        filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
        widths = Counter(len(row) for row, cells in zip(rows, filled, strict=True) if cells)
        width = max(widths, key=lambda n: (widths[n], n), default=1)
        if width > 1 and width in filled:
            first = filled.index(width)
            table = [len(r) for r, cells in zip(rows[first:], filled[first:], strict=True) if cells]
            # The last line that was seen may be cut.
            if len(table) >= _FEWEST_RECORDS and set(table[: max(len(table) - 1, 2)]) == {width}:
                found.append((first, mark))
    return min(found) if found and min(found)[0] else None


def steady_delimiters(body: bytes, marks: list[str]) -> list[str]:
    """Return those of the delimiters that occur equally often in each of the first lines."""
    lines = [line for line in _first_lines(body) if line.strip()]
    lines = lines[: max(len(lines) - 1, 2)]
    return [mark for mark in marks if len({line.count(mark.encode()) for line in lines}) == 1]


def is_spaced(body: bytes, mark: str) -> bool:
    """Tell whether a space follows every delimiter of the first lines, and so belongs to it."""
    lines = [line for line in _first_lines(body) if line.replace(mark.encode(), b"").strip()]
    text = b"\n".join(lines[: max(len(lines) - 1, 2)])
    is_table = len(lines) > 1 and mark.encode() in lines[0] and not mark.isspace()
    return is_table and text.count(mark.encode()) == text.count(f"{mark} ".encode())


def _first_lines(body: bytes) -> list[bytes]:
    return re.sub(rb'"[^"\r\n]*"', b"x", body[: 2**16]).splitlines()[:_LINES_SEEN]
