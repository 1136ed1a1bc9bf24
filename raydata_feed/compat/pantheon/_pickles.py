"""Pantheon's own files, which are runs of pickles. They are parsed here, and never unpickled.

Of the pickle machine there is only the part that makes plain data. A class's name stays a name, and
an array is made from its checked dtype, shape and bytes.
"""

import codecs
import math
import pickletools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import raydata_feed as rf

_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
    *("BYTEARRAY8", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_NAMES = {
    "collections OrderedDict": "dict",
    "_codecs encode": "bytes",
    "__builtin__ bytes": "bytes",
    "numpy dtype": "dtype",
    "numpy ndarray": "ndarray",
    "numpy.core.multiarray _reconstruct": "array",
    "numpy.core.numeric _frombuffer": "buffer",
}
_DTYPES = {"b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"}


@dataclass
class _Call:
    """What the pickle would have called, with what, and the state that it would have set."""

    name: str
    arguments: Any = None
    state: Any = None


def read_pickles(stream: Any, size: int, path: str) -> Iterator[dict[str, Any]]:
    """Each pickle as a dict, in which arrays stand where the pickle has them."""
    while (start := stream.tell()) < size:
        try:
            made = _Machine().run(stream)
            yield {
                name: _array(value) if isinstance(value, _Call) else value
                for name, value in made.items()
            }
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
            cause = str(error)[:200] + "; the file may be cut" * (stream.tell() >= size)
            raise rf.DataError(
                f"{path} holds no knowledge in the pickle at offset {start}: {cause}"
            ) from None


class _Machine:
    def __init__(self) -> None:
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def run(self, stream: Any) -> Any:
        while (opcode := _OPCODES.get(stream.read(1))) is not None:
            if opcode.name == "STOP":
                return self._stack.pop()
            if opcode.name == "STRING":  # Python 2's bytes, which pickletools takes for ASCII.
                quoted = stream.readline().rstrip(b"\r\n")
                self._stack.append(codecs.decode(quoted[1:-1], "unicode_escape"))
            else:
                self._step(opcode.name, opcode.arg and opcode.arg.reader(stream))
        raise ValueError("it has no sound end")

    def _step(self, name: str, argument: Any) -> None:
        stack = self._stack
        match name:
            case "PROTO" | "FRAME":
                pass
            case _ if name in _LITERALS or name in _CONSTANTS:
                stack.append(_CONSTANTS.get(name, argument))
            case "MARK":
                self._marks.append(len(stack))
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._top(_TUPLES.get(name))))
            case "EMPTY_LIST" | "LIST":
                stack.append(self._top(None if name == "LIST" else 0))
            case "EMPTY_DICT" | "DICT":
                stack.append(_dict_of(self._top(None if name == "DICT" else 0)))
            case "APPEND" | "APPENDS":
                items = self._top(1 if name == "APPEND" else None)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._top(2 if name == "SETITEM" else None)
                stack[-1].update(_dict_of(items))
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(_named(argument or " ".join(self._top(2))))
            case "REDUCE":
                stack.append(_made(*self._top(2)))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case _:
                raise ValueError(f"it uses {name}, which no knowledge needs")

    def _top(self, count: int | None) -> list[Any]:
        """Takes so many from the stack, or all since the last mark."""
        start = self._marks.pop() if count is None else len(self._stack) - count
        items, self._stack[start:] = self._stack[start:], []
        return items


def _dict_of(items: list[Any]) -> dict[str, Any]:
    # Hashing a deeply nested key would overflow the C stack.
    if not all(isinstance(key, str) for key in items[::2]):
        raise ValueError("it has a key that is not a name")
    return dict(zip(items[::2], items[1::2], strict=True))


def _named(name: str) -> _Call:
    if (known := _NAMES.get(name.replace("numpy._core", "numpy.core"))) is None:
        raise ValueError(f"it would call {name[:80].replace(' ', '.')}, which no knowledge needs")
    return _Call(known)


def _made(function: _Call, arguments: tuple[Any, ...]) -> Any:
    if function.name == "dict":  # Python 2 gives the pairs as an argument.
        return _dict_of([part for pairs in arguments for pair in pairs for part in pair[:2]])
    if function.name == "bytes":
        return _bytes(arguments[0]) if arguments else b""
    return _Call(function.name, arguments)


def _bytes(data: Any) -> Any:
    return data.encode("latin-1") if isinstance(data, str) else data


def _array(call: _Call) -> Any:
    if call.name == "buffer":
        data, kind, shape, order = call.arguments
    else:
        _, shape, kind, is_fortran, data = call.state
        order = "F" if is_fortran else "C"
    code, byte_order = kind.arguments[0], kind.state[1]
    if not isinstance(code, str) or code not in _DTYPES or byte_order not in ("<", ">", "|"):
        raise ValueError("it has an array that is not of numbers")
    values = np.frombuffer(_bytes(data), byte_order + code)
    is_shape = len(shape) <= 32 and all(type(size) is int and size >= 0 for size in shape)
    if not is_shape or math.prod(shape) != len(values):
        raise ValueError("it has an array whose shape does not fit its data")
    return values.reshape(shape, order=order).astype(code, order="C")
