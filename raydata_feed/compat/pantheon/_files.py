"""Knowledge files: RecordIO of a header, a record for each batch, and a mark of the end."""

import json
import logging
import mmap
import os
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

import raydata_feed as rf
from raydata_feed import recordio
from raydata_feed.compat.pantheon._ending import at_end
from raydata_feed.compat.pantheon._knowledge import Header, Rows, Stream, decode, restored
from raydata_feed.compat.pantheon._outcome import Outcome
from raydata_feed.compat.pantheon._pickles import read_pickles
from raydata_feed.formats.fluid import MAGIC
from raydata_feed.storage.listing import PathLike, one_file

_FORMAT, _VERSION = "raydata_feed knowledge", 1
_END = b"end of raydata_feed knowledge"

_open: dict[str, "KnowledgeWriter"] = {}
_log = logging.getLogger("raydata_feed")


class KnowledgeWriter:
    """`dump` has no end, so the file is also finished when the program ends well."""

    def __init__(self, path: PathLike) -> None:
        # Uncompressed, so that the file ends with the very bytes of its mark.
        self._writer = recordio.Writer(path, "none", max_num_records=1)
        self._path, self._process = os.path.abspath(path), os.getpid()
        self.header: Header | None = None
        self.outcome = Outcome()
        if self._path in _open:  # Its teacher left it in doubt, and this is the second try.
            _open[self._path].close(rf.FeedError())
        self._finish = at_end(self, self._at_end)
        _open[self._path] = self

    def write(self, header: Header, record: bytes) -> None:
        if not self._finish.alive:
            raise rf.ArgumentError("the file is finished; more knowledge needs another Teacher")
        if self.header is None:
            self.header = header
            first = {"format": _FORMAT, "version": _VERSION, **vars(header)}
            self._writer.write(json.dumps(first).encode())
        self._writer.write(record)

    def close(self, error: BaseException | None = None) -> None:
        """After an error, no file appears."""
        if self._finish.detach():
            self._close(is_whole=error is None)

    def close_unless_in_doubt(self) -> None:
        """For a teacher that is dropped. After an exception, the end of the program decides."""
        if not self.outcome.is_doubtful and not self.outcome.is_blind:
            self.close()

    def _at_end(self, error: BaseException | None) -> None:
        is_whole = error is None and not self.outcome.has_failed()
        if self.header and not is_whole and os.getpid() == self._process:
            _log.warning(
                "%s was not written, since the program did not end well and the knowledge may be "
                "incomplete. To keep it whatever happens later, call close() after the last dump.",
                self._path,
            )
        self._close(is_whole)

    def _close(self, is_whole: bool) -> None:
        self.outcome.stop()
        if os.getpid() != self._process:  # The file is that of the process that forked this one.
            return
        del _open[self._path]
        if self.header and is_whole:
            self._writer.write(_END)
            self._writer.close()
        else:
            self._writer.__exit__(rf.FeedError, rf.FeedError(), None)


class KnowledgeFile:
    """An offline teacher, from a file of ours or of Pantheon's."""

    def __init__(self, path: PathLike) -> None:
        self._path, self.name = path, os.fspath(path)
        self._is_ours = True

    def open(self) -> None:
        if (writer := _open.get(os.path.abspath(self._path))) is not None:
            writer.close()
        file = one_file(self._path, None)
        if not file.size:
            raise rf.DataError(f"{self.name} is empty")
        with file.open() as handle:
            self._is_ours = MAGIC.startswith(handle.read(len(MAGIC)))
            handle.seek(max(file.size - len(_END), 0))
            is_ended = handle.read(len(_END)) == _END
        if not self._is_ours:
            header = Header.parse(next(self._pickles()), [], self.name)
            # Pantheon stored no offsets, so its rows are those of the arrays.
            flat = {name: {**entry, "lod_level": 0} for name, entry in header.description.items()}
            self._header = Header(flat, [])
        elif is_ended:
            self._header = self._own_header()
        else:
            raise rf.DataError(
                f"{self.name} lacks the end mark at offset {file.size}; it is cut, or not knowledge"
            )

    def close(self) -> None:
        """No file stays open between passes."""

    def names(self) -> list[str]:
        return list(self._header.description)

    def header(self) -> Header:
        return self._header

    def begin(self, left: Any) -> Stream:
        rows = self._own_rows() if self._is_ours else self._pickled_rows()
        return Stream(self.header, rows, rows.close)

    def _own_header(self) -> Header:
        record = next(recordio.read_records(self._path))
        try:
            first = json.loads(record)
            version = first["version"] if first["format"] == _FORMAT else None
        except (ValueError, TypeError, KeyError, RecursionError):
            version = None
        if version != _VERSION:
            raise rf.DataError(
                f"{self.name} is not a knowledge file of version {_VERSION}"
                + (f", but of {version!r}; upgrade raydata_feed" if version else "")
            )
        return Header.parse(first.get("description"), first.get("inputs"), self.name)

    def _own_rows(self) -> Generator[Rows, None, None]:
        records = recordio.read_records(self._path)
        next(records)
        for number, record in enumerate(records):
            if record == _END:
                if next(records, None) is None:
                    return
                raise rf.DataError(f"{self.name} goes on after its end mark")
            yield decode(record, self._header, f"batch {number} of {self.name}")
        raise rf.DataError(f"{self.name} lacks its end mark; it is cut")

    def _pickled_rows(self) -> Generator[Rows, None, None]:
        pickles = self._pickles()
        next(pickles)
        for number, columns in enumerate(pickles):
            holder = f"batch {number} of {self.name}"
            if not all(isinstance(column, np.ndarray) for column in columns.values()):
                raise rf.DataError(f"{holder} is not a dict of arrays")
            yield restored(columns, None, self._header, holder)

    def _pickles(self) -> Iterator[dict[str, Any]]:
        # A mapped file gives no more than it has, whatever length a pickle asks for.
        with (
            open(self._path, "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as stream,
        ):
            yield from read_pickles(stream, len(stream), self.name)
