"""The choice of the row groups that a filter can skip, by a file's folders and statistics.

pyarrow takes a column's least and greatest value to bound all its rows. For floats they do not:
they leave out NaN, do not tell 0.0 from -0.0, and are compared with a set of values before that is
rounded to the column's type. So pyarrow is asked again with each such value substituted for the
column. A row group that could then match is doubtful, which means that only its rows can tell.
"""

import functools
import itertools
import math
import operator
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from raydata_feed.sources.parquet_footer import Footer

_MOST_COMBINATIONS = 64
"""With more combinations of values than this, it is cheaper to read the tested columns."""
_BEYOND_COMPARISONS = re.compile(r"\w\(|!=|_not|\bnan\b|\) [<=>]|[<=>] \(")
"""An expression without these has only comparisons that NaN fails and both zeros pass alike."""
_Path = tuple[str, ...]


class Pruning:
    def __init__(self, footer: Footer, partition: Mapping[str, Any], groups: set[int]) -> None:
        """Prepare to prune `groups`, which must have rows and metadata that is readable."""
        self._filled = sorted(groups)
        self._footer, self._bytes = footer, pa.py_buffer(footer.stored_bytes())
        self._partition: dict[_Path, Any] = {(key,): value for key, value in partition.items()}
        self._schema = pa.schema([*footer.schema, *((k, v.type) for k, v in partition.items())])

    def kept(self, expression: Any, known: Mapping[_Path, Any] | None = None) -> set[int]:
        """Return the row groups that pyarrow would read, if some columns had the `known` values."""
        import pyarrow.dataset as ds

        facts = [
            ds.field(*path) == value if value.is_valid else ds.field(*path).is_null()
            for path, value in {**self._partition, **(known or {})}.items()
        ]
        fragment = ds.ParquetFileFormat().make_fragment(
            self._bytes, None, functools.reduce(operator.and_, facts, ds.scalar(True))
        )
        fragment = fragment.subset(row_group_ids=self._filled)
        return {group.id for group in fragment.subset(expression, self._schema).row_groups}

    def doubtful(self, expression: Any, columns: Collection[str], pruned: set[int]) -> set[int]:
        """Return those of the row groups that pyarrow has pruned which may yet hold a match."""
        text = str(expression)
        tested = (field for field in self._footer.schema if field.name in columns)
        floats = {path: kind for path, kind in _float_columns(tested) if path[-1] in text}
        if not floats or not pruned or not _BEYOND_COMPARISONS.search(text):
            return set()
        if re.search(r"\bnan\b", text) or pa.float16() in floats.values():
            return pruned
        choices = [self._odd_values(path, kind, text, pruned) for path, kind in floats.items()]
        if math.prod(map(len, choices)) > _MOST_COMBINATIONS:
            return pruned
        doubtful: set[int] = set()
        for choice in itertools.product(*choices):
            known = {p: v for p, (v, _) in zip(floats, choice, strict=True) if v is not None}
            if known and (groups := pruned.intersection(*(where for _, where in choice))):
                doubtful |= groups & self.kept(expression, known)
        return doubtful

    def _odd_values(
        self, path: _Path, kind: Any, text: str, groups: set[int]
    ) -> list[tuple[Any, set[int]]]:
        """Return the values that statistics misjudge, each with the row groups that may hold it.

        None stands for all the other values.
        """
        is_rounded = kind != pa.float64() and "is_in(" in text
        zeros, ends = set(), dict[float, set[int]]()
        for group, (least, greatest) in self._footer.ranges(".".join(path), groups).items():
            if not (least > 0 or greatest < 0):
                zeros.add(group)
            for end in (least, greatest) if is_rounded else ():
                ends.setdefault(end, set()).add(group)
        values = [(math.nan, groups), (0.0, zeros), (-0.0, zeros), *ends.items()]
        dtype = np.dtype(f"f{kind.byte_width}")
        return [(None, groups), *((pa.scalar(dtype.type(v)), at) for v, at in values if at)]


def _float_columns(fields: Any, above: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    """Yield each float column's path and type, except in lists, by which pyarrow never prunes."""
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _float_columns(field.type, (*above, field.name))
        elif pa.types.is_floating(field.type):
            yield (*above, field.name), field.type
