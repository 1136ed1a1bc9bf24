"""The files of a tar archive in order, with an error wherever `tarfile` would quietly stop."""

import io
import tarfile
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from raydata_feed.errors import DataError
from raydata_feed.storage.file import File

LARGEST_MEMBER = 2**30
COMPRESSIONS = {".tar.gz": "gzip", ".tgz": "gzip", ".tar.bz2": "bz2", ".tar.zst": "zstd"}
ENDINGS = (".tar", *COMPRESSIONS)

_BUFFER = 4 * 2**20


class _Fault(Exception):
    """Of no class that `tarfile` catches."""


class _StrictInfo(tarfile.TarInfo):
    """`tarfile` takes a cut or damaged header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: Any) -> Any:
        start = archive.fileobj.tell()
        try:
            info = super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            read = archive.fileobj.tell() - start
            if isinstance(error, tarfile.EOFHeaderError):  # type: ignore[attr-defined]
                archive.is_ended = True
            elif read or not archive.is_ended:
                raise _Fault(error if read else "it ends with no end marker") from None
            raise
        archive.is_ended = False
        return info

    def _proc_member(self, archive: Any) -> Any:
        """The hook for subclasses. It runs before a long name, or any data, is read."""
        if not 0 <= self.size <= archive.room:
            raise _Fault(f"a member claims {self.size:,} bytes, where the most is {archive.room:,}")
        return super()._proc_member(archive)  # type: ignore[misc]


class _Archive(tarfile.TarFile):
    tarinfo = _StrictInfo
    ignore_zeros = True
    """Archives that were joined with `cat` have an end marker each."""
    is_ended = False

    def __init__(self, *arguments: Any, room: int, **options: Any) -> None:
        self.room = room
        super().__init__(*arguments, **options)


def members(file: File) -> Iterator[tuple[str, bytes]]:
    """The name and the bytes of each member that is not a folder."""
    compression = next((c for end, c in COMPRESSIONS.items() if file.path.endswith(end)), None)
    room = LARGEST_MEMBER if compression else min(file.size, LARGEST_MEMBER)
    offset = 0
    with file.open() as handle:
        stream = pa.input_stream(handle, compression=compression, buffer_size=_BUFFER)
        try:
            archive = _Archive.open(
                fileobj=stream, mode="r|", bufsize=io.DEFAULT_BUFFER_SIZE * 4, room=room
            )  # type: ignore[call-overload]
            while (info := archive.next()) is not None:
                archive.members.clear()
                offset = info.offset
                if info.isreg() and not info.issparse():
                    yield info.name, archive.extractfile(info).read()
                elif not info.isdir():
                    raise DataError(
                        f"{info.name!r} in {file.path} is a link or a special file; make the "
                        "archive with tar --dereference --hard-dereference"
                    )
                offset = archive.offset
        except (_Fault, tarfile.TarError, ValueError, RecursionError) as error:
            if isinstance(error, DataError):
                raise
            raise DataError(
                f"{file.path} is cut, damaged or no tar archive at offset {offset}: {error}"
            ) from None
