"""Pantheon's `Student`."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Self
from warnings import warn

import raydata_feed as rf
from raydata_feed.compat._ahead import ReadAhead
from raydata_feed.compat.pantheon._files import KnowledgeFile
from raydata_feed.compat.pantheon._line import Line
from raydata_feed.compat.pantheon._merging import merged_batches, merged_description, require_rules
from raydata_feed.compat.pantheon._messages import pack, unpack
from raydata_feed.errors import ArgumentTypeError, OutOfRangeError
from raydata_feed.primitives.arguments import one_of, seconds, whole_number
from raydata_feed.storage.listing import PathLike

_BATCHES_AHEAD = 100
_Source = KnowledgeFile | Line


class Student:
    """Takes the knowledge of teachers that have all read the same rows in the same order.

    Args:
        merge_strategy: "sum" or "mean" for each name that several teachers give.
        timeout: Seconds to wait for a teacher to come, or for its next message or batch.
        check_order: Whether teachers that have the same inputs in different orders are an error.
    """

    def __init__(
        self,
        merge_strategy: Mapping[str, str] | None = None,
        *,
        timeout: float = 600.0,
        check_order: bool = True,
    ) -> None:
        if not isinstance(merge_strategy, Mapping | None):
            raise ArgumentTypeError(f"merge_strategy must be a dict, not {merge_strategy!r}")
        self._rules = {
            name: one_of(f"merge_strategy[{name!r}]", rule, ("sum", "mean"))
            for name, rule in (merge_strategy or {}).items()
        }
        self._timeout, self._check_order = seconds("timeout", timeout), check_order
        self._teachers: list[_Source] = []
        self._is_started = False
        self._pass: ReadAhead | None = None
        self._close = weakref.finalize(self, _close_all, self._teachers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def register_teacher(
        self, in_path: PathLike | None = None, in_address: str | None = None
    ) -> None:
        """A knowledge file, or a teacher at "host:port". Their ids count from 0."""
        if self._is_started:
            raise rf.ArgumentError("teachers are registered before start()")
        if bool(in_path) == bool(in_address):
            raise rf.ArgumentError("a teacher needs in_path or in_address, and not both")
        teacher = KnowledgeFile(in_path) if in_path else Line(str(in_address), self._timeout)
        if any(teacher.name == earlier.name for earlier in self._teachers):
            warn(f"{teacher.name} is registered already", rf.FeedWarning, stacklevel=2)
        else:
            self._teachers.append(teacher)

    def start(self) -> None:
        """Opens the files, and waits for each online teacher."""
        if self._is_started or not self._teachers:
            raise rf.ArgumentError("start() is called once, after register_teacher")
        for teacher in sorted(self._teachers, key=lambda teacher: isinstance(teacher, Line)):
            teacher.open()
        self._is_started = True

    def close(self) -> None:
        """Let the teachers go. The program's end does too."""
        if self._pass is not None:
            self._pass.close()
        self._close()

    def send(self, data: Any, teacher_ids: Iterable[int] | None = None) -> None:
        """Plain data and arrays, to these teachers or to all. It waits while 100 messages do."""
        self._require_started("send")
        if not isinstance(teacher_ids, Iterable | None):
            raise ArgumentTypeError(f"teacher_ids must be a list, such as [{teacher_ids!r}]")
        ids, message = (
            range(len(self._teachers)) if teacher_ids is None else teacher_ids,
            pack(data),
        )
        for teacher in list(map(self._teacher, ids)):
            if isinstance(teacher, Line):
                teacher.call("send", message)
            else:
                warn(f"{teacher.name} is a file, and gets no message", rf.FeedWarning, stacklevel=2)

    def recv(self, teacher_id: int) -> Any:
        self._require_started("recv")
        if not isinstance(teacher := self._teacher(teacher_id), Line):
            raise rf.ArgumentError(f"{teacher.name} is a file, and sends no message")
        return unpack(teacher.call("recv"))

    def get_knowledge_desc(self) -> OrderedDict[str, dict[str, Any]]:
        """The `shape`, `dtype` and `lod_level` of each name, from the teachers' first batches."""
        self._require_started("get_knowledge_desc")
        headers = {teacher.name: teacher.header() for teacher in self._teachers}
        return OrderedDict(merged_description(headers, self._rules))

    def get_knowledge_qsize(self) -> int:
        """The merged batches that wait, up to 100."""
        self._require_started("get_knowledge_qsize")
        return 0 if self._pass is None else len(self._pass)

    def get_knowledge_generator(
        self, batch_size: int, drop_last: bool = False
    ) -> Callable[[], Iterator[dict[str, Any]]] | None:
        """A reader for one pass, which begins now. None while an earlier pass is still in use."""
        self._require_started("get_knowledge_generator")
        size = whole_number("batch_size", batch_size, 1)
        if self._pass is not None and not self._pass.closed.is_set():
            warn("the earlier pass of knowledge is not finished", rf.FeedWarning, stacklevel=2)
            return None
        require_rules({teacher.name: teacher.names() for teacher in self._teachers}, self._rules)
        merge = partial(
            merged_batches,
            rules=self._rules,
            size=size,
            drop_last=drop_last,
            check_order=self._check_order,
        )
        self._pass = _begin_pass(self._teachers, merge)
        return _Reader(self, self._pass)

    def _teacher(self, teacher_id: int) -> _Source:
        if whole_number("a teacher's id", teacher_id) >= len(self._teachers):
            raise OutOfRangeError(f"there is no teacher {teacher_id} among {len(self._teachers)}")
        return self._teachers[teacher_id]

    def _require_started(self, call: str) -> None:
        if not self._is_started:
            raise rf.ArgumentError(f"call start() before {call}")


def _begin_pass(teachers: list[_Source], merge: Callable[..., Iterator[Any]]) -> ReadAhead:
    left = threading.Event()
    begun = {teacher.name: teacher.begin(left) for teacher in teachers}

    def batches() -> Iterator[Any]:
        try:
            headers = {name: stream.header() for name, stream in begun.items()}
            yield from merge({name: stream.rows for name, stream in begun.items()}, headers)
        finally:
            for stream in begun.values():
                stream.leave()

    return ReadAhead(batches, _BATCHES_AHEAD, left)


class _Reader:
    """It keeps its student alive. Dropped unread, it ends its pass."""

    def __init__(self, student: Student, ahead: ReadAhead) -> None:
        self._student, self._ahead = student, ahead
        self._unread = weakref.finalize(self, ahead.close)

    def __call__(self) -> Iterator[dict[str, Any]]:
        if not self._unread.detach():
            raise rf.ArgumentError(
                "a reader is good for one pass; call get_knowledge_generator again"
            )
        weakref.finalize(batches := self._batches(), self._ahead.close)
        return batches

    def _batches(self) -> Iterator[dict[str, Any]]:
        yield from self._ahead


def _close_all(teachers: list[_Source]) -> None:
    for teacher in teachers:
        teacher.close()
