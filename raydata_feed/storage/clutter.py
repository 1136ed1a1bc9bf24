"""The rules that tell data from the other files that programs and people leave in a folder."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from raydata_feed.errors import ArgumentError

SYSTEM_FILE = re.compile(r"\..*|.*_\$folder\$|_SUCCESS|__MACOSX|Thumbs\.db|[Dd]esktop\.ini")
"""It matches hidden names, and those that Hadoop and desktops leave. They are never data."""
NOTE = re.compile(r"(README|LICEN[CS]E)(\.\w+)?")
"""Such a file is a note, unless it looks like the data around it."""
PROSE = ("", "txt", "md", "rst")
"""Notes have these extensions."""

_WORKING = (
    r"_(te?mp|committed|started|unfinished-)[^=]*"
    r"|_(delta_log|change_data|symlink_format_manifest|impala_insert_staging|checkpoints?|logs)"
    r"|_((common_|spark_)?metadata|manifest|schema|stats|index|info)(\.\w+)?"
)
"""It matches the working files of Spark, Delta, Hive and this library, but not `_key=value`.

A name of that form is a Hive partition.
"""


@dataclass(frozen=True)
class Clutter:
    """The rules for what one kind of source ignores in a folder or a glob."""

    names: re.Pattern[str]
    """Files and folders with these names are never looked at."""
    has_one_format: bool
    """Whether all data is in one format. If so, a leading `_` may mean that a name is hidden."""
    marks: re.Pattern[str] | None = None
    """The source wants to see these names, although the other rules would ignore them."""

    def also(self, names: str) -> "Clutter":
        """Return rules that also ignore the names which match this regular expression."""
        return replace(self, names=re.compile(f"{self.names.pattern}|{names}"))

    def hides(self, name: str) -> bool:
        return bool(self.names.fullmatch(name)) and not self._is_mark(name)

    def data_among(self, infos: list[Any], root: str, pattern: Sequence[str] = ()) -> list[Any]:
        """Leave out notes and checksums. `pattern` has the parts of the glob below `root`."""
        asks_for_notes = bool(pattern) and pattern[-1].startswith(("README", "LICEN"))
        data, notes, checksums, underscored = [], [], [], []
        for info in infos:
            name = info.base_name
            if name.endswith(".crc"):
                checksums.append(info)
            elif NOTE.fullmatch(name) and not asks_for_notes:
                notes.append(info)
            elif self.has_one_format and self._is_underscored(info.path[len(root) :], pattern):
                underscored.append(info)
            else:
                data.append(info)
        if self.has_one_format:
            return _tables(data, notes, underscored, pattern)
        paths = {info.path for info in infos} if checksums else ()
        data += [info for info in checksums if info.path.removesuffix(".crc") not in paths]
        return data + _alike(notes, data, root, is_asked=bool(pattern) and "." in pattern[-1])

    def _is_mark(self, name: str) -> bool:
        return bool(self.marks and self.marks.fullmatch(name))

    def _is_underscored(self, path: str, pattern: Sequence[str]) -> bool:
        return "/_" in path and any(
            name.startswith("_") and "=" not in name and name not in pattern
            for name in path.split("/")
            if not self._is_mark(name)
        )


CLUTTER = Clutter(SYSTEM_FILE, has_one_format=False)
NOT_A_TABLE = Clutter(SYSTEM_FILE, has_one_format=True).also(_WORKING)


def _extension(info: Any) -> str:
    return str(posixpath.splitext(info.base_name)[1][1:].lower())


def _tables(
    data: list[Any], notes: list[Any], underscored: list[Any], pattern: Sequence[str]
) -> list[Any]:
    """Add the notes and underscored files whose extension is that of most of the bytes."""
    if not notes and not underscored:
        return data
    sizes: Counter[str] = Counter()
    for info in data or [*underscored, *(note for note in notes if _extension(note) not in PROSE)]:
        sizes[_extension(info)] += info.size or 0
    usual = max(sizes, key=sizes.__getitem__, default="")
    notes = [info for info in notes if _extension(info) == usual and usual not in PROSE]
    underscored = [info for info in underscored if _extension(info) == usual and usual]
    if any(part.startswith(("_", "[!.]")) for part in pattern):
        return data + notes + underscored
    # A manifest says for itself which files are data.
    is_decided = any(part.startswith("[!_]") for part in pattern) or any(
        info.base_name == "manifest.json" for info in data
    )
    if underscored and not is_decided:
        way = "put {} before a * of the pattern" if pattern else "add /{}* to the folder's path"
        raise ArgumentError(
            f"{underscored[0].path} looks like data, but Spark and pyarrow take a name that "
            f"starts with _ for hidden. To read such files, {way.format('[!.]')}; to leave them "
            f"out, {way.format('[!_]')}"
        )
    return data + notes


def _alike(notes: list[Any], data: list[Any], root: str, is_asked: bool) -> list[Any]:
    """Return the notes that share an extension with data; at the top, with data that lies there."""
    if not notes or (is_asked and not data):
        return notes
    anywhere = set(map(_extension, data))
    at_top = {_extension(info) for info in data if posixpath.dirname(info.path) == root}
    return [
        info
        for info in notes
        if _extension(info) in (at_top if posixpath.dirname(info.path) == root else anywhere)
    ]
