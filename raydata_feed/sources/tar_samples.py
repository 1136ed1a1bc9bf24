"""The grouping of a tar archive's members into samples by name, and checks for ambiguous names."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from raydata_feed.errors import DataError, SchemaError
from raydata_feed.formats.tar import members
from raydata_feed.storage.clutter import NOTE, PROSE, SYSTEM_FILE
from raydata_feed.storage.file import File

LAST_DOT = "last dot"
KEY_ENDS = ("first dot", LAST_DOT)
BARE = "data"
"""This is the field of a member with no extension."""
SORTING = "make it again with tar --sort=name"
DOTS = (
    'If the dots are part of the names, pass key_until="last dot"; if they start the fields, as '
    'in WebDataset, pass key_until="first dot"'
)

_METADATA = re.compile(r"__[^/]*__(/.*)?")
_HEAD_SAMPLES, _HEAD_BYTES = 32, 2**20


class Members(NamedTuple):
    """Adjacent members with one key, which make one sample."""

    key: str
    fields: dict[str, bytes]

    @property
    def is_named_as_note(self) -> bool:
        return bool(NOTE.fullmatch(self.key.rpartition("/")[2]))

    def is_note(self, usual: Collection[str], optional: Collection[str]) -> bool:
        """Tell whether it is a README or a licence that does not look like the samples."""
        if not self.is_named_as_note:
            return False
        shared = self.fields.keys() & usual
        is_whole = shared and all(name in shared or name in optional for name in usual)
        return not is_whole and shared <= {*PROSE, BARE}


@dataclass(frozen=True)
class Naming:
    """The rules that turn a member's name into a sample's key and a field."""

    key_until: str | None
    rename: dict[str, str]
    keeps_bare: bool = True

    @property
    def bare_field(self) -> str:
        return self.rename.get("", BARE)

    def samples(self, file: File) -> Iterator[Members]:
        for key, parts in groupby(self._parts(file), itemgetter(0)):
            fields: dict[str, bytes] = {}
            for _, field, data in parts:
                if field in fields:
                    raise DataError(f"sample {key!r} of {file.path} has two files for {field!r}")
                fields[field] = data
            yield Members(key, fields)

    def head(self, files: list[File]) -> list[Members]:
        """Return the first few samples, without their bytes."""
        head: list[Members] = []
        nbytes = plain = 0
        for file in files:
            try:
                for sample in self.samples(file):
                    head.append(Members(sample.key, dict.fromkeys(sample.fields, b"")))
                    nbytes += sum(map(len, sample.fields.values()))
                    plain += not sample.is_named_as_note
                    if len(head) == _HEAD_SAMPLES or (nbytes >= _HEAD_BYTES and plain > 1):
                        return head
            except DataError:
                if not plain:
                    raise
                break  # The error is raised later, when reading reaches it.
            if plain > 1:
                break
        return head

    def usual(self, head: list[Members]) -> list[Members]:
        """Return the samples of the head that are surely data. The first decides the fields."""
        plain = [sample for sample in head if not sample.is_named_as_note] or head
        named = [sample for sample in plain if list(sample.fields) != [self.bare_field]]
        return named if 2 * len(named) >= len(plain) else [s for s in plain if s not in named]

    def _parts(self, file: File) -> Iterator[tuple[str, str, bytes]]:
        """Yield the key, field and bytes of each member."""
        split = str.rpartition if self.key_until == LAST_DOT else str.partition
        for name, data in members(file):
            name = name.removeprefix("./")
            folder, slash, base = name.rpartition("/")
            if SYSTEM_FILE.fullmatch(base) or _METADATA.fullmatch(name):
                continue
            stem, _, extension = split(base, ".") if "." in base else (base, "", "")
            if (extension := extension.lower()) or self.keeps_bare:
                yield folder + slash + stem, self.rename.get(extension, extension or BARE), data


def refuse_dotted_names(usual: list[Members], path: str) -> None:
    """Raise if dots leave the samples in doubt: `cat.1.jpg` and `cat.2.jpg` may be one or two."""
    first, *others = usual
    dotted = [name for name in first.fields if "." in name]
    stems = {name.rpartition(".")[0] for name in dotted}
    if len(stems) < 2:
        return
    has_plain = len(dotted) < len(first.fields)
    is_numbered = any(part.isdigit() for stem in stems for part in stem.split("."))
    is_repeated = any(sample.fields.keys() & dotted for sample in others)
    # True fields, such as left.png and right.png, recur in other samples. A key.json beside
    # numbered frames shows that they are one sample.
    if is_numbered:
        is_doubtful = not has_plain or (not is_repeated and len(stems) > _HEAD_SAMPLES)
    else:
        is_doubtful = not has_plain and not is_repeated and (bool(others) or len(stems) > 2)
    if is_doubtful:
        raise SchemaError(
            f"{first.key}.{dotted[0]} and {first.key}.{dotted[-1]} in {path} would be fields of "
            f"one row {first.key!r}, which has {len(first.fields):,} files. {DOTS}"
        )


class ScatterDetector:
    """A check for a key whose files lie apart, which would give several incomplete rows."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._seen: dict[str, frozenset[str]] = {}
        self._kinds: dict[frozenset[str], frozenset[str]] = {}
        """It interns the sets of fields, since `_seen` has an entry for each sample."""

    def add(self, sample: Members) -> None:
        fields = frozenset(sample.fields)
        earlier = self._seen.get(sample.key)
        # A key that comes again with the same field is another sample, as in joined archives.
        if earlier is not None and earlier.isdisjoint(fields):
            raise DataError(
                f"the files of sample {sample.key!r} do not lie together in {self._path}: its "
                f".{min(fields)} is apart from its .{min(earlier)}. Put each sample's files into "
                f"one archive, and {SORTING}"
            )
        self._seen[sample.key] = self._kinds.setdefault(fields, fields)
