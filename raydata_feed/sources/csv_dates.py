"""The `date_format=` of `read_csv`, which pyarrow applies, and the checks that it leaves out."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.errors import ArgumentError, ArgumentTypeError
from raydata_feed.sources.csv_types import IS_NULL, matches

_LAST_SPILLED_DAY = 3
"""Some releases of pyarrow read 31 February as a day of March, which is at most this one."""


def date_formats(given: Any) -> tuple[str, ...]:
    """Return a user's `date_format=` as a tuple."""
    if given is None:
        return ()
    formats = (
        tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    )
    if not formats or not all(isinstance(each, str) and "%" in each for each in formats):
        raise ArgumentTypeError(
            f'date_format must be a format such as "%d/%m/%Y", or a list of them, not {given!r}'
        )
    if any("%f" in each.replace("%%", "") for each in formats):
        raise ArgumentError(
            "date_format must not have %f, which pyarrow lacks; times in ISO form need no format, "
            "and others can be read as text and parsed in a map"
        )
    return formats


def fit_a_format(texts: Any, formats: tuple[str, ...]) -> bool:
    """Tell whether one of the formats fits all the values that are not null."""
    if not formats:
        return False
    import pyarrow.compute as pc

    texts = texts.filter(pa.array(~matches(texts, IS_NULL)))
    return any(not pc.strptime(texts, each, "s", error_is_null=True).null_count for each in formats)


def first_stray(texts: Any, formats: tuple[str, ...]) -> int | None:
    """Return the first row that fits none of the formats, if most of the values fit one."""
    import pyarrow.compute as pc

    fits = np.zeros(len(texts), bool)
    for each in formats:
        fits |= pc.strptime(texts, each, "s", error_is_null=True).is_valid().to_numpy()
    strays = ~fits & ~matches(texts, IS_NULL)
    return int(strays.argmax()) if 0 < strays.sum() <= fits.sum() else None


def first_false_date(times: Any, texts: Any, formats: tuple[str, ...]) -> int | None:
    """Return the first row whose text names a day that does not exist."""
    import pyarrow.compute as pc

    early = texts.filter(pc.less_equal(pc.day(times), _LAST_SPILLED_DAY + bool(times.type.tz)))
    for text in pc.unique(early).to_pylist():
        if _is_false(text.strip(), formats):
            return int(pc.index(texts, text).as_py())
    return None


def _is_false(text: str, formats: tuple[str, ...]) -> bool:
    for each in formats:
        try:
            datetime.strptime(text, each)
            return False
        except ValueError as error:
            if "day" in str(error) and "range" in str(error):
                return True
    return False
