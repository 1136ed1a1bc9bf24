"""What stands for a path in saved state, so that moved data is the same and other data is not."""

import os
import posixpath
import re
from collections.abc import Iterator
from itertools import islice

from raydata_feed.errors import FeedError
from raydata_feed.storage.listing import one_file
from raydata_feed.storage.sampling import content_sample

_LOCATION = re.compile(r"/[^/\s][^/\n]*/[^\n]*|[a-z][a-z0-9+]*://\S+")
_MOST_ENTRIES, _MOST_FOLDERS, _FILES_OF_A_FOLDER = 20_000, 8, 4


def is_location(text: str) -> bool:
    """Tell whether the whole text is an absolute path or a URL, and not one such as "/think"."""
    is_top_folder = text[:1] == "/" and text[1:].isalnum() and os.path.isdir(text)
    return is_top_folder or _LOCATION.fullmatch(text) is not None


def without_folder(location: str) -> str:
    """Return the file's name and a URL's query. A folder may have any name once it is moved."""
    path, mark, query = location.partition("?")
    name = posixpath.basename(path)
    return (name if "." in name else "") + mark + query


def content_at(path: str, of_folders: bool) -> str:
    """Return a digest of a local file, or of a folder's first files, or "" if there is none."""
    try:
        found = _first_files(path) if of_folders and os.path.isdir(path) else iter([path])
        files = [one_file(each, None) for each in filter(os.path.isfile, found)]
        return content_sample(files)[:16] if files else ""
    except (OSError, FeedError):
        return ""


def _first_files(folder: str) -> Iterator[str]:
    """Yield the files that come first by name, in the first folder that has any."""
    for _ in range(_MOST_FOLDERS):
        with os.scandir(folder) as listing:
            entries = list(islice(listing, _MOST_ENTRIES))
        if len(entries) == _MOST_ENTRIES:  # A part of a listing is in no fixed order.
            return
        visible = sorted((e for e in entries if e.name[0] not in "._"), key=lambda e: e.name)
        files = [entry.path for entry in visible if entry.is_file()]
        if files or not visible:
            yield from files[:_FILES_OF_A_FOLDER]
            return
        folder = visible[0].path
