"""`Copies`, a node's copies of remote files that never change, within a limit on their size.

The copies of all folders count together. Room is made by deleting those of other folders that
nothing has used since this process began to read. So a folder that is larger than the limit keeps
the copies that it has.
"""

import contextlib
import hashlib
import os
import re
import secrets
import time
from collections.abc import Collection
from pathlib import Path

from raydata_feed.errors import FeedError, PathNotFoundError
from raydata_feed.storage.disk import locked, spare_bytes, taken_by, touch
from raydata_feed.storage.file import File
from raydata_feed.storage.folder import Folder, final_name
from raydata_feed.storage.mapping import Mapper

_COPIED_AT_ONCE = 8 * 2**20
_FOLDER = re.compile(r"[0-9a-f]{24}")


class Copies:
    """It copies the files of one remote folder to this node, and maps the copies."""

    def __init__(self, folder: Folder, limit: int, names: re.Pattern[str]) -> None:
        """Take the pattern of the files' `names`. No file with another name is ever deleted."""
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        digest = hashlib.sha256(f"{folder.filesystem.type_name} {folder.path}".encode())
        self._folder = Folder.of(Path(home, "raydata_feed", digest.hexdigest()[:24]), None)
        self._root = Path(self._folder.path).parent
        self._limit, self._names, self._since = limit, names, time.time_ns()
        self._mapper = Mapper()
        self._doubted: set[str] = set()
        self._mapped: set[str] = set()
        self._is_within_limit = False

    def map(self, file: File) -> memoryview | None:
        """Return the file's bytes, or None if this node has no room for them."""
        self._mapped.discard(file.name)
        try:
            if not self._is_within_limit:  # An earlier job may have had a higher one.
                self._reserve(None, 0)
                self._is_within_limit = True
            if not self._has(file) and not self._copy(file):
                return None
        except OSError as error:
            if isinstance(error, FeedError):
                raise
            return None
        with contextlib.suppress(PathNotFoundError):  # Another job has taken its room.
            data = self._mapper.map(self._folder.file(file.name, file.size))
            self._mapped.add(file.name)
            return data
        return None

    def is_still(self, file: File, size: int) -> bool:
        """Tell whether a mapping may be kept. That of a deleted copy would hold on to its room."""
        return file.size == size and (file.name not in self._mapped or self._has(file))

    def blames_copy(self, name: str) -> bool:
        """Delete this node's copy of a damaged file, and tell whether mapping it again may help.

        Each file gets one such chance, since the damage may be in the original.
        """
        if name in self._doubted:
            return False
        self._doubted.add(name)
        with contextlib.suppress(OSError):
            self._folder.delete(name)
        return True

    def keep_only(self, names: Collection[str]) -> None:
        """Delete this node's copies of all files but these."""
        with contextlib.suppress(OSError):
            for name in self._folder.files():
                if self._names.fullmatch(name) and name not in names:
                    self._folder.delete(name)

    def _has(self, file: File) -> bool:
        touch(path := self._folder / file.name)
        with contextlib.suppress(OSError):
            return os.stat(path).st_size == file.size
        return False

    def _copy(self, file: File) -> bool:
        partial = Path(self._folder / f".{file.name}.{secrets.token_hex(4)}.tmp")
        try:
            if not self._reserve(partial, file.size):
                return False
            with partial.open("r+b") as copy:
                for offset in range(0, file.size, _COPIED_AT_ONCE):
                    with file.open() as source:
                        data = source.read_at(_COPIED_AT_ONCE, offset)
                    copy.write(data)
            touch(str(partial))
            partial.replace(self._folder / file.name)
        finally:
            partial.unlink(missing_ok=True)
        return True

    def _reserve(self, path: Path | None, size: int) -> bool:
        """Make an empty file of that size, if there is room or idle copies can give way."""
        os.makedirs(self._folder.path, 0o700, exist_ok=True)
        with locked(str(self._root / "lock")):
            copies = sorted(self._all())
            taken = sum(each for _, each, _ in copies)
            excess = taken + taken_by(size) - min(self._limit, taken + spare_bytes(str(self._root)))
            idle = [(each, copy) for used, each, copy in copies if used < self._since]
            idle = [pair for pair in idle if not path or pair[1].parent != path.parent]
            if path and excess > sum(each for each, _ in idle):
                return False
            for each, copy in idle:
                if excess > 0:
                    copy.unlink(missing_ok=True)
                    excess -= each
            if path:
                with path.open("wb") as file:
                    file.truncate(size)
                touch(str(path))
        return True

    def _all(self) -> list[tuple[int, int, Path]]:
        """Return when each copy on this node was last used, the bytes it takes, and its path."""
        found = []
        for path in self._root.glob("*/*"):
            if _FOLDER.fullmatch(path.parent.name) and self._names.fullmatch(final_name(path.name)):
                with contextlib.suppress(FileNotFoundError):
                    status = path.stat()
                    found.append((status.st_mtime_ns, taken_by(status.st_size), path))
        return found
