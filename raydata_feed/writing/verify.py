"""The work of `verify_recordio`, which reads and checks every chunk of every file."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from raydata_feed.errors import DataError, SchemaError
from raydata_feed.formats.files import MXNET, read_chunk
from raydata_feed.formats.manifest import Shard
from raydata_feed.sources.recordio import RecordFile
from raydata_feed.sources.recordio_catalog import Listed, find_recordio, orphan_problem, scanned
from raydata_feed.storage.file import File
from raydata_feed.storage.listing import Paths
from raydata_feed.writing.progress import progress_bar

_Check = Callable[[], Iterator[tuple[int, bool]]]
"""It checks one file, and yields the size of each sound chunk and whether it had a checksum."""


def verify(
    paths: Paths, filesystem: Any, progress: bool | None
) -> tuple[int, int, int, int, list[str]]:
    """Check the files, and return the fields of `Verified` in order."""
    checks: list[tuple[int, _Check]] = []
    try:
        for found in find_recordio(paths, filesystem):
            if isinstance(found, Listed):
                checks += [(s.size, partial(_check_shard, found, s)) for s in found.shards]
            else:
                checks.append((found.size, partial(_check_file, found)))
    except DataError as error:
        return 0, 0, 0, 0, [str(error)]
    files = chunks = nbytes = unchecked = 0
    problems = []
    with progress_bar(progress, "verifying", sum(size for size, _ in checks), "B") as bar:
        for size, check in checks:
            has_checksums = []
            try:
                for chunk_size, has_checksum in check():
                    has_checksums.append(has_checksum)
                    bar.update(chunk_size)
            except (DataError, SchemaError) as error:
                problems.append(str(error))
                continue
            files, chunks, nbytes = files + 1, chunks + len(has_checksums), nbytes + size
            unchecked += not all(has_checksums)
    return files, chunks, nbytes, unchecked, problems


def _check_shard(data: Listed, shard: Shard) -> Iterator[tuple[int, bool]]:
    layout = data.manifest.layout
    part = RecordFile.of_shard(data.file_of(shard), shard, layout).with_images_found()
    with part.file.open() as handle:
        for number in range(len(part.chunks)):
            yield part.read(handle, number, layout.schema)[1].size, True


def _check_file(file: File) -> Iterator[tuple[int, bool]]:
    if problem := orphan_problem(file):
        raise DataError(problem)
    found = scanned(file)
    with file.open() as handle:
        for extent in found.extents:
            read_chunk(file, handle, found.dialect, extent)
            yield extent.size, found.dialect != MXNET
