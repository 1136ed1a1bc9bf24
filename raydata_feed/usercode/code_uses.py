"""The analysis of a function's bytecode: which variables, attributes and keys it uses, and how.

It understands plain chains such as `args.model` and `config["n"]`, and calls whose arguments are
simple. Anything else counts as a use of the whole value, so a read is never overlooked.
"""

import dis
import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Literal, NamedTuple

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST")
_ITEM_STORES = ("STORE_SUBSCR", "DELETE_SUBSCR")
_ATTRIBUTE_STORES = ("STORE_ATTR", "DELETE_ATTR")
_IGNORED = ("PUSH_NULL", "PRECALL", "NOP", "EXTENDED_ARG", "NOT_TAKEN")
_LOGS = ("print", "pprint", "debug", "info", "warning")


class Key(NamedTuple):
    """A subscript in a path. Its value is a constant, or the `Use` of a variable."""

    value: Any


class _Constant(NamedTuple):
    value: Any


@dataclass(eq=False)
class Use:
    """One use of a variable, or of what lies at a path of attributes and keys below it."""

    scope: Literal["own", "global", "import", "unknown"]
    """A function's own variables are its parameters and those of its closure."""
    path: list[str | Key]
    is_assigned: bool = False
    receiver: str = ""
    """This is the keyword or function that the value is passed to, or "cuda" after "cuda:"."""
    is_argument: bool = False
    """Whether it is accounted for by another use: a call, or a local variable that it is put in."""
    is_log: bool = False
    """Whether it is a call that only prints or logs its arguments."""
    arguments: "dict[int | str, Use | None] | None" = None
    """If the value is called, these are the arguments by position or keyword."""
    texts: list[str] = field(default_factory=list)
    """These are the constant texts among those arguments, such as the mode of `open`."""


@functools.lru_cache(1024)
def uses_in(code: CodeType) -> tuple[Use, ...]:
    """Return the uses in a function and in those that it defines. Arguments are inside calls."""
    own = frozenset((*code.co_varnames, *code.co_cellvars, *code.co_freevars))
    return tuple(_uses(code, own, frozenset(code.co_freevars)))


def words_of(code: CodeType) -> Iterator[Any]:
    """Yield the names, constants and operators of the code, which stand in for a lambda's name."""
    for each in _all_instructions(code):
        if each.opname in ("LOAD_GLOBAL", *_ATTRIBUTES, *_CONSTANTS):
            if isinstance(each.argval, str | int | float):
                yield each.argval
        elif each.opname == "BINARY_OP" and each.argrepr != "[]":
            yield each.argrepr


def packages_imported_by(code: CodeType) -> set[str]:
    imports = (each for each in _all_instructions(code) if each.opname == "IMPORT_NAME")
    return {each.argval.partition(".")[0] for each in imports}


def _all_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _all_instructions(constant)


def _uses(code: CodeType, own: frozenset[str], lasting: frozenset[str]) -> Iterator[Use]:
    yield from _Parser(code, own, lasting).uses()
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _uses(inner, own & set(inner.co_freevars), lasting & set(inner.co_freevars))


def _operations(code: CodeType) -> Iterator[tuple[str, Any, object]]:
    """Yield each operation, its argument and where it starts, alike for each version of Python."""
    for each in dis.get_instructions(code):
        name, at = each.opname.replace("_BORROW", ""), each.positions
        start = at and (at.lineno, at.col_offset)
        if each.is_jump_target:
            yield "JOIN", None, start
        if name.count("_FAST") == 2:
            first, second = name.split("_FAST_")
            yield f"{first}_FAST", each.argval[0], start
            yield second, each.argval[1], None
        elif name == "KW_NAMES":
            yield name, code.co_consts[each.arg or 0], start
        elif name not in _IGNORED:
            is_subscript = name == "BINARY_OP" and each.argrepr == "[]"
            yield "BINARY_SUBSCR" if is_subscript else name, each.argval, start


