"""`Destination`, which manages an output folder from a job's start to its commit.

Each attempt at a job has a random name, which is in the name of all its files, so no attempt ever
writes over another's. It first puts its `_unfinished` mark in the folder. Only the files of marked
attempts are ever deleted, and never one that the manifest lists.

The latest attempt to begin has the folder's turn. Storage offers no lock, so an attempt announces
its commit and then checks its turn, while a newcomer takes the turn and then looks for
announcements. Either the first gives up, or the second leaves its files alone.
"""

import contextlib
import logging
import re
import secrets
from collections.abc import Collection

from raydata_feed.errors import DataError, FeedError, PathExistsError, StorageError
from raydata_feed.formats.manifest import (
    ATTEMPT,
    NAME,
    SHARD_NAME,
    ForeignManifestError,
    Manifest,
    read_manifest,
    unfinished_name,
)
from raydata_feed.storage.file import each_of
from raydata_feed.storage.folder import Folder, final_name

_TURN = unfinished_name("latest")
_COMMITTING = ".commit"
_WORKING_FILE = re.compile(
    rf"{unfinished_name(f'({ATTEMPT})')}(\.commit|\.(shard|pile)[-\d]+\.(json|recordio))?"
)
_MARK = "A raydata_feed job is writing here, or was interrupted. The next one clears this up.\n"
_log = logging.getLogger("raydata_feed")


def present_manifest(folder: Folder) -> tuple[bool, Manifest | None]:
    """Return whether the folder has a manifest, and its content unless it is damaged.

    Raise if the file is another program's.
    """
    if (file := folder.find(NAME)) is None:
        return False, None
    try:
        return True, read_manifest(file)
    except ForeignManifestError as error:
        raise PathExistsError(
            f"{error}. It is never replaced; move it, or write elsewhere"
        ) from None
    except DataError:
        return True, None


def refusal(folder: Folder) -> PathExistsError:
    return PathExistsError(
        f"{folder.path} already holds a data set; pass overwrite=True to replace it"
    )


