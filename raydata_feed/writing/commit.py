"""`Destination`: a folder from a job's start to its commit, and which files there are ours.

A job first puts its `_unfinished` mark in the folder. A shard with a marked job's name belongs to
no data set unless the manifest lists it, and only such shards and working files are ever deleted.
"""

import contextlib
import logging
import re
import secrets
from collections.abc import Callable

from raydata_feed.engine.recipe import digest
from raydata_feed.errors import DataError, FeedError, PathExistsError, StorageError
from raydata_feed.formats.manifest import (
    JOB,
    NAME,
    SHARD_NAME,
    ForeignManifestError,
    Manifest,
    read_manifest,
    unfinished_name,
)
from raydata_feed.storage.file import each_of
from raydata_feed.storage.folder import Folder, final_name

_WORKING_FILE = re.compile(
    rf"{unfinished_name(f'({JOB})')}(\.(shard|pile)[-\d]+\.(json|recordio))?"
)
_MARK = b"A raydata_feed job is writing here, or was interrupted. The next one clears this up.\n"
_log = logging.getLogger("raydata_feed")


def replaceable(folder: Folder, overwrite: bool) -> Manifest | None:
    """The folder's manifest, if it has a sound one. Raises unless a new one may be put there."""
    if (file := folder.find(NAME)) is None:
        return None
    try:
        manifest = read_manifest(file)
    except ForeignManifestError as error:
        raise PathExistsError(
            f"{error}. It is never replaced; move it, or write elsewhere"
        ) from None
    except DataError:
        manifest = None
    if not overwrite:
        raise PathExistsError(
            f"{folder.path} already holds a data set; pass overwrite=True to replace it"
        )
    return manifest


class Destination:
    job: str
    """In the name of each of the job's files."""

    def __init__(self, folder: Folder, overwrite: bool) -> None:
        self.folder, self._overwrite = folder, overwrite
        folder.make()
        self._old = replaceable(folder, overwrite)

    def begin(self, identity: str | None) -> None:
        """An equal `identity` gives an equal name, and so finds the files of an interrupted job."""
        old_job = self._old and self._old.job
        self.job = secrets.token_hex(6) if identity is None else digest((identity, old_job))[:12]
        if self._sweep(lambda job: job != self.job):
            _log.warning(
                "%s had the files of an unfinished job, which were deleted. A job goes on from "
                "another only with the same data and settings and, if its feed has functions, the "
                "same version=.",
                self.folder.path,
            )
        self.folder.put(unfinished_name(self.job), _MARK)

    def commit(self, manifest: Manifest) -> None:
        old = replaceable(self.folder, self._overwrite)
        if old:  # The old shards must not be gone while the new ones are still only in memory.
            self.folder.sync(name for name in manifest.by_name if self.folder.find(name))
        found = self.folder.files()
        if unfinished_name(self.job) not in found:
            raise StorageError(f"another job has written to {self.folder.path} meanwhile")
        for shard in manifest.shards:
            if shard.name not in found or found[shard.name].size != shard.size:
                raise StorageError(
                    f"{self.folder / shard.name} was written, but is not there whole; all nodes "
                    "must see the same folder, and nothing else may change it"
                )
        if old and old.job:
            self.folder.put(unfinished_name(old.job), _MARK)
        self.folder.put(NAME, manifest.encode(), durable=bool(old))
        try:
            self._sweep(lambda job: job in (self.job, old and old.job))
        except FeedError as error:
            _log.warning(
                "The data set is written, but files that it does not need remain: %s", error
            )

    def abandon(self, keep_finished: bool) -> None:
        """After a failure, which a second one here must not hide."""
        with contextlib.suppress(FeedError):
            found = self.folder.files()
            has_receipts = any(self.job in name and name.endswith(".json") for name in found)
            if not (keep_finished and has_receipts and unfinished_name(self.job) in found):
                self._sweep(lambda job: job == self.job)
            for name in found:
                if name != final_name(name) and _job_of(final_name(name)) == self.job:
                    self.folder.delete(name)

    def _sweep(self, is_due: Callable[[str], bool]) -> bool:
        """Delete those jobs' files, but for what the manifest lists. True if any was a shard."""
        had_shards = False
        # Twice, since a writer that is being stopped may yet finish a file.
        for is_last in (False, True):
            found = self.folder.files()
            jobs = {name: job for name in found if (job := _job_of(final_name(name)))}
            marks = {name for name, job in jobs.items() if name == unfinished_name(job)}
            ours = {self.job, *(jobs[name] for name in marks)}
            due = {name for name, job in jobs.items() if job in ours and is_due(job)}
            if not due:
                break
            with contextlib.suppress(DataError):
                due -= read_manifest(found[NAME]).by_name.keys() if NAME in found else set()
            had_shards |= any(map(SHARD_NAME.fullmatch, due))
            due |= {name for name in found if name != NAME == final_name(name)}
            list(each_of(self.folder.delete, sorted(due - marks), self.folder.is_remote))
            for name in due & marks if is_last else ():
                self.folder.delete(name)
        return had_shards


def _job_of(name: str) -> str | None:
    found = SHARD_NAME.fullmatch(name) or _WORKING_FILE.fullmatch(name)
    return found[1] if found else None
