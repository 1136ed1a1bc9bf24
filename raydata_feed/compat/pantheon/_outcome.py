"""Whether the code that dumps knowledge has failed, which Python tells no exit hook.

An exit hook sees neither the exit status nor the `SystemExit` that carries it. Only a trace
function does, so the frames that call `dump` get one, for their exceptions and returns alone,
until the file is closed.
"""

import dis
import os
import sys
from types import FrameType
from typing import Any

_STARTERS = {("threading", "_bootstrap_inner"), ("multiprocessing.process", "_bootstrap")}
"""What calls the outermost function of a thread or of a child process, and handles its failure."""

_watching: set["Outcome"] = set()


class Outcome:
    def __init__(self) -> None:
        self.is_doubtful = False
        """Whether the callers have met an exception, or returned a status, since the last batch."""
        self.is_blind = False
        """Whether another trace function, such as a debugger's, keeps that from being known."""
        self._outermost: FrameType | None = None
        self._caller_code: object = None
        self._exits_well = self._has_caller_failed = False

    def follow(self, caller: FrameType) -> None:
        """Note that a batch was dumped from this frame."""
        self.is_doubtful = self._has_caller_failed = False
        self._caller_code = caller.f_code
        if sys.gettrace() is None:
            sys.settrace(_trace_no_new_frame)
        self.is_blind = sys.gettrace() is not _trace_no_new_frame
        _watching.add(self)
        frame: FrameType | None = caller
        while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) not in _STARTERS:
            if not self.is_blind:
                frame.f_trace, frame.f_trace_lines = _trace_caller, False
            self._outermost, frame = frame, frame.f_back

    def has_failed(self) -> bool:
        """For the end of the process. With no trace function, any `sys.exit` counts as failure."""
        if (frame := self._outermost) is None:
            return False
        if hasattr(sys, "ps1") or "ipykernel" in sys.modules:  # A prompt has no exit status.
            return self._has_caller_failed
        has_returned = dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
        return not has_returned and not self._exits_well

    def stop(self) -> None:
        self._outermost = None
        _watching.discard(self)
        if not _watching and sys.gettrace() is _trace_no_new_frame:
            sys.settrace(None)

    def _notice(self, frame: FrameType, event: str, value: Any) -> None:
        if event == "exception" and not is_end_of_data(error := value[1]):
            self.is_doubtful = True
            self._has_caller_failed |= frame.f_code is self._caller_code
            if frame is self._outermost:
                self._exits_well = isinstance(error, SystemExit) and not error.code
        elif event == "return" and isinstance(value, int | str) and value and frame.f_back:
            # The value may be the argument of sys.exit(main()).
            self.is_doubtful |= not {"exit", "SystemExit"}.isdisjoint(frame.f_back.f_code.co_names)


def is_end_of_data(error: BaseException) -> bool:
    """Loops over Paddle's readers end with an `EOFException`."""
    return isinstance(error, StopIteration) or type(error).__name__.startswith("EOF")


def _trace_no_new_frame(frame: FrameType, event: str, value: Any) -> None:
    """A frame's own trace function runs only while its thread has one."""


def _trace_caller(frame: FrameType, event: str, value: Any) -> Any:
    for outcome in list(_watching):
        outcome._notice(frame, event, value)
    return _trace_caller


def _stop_in_child() -> None:
    for outcome in list(_watching):
        outcome.stop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)
