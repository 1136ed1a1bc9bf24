"""The framing of Arrow's IPC files and streams, as far as it is needed to find their batches.

pyarrow tells where a batch lies, and how many rows it has, only by reading it. So the few numbers
that say so are read here from the messages' FlatBuffers (Message.fbs and File.fbs in Arrow's
format). All decoding is left to pyarrow.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from raydata_feed.errors import DataError
from raydata_feed.storage.file import File

_MAGIC = b"ARROW1"
_CONTINUATION = b"\xff" * 4
_SCHEMA, _DICTIONARY, _BATCH = 1, 2, 3
_LOCAL_AHEAD, _REMOTE_AHEAD = 2**10, 2**17


class Message(NamedTuple):
    offset: int
    head_bytes: int
    """This is the size of its metadata, with the prefix that gives that size."""
    body_bytes: int
    kind: int
    rows: int = 0
    is_compressed: bool = False
    dictionary_id: int = 0
    is_delta: bool = False

    @property
    def stop(self) -> int:
        return self.offset + self.head_bytes + self.body_bytes


@dataclass(frozen=True)
class Index:
    """The messages of one file."""

    schema: bytes
    """This is the message with which a stream of its batches starts."""
    batches: list[Message]
    dictionaries: list[tuple[Message, ...]]
    """For each batch, this has the messages that make up its dictionaries."""


def read_index(file: File) -> Index:
    """Return the index, or raise `DataError` unless the file is whole."""
    with file.open() as handle:
        reader = _Reader(file, handle)
        start = reader.read(0, min(len(_MAGIC), file.size))
        if start.startswith(b"FEA1"):
            raise DataError(
                f"{file.path} has the old format Feather V1, which is not Arrow's; write it again "
                "with pyarrow.feather.write_feather(pyarrow.feather.read_table(path), new_path)"
            )
        return reader.file_index() if start == _MAGIC else reader.stream_index()


def schema_in(message: bytes) -> Any:
    return pa.ipc.open_stream(message).schema


def _has_sound_sizes(kind: Any) -> bool:
    """pyarrow accepts any size for a list of a fixed size."""
    members = (kind.field(number).type for number in range(kind.num_fields))
    return getattr(kind, "list_size", 0) >= 0 and all(map(_has_sound_sizes, members))


class _Reader:
    def __init__(self, file: File, handle: Any) -> None:
        self._file, self._handle = file, handle
        self._ahead, self._ahead_from = b"", 0

    def stream_index(self) -> Index:
        try:
            first = self._message(0)
        except DataError:
            first = None
        if first is None or first.kind != _SCHEMA:
            raise DataError(
                f"{self._file.path} is cut, or is no Arrow IPC file or stream; if it only lies "
                "beside those, pick them with a pattern such as *.arrow"
            )
        schema = self.read(0, first.head_bytes)
        return self._index(schema, self._stream(first.stop))

    def file_index(self) -> Index:
        size = self._file.size
        end = self.read(max(size - 10, 0), 10)
        if end[4:] != _MAGIC:
            raise self._damage(size, "it ends before its footer")
        length = int.from_bytes(end[:4], "little")
        data = self.read(size - 10 - length, length)
        try:
            footer = _Table.root(data)
            dictionaries, batches = footer.blocks(2), footer.blocks(3)
        except struct.error:
            raise self._damage(size - 10 - length, "its footer cannot be parsed") from None
        schema = pa.ipc.open_file(_MAGIC + b"\0\0" + data + end).schema
        messages = [self._listed(*block, _DICTIONARY) for block in dictionaries]
        messages += [self._listed(*block, _BATCH) for block in batches]
        # A footer that has lost a batch, or lists one twice, leaves a gap or an overlap.
        after = None
        for message in sorted(messages):
            if after is not None and not after <= message.offset < after + 64:
                raise self._damage(after, "its footer does not list the batch there")
            after = message.stop
        first = None
        with suppress(DataError):  # Some writers put no proper message before the batches.
            first = self._message(8)
        after = after or (first and first.stop)
        if after and size - 10 - length - after >= 64 + 8:
            raise self._damage(after, "its footer does not list the batch there")
        # The original message has the ids by which the file numbers its dictionaries.
        own = self.read(8, first.head_bytes) if first and first.kind == _SCHEMA else None
        return self._index(own or schema.serialize().to_pybytes(), iter(messages))

    def read(self, offset: int, size: int) -> bytes:
        if offset < 0 or size < 0 or offset + size > self._file.size:
            raise self._damage(max(offset, 0), "what starts there does not fit into the file")
        at = offset - self._ahead_from
        if at < 0 or at + size > len(self._ahead):
            ahead = _REMOTE_AHEAD if self._file.is_remote else _LOCAL_AHEAD
            self._ahead, self._ahead_from = self._handle.read_at(max(size, ahead), offset), offset
            at = 0
        return self._ahead[at : at + size]

    def _index(self, schema: bytes, messages: Iterator[Message]) -> Index:
        if not all(_has_sound_sizes(column.type) for column in schema_in(schema)):
            raise self._damage(0, "a type in its schema has a negative size")
        index, by_id = Index(schema, [], []), dict[int, list[Message]]()
        in_force: tuple[Message, ...] = ()
        for message in messages:
            if message.kind == _DICTIONARY:
                earlier = by_id.get(message.dictionary_id, []) if message.is_delta else []
                by_id[message.dictionary_id] = [*earlier, message]
                in_force = tuple(sorted(each for own in by_id.values() for each in own))
            elif message.kind != _BATCH:
                raise self._damage(message.offset, "the message there is no batch")
            elif message.rows:
                index.batches.append(message)
                index.dictionaries.append(in_force)
            elif message.body_bytes:  # It must prove to be as empty as it says.
                data = [self.read(m.offset, m.stop - m.offset) for m in (*in_force, message)]
                pa.ipc.open_stream(b"".join([schema, *data])).read_all().validate()
        return index

    def _stream(self, offset: int) -> Iterator[Message]:
        while offset < self._file.size:
            if (message := self._message(offset)) is None:
                if self._file.size - offset > 8:
                    raise self._damage(offset, "more bytes follow the end of its stream")
                return
            yield message
            offset = message.stop
        raise self._damage(offset, "it lacks the mark with which a writer closes a stream")

    def _listed(self, offset: int, head_bytes: int, body_bytes: int, kind: int) -> Message:
        message = self._message(offset)
        if message is None or message[1:4] != (head_bytes, body_bytes, kind):
            raise self._damage(offset, "the message there is not the one that its footer lists")
        return message

    def _message(self, offset: int) -> Message | None:
        """Return the message that starts there, or None for the mark of the stream's end."""
        prefix = 8 if self.read(offset, 4) == _CONTINUATION else 4
        if not (length := int.from_bytes(self.read(offset + prefix - 4, 4), "little")):
            return None
        if length > 2**28:
            raise self._damage(offset, "the message there cannot be parsed")
        try:
            root = _Table.root(self.read(offset + prefix, length))
            message = Message(offset, prefix + length, root.number(3, "q"), root.number(1, "B"))
            if message.kind == _BATCH:
                batch = root.table(2)
                message = message._replace(rows=batch.number(0, "q"), is_compressed=batch.has(3))
            elif message.kind == _DICTIONARY:
                own = root.table(2)
                is_delta = bool(own.number(2, "B"))
                message = message._replace(dictionary_id=own.number(0, "q"), is_delta=is_delta)
        except struct.error:
            raise self._damage(offset, "the message there cannot be parsed") from None
        if (
            message.body_bytes < 0
            or message.stop > self._file.size
            or not 0 <= message.rows < 2**40
        ):
            raise self._damage(offset, "the message there does not fit into the file")
        return message

    def _damage(self, offset: int, found: str) -> DataError:
        return DataError(f"{self._file.path} is cut or damaged at offset {offset}: {found}")


