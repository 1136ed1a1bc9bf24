"""Several teachers' streams, cut to one batch size and combined batch by batch."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations, zip_longest
from typing import Any

import numpy as np

import raydata_feed as rf
from raydata_feed.compat.pantheon._knowledge import (
    Description,
    Header,
    Rows,
    column_of,
    levels_of,
    values_of,
)

_OPEN = "A padded width needs a variable with None there, in each schema"
_MOST_STRAYS = 2**17
"""Among n shuffled rows, two streams meet the same ones after about the square root of n."""


def require_rules(names: Mapping[str, Iterable[str]], rules: Mapping[str, str]) -> None:
    """`names` are those of each teacher."""
    first: dict[str, str] = {}
    for teacher, own in names.items():
        for name in own:
            if first.setdefault(name, teacher) != teacher and name not in rules:
                raise rf.SchemaError(
                    f"{first[name]} and {teacher} both give {name!r}; combine them with "
                    f'merge_strategy={{"{name}": "mean"}}, or rename one'
                )


def merged_description(headers: Mapping[str, Header], rules: Mapping[str, str]) -> Description:
    require_rules({teacher: header.description for teacher, header in headers.items()}, rules)
    shares: dict[str, dict[str, dict[str, Any]]] = {}
    for teacher, header in headers.items():
        for name, entry in header.description.items():
            shares.setdefault(name, {})[teacher] = entry
    return {name: _merged_entry(name, entries, rules.get(name)) for name, entries in shares.items()}


def _merged_entry(name: str, entries: dict[str, dict[str, Any]], rule: Any) -> dict[str, Any]:
    (teacher, entry), *others = entries.items()
    for other, theirs in others:
        one, two = (
            (e["shape"][1:], e["lod_level"], e["dtype"].startswith("float"))
            for e in (entry, theirs)
        )
        if one != two:
            raise rf.SchemaError(
                f"{name!r} cannot be merged: it is {entry} from {teacher}, and {theirs} from "
                f"{other}. {_OPEN}"
            )
    dtype = np.result_type(*(e["dtype"] for e in entries.values()))
    if others and dtype.kind == "f":
        dtype = np.result_type(dtype, np.float32)
    elif others:
        dtype = np.result_type(dtype, np.int64 if rule == "sum" else np.float64)
    return {**entry, "shape": list(entry["shape"]), "dtype": dtype.name}


def merged_batches(
    streams: Mapping[str, Iterable[Rows]],
    headers: Mapping[str, Header],
    rules: Mapping[str, str],
    size: int,
    drop_last: bool,
    check_order: bool,
) -> Iterator[dict[str, Any]]:
    description, teachers, done = merged_description(headers, rules), list(streams), 0
    checks = [_OrderCheck(headers, *pair) for pair in combinations(teachers, 2) if check_order]
    for each in zip_longest(*(_rebatched(stream, size) for stream in streams.values())):
        counts = [0 if rows is None else len(rows) for rows in each]
        if min(counts) != max(counts):
            short, long = (teachers[counts.index(end(counts))] for end in (min, max))
            raise rf.TeacherError(
                f"{short} ends after {done + min(counts)} rows, but {long} goes on; all teachers "
                "need the same rows, so see to their readers' drop_last"
            )
        for check in checks:
            check.see(dict(zip(teachers, each, strict=True)), done)
        done += counts[0]
        if counts[0] == size or not drop_last:
            yield {
                name: _combined(
                    name, [r.columns[name] for r in each if name in r.columns], rules, entry
                )
                for name, entry in description.items()
            }


def _combined(
    name: str, columns: list[Any], rules: Mapping[str, str], entry: dict[str, Any]
) -> Any:
    if len(columns) == 1:
        return columns[0]
    levels = levels_of(columns[0])
    if not all(all(map(np.array_equal, levels, levels_of(column))) for column in columns):
        raise rf.SchemaError(f"{name!r} cannot be merged, since its sequences differ in length")
    shapes = [values_of(column).shape for column in columns]
    for size, *found in zip(entry["shape"], *shapes, strict=False):
        if size != -1 and len(set(found)) > 1:
            raise rf.SchemaError(f"{name!r} cannot be merged: its shapes are {shapes}. {_OPEN}")
    wide = np.float64 if entry["dtype"].startswith("float") else entry["dtype"]
    total = np.sum(_padded(name, list(map(values_of, columns))), axis=0, dtype=wide)
    total = total / len(columns) if rules[name] == "mean" else total
    return column_of(total.astype(entry["dtype"], copy=False), levels)


class _OrderCheck:
    """Two teachers' inputs of one name may rightly differ, as when each has its own vocabulary.

    So it is a fault only when rows that one teacher saw turn up at other places in the other's.
    """

    def __init__(self, headers: Mapping[str, Header], *teachers: str) -> None:
        one, other = (headers[teacher].inputs for teacher in teachers)
        shared = [name for name in one if name in other]
        self._places = {t: list(map(headers[t].inputs.index, shared)) for t in teachers}
        self._strays: tuple[set[int], set[int]] = set(), set()
        self._met: set[int] = set()

    def see(self, rows: Mapping[str, Rows], done: int) -> None:
        one, other = (
            rows[teacher].digests[:, places] @ (2 * np.arange(len(places)) + 1)
            for teacher, places in self._places.items()
        )
        if not (differ := one != other).any() or len(self._strays[0]) > _MOST_STRAYS:
            return
        for digests, own, theirs in ((one, *self._strays), (other, *self._strays[::-1])):
            own.update(fresh := digests[differ].tolist())
            self._met.update(theirs.intersection(fresh))
        if len(self._met) > 1:  # One may be chance.
            raise rf.TeacherError(
                f"{' and '.join(self._places)} read the same rows in different orders, as seen at "
                f"row {done + int(differ.argmax())}; give their readers one order and seed, or "
                "pass check_order=False to the student"
            )


def _rebatched(stream: Iterable[Rows], size: int) -> Iterator[Rows]:
    """A batch goes out as soon as its rows are there: the teacher's next may depend on it."""
    held: deque[Rows] = deque()
    count = 0
    for rows in stream:
        start = 0
        while start < len(rows):
            stop = min(start + size - count, len(rows))
            held.append(_cut(rows, start, stop))
            count, start = count + stop - start, stop
            if count == size:
                yield _joined(held)
                held.clear()
                count = 0
    if held:
        yield _joined(held)


