"""Reading the objects on JSON lines with Python's parser, and finding the brackets of JSON text."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from raydata_feed.columns.mismatch import MOST_DEPTH, TOO_DEEP
from raydata_feed.columns.types import Array
from raydata_feed.sources.text import NOT_UTF8, BadLine

Record = dict[str, Any]

_BLOCK = 2**20
_IS_MARK = bytes(byte in b'"[]{},' for byte in range(256))
_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
_HALF_PAIR = re.compile(
    rb"\\u[dD](?:[89abAB]..(?!\\u[dD][c-fC-F])|[c-fC-F](?<![^\\]\\u[dD][89abAB]..\\u[dD].))"
)
"""It finds each escape of half a surrogate pair, and some text that only looks like one."""
_SPACE = " \t\v\f\ufeff"
_KINDS = {type(None): "null", bool: "a bool", str: "a string", list: "a list"}
_SKIP = '; mend it, or pass on_error="skip" to leave such records out'


def records(
    piece: bytes, skipped: list[BadLine] | None, parse_float: Callable[[str], Any] | None = None
) -> Iterator[tuple[int, Record]]:
    """Yield each object with the index of its line.

    A broken line is added to `skipped`, or raised if that is None.
    """
    decode = json.JSONDecoder(parse_float=parse_float).raw_decode
    may_have_halves = _HALF_PAIR.search(piece)
    for number, line in enumerate(piece.splitlines()):
        found = _objects(line, decode)
        if may_have_halves and _HALF_PAIR.search(line) and not _is_text(found):
            found = "has half of a surrogate pair, such as a cut emoji"
        if not isinstance(found, str):
            for record in found:
                yield number, record
        elif skipped is None:
            raise BadLine(number, found + _SKIP)
        else:
            skipped.append(BadLine(number, found))


def _objects(line: bytes, decode: Callable[[str, int], tuple[Any, int]]) -> list[Record] | str:
    """Return the objects of a line, or what is wrong with it. `cat` may put two on one line."""
    # Python's parser recurses in C, so it must not see a line that could overflow the stack.
    if len(line) > MOST_DEPTH and _is_too_deep(line):
        return f"has {TOO_DEEP}"
    found = []
    try:
        text, end = line.decode().strip(_SPACE), 0
        while end < len(text):
            if text[end] in _SPACE:
                end += 1
                continue
            record, end = decode(text, end)
            if type(record) is not dict:
                return f"holds {_KINDS.get(type(record), 'a number')} where an object should be"
            found.append(record)
    except UnicodeDecodeError:
        return NOT_UTF8
    except json.JSONDecodeError as error:
        if error.doc.startswith(("[{", '["')) or error.doc == "[":
            return "opens a JSON array, which only rf.read_json takes, and only as a whole file"
        near = error.doc[max(error.pos - 30, 0) : error.pos + 30]
        return f"is not JSON ({error.msg.removesuffix(' at')} near {near!r})"
    except ValueError:
        return "has a whole number with more digits than Python reads"
    return found


def _is_too_deep(line: bytes) -> bool:
    most = MOST_DEPTH + 1  # The record itself is no level of its values.
    if line.count(b"[") + line.count(b"{") <= most:
        return False
    return any(depths.max(initial=0) > most for _, _, depths in outline(line))


def _is_text(value: Any) -> bool:
    return not re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False, default=str))


def outline(data: bytes) -> Iterator[tuple[Array, Array, Array]]:
    """Yield the brackets and commas outside strings: their offsets, bytes and the depth after each.

    They come for one block of the text at a time, which bounds the memory. Nothing is validated.
    """
    if b"\\" in data:
        data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    depth, in_string = 0, False
    for start in range(0, len(data), _BLOCK):
        block = data[start : start + _BLOCK]
        offsets = np.flatnonzero(np.frombuffer(block.translate(_IS_MARK), bool))
        if not len(offsets):
            continue
        marks = np.frombuffer(block, np.uint8)[offsets]
        is_quote = marks == ord('"')
        inside = np.logical_xor.accumulate(is_quote) ^ in_string
        outside = np.flatnonzero(~(inside | is_quote))
        marks = marks[outside]
        depths = np.cumsum(_STEPS.take(marks), dtype=np.int32) + depth
        depth, in_string = int(depths[-1]) if len(depths) else depth, bool(inside[-1])
        yield offsets[outside] + start, marks, depths
