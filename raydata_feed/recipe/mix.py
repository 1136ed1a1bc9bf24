"""`mix` as a source: its feeds, their shares and their common fields."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, Self

import numpy as np

from raydata_feed.columns.arrays import as_array
from raydata_feed.columns.block import Block
from raydata_feed.columns.column import offsets_of
from raydata_feed.columns.types import Array, Schema
from raydata_feed.errors import ArgumentError, ArgumentTypeError, FeedWarning, SchemaError
from raydata_feed.plan.keys import KeyPurpose, key_of, key_of_name, keys_of
from raydata_feed.plan.mixing import shares_of, turns_between
from raydata_feed.primitives.arguments import whole_number
from raydata_feed.recipe.recipe import Composed, Recipe


class Mixed(Composed):
    access = "mixed"
    method = "mix"
    repeats_rows = True
    num_rows: int

    def __init__(self, parts: Mapping[Any, Recipe], weights: Sequence[float], rows: int) -> None:
        """The keys of `parts` are the feeds' names, or else their places in a list."""
        self.parts, self._weights = tuple(parts.values()), weights
        self.labels = tuple(map(repr, parts))
        self.names = tuple(map(str, parts))
        self.is_named = all(isinstance(name, str) for name in parts)
        self.part_keys = tuple(key_of_name(n) if isinstance(n, str) else n for n in parts)
        self._share_out(rows)
        ranges = [part.source.id_range for part in self.parts]
        self._first_ids = None if None in ranges else offsets_of(ranges)
        self.id_range = None if self._first_ids is None else int(self._first_ids[-1])
        schemas = [part.plain_schema() or {} for part in self.parts]
        schema = self.schema_of(schemas)
        self.schema = schema if all(schemas) else None

    @classmethod
    def of(cls, feeds: Sequence[Recipe] | Mapping[str, Recipe], weights: Any, rows: Any) -> "Mixed":
        """Check the arguments of `mix`, and return its source."""
        keyed: dict[Any, Recipe]
        if isinstance(feeds, Mapping):
            keyed = _by_name(feeds, weights)
            weights = [weights[name] for name in keyed]
        else:
            keyed, weights = dict(enumerate(feeds)), as_array(weights)
        parts = list(keyed.values())
        given = list(weights) if isinstance(weights, list | tuple | np.ndarray) else []
        are_numbers = all(isinstance(w, Real) and 0 <= float(w) < math.inf for w in given)
        if len(given) != len(parts) or not are_numbers or not any(given):
            form = "dict" if isinstance(feeds, Mapping) else "list"
            raise ArgumentError(
                f"weights must be a {form} with a number from 0 up for each of the {len(parts)} "
                f"feeds, not all 0; but it has {repr(weights)[:80]}"
            )
        if rows is None:
            counts = [part.num_rows for part, weight in zip(parts, given, strict=True) if weight]
            if None in counts:
                unknown = next(
                    p for p, w in zip(parts, given, strict=True) if w and p.num_rows is None
                )
                raise ArgumentError(
                    f"mix needs rows=, the length of an epoch, since only reading can tell how "
                    f"many rows {unknown} has"
                )
            rows = sum(filter(None, counts))
        mix = cls(keyed, list(map(float, given)), whole_number("rows", rows, bits=48))
        if unread := [n for n, share in enumerate(mix.shares) if rows and given[n] and not share]:
            warnings.warn(
                f"{mix._named(unread[0])} is never read, since its share of {rows:,} rows rounds "
                "to 0; raise rows=",
                FeedWarning,
                stacklevel=3,
            )
        return mix

    def _share_out(self, rows: int) -> None:
        self.num_rows, self.shares = rows, shares_of(self._weights, rows)
        for number, part in enumerate(self.parts):
            if self.shares[number] and part.num_rows == 0:
                raise self.no_rows(number)

    def with_parts(self, parts: Iterable[Recipe], fraction: float = 1.0) -> Self:
        changed = super().with_parts(parts)
        changed._share_out(self.num_rows if fraction == 1 else round(self.num_rows * fraction))
        return changed

    def __str__(self) -> str:
        more = ", ..." * (len(self.parts) > 3)
        return f"mix({', '.join(map(str, self.parts[:3]))}{more})"

    def settings(self) -> str:
        return f"rows={self.num_rows} shares={list(self.shares)}"

    @property
    def turn_seed(self) -> int | None:
        """The seed of the order of the feeds' turns. With no shuffled feed, that is fixed."""
        members = (member for part in self.parts for member in part.family())
        seeds = [member.shuffle.seed for member in members if member.shuffle]
        return key_of(*seeds) >> 32 if seeds else None

    def turns(
        self, epoch: int, start: int, stop: int, are_even: bool = False
    ) -> tuple[Array, Array]:
        """Return what `turns_between` does for that epoch. State version 1 had even turns."""
        keys = None
        if not are_even and (seed := self.turn_seed) is not None:
            keys = keys_of(key_of(KeyPurpose.TURNS, seed, epoch), np.array(self.part_keys))
        return turns_between(self.shares, start, stop, keys)

    def given(self, epoch: int, place: int, are_even: bool = False) -> list[int]:
        """Return how many rows each feed has given in the epoch before that place."""
        if not place:
            return [0] * len(self.parts)
        return list(self.turns(epoch, place, place, are_even)[0].tolist())

    def ids_of(self, part: int, ids: Array) -> Array:
        """Return the ids in the mix of rows that have these ids in that feed."""
        if self._first_ids is not None:
            return ids + int(self._first_ids[part])
        # Ids that encode a very high chunk wrap round, since a negative one would mean padding.
        count = len(self.parts)
        return np.asarray(ids % ((2**63 - 1) // count) * count + part)

    def name_row(self, row_id: int) -> str:
        own, part = divmod(row_id, len(self.parts))
        if self._first_ids is not None:
            part = int(self._first_ids.searchsorted(row_id, "right")) - 1
            own = row_id - int(self._first_ids[part])
        return f"{self.parts[part].source.name_row(own)} of feed {self.labels[part]} of the mix"

    def no_rows(self, part: int) -> ArgumentError:
        """Return the error for a feed that has a share and no row."""
        return ArgumentError(
            f"{self._named(part)} has no row, but the mix needs {self.shares[part]:,} from it; "
            "leave it out, give it the weight 0, or split a feed that is so small before the mix"
        )

    def schema_of(self, schemas: Sequence[Schema]) -> Schema:
        known = [(self._named(number), schema) for number, schema in enumerate(schemas) if schema]
        (first_name, first), *others = known or [("", {})]
        for other_name, other in others:
            faults = [
                f"{name!r} is {first.get(name, 'missing')} in the first and "
                f"{other.get(name, 'missing')} in the second"
                for name in {**first, **other}
                if first.get(name) != other.get(name)
            ]
            if faults:
                raise SchemaError(
                    f"mix needs one schema, but {first_name} and {other_name} disagree: "
                    f"{'; '.join(faults)}. Make them agree with select, map or schema="
                )
        return first

    def first_rows(self, parts: Sequence[Iterator[Block]], schema: Schema) -> Iterator[Block]:
        for number, blocks in enumerate(parts):
            for block in filter(len, blocks):
                columns = {name: block.columns[name] for name in schema}
                yield Block(columns, self.ids_of(number, block.ids))

    def _named(self, part: int) -> str:
        return f"feed {self.labels[part]}, {self.parts[part]},"


def _by_name(feeds: Mapping[str, Recipe], weights: Any) -> dict[str, Recipe]:
    """Sort the feeds by name, so that the order in which they are written changes no batch."""
    if not all(isinstance(name, str) and name for name in feeds):
        raise ArgumentTypeError(f"the names of a mix's feeds must be text, not {list(feeds)!r:.80}")
    if not isinstance(weights, Mapping) or weights.keys() != feeds.keys():
        raise ArgumentError(
            f"weights must be a dict with the feeds' names, {list(feeds)!r:.200}; but it is "
            f"{weights!r:.200}"
        )
    return {name: feeds[name] for name in sorted(feeds)}
