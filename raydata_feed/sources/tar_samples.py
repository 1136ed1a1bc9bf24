"""How the names of a tar archive's members make samples, and the names that leave that in doubt."""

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

FIRST_DOT, LAST_DOT = KEY_ENDS = ("first dot", "last dot")
BARE = "data"
"""The field of a member with no extension."""
SORTING = "make it again with tar --sort=name"
DOTS = (
    'If the dots are part of the names, pass key_until="last dot"; if they start the fields, as '
    'in WebDataset, pass key_until="first dot"'
)

_METADATA = re.compile(r"__[^/]*__(/.*)?")
_HEAD_SAMPLES, _HEAD_BYTES = 32, 2**20


class Members(NamedTuple):
    """Neighbouring members with one key."""

    key: str
    fields: dict[str, bytes]

    @property
    def is_named_as_note(self) -> bool:
        return bool(NOTE.fullmatch(self.key.rpartition("/")[2]))

    def is_note(self, usual: Collection[str], optional: Collection[str]) -> bool:
        """Whether it is a README or a licence that does not look like the samples."""
        if not self.is_named_as_note:
            return False
        shared = self.fields.keys() & usual
        is_whole = shared and all(name in shared or name in optional for name in usual)
        return not is_whole and shared <= {*PROSE, BARE}


@dataclass(frozen=True)
class Naming:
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
                break  # Reading reports it, once it gets there.
            if plain > 1:
                break
        return head

    def usual(self, head: list[Members]) -> list[Members]:
        """Return the samples of the head that are surely data. The first decides the fields."""
        plain = [sample for sample in head if not sample.is_named_as_note] or head
        named = [sample for sample in plain if list(sample.fields) != [self.bare_field]]
        return named if 2 * len(named) >= len(plain) else [s for s in plain if s not in named]

    def _parts(self, file: File) -> Iterator[tuple[str, str, bytes]]:
        """The key, field and bytes of each file."""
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
    """`cat.1.jpg` and `cat.2.jpg` may be two samples, or two frames of one."""
    first, *others = usual
    dotted = [name for name in first.fields if "." in name]
    stems = {name.rpartition(".")[0] for name in dotted}
    if len(stems) < 2:
        return
    has_plain = len(dotted) < len(first.fields)
    is_numbered = any(part.isdigit() for stem in stems for part in stem.split("."))
    is_repeated = any(sample.fields.keys() & dotted for sample in others)
    # Fields such as left.png and right.png come again, and a key.json beside frames binds them.
    if is_numbered:
        is_doubtful = not has_plain or (not is_repeated and len(stems) > _HEAD_SAMPLES)
    else:
        is_doubtful = not has_plain and not is_repeated and (bool(others) or len(stems) > 2)
    if is_doubtful:
        raise SchemaError(
            f"{first.key}.{dotted[0]} and {first.key}.{dotted[-1]} in {path} would be fields of "
            f"one row {first.key!r}, which has {len(first.fields):,} files. {DOTS}"
        )


class Scatter:
    """Notices a key whose files lie apart, which would give several rows with some fields each."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._seen: dict[str, frozenset[str]] = {}
        self._kinds: dict[frozenset[str], frozenset[str]] = {}
        """One object for each set of fields, since there is an entry above for each sample."""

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
