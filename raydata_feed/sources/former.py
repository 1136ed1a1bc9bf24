"""The `schema=` that a source may have had when a state of version 1 was saved.

Some values that the first release changed silently now need a declaration. Adding it changes the
source's identity, but neither its rows nor their order, so the old state must still resume.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import combinations, product

from raydata_feed.columns.fit import Declared
from raydata_feed.columns.types import Dense, FieldType, Sequence, dense

Earlier = Mapping[str, list[FieldType | None]]
"""It has the types that each field may have been declared as before. None means undeclared."""

_INT64 = dense("int64")
_WIDE_NUMBERS = _INT64, dense("uint64"), dense("float64")


def former_declarations(declared: Declared, earlier: Earlier) -> Iterator[Declared]:
    """Yield each declaration that differs from this one only as `earlier` allows, likeliest first.

    There may be very many, so the caller must set a limit.
    """
    names = [name for name, kinds in earlier.items() if kinds]
    for count in [len(names), *range(1, len(names))] if names else ():
        for changed in combinations(names, count):
            choices = product(*(earlier[name] for name in changed))
            # Of the ways to change several fields, only the first is tried: it has each undeclared.
            for kinds in choices if count == 1 else [next(choices)]:
                types = {**declared.types, **dict(zip(changed, kinds, strict=True))}
                yield replace(declared, types={n: k for n, k in types.items() if k is not None})


def earlier_numbers(kind: FieldType, is_inferred_alike: bool) -> list[FieldType | None]:
    """Return the earlier declarations of a field of 64-bit numbers, under which it was as large.

    `is_inferred_alike` tells whether the field has such numbers also when it is not declared.
    """
    if (whole := _as_int64(kind)) is None:
        return []
    undeclared: list[FieldType | None] = [None] if is_inferred_alike else []
    return undeclared if whole == kind else [*undeclared, whole]


def _as_int64(kind: FieldType) -> FieldType | None:
    if isinstance(kind, Sequence):
        item = _as_int64(kind.item)
        return None if item is None else Sequence(item)
    return _INT64 if isinstance(kind, Dense) and kind in _WIDE_NUMBERS else None
