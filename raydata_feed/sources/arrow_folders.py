"""Finding the data files in the folders that Hugging Face's `save_to_disk` writes."""

import json
import posixpath
import re
from typing import Any

from raydata_feed.errors import ArgumentError, DataError, PathNotFoundError
from raydata_feed.storage.file import File

_STATE, _SPLITS = "state.json", "dataset_dict.json"
_SHARD = re.compile(r"data-\d{5}-of-\d{5}\.arrow")
_LARGEST_JSON = 64 * 2**20


def data_files(listed: list[File], is_whole_folders: bool) -> list[File]:
    """Return the listed files, with those of each saved data set as its `state.json` has them.

    Such a folder may also hold the results of `map`, and the shards of an earlier save.
    `is_whole_folders` tells that the user has named folders, and picked no files.
    """
    for file in listed:
        if (split := posixpath.split(file.path))[1] == _SPLITS:
            splits = list(map(str, _entries(file, "splits")))
            raise ArgumentError(
                f"{split[0]} holds a DatasetDict with the splits {splits}; read one of them, as "
                f"by adding /{next(iter(splits), 'train')} to the path"
            )
    by_path = {file.path: file for file in listed}
    saved = tuple({path.removesuffix(_STATE) for path in by_path if path.endswith(f"/{_STATE}")})
    files = []
    for file in listed:
        folder, name = posixpath.split(file.path)
        if name == _STATE:
            for entry in _entries(file, "_data_files"):
                path = f"{folder}/{entry.get('filename') if isinstance(entry, dict) else entry}"
                if path not in by_path:
                    raise PathNotFoundError(f"{path} does not exist, but {file.path} lists it")
                files.append(by_path[path])
        elif not file.path.startswith(saved):
            if is_whole_folders and _SHARD.fullmatch(name):
                raise DataError(
                    f"{folder} has no {_STATE}, so save_to_disk may not have finished; to read "
                    "the files that are there, add /*.arrow to the path"
                )
            files.append(file)
    if not files:
        raise PathNotFoundError(f"{listed[0].path} belongs to a data set that has no data file")
    return files


def _entries(file: File, key: str) -> list[Any]:
    try:
        entries = json.loads(file.read())[key] if file.size <= _LARGEST_JSON else None
    except (ValueError, TypeError, KeyError, RecursionError):
        entries = None
    if not isinstance(entries, list):
        raise DataError(f"{file.path} is damaged, or save_to_disk has not written it")
    return entries
