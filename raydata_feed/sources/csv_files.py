"""The starts of the CSV files after the first, whose headers may name further columns."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from raydata_feed.errors import DataError, SchemaError
from raydata_feed.sources.text import CHUNK_BYTES, compression_of
from raydata_feed.storage.file import File, each_of


@dataclass(frozen=True)
class FirstHeader:
    """The column names of the first file, and those that `columns=` asks for."""

    names: list[str]
    path: str
    columns: tuple[str, ...] | None

    def require_related(self, names: list[str], file: File) -> None:
        """Raise if another file's header differs in a way that is most likely a fault."""
        own, first = set(names), set(self.names)
        if own.isdisjoint(first):
            raise SchemaError(
                f"field {self.names[0]!r} is in {self.path} but not in {file.path}, whose header "
                f"has no column of that file: {names[:8]}; read files of other forms apart"
            )
        lacked = {name.lower(): name for name in first - own if name in (self.columns or first)}
        for name in sorted(own - first):
            if name.lower() in lacked:
                raise SchemaError(
                    f"field {lacked[name.lower()]!r} is in {self.path}, but {file.path} has "
                    f"{name!r}; spell them alike, or leave them out with columns="
                )


@dataclass(frozen=True)
class CsvFiles:
    files: list[File]
    encoding: str

    def starts_unlike(self, header: bytes, first: File) -> Iterator[tuple[bytes, File]]:
        """Yield the first MiB, as UTF-8, of each other file that does not start with `header`."""

        def start_if_unlike(file: File) -> bytes:
            try:
                is_alike = self._start(file, len(header)) == header and header.endswith(b"\n")
                return b"" if is_alike else self._start(file, CHUNK_BYTES)
            except (DataError, UnicodeError):  # Reading the file's rows reports this.
                return b""

        others = [file for file in self.files if file is not first]
        starts = each_of(start_if_unlike, others, first.is_remote)
        return ((start, file) for start, file in zip(starts, others, strict=True) if start)

    def _start(self, file: File, size: int) -> bytes:
        with file.open() as handle:
            stream = pa.input_stream(handle, compression=compression_of(file))
            return bytes(pa.transcoding_input_stream(stream, self.encoding, "utf-8").read(size))
