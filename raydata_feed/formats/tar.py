"""The files of a tar archive in order, with an error wherever `tarfile` would quietly stop."""

import io
import tarfile
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from raydata_feed.errors import DataError
from raydata_feed.storage.file import File

LARGEST_MEMBER = 2**30
LONGEST_NAME = 4096
LARGEST_HEADER = 2**18
"""This limits the extended headers, which hold long names and attributes."""
COMPRESSIONS = {".tar.gz": "gzip", ".tgz": "gzip", ".tar.bz2": "bz2", ".tar.zst": "zstd"}

_SPARSE = "a member is sparse; make the archive without --sparse"
_VOLUME_LABEL = b"V"
_HEADERS = (b"L", b"K", b"x", b"g", b"X")
"""These are the types of GNU's long names and links, and of the extended headers of pax."""
_BUFFER = 4 * 2**20


class _Fault(Exception):
    """The archive is damaged. This exception is of no class that `tarfile` catches."""


class _PastLimit(Exception):
    """A name or a header is longer than any real one."""


class _StrictInfo(tarfile.TarInfo):
    """A header that raises an error if cut or damaged, which `tarfile` would take for the end."""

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
        _check_size(info, archive)  # A pax header may have replaced the size and the name.
        if len(info.name) > LONGEST_NAME:
            raise _PastLimit
        return info

    def _proc_member(self, archive: Any) -> Any:
        """`tarfile` calls this hook before a long name, or any data, is read."""
        # Archives are padded to whole records, so zeros that end elsewhere were once a member.
        if archive.is_ended and self.offset % tarfile.RECORDSIZE:
            raise _Fault("zeros stand where a header should")
        archive.is_ended = False
        _check_size(self, archive)
        if self.type in _HEADERS:
            # What global headers say is kept for the rest of the archive.
            kept = sum(len(key) + len(value) for key, value in archive.pax_headers.items())
            if self.size + kept > LARGEST_HEADER:
                raise _PastLimit
        if self.type == tarfile.GNUTYPE_SPARSE:
            raise _Fault(_SPARSE)
        return super()._proc_member(archive)  # type: ignore[misc]


def _check_size(info: tarfile.TarInfo, archive: Any) -> None:
    if not 0 <= info.size <= archive.room:
        raise _Fault(f"a member claims {info.size:,} bytes, where the most is {archive.room:,}")


class _Archive(tarfile.TarFile):
    tarinfo = _StrictInfo
    ignore_zeros = True
    """Archives that were joined with `cat` have an end marker each."""
    is_ended = False

    def __init__(self, *arguments: Any, room: int, **options: Any) -> None:
        self.room = room
        super().__init__(*arguments, **options)


def members(file: File) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the bytes of each member that is not a folder."""
    compression = next(
        (c for end, c in COMPRESSIONS.items() if file.path.lower().endswith(end)), None
    )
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
                if info.issparse():
                    raise _Fault(_SPARSE)
                if info.isreg():
                    yield info.name, archive.extractfile(info).read()
                elif not info.isdir() and info.type != _VOLUME_LABEL:
                    raise DataError(
                        f"{info.name!r} in {file.path} is a link or a special file; make the "
                        "archive with tar --dereference --hard-dereference"
                    )
                offset = archive.offset
        except _PastLimit:
            raise DataError(
                f"the member at offset {offset} of {file.path} is past a limit: a name may have "
                f"{LONGEST_NAME:,} characters, and an extended header {LARGEST_HEADER:,} bytes"
            ) from None
        except (_Fault, tarfile.TarError, ValueError, RecursionError) as error:
            if isinstance(error, DataError):
                raise
            packed = f"; if it is compressed, it must end in one of {', '.join(COMPRESSIONS)}"
            raise DataError(
                f"{file.path} is cut, damaged or no plain tar archive at offset {offset}: {error}"
                + packed * (offset == 0 and not compression)
            ) from None
