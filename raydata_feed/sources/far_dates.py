"""ISO dates that nanoseconds cannot hold. Some releases of pyarrow parse them as other dates."""

import re
from typing import Any

import pyarrow as pa

FAR_DATE = (
    r"(0\d{3}|1[0-5]\d\d|16[0-6]\d|167[0-7]|226[2-9]|22[7-9]\d|2[3-9]\d\d|[3-9]\d{3})-\d\d-\d\d"
)
"""It matches dates outside the range, and all of 1677 and 2262, the years in which that ends."""
_FIRST, _LAST = "1677-09-22", "2262-04-10"


def is_nanos(kind: Any) -> bool:
    return bool(pa.types.is_timestamp(kind) and kind.unit == "ns")


def may_hold_far_date(piece: bytes) -> bool:
    import pyarrow.compute as pc

    return bool(pc.match_substring_regex(pa.scalar(piece, pa.large_binary()), FAR_DATE).as_py())


def is_far_date(text: str) -> bool:
    date = re.match(FAR_DATE, text.strip())
    return date is not None and not _FIRST <= date[0] <= _LAST
