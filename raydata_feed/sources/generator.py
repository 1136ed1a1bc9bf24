"""The source of `from_generator`."""

import os
from collections.abc import Iterable, Iterator, Mapping, Set
from numbers import Number
from typing import Any

from raydata_feed.columns.fit import Declared, as_columns
from raydata_feed.columns.samples import as_sample, detached
from raydata_feed.errors import ArgumentError, ArgumentTypeError
from raydata_feed.plan.selection import INDEX_BITS
from raydata_feed.sources.protocol import Streamed
from raydata_feed.sources.value_sample import sample_of_value
from raydata_feed.storage.listing import below_common_folder, one_file
from raydata_feed.storage.sampling import content_sample, spread
from raydata_feed.usercode.exclusions import Purpose
from raydata_feed.usercode.function import UserCode
from raydata_feed.usercode.path_sample import content_at

_SAMPLED_FILES = 16


class Generated(Streamed):
    """A source whose rows a user's function yields. It is called once for each shard."""

    code: UserCode

    def __init__(
        self,
        fn: Any,
        shards: Iterable[Any] | None,
        names: tuple[str, ...] | None,
        batched: bool,
        declared: Declared,
    ) -> None:
        if isinstance(fn, Iterator):
            raise ArgumentTypeError(
                "from_generator needs the generator function, not its result, since each epoch "
                "calls it again; leave out the parentheses"
            )
        if isinstance(shards, str | bytes | Set) or not isinstance(shards, Iterable | None):
            raise ArgumentTypeError(f"shards must be a list, in a fixed order, not {shards!r}")
        self.code = UserCode(fn, "from_generator", Purpose.SOURCE)
        self.shards = None if shards is None else list(shards)
        self._names, self.batched, self.declared = names, batched, declared
        self.num_shards = 1 if self.shards is None else len(self.shards)
        if names and declared.types.keys() == set(names) >= declared.fills.keys():
            # With the schema known, no probe needs to call the function.
            self.schema = {name: declared.types[name] for name in names}
        self._opened: Iterator[Any] | None = None

    def __str__(self) -> str:
        return str(self.code)

    @property
    def label(self) -> str:
        return self.code.label

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None}

    def identity(self) -> object:
        shards = self.shards and identities_of(self.shards)
        return str(self), shards, self._names, self.batched, repr(self.declared)

    def sampled_content(self) -> object:
        """Return a sample of the shards, and of the local files that they name. `fn` is not run."""
        shards = self.shards or []
        chosen = [shards[number] for number in spread(len(shards), _SAMPLED_FILES)]
        paths = [s for s in chosen if isinstance(s, str | os.PathLike) and os.path.isfile(s)]
        if all(isinstance(shard, str | os.PathLike) for shard in chosen):
            folders = [content_at(os.fspath(s), True) for s in chosen if os.path.isdir(s)]
            return content_sample([one_file(path, None) for path in paths]) + "".join(folders)
        return sample_of_value(shards)

    def held_data(self) -> list[Any]:
        return [self.shards]

    def name_row(self, row_id: int) -> str:
        shard, row = divmod(row_id, 2**INDEX_BITS)
        if self.shards is None:
            return f"row {row}"
        return f"row {row} of shard {repr(self.shards[shard])[:200]}"

    def open(self, shard: int) -> Iterator[dict[str, Any]]:
        made = self.code.fn(*([] if self.shards is None else [self.shards[shard]]))
        try:
            items = iter(made)
        except TypeError:
            raise ArgumentTypeError(f"{self} must yield, but returned {repr(made)[:60]}") from None
        if items is self._opened:
            raise ArgumentError(
                f"{self} returned the same iterator twice, so rows would be lost; make the "
                "iterator inside the function"
            )
        self._opened, maker = items, str(self)
        for item in items:
            if not self.batched:
                yield as_sample(item, self._names, maker)
            else:
                named = item if self._names is None else as_sample(item, self._names, maker)
                yield detached(as_columns(named, f"a batch from {maker}", self.declared))


def identities_of(shards: list[Any]) -> object:
    """Return what identifies the shards in a fingerprint.

    Shards are often paths, whose common folder may change, or objects with no useful `repr`.
    """
    if all(isinstance(shard, str | os.PathLike) for shard in shards):
        return below_common_folder([os.fspath(shard) for shard in shards])
    is_records = all(isinstance(shard, tuple | list | Mapping) for shard in shards)
    if is_records and len(set(map(len, shards))) == 1 and len(shards[0]) < 10:
        rows = (shard.values() if isinstance(shard, Mapping) else shard for shard in shards)
        return [identities_of(list(column)) for column in zip(*rows, strict=True)]
    return [str(s) if isinstance(s, Number | range) else type(s).__name__ for s in shards]
