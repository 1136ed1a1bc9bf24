"""The choice of each CSV column's type, and the checks for values that it would change."""

import math
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.columns.advice import declaration
from raydata_feed.columns.arrow import field_type, from_arrow, to_arrow
from raydata_feed.columns.decimals import EXACT_FLOATS, widest_integer
from raydata_feed.columns.fit import Declared
from raydata_feed.columns.infer import infer
from raydata_feed.columns.types import Array, DecimalType, Dense, FieldType, Text
from raydata_feed.errors import SchemaError
from raydata_feed.sources.far_dates import FAR_DATE, is_far_date, is_nanos
from raydata_feed.sources.text import BadLine

# These are pyarrow's nulls without the spellings of NaN, which is a float like any other.
NULLS = ["", "NA", "N/A", "n/a", "#N/A", "#NA", "NULL", "null", "None"]
IS_NULL = "^(" + "|".join(NULLS) + ")$"
NUMBER = r"^\s*[-+]?\d*\.?\d+([eE][-+]?\d+)?\s*$"
# It matches codes that parsing as a number would change: those with a leading zero, hexadecimal
# ones and telephone numbers.
_CODE = r"^\s*([-+]?0\d+|0[xX]\w+|\+\d{7,})\s*$"
_WHOLE = r"^\s*-?\d+\s*$"
_DECIMAL_COMMA = r"^\s*[-+]?[\d.'\pZ]+,[\d.,]+\s*$"
_TOTAL = re.compile(r"\s*((grand )?totals?|sum):?\s*", re.IGNORECASE)
_COMMA_THOUSANDS = r"^\s*[-+]?[1-9]\d{0,2},\d{3}((,\d{3})+|(,\d{3})*\.\d+)\s*$"
_NANOS = Dense(np.dtype("M8[ns]"))

LineOf = Callable[[int], int]
"""It maps the index of a row in a piece to the index of its line there."""


def column_type(name: str, kind: Any, texts: Any, declared: Declared, line_of: LineOf) -> Any:
    """Return the Arrow type to parse a column as. `kind` is what pyarrow inferred from `texts`."""
    wanted = declared.types.get(name)
    if wanted is None and pa.types.is_null(kind):
        wanted = infer([], declared.fills.get(name, ""))
    if wanted is not None:
        if is_nanos(kind) and wanted != _NANOS and not matches(texts, r"\.\d{7}").any():
            kind = pa.timestamp("us", kind.tz)  # Nanoseconds end in the year 2262.
        return _parsed_as(wanted, kind)
    is_null = matches(texts, IS_NULL)
    if is_nanos(kind) and first_far_date(texts) is not None:
        return pa.string()
    if pa.types.is_string(kind):
        _refuse_spoilt_numbers(name, texts, is_null, line_of)
    elif _is_number(kind) and not is_inferred_as_numbers(kind, texts):
        return pa.string()
    return kind


def is_inferred_as_numbers(kind: Any, texts: Any) -> bool:
    """Tell whether pyarrow inferred numbers, and they are neither codes nor beyond int64."""
    if pa.types.is_floating(kind) and matches(texts, f"{_WHOLE}|{IS_NULL}").all():
        return False
    return _is_number(kind) and not matches(texts, _CODE).any()


def _is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def first_far_date(texts: Any) -> int | None:
    rows = np.flatnonzero(matches(texts, FAR_DATE)).tolist()
    return next((row for row in rows if is_far_date(texts[row].as_py())), None)


def _refuse_spoilt_numbers(name: str, texts: Any, is_null: Array, line_of: LineOf) -> None:
    """Raise if a column of numbers would become text because of commas or a few stray cells."""
    is_number = matches(texts, NUMBER)
    is_other = ~is_number & ~is_null
    if not is_other.any():
        return
    if (matches(texts, _COMMA_THOUSANDS) & is_other).any():
        fix = "save the numbers without commas between their thousands"
    elif (matches(texts, _DECIMAL_COMMA) | ~is_other).all():
        fix = 'pass decimal="," if that is a decimal comma'
    elif is_number.any() and not is_other[1:].any():
        fix = (
            "if this line is the header pass skip_rows=, if it is a second header row pass names= "
            "too, mend it if the column is numbers"
        )
    elif is_number.sum() > 2 * is_other.sum():
        fix = "mend it if the column is numbers"
    else:
        return
    row = int(is_other.argmax())
    raise BadLine(
        line_of(row),
        f"has {texts[row].as_py()[:60]!r} in field {name!r}; {fix}, or read the column as text "
        f"with {declaration(name, Text())}",
        SchemaError,
    )


