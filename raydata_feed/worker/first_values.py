"""The schema of the first results of user code, of which as few are taken as show the types."""

from collections.abc import Iterable
from typing import Any

from raydata_feed.columns.fit import Declared, Sample, schema_of_columns, schema_of_samples
from raydata_feed.columns.infer import PROBE_LIMIT, PROBE_ROWS, TypeInferrer
from raydata_feed.columns.types import Schema


def schema_of_first_samples(
    parts: Iterable[tuple[list[Sample], int]], declared: Declared, origin: str
) -> Schema:
    """Return the schema. Each part is some samples, and how many rows it took to make them."""
    evidence: dict[str, TypeInferrer] = {}
    keys: dict[str, None] = {}
    count, spent = 0, 0
    for samples, cost in parts:
        for sample in samples:
            keys |= dict.fromkeys(sample)
            for name in keys.keys() | declared.fills.keys():
                if name not in declared.types:
                    evidence.setdefault(name, TypeInferrer(declared.fills.get(name))).add(
                        sample.get(name)
                    )
        count, spent = count + len(samples), spent + cost
        enough = count >= PROBE_ROWS and all(field.is_enough for field in evidence.values())
        is_all_seen = declared.types.keys() <= keys.keys() | declared.fills.keys()
        if (enough and is_all_seen) or (count and spent >= PROBE_LIMIT):
            break
    seen = {name: field.type for name, field in evidence.items()}
    return schema_of_samples(keys if count else None, seen, declared, origin)


def schema_of_first_columns(
    batches: Iterable[dict[str, Any]], declared: Declared, origin: str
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
                n: TypeInferrer(declared.fills.get(n)) for n in lists if n not in declared.types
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
