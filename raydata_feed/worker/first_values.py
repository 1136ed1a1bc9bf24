"""The schema of the first results of user code, of which as few are taken as show the types."""

from collections.abc import Iterable
from typing import Any

from raydata_feed.columns.fit import Declared, Sample, schema_of_columns, schema_of_samples
from raydata_feed.columns.infer import PROBE_LIMIT, PROBE_ROWS, TypeInferrer
from raydata_feed.columns.types import Schema


class _Evidence(TypeInferrer):
    """An inferrer that looks at `rows` values at least."""

    def __init__(self, fill: Any, rows: int) -> None:
        super().__init__(fill)
        self._missing = rows

    @property
    def is_enough(self) -> bool:
        return self._missing <= 0 and super().is_enough

    def add(self, value: Any) -> None:
        super().add(value)
        self._missing -= 1


def schema_of_first_samples(
    parts: Iterable[tuple[list[Sample], int]],
    declared: Declared,
    origin: str,
    rows: int = PROBE_ROWS,
) -> Schema:
    """Return the schema, for which it keeps no sample.

    Each part is some samples, and how many rows it took to make them. A part that took none goes on
    in the next, so the search does not end there.
    """
    evidence: dict[str, TypeInferrer] = {}
    keys: dict[str, None] = {}
    count, spent = 0, 0
    for samples, cost in parts:
        for sample in samples:
            keys |= dict.fromkeys(sample)
            for name in keys.keys() | declared.fills.keys():
                if name not in declared.types:
                    if name not in evidence:
                        evidence[name] = _Evidence(declared.fills.get(name), rows)
                    evidence[name].add(sample.get(name))
        count, spent = count + len(samples), spent + cost
        if not cost:
            continue
        enough = count >= PROBE_ROWS and all(field.is_enough for field in evidence.values())
        is_all_seen = declared.types.keys() <= keys.keys() | declared.fills.keys()
        if (enough and is_all_seen) or (count and spent >= PROBE_LIMIT):
            break
    seen = {name: field.type for name, field in evidence.items()}
    return schema_of_samples(keys if count else None, seen, declared, origin)


def schema_of_first_columns(
    batches: Iterable[dict[str, Any]], declared: Declared, origin: str, rows: int = PROBE_ROWS
) -> Schema:
    """Return the schema. Arrays have a type, but lists may need several batches to show one."""
    columns: dict[str, Any] = {}
    evidence: dict[str, TypeInferrer] = {}
    for batch in batches:
        if not columns:
            declared.require_in(batch, origin)
            columns = batch
            lists = [name for name, values in batch.items() if isinstance(values, list)]
            evidence = {
                n: _Evidence(declared.fills.get(n), rows) for n in lists if n not in declared.types
            }
        for name, field in evidence.items():
            for value in batch[name] if isinstance(batch.get(name), list) else ():
                field.add(value)
        if all(field.is_enough for field in evidence.values()):
            break
    if not columns:
        return dict(declared.types)
    types = {**declared.types, **{name: field.type for name, field in evidence.items()}}
    return schema_of_columns(columns, Declared(types, declared.fills), origin)