def may_hold_code(piece: bytes, marks: str) -> bool:
    """Tell cheaply whether a piece may hold a code such as 007, so that most need no check."""
    data = np.frombuffer(b"\n" + piece, np.uint8)
    zeros = np.flatnonzero(data[1:-1] == ord("0"))
    opens, follows = np.zeros((2, 256), bool)
    opens[list(f"\r\n\t -{marks}".encode())] = True
    follows[list(b"0123456789xX")] = True
    return b"+" in piece or bool((opens[data[zeros]] & follows[data[zeros + 2]]).any())


def refuse_codes(name: str, kind: Any, texts: Any, line_of: LineOf) -> None:
    """Raise if a column of numbers has a code such as 007.

    This is for later pieces. In the first piece, such a value makes the column text.
    """
    if (is_code := matches(texts, _CODE)).any():
        row = int(is_code.argmax())
        raise BadLine(
            line_of(row),
            f"has {texts[row].as_py()[:60]!r} in field {name!r}, which is read as numbers; keep it "
            f"as it is with {declaration(name, Text())}, or make it a number with "
            + declaration(name, field_type(kind) or Text()),
            SchemaError,
        )


def has_vast_floats(column: Any) -> bool:
    import pyarrow.compute as pc

    return column.type == pa.float64() and (pc.max(pc.abs(column)).as_py() or 0) >= EXACT_FLOATS


def refuse_rounded(name: str, texts: Any, decimal: str, line_of: LineOf) -> None:
    """Raise for a number that a float cannot hold, which is more likely an id than a measure."""
    digits, mark = r"[\d.]" if decimal == "," else r"\d", re.escape(decimal)
    vast = rf"^\s*[-+]?({digits}{{16,}}({mark}0*)?|(\d|{mark})+[eE]\+?\d{{3,}})\s*$"
    for row in np.flatnonzero(matches(texts, vast)).tolist():
        text = texts[row].as_py()
        plain = (text.replace(".", "") if decimal == "," else text).replace(decimal, ".")
        number = float(plain)
        if math.isinf(number) or ("e" not in text.lower() and Decimal(number) != Decimal(plain)):
            raise BadLine(
                line_of(row),
                f"has {text[:60]} in field {name!r}, whose other values make it floats, which "
                f"would round that; keep it with {declaration(name, Text())}, or accept that with "
                + declaration(name, Dense(np.dtype(np.float64))),
                SchemaError,
            )


def refuse_total(columns: Mapping[str, Any], declared: Declared, line_of: LineOf) -> None:
    """Raise if the last row says "Total" and holds the sum of a column, as in a spreadsheet."""
    import pyarrow.compute as pc

    rows = len(next(iter(columns.values()), ()))
    kinds = (pa.string(), pa.int64(), pa.float64()) if rows > 2 else ()
    lasts = {name: column[-1].as_py() for name, column in columns.items() if column.type in kinds}
    labels = [n for n, last in lasts.items() if isinstance(last, str) and _TOTAL.fullmatch(last)]
    if not labels or labels[0] in declared.types:
        return
    for name, last in lasts.items():
        is_number = last and type(last) in (int, float)
        if is_number and math.isclose(last, pc.sum(columns[name][:-1]).as_py() or 0, rel_tol=1e-6):
            raise BadLine(
                line_of(rows - 1),
                f"holds the total of field {name!r}; remove the line, or if it is a row like the "
                f"others, say so with {declaration(labels[0], Text())}",
            )


def matches(texts: Any, pattern: str) -> Array:
    """Return which of the Arrow strings match the regular expression."""
    import pyarrow.compute as pc

    return np.asarray(from_arrow(pc.match_substring_regex(texts, pattern)))


def _parsed_as(declared: FieldType, inferred: Any) -> Any:
    """Return the widest type of the declared kind, so that a later cast can name a bad row."""
    if isinstance(declared, DecimalType):
        return declared.arrow_type
    if not isinstance(declared, Dense):
        return pa.string()
    if declared.dtype.kind in "fc":
        return pa.float64()
    if declared.dtype.kind in "iu":
        return pa.from_numpy_dtype(widest_integer(declared.dtype))
    if pa.types.is_temporal(inferred) and declared.dtype.kind in "mM":
        return inferred
    return to_arrow(Dense(declared.dtype).empty()).type