class Destination:
    """The output folder of one attempt at a job."""

    def __init__(self, folder: Folder, overwrite: bool) -> None:
        self.folder, self._overwrite = folder, overwrite
        self.attempt = secrets.token_hex(6)
        self.earlier: set[str] = set()
        """These are the interrupted attempts at the same job, whose files this one may keep."""
        folder.make()
        is_taken, manifest = present_manifest(folder)
        if is_taken and not overwrite:
            if manifest and manifest.attempt and manifest.attempt == self._text(_TURN):
                # That attempt died between its commit and its clean-up.
                self._clear_up(_marked(folder.files()), manifest.attempt)
            raise refusal(folder)

    def begin(self, identity: str | None) -> None:
        """Mark the folder, take its turn, and delete the files of other unfinished jobs.

        Earlier attempts with the same `identity` are at the same job, so their files stay.
        """
        mark = f"{_MARK}{identity or self.attempt}\n"
        self.folder.write(unfinished_name(self.attempt), mark.encode())
        self.folder.put(_TURN, self.attempt.encode(), durable=False)
        found = self.folder.files()
        others = _marked(found) - {self.attempt}
        self.earlier = {name for name in others if self._text(unfinished_name(name)) == mark}
        if any(unfinished_name(name) + _COMMITTING in found for name in others):
            return
        if self._sweep(others - self.earlier):
            _log.warning(
                "%s had the files of an unfinished job, which were deleted. A job goes on from "
                "another only with the same data and settings and, if its feed has functions, the "
                "same version=.",
                self.folder.path,
            )

    def check_turn(self) -> None:
        """Raise if a later attempt has begun to write to the folder."""
        if self._text(_TURN) != self.attempt:
            raise StorageError(f"another job has begun to write to {self.folder.path}")

    def commit(self, manifest: Manifest) -> None:
        """Publish the manifest once its shards are durable, and delete what is no longer needed."""
        data = manifest.encode()
        is_taken, old = present_manifest(self.folder)
        if is_taken and not self._overwrite:
            raise refusal(self.folder)
        if old and old.num_rows and not manifest.num_rows:
            raise PathExistsError(
                f"the feed has no rows, so the {old.num_rows:,} in {self.folder.path} were not "
                "replaced; if an empty data set is meant, delete that folder first"
            )
        self.check_turn()
        found = self.folder.files()
        for shard in manifest.shards:
            if shard.name not in found or found[shard.name].size != shard.size:
                raise StorageError(
                    f"{self.folder / shard.name} was written, but is not there whole; all nodes "
                    "must see the same folder, and nothing else may change it"
                )
        # This includes the shards that an earlier attempt wrote.
        self.folder.sync(manifest.by_name)
        old_names = old.by_name if old and old.attempt else {}
        replaced = set(filter(None, map(_attempt_of, old_names)))
        for attempt in replaced:
            self.folder.write(unfinished_name(attempt), _MARK.encode())
        self.folder.write(unfinished_name(self.attempt) + _COMMITTING, b"", durable=False)
        self.check_turn()
        self.folder.put(NAME, data)
        if is_taken and not old:
            _log.warning(
                "The manifest that was replaced in %s was damaged, so its shards could not be told "
                "from other files, and remain.",
                self.folder.path,
            )
        self._clear_up(_marked(found) | replaced, self.attempt)

    def abandon(self) -> None:
        """Clear up after a failure. Errors here are suppressed, so as not to hide that one."""
        with contextlib.suppress(FeedError):
            found, mark = self.folder.files(), unfinished_name(self.attempt)
            has_receipts = any(name.startswith(mark) and name.endswith(".json") for name in found)
            # Only a job that can be resumed writes receipts.
            if has_receipts and mark in found:
                for name in found:
                    if name != final_name(name) and _attempt_of(name) == self.attempt:
                        self.folder.delete(name)
            else:
                self._sweep({self.attempt})
                self._give_up_turn(self.attempt)

    def _text(self, name: str) -> str | None:
        try:
            return (
                file.read().decode(errors="replace") if (file := self.folder.find(name)) else None
            )
        except (DataError, FileNotFoundError):  # Another job changed it just now.
            return None

    def _give_up_turn(self, attempt: str) -> None:
        if self._text(_TURN) == attempt:
            self.folder.delete(_TURN)

    def _clear_up(self, attempts: Collection[str], committer: str) -> None:
        try:
            self._sweep(attempts)
            for name in self.folder.files():
                if name != final_name(name) in (NAME, _TURN):
                    self.folder.delete(name)
            self._give_up_turn(committer)
        except FeedError as error:
            _log.warning("The data set is whole, but files that it does not need remain: %s", error)

    def _sweep(self, attempts: Collection[str]) -> bool:
        """Delete these attempts' files, unless in the manifest. Tell whether any was a shard."""
        marks, had_shards = set(map(unfinished_name, attempts)), False
        # It sweeps twice, since a writer that is being stopped may yet finish a file.
        for is_last in (False, True) if attempts else ():
            found = self.folder.files()
            due = {name for name in found if _attempt_of(name) in attempts}
            try:
                due -= read_manifest(found[NAME]).by_name.keys() if NAME in found else set()
            except DataError:
                # A damaged manifest may list any shard, except one of an attempt under way.
                due = {name for name in due if _attempt_of(name) == self.attempt}
            had_shards |= any(map(SHARD_NAME.fullmatch, due))
            list(each_of(self.folder.delete, sorted(due - marks), self.folder.is_remote))
            for name in due & marks if is_last else ():
                self.folder.delete(name)
        return had_shards


def _attempt_of(name: str) -> str | None:
    found = SHARD_NAME.fullmatch(name := final_name(name)) or _WORKING_FILE.fullmatch(name)
    return found[1] if found else None


def _marked(names: Collection[str]) -> set[str]:
    """Return the attempts that have a mark, including those that died while writing it."""
    attempts = {name: _attempt_of(name) for name in names}
    return {a for name, a in attempts.items() if a and final_name(name) == unfinished_name(a)}
