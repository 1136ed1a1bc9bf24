"""Pantheon has no `close`, so a teacher's work must be finished when it is dropped."""

import multiprocessing
import multiprocessing.util
import sys
import weakref
from collections.abc import Callable
from typing import Any

End = Callable[[BaseException | None], None]


def failure_of(error: BaseException | None) -> BaseException | None:
    """`sys.exit(0)` is none."""
    return None if isinstance(error, SystemExit) and not error.code else error


def at_end(owner: object, end: End) -> "weakref.finalize[Any, Any]":
    """Calls `end` once, when `owner` is dropped or the process ends, with what has crashed it."""

    def finish() -> None:
        error = getattr(sys, "last_value", None)
        is_interactive = hasattr(sys, "ps1")
        end(None if error is earlier_error or is_interactive else error)

    def finish_child() -> None:
        if ending.detach():
            end(failure_of(sys.exception()))

    earlier_error, ending = getattr(sys, "last_value", None), weakref.finalize(owner, finish)
    if multiprocessing.parent_process():  # A forked child runs no atexit hook.
        multiprocessing.util.Finalize(None, finish_child, exitpriority=0)
    return ending