@dataclass(frozen=True)
class _Table:
    """A table of FlatBuffers. Anything that points outside `data` raises `struct.error`."""

    data: bytes
    start: int

    @classmethod
    def root(cls, data: bytes) -> "_Table":
        return cls(data, struct.unpack_from("<I", data)[0])

    def has(self, field: int) -> bool:
        return bool(self._where(field))

    def number(self, field: int, code: str) -> int:
        return self._unpack(code, at) if (at := self._where(field)) else 0

    def table(self, field: int) -> "_Table":
        if not (at := self._where(field)):
            raise struct.error
        return _Table(self.data, at + self._unpack("I", at))

    def blocks(self, field: int) -> list[tuple[int, int, int]]:
        """Return the offset and the two sizes of each message in one of a footer's lists."""
        if not self.has(field):
            return []
        at = self.table(field).start
        return [
            struct.unpack_from("<qi4xq", self.data, at + 4 + 24 * number)
            for number in range(self._unpack("I", at))
        ]

    def _where(self, field: int) -> int:
        fields, entry = self.start - self._unpack("i", self.start), 4 + 2 * field
        offset = self._unpack("H", fields + entry) if entry < self._unpack("H", fields) else 0
        return offset and self.start + offset

    def _unpack(self, code: str, at: int) -> int:
        if at < 0:
            raise struct.error
        return int(struct.unpack_from(f"<{code}", self.data, at)[0])
