"""Numbers in CSV that pyarrow would refuse or misread: `12.0`, `0x1F` and `12.500`."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.decimals import whole_numbers
from raydata_feed.columns.misfit import Misfit
from raydata_feed.errors import SchemaError
from raydata_feed.sources.csv_types import IS_NULL, LineOf, matches
from raydata_feed.sources.text import BadLine

GROUPED = r"^\s*[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?\s*$"
"""It matches a number with points between its thousands."""
_EITHER = r"^\s*[-+]?[1-9]\d{0,2}\.\d{3}\s*$"
_HEXADECIMAL = r"^0[xX][0-9a-fA-F]{1,32}$"


def numbers_of(texts: Any, kind: Any, decimal: str, is_declared: bool) -> Any:
    """Parse strings as numbers of an Arrow type, or raise `Misfit` for the first that is not one.

    A column that is declared as integers may also have `12.0`, `1.2e1` and `0xC`.
    """
    import pyarrow.compute as pc

    plain = pc.if_else(pc.match_substring_regex(texts, IS_NULL), None, pc.utf8_trim(texts, " \t"))
    if decimal == ",":
        is_grouped = pc.match_substring_regex(plain, GROUPED)
        plain = pc.if_else(is_grouped, pc.replace_substring(plain, ".", ""), plain)
    if decimal != ".":  # Any point that is left must make its value fail to parse.
        plain = pc.replace_substring(pc.replace_substring(plain, ".", "?"), decimal, ".")
    if is_declared and pa.types.is_integer(kind):
        if pc.any(pc.match_substring_regex(plain, _HEXADECIMAL)).as_py():
            plain = pa.array(list(map(_in_base_ten, plain.to_pylist())), pa.string())
        return whole_numbers(plain, np.dtype(str(kind)))
    try:
        return plain.cast(kind)
    except pa.ArrowInvalid:
        raise Misfit(_first_misfit(plain, kind), "no number") from None


def _in_base_ten(text: str | None) -> str | None:
    return str(int(text, 16)) if text and re.match(_HEXADECIMAL, text) else text


def _first_misfit(texts: Any, kind: Any) -> int:
    start, stop = 0, len(texts)
    while stop - start > 1:
        middle = (start + stop) // 2
        try:
            texts[start:middle].cast(kind)
            start = middle
        except pa.ArrowInvalid:
            stop = middle
    return start


def shows_decimal_point(texts: Any) -> bool:
    """Tell whether a column of numbers has a point that cannot be a thousands separator."""
    has_point = matches(texts, r"^\s*[-+]?\d*\.\d+([eE][-+]?\d+)?\s*$")
    return bool((has_point & ~matches(texts, _EITHER)).any())


def refuse_unclear_points(columns: Mapping[str, Any], delimiter: str, line_of: LineOf) -> None:
    """Raise if a number such as `12.500` could mean either 12.5 or 12500.

    Where commas do not separate the values, they may be the decimal mark. That is usual with
    semicolons. With other delimiters, it raises only for a trailing zero in a column that also has
    a number with no point, which a writer of decimals would not produce.
    """
    if any(map(shows_decimal_point, columns.values())):
        return
    for name, texts in columns.items():
        is_unclear = matches(texts, _EITHER)
        if delimiter != ";":
            has_bare = matches(texts, r"^\s*[-+]?[1-9]\d{0,2}\s*$").any()
            is_unclear = is_unclear & matches(texts, r"0\s*$") & has_bare
        if is_unclear.any():
            text = texts[row := int(is_unclear.argmax())].as_py().strip()
            raise BadLine(
                line_of(row),
                f'has {text} in field {name!r}, which is ambiguous; pass decimal="," if it is '
                f'{text.replace(".", "")}, or decimal="." if it is {float(text)}',
                SchemaError,
            )
