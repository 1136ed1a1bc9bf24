"""Which pass it is, for shuffles whose signatures have no epoch, also in a worker that is new."""

import json
import multiprocessing
import os
import tempfile
from collections import Counter

import raydata_feed as rf

_Key = tuple[int, ...]

_calls: Counter[_Key] = Counter()
_first = 0
_from_children: int | None = None
"""The descriptor of a file with no name, to which forked children add a line for each call."""
_to_parent: int | None = None
_taken_bytes = 0


def start_at(number: int) -> None:
    """Tell the actor of one pass of `multiprocess_reader` how many passes came before."""
    global _first
    _first = number


def first_pass() -> int:
    return _first


def next_pass(key: _Key) -> int:
    """Return the number of earlier calls with this key, here and in earlier forked workers."""
    if multiprocessing.parent_process() is not None and _to_parent is None:
        raise rf.ArgumentError(
            "this worker process cannot tell how many passes came before it, so each would have "
            "the same order; pass the number of the pass, as in epoch=3"
        )
    _calls[key] += 1
    if _to_parent is not None:
        os.write(_to_parent, json.dumps([key, _calls[key]]).encode() + b"\n")
    return _first + _calls[key] - 1


def _before_fork() -> None:
    global _from_children, _taken_bytes
    if _from_children is None:
        with tempfile.TemporaryFile("a+b") as file:
            _from_children = os.dup(file.fileno())
    new = os.pread(_from_children, os.fstat(_from_children).st_size - _taken_bytes, _taken_bytes)
    for line in new.split(b"\n")[:-1]:
        key, count = json.loads(line)
        _calls[tuple(key)] = max(_calls[tuple(key)], count)
        _taken_bytes += len(line) + 1


def _in_child() -> None:
    global _from_children, _to_parent, _taken_bytes
    _from_children, _to_parent, _taken_bytes = None, _from_children, 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