def _cut(rows: Rows, start: int, stop: int) -> Rows:
    def cut(column: Any) -> Any:
        first, last, levels = start, stop, []
        for level in levels_of(column):
            levels.append(level[first : last + 1] - level[first])
            first, last = level[first], level[last]
        return column_of(values_of(column)[first:last], levels)

    return Rows({n: cut(column) for n, column in rows.columns.items()}, rows.digests[start:stop])


def _joined(parts: Sequence[Rows]) -> Rows:
    def join(name: str) -> Any:
        columns = [part.columns[name] for part in parts]
        levels = [
            np.concatenate([[0], *map(np.diff, each)]).cumsum()
            for each in zip(*map(levels_of, columns), strict=True)
        ]
        return column_of(np.concatenate(_padded(name, list(map(values_of, columns)))), levels)

    digests = np.concatenate([part.digests for part in parts])
    return Rows({name: join(name) for name in parts[0].columns}, digests)


def _padded(name: str, arrays: list[Any]) -> list[Any]:
    """With zeros, to the largest size on each axis but the first."""
    if len(shapes := {array.shape[1:] for array in arrays}) == 1:
        return arrays
    if len(set(map(len, shapes))) > 1:
        raise rf.SchemaError(f"the rows of {name!r} have the shapes {shapes}, of different ranks")
    widest = np.max(list(shapes), axis=0)
    return [np.pad(a, [(0, 0), *((0, more) for more in widest - a.shape[1:])]) for a in arrays]
