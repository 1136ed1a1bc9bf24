"""Pantheon's `Teacher`."""

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, Self
from warnings import warn

import raydata_feed as rf
from raydata_feed.compat.fluid import Variable
from raydata_feed.compat.pantheon._ending import at_end, failure_of
from raydata_feed.compat.pantheon._files import KnowledgeWriter
from raydata_feed.compat.pantheon._knowledge import Header, Rows, as_column, describe, encode
from raydata_feed.compat.pantheon._lesson import Lesson
from raydata_feed.compat.pantheon._messages import pack, unpack
from raydata_feed.compat.pantheon._outcome import is_end_of_data
from raydata_feed.compat.pantheon._post import Post
from raydata_feed.errors import ArgumentTypeError
from raydata_feed.primitives.arguments import seconds, whole_number
from raydata_feed.storage.listing import PathLike


class Teacher:
    """Writes knowledge to `out_path`, or serves it to one student at a time on `out_port`.

    Args:
        out_port: 0 picks a free one, which `address` tells.
        host: Anyone who can reach this address can be the student; there is no authentication.
        timeout: Seconds to wait for a student to come, or to send or take a message.
    """

    address: str | None = None
    _is_in_block = False
    _handled: int | None = None
    """The `id` of the exception that was being handled at the last `dump`, which is no failure."""

    def __init__(
        self,
        out_path: PathLike | None = None,
        out_port: int | str | None = None,
        *,
        host: str = "127.0.0.1",
        timeout: float = 600.0,
    ) -> None:
        if bool(out_path) == (out_port is not None):
            raise rf.ArgumentError("a teacher needs out_path or out_port, and not both")
        self._path, self._is_started = out_path, False
        self._file: KnowledgeWriter | None = None
        self._post: Post | None = None
        if out_port is not None:
            port = int(out_port) if isinstance(out_port, str) else out_port
            port, timeout = whole_number("out_port", port, bits=16), seconds("timeout", timeout)
            self._post = Post(host, port, timeout)
            self.address = self._post.address
            self._close_post = at_end(self, self._post.close)

    def __enter__(self) -> Self:
        self._is_in_block = True
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if (failure := failure_of(error)) is not None:
            self._fail(failure)
        elif self._file is not None:
            self._file.close()
        self.close()

    def start(self) -> None:
        """Comes first. Online, it waits for the student."""
        if self._is_started:
            raise rf.ArgumentError("the teacher has started already")
        if self._post is not None:
            self._post.meet()
        elif self._path:
            self._file = KnowledgeWriter(self._path)
            weakref.finalize(self, self._file.close_unless_in_doubt).atexit = False
        self._is_started = True

    def close(self) -> None:
        """Finish the file, or hand over the last messages and hang up, as at the program's end.

        In a `finally` or `except` block after an exception, the file is left to the end of the
        program, and appears only if that ends well.
        """
        error = failure_of(sys.exception())
        is_failing = error is not None and id(error) != self._handled and not is_end_of_data(error)
        if self._file is not None and not is_failing:
            self._file.close()
        if self._post is not None and self._close_post.detach():
            self._post.close(None)

    def send(self, data: Any) -> None:
        """Plain data and arrays. It waits while 100 messages do."""
        self._online("send").send(pack(data))

    def recv(self) -> Any:
        return unpack(self._online("recv").recv())

    def dump(self, knowledge: Mapping[str, Any]) -> None:
        """Adds a batch to the file. The first fixes the names, dtypes and trailing shapes."""
        self._require_started("dump")
        if self._file is None:
            raise rf.ArgumentError("dump is for a teacher with an out_path")
        is_dict = isinstance(knowledge, Mapping) and all(isinstance(n, str) for n in knowledge)
        if not is_dict or not knowledge:
            raise ArgumentTypeError(
                f"knowledge is a dict of name to array, not {repr(knowledge)[:60]}"
            )
        columns = {name: as_column(name, values) for name, values in knowledge.items()}
        rows, found = Rows.of(columns, None, "the knowledge"), describe(columns)
        header = self._file.header or Header(found, [])
        if found != header.description:
            raise rf.SchemaError(f"the knowledge was {header.description}, but is now {found}")
        self._file.write(header, encode(rows, header, use_fp16=False))
        self._handled = id(sys.exception())
        if not self._is_in_block:  # A block sees each failure by itself.
            self._file.outcome.follow(sys._getframe(1))

    def start_knowledge_service(
        self,
        feed_list: Sequence[Variable | str],
        schema: Mapping[str, Variable | str],
        program: Callable[[dict[str, Any]], Mapping[str, Any]],
        reader_config: Mapping[str, Any],
        exe: Any = None,
        buf_size: int = 10,
        use_fp16: bool = False,
        times: int = 1,
    ) -> None:
        """Runs `program` on the reader's batches, until the file is whole or `times` passes are.

        Args:
            feed_list: The reader's fields in order, as names or as `compat.fluid.data` gives them.
            schema: For each name of the knowledge, one of the inputs or of the outputs.
            program: A function from a dict of the inputs to a dict of outputs. `exe` is unused.
            buf_size: The batches that may wait for the student.
        """
        self._require_started("start_knowledge_service")
        most, times = whole_number("buf_size", buf_size, 1), whole_number("times", times, 1)
        lesson = Lesson(feed_list, schema, program, reader_config, bool(use_fp16))
        if self._file is not None and self._file.header is not None:
            raise rf.ArgumentError("the file has knowledge already; more needs another Teacher")
        if self._file is not None and times > 1:
            warn("a file holds one pass, so times is 1", rf.FeedWarning, stacklevel=2)
        try:
            if self._file is not None:
                _write(lesson, self._file)
            else:
                _serve(lesson, self._online("start_knowledge_service"), most, times)
        except BaseException as error:
            self._fail(error)
            raise

    def _fail(self, error: BaseException) -> None:
        if self._file is not None:
            self._file.close(error)
        if self._post is not None:
            self._post.rest(error)

    def _require_started(self, call: str) -> None:
        if not self._is_started:
            raise rf.ArgumentError(f"call start() before {call}")

    def _online(self, call: str) -> Post:
        self._require_started(call)
        if self._post is None:
            raise rf.ArgumentError(f"{call} is for a teacher with an out_port")
        return self._post


def _write(lesson: Lesson, file: KnowledgeWriter) -> None:
    for record in lesson.records():
        assert lesson.header is not None
        file.write(lesson.header, record)
    file.close()


def _serve(lesson: Lesson, post: Post, most: int, times: int) -> None:
    post.offer(lesson.names)
    # The first batch runs unasked, since the student may want its description before any pass.
    records: Iterator[bytes] = lesson.records()
    records = chain([next(records)], records)
    post.offer(lesson.names, lesson.header)
    for number in range(times):
        post.serve(lesson.records() if number else records, most, is_last=number == times - 1)
    post.rest()
