"""Looking after stored RecordIO: checking it, and giving foreign files a manifest."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from raydata_feed.feed import Declaration
from raydata_feed.storage.listing import Paths
from raydata_feed.writing.written import Written


@dataclass(frozen=True)
class Verified:
    """`problems` has a line for each damaged file. The counts are of the sound ones."""

    files: int
    chunks: int
    nbytes: int
    unchecked_files: int
    """MXNet files with no manifest, which have no checksum: only their structure was checked."""
    problems: list[str]


def verify_recordio(
    paths: Paths, *, filesystem: Any = None, progress: bool | None = None
) -> Verified:
    """Read every byte in this process, and check every checksum. Damage is reported, not raised."""
    from raydata_feed.writing.verify import verify

    return Verified(*verify(paths, filesystem, progress))


def index_recordio(
    paths: Paths,
    *,
    names: str | Iterable[str] | None = None,
    schema: Declaration = None,
    records: str | None = None,
    overwrite: bool = False,
    filesystem: Any = None,
    progress: bool | None = None,
) -> Written:
    """Write a manifest beside foreign files, with their fields, counts and checksums.

    `names`, `schema` and `records` are as for `read_recordio`. The files stay as they are.
    """
    from raydata_feed.sources.recordio_foreign import Foreign
    from raydata_feed.writing.index import write_index

    return write_index(paths, filesystem, Foreign.of(names, schema, records), overwrite, progress)