class _Parser:
    """A model of the interpreter's stack, which is emptied at each operation that it lacks."""

    def __init__(self, code: CodeType, own: frozenset[str], lasting: frozenset[str]) -> None:
        self._code, self._own, self._lasting = code, own, lasting
        self._operations = list(_operations(code))
        stores = (*_ITEM_STORES, *_ATTRIBUTE_STORES, "STORE_SLICE")
        # In `seen[key] = 1` and `self.calls += 1`, the store starts where the first load does.
        self._targets = {start for name, _, start in self._operations if name in stores}
        self._stores = Counter(arg for name, arg, _ in self._operations if name == "STORE_FAST")
        self._stack: list[Use | _Constant] = []
        self._found: list[Use] = []
        self._aliases: dict[str, Use] = {}
        self._keywords: tuple[str, ...] = ()
        self._last_call: tuple[Use, Use] | None = None
        """These are the function of the latest call and its result."""

    def uses(self) -> list[Use]:
        for name, argument, start in self._operations:
            if not (self._load(name, argument, start) or self._apply(name, argument)):
                for before, each in zip(self._stack, self._stack[1:], strict=False):
                    if isinstance(before, _Constant) and isinstance(each, Use):
                        each.receiver = "cuda" if ascii(before.value) == "'cuda:'" else ""
                self._stack.clear()
                self._keywords = ()
        return [use for use in self._found if not use.is_argument]

    def _push(self, use: Use) -> None:
        self._stack.append(use)
        self._found.append(use)

    def _load(self, name: str, argument: Any, start: object) -> bool:
        is_target = start in self._targets
        cells = *self._code.co_cellvars, *self._code.co_freevars
        is_variable = "DEREF" in name or ("FAST" in name and argument not in cells)
        if name in _CONSTANTS:
            self._stack.append(_Constant(argument))
        elif name in ("LOAD_GLOBAL", "LOAD_NAME"):
            self._push(Use("global", [argument], is_target))
        elif name == "IMPORT_NAME" and argument == "os":
            self._push(Use("import", [argument]))
        elif name.startswith("LOAD_") and is_variable:
            plain = Use("own" if argument in self._own else "unknown", [argument])
            meant = self._aliases.setdefault(argument, plain)
            self._push(Use(meant.scope, list(meant.path), is_target))
        else:
            return False
        return True

    def _apply(self, name: str, argument: Any) -> bool:
        """Apply an operation to the stack, and tell whether the stack is still known."""
        stack = self._stack
        below, top = [None, None, *stack[-2:]][-2:]
        if name == "STORE_GLOBAL" or (name == "STORE_DEREF" and argument in self._lasting):
            self._found.append(Use("global" if "GLOBAL" in name else "own", [argument], True))
        elif name == "STORE_FAST" and isinstance(top, Use) and self._is_alias(argument):
            self._aliases[argument], top.is_argument = top, True
        elif name in (*_ATTRIBUTES, *_ATTRIBUTE_STORES):
            if not isinstance(top, Use):
                stack.clear()
                self._push(top := Use("unknown", [""]))
            top.path.append(argument)
            return name in _ATTRIBUTES
        elif name in ("BINARY_SUBSCR", *_ITEM_STORES) and isinstance(below, Use) and top:
            below.path.append(Key(top.value if isinstance(top, _Constant) else top))
            stack.pop()
            return name == "BINARY_SUBSCR"
        elif name == "POP_TOP" and self._last_call and top is self._last_call[1]:
            self._last_call[0].is_log = self._last_call[0].path[-1] in _LOGS
        elif name == "COPY":
            return any(isinstance(each, Use) and each.is_assigned for each in (below, top))
        elif name in ("BINARY_OP", "COMPARE_OP") and below:
            del stack[-2:]
            self._push(Use("unknown", [""]))
            return True
        elif name == "KW_NAMES":
            self._keywords = argument
            return True
        elif name == "CALL_KW" and isinstance(top, _Constant):
            self._keywords = top.value
            stack.pop()
            return self._call(argument)
        return name == "CALL" and self._call(argument)

    def _is_alias(self, name: str) -> bool:
        """Tell whether a local variable has only the one value that it is about to get."""
        code = self._code
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        return self._stores[name] == 1 and name not in self._aliases and name not in parameters

    def _call(self, count: int) -> bool:
        stack, keywords, self._keywords = self._stack, self._keywords, ()
        if len(stack) <= count or not isinstance(callee := stack[-count - 1], Use):
            return False
        given = stack[len(stack) - count :]
        del stack[-count - 1 :]
        first, second = [*given, None, None][:2]
        last = callee.path[-1]
        if callee.path == ["getattr"] and isinstance(first, Use) and isinstance(second, _Constant):
            first.path.append(str(second.value))
            stack.append(first)
            return True
        if last in ("get", "getenv", "pop", "setdefault") and first and count > len(keywords):
            callee.path.append(Key(first.value if isinstance(first, _Constant) else first))
            stack.append(callee)
            return True
        callee.arguments = {}
        places: list[int | str] = [*range(count - len(keywords)), *keywords]
        for place, each in zip(places, given, strict=True):
            callee.arguments[place] = None
            if isinstance(each, _Constant):
                callee.texts += [each.value] if isinstance(each.value, str) else []
            elif each.scope != "unknown":
                callee.arguments[place], each.is_argument = each, True
                each.receiver = place if isinstance(place, str) else str(last)
        self._last_call = callee, Use("unknown", [""])
        self._push(self._last_call[1])
        return True
