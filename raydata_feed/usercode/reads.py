"""The values that a user's function would read if it were called, found without calling it."""

import functools
import inspect
import os
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from raydata_feed.usercode.code_uses import Key, Use, uses_in, words_of
from raydata_feed.usercode.exclusions import Purpose, is_excluded, is_excluded_argument
from raydata_feed.usercode.lookup import (
    WHOLE,
    Unmade,
    attribute_of,
    class_of,
    constants_of,
    item_of,
)
from raydata_feed.usercode.objects import (
    TORCH_MODULE,
    attributes_of,
    is_instance,
    is_users,
    members_of,
    name_of,
)

_DEEPEST_CALL, _MOST_CALLS = 8, 2048
_LOOKUPS = ("get", "pop", "setdefault")
_CHANGING = {"add", "append", "appendleft", "clear", "discard", "extend", "fill", "insert", "pop"}
_CHANGING |= {"popitem", "popleft", "remove", "setdefault", "sort", "update", "move_to_end"}
_MUTABLE = list, dict, set, deque, bytearray, np.ndarray
_WRITING = ("write_text", "write_bytes", "touch", "mkdir", "unlink")
_ENTRY_POINTS = ("__call__", "forward", "__getitem__")


@dataclass(frozen=True)
class _Value:
    """A value, with the way by which the code reaches it."""

    value: Any
    label: str
    is_bound: bool
    """Whether it comes from what the function has bound, and not from a global."""
    places: tuple[tuple[int, Any], ...] = ()
    """These are the id of each holder on the way, and the key in it."""
    is_excluded: bool = False
    is_named_by_code: bool = False
    """Whether it is a method that the code names, so that no value has chosen it."""


_Arguments = Mapping[int | str, _Value | None]


class Reads:
    """A walk through a user's function, and through the helpers and methods that it calls."""

    def __init__(self, purpose: Purpose) -> None:
        self._purpose = purpose
        self._found: list[_Value] = []
        self._outside: deque[_Value] = deque()
        self._changed: dict[tuple[int, Any], Any] = {}
        """Its keys are the places that the code changes, in the form of `_Value.places`."""
        self._visited: dict[object, Any] = {}
        self._calls_left, self._depth = _MOST_CALLS, 0

    def bound_in(self, fn: Any) -> dict[str, Any]:
        """Return the bound values that a call of `fn` reads and does not change, by their paths."""
        self._found, self._visited = [], {}
        self._call(_Value(fn, "", True), {})
        self._outside += (each for each in self._found if not each.is_bound)
        values: dict[str, Any] = {}
        for each in self._found:
            if each.is_bound and self._is_lasting(each):
                label = each.label
                while values.setdefault(label, each.value) is not each.value:
                    label += "'"
        return values

    def outside(self) -> Iterator[tuple[str, Any]]:
        """Yield the globals and environment variables of the functions that were walked."""
        while self._outside:
            if self._is_lasting(each := self._outside.popleft()):
                yield each.label, each.value

    def is_changed(self, holder: Any, key: Any, value: Any) -> bool:
        return (id(holder), key) in self._changed or (id(value), WHOLE) in self._changed

    def members(self, value: Any) -> Any:
        """Return what stands for a function, class or object that is used whole, or None."""
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, type | functools.partial) or inspect.isroutine(value):
            return [self.name(value), self.bound_in(value)]
        kind = type(value)
        read = [self.bound_in(MethodType(each, value)) for each in _entry_points(kind)]
        if is_instance(value, TORCH_MODULE) and self._purpose is Purpose.MODEL:
            return [members_of(value, self._purpose), read]
        if is_instance(value, TORCH_MODULE) or not is_users(kind):
            return members_of(value, self._purpose)
        if hasattr(kind, "__getitem__") and hasattr(kind, "__len__") and not callable(value):
            # It is a data set. One that is read whole has its attributes in place of `self`.
            if not is_users(kind.__getitem__):
                return members_of(value, self._purpose)
            if all(own is not value for own in read[-1].values()):
                return read[-1]
        shared = {name: own for base in kind.__mro__[::-1] for name, own in constants_of(base)}
        held = (shared | attributes_of(value)).items()
        kept = {
            name: own
            for name, own in held
            if not self.is_changed(value, name, own)
            and not isinstance(getattr(kind, name, None), functools.cached_property)
        }
        return [self.name(kind), kept]

    def name(self, code: Any) -> Any:
        """Return what stands for the code of a function or class."""
        while isinstance(code, functools.partial):
            code = code.func
        if not (isinstance(code, type) or inspect.isroutine(code)):
            code = type(code)
        name = name_of(code)
        if isinstance(code, MethodType):  # Its class may have inherited it.
            return [self.name(class_of(code.__self__)), code.__name__]
        if self._purpose is not Purpose.MODEL:
            return name.rpartition("<locals>.")[2]
        if is_users(code) and code.__module__ not in ("__main__", "__mp_main__", None):
            # A script's function has no module until the script is imported.
            self._outside.append(_Value(code.__module__, f"the module of {name}", False))
        is_lambda = inspect.isfunction(code) and code.__name__ == "<lambda>" and is_users(code)
        return list(words_of(code.__code__)) if is_lambda else name

    def _is_lasting(self, found: _Value) -> bool:
        places = (*found.places, *((holder, WHOLE) for holder, _ in found.places))
        return self._changed.keys().isdisjoint((*places, (id(found.value), WHOLE)))

    def _record(self, found: _Value | None, receiver: str = "") -> None:
        if found is None or found.is_excluded or isinstance(found.value, Unmade):
            return
        if is_excluded_argument(receiver, found.value, self._purpose):
            return
        if found.is_named_by_code:
            self._call(found, {})
        elif found.is_bound or self._purpose is Purpose.MODEL:
            self._found.append(found)

    def _record_name(self, code: Any, at: _Value) -> None:
        self._record(replace(at, value=self.name(code), label=f"{at.label}()"))

    def _named(self, found: _Value, name: Any, beside: Any = ()) -> _Value:
        is_out = isinstance(name, str) and is_excluded(name, found.value, self._purpose, beside)
        return replace(found, is_excluded=True) if is_out else found

    def _call(self, callee: _Value, given: _Arguments) -> None:
        """Walk a call. The arguments of one that cannot be followed count whole."""
        fn, callee = callee.value, replace(callee, is_named_by_code=False)

        def own(value: Any, name: object) -> _Value:
            return replace(callee, value=value, label=f"{callee.label}.{name}".lstrip("."))

        def with_self(function: Any, owner: Any) -> None:
            this = replace(callee, value=owner, label=callee.label or "self")
            self._call(replace(callee, value=function), _after([this], given))

        if isinstance(fn, functools.partial):
            names = _positional_names(fn.func)
            first = [own(each, names.get(at, at)) for at, each in enumerate(fn.args)]
            keywords: _Arguments = {name: own(each, name) for name, each in fn.keywords.items()}
            self._call(replace(callee, value=fn.func), {**keywords, **_after(first, given)})
        elif isinstance(fn, MethodType) and is_users(inspect.unwrap(fn.__func__)):
            with_self(fn.__func__, fn.__self__)
        elif isinstance(fn, type) and is_users(fn):
            with_self(fn.__init__, Unmade(fn))  # type: ignore[misc]
            for method in _entry_points(fn):
                self._call(own(MethodType(method, Unmade(fn)), "self"), {})
        elif not isinstance(fn, type) and is_users(inspect.unwrap(type(fn).__call__)):
            with_self(type(fn).__call__, fn)
        elif not isinstance(fn, type) and (inner := _wrapped_by(fn)) and self._may_go_on():
            self._call(replace(callee, value=inner), given)
            if is_users(fn):  # A decorator's own values count too.
                self._walk(callee, {} if fn.__code__.co_flags & inspect.CO_VARARGS else given)
        elif not (inspect.isfunction(fn) and is_users(fn) and self._walk(callee, given)):
            owner = getattr(fn, "__self__", None) if inspect.isroutine(fn) else fn
            if not isinstance(owner, ModuleType | None) and not (owner is fn and _is_code(fn)):
                self._record(own(owner, "self"))
            for place, each in given.items():
                self._record(each, place if isinstance(place, str) else "")
            if inspect.isfunction(fn) and name_of(fn):
                for each in _closure_of(callee).values():
                    self._record(each)

    def _may_go_on(self) -> bool:
        self._calls_left -= 1
        return self._calls_left > 0 and self._depth < _DEEPEST_CALL

    def _walk(self, callee: _Value, given: _Arguments) -> bool:
        """Walk the body of a user's function, and tell whether the limits allowed that."""
        function = callee.value
        visit = id(function), *((place, each.label) for place, each in given.items() if each)
        is_idle = not any(each and each.is_bound for each in (callee, *given.values()))
        if visit in self._visited or (is_idle and self._purpose is not Purpose.MODEL):
            return True
        if not self._may_go_on():
            return False
        self._visited[visit] = function
        variables = _closure_of(callee) | self._parameters(callee, given)
        variables = {name: self._named(each, name, variables) for name, each in variables.items()}
        self._depth += 1
        for use in uses_in(function.__code__):
            with suppress(Exception):  # Looking into a user's mapping runs its code.
                self._use(use, function, variables)
        self._depth -= 1
        return True

    def _parameters(self, callee: _Value, given: _Arguments) -> dict[str, _Value]:
        function, code = callee.value, callee.value.__code__
        positional = code.co_varnames[: code.co_argcount]
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        defaults = dict(zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False))
        values: dict[str, _Value | None] = {
            name: _Value(value, f"{callee.label}.{name}".lstrip("."), callee.is_bound)
            for name, value in (defaults | (function.__kwdefaults__ or {})).items()
        }
        for place, each in given.items():
            name = place if isinstance(place, str) else "".join(positional[place : place + 1])
            if name in names:
                values[name] = each
            else:  # It goes into `*args` or `**kwargs`.
                self._record(each and self._named(each, name, given))
        return {name: each for name, each in values.items() if each}

    def _use(self, use: Use, function: FunctionType, variables: dict[str, _Value]) -> None:
        if use.path[0] == "locals":
            for each in variables.values():
                self._record(each)
        if use.path[0] == "super":
            self._inherited(function, variables)
        uses = {place: each for place, each in (use.arguments or {}).items() if each}
        given = dict.fromkeys(use.arguments or ()) | {
            place: self._resolve(each, function, variables) for place, each in uses.items()
        }
        is_write = use.path[-1] == "open" and any(text[:1] in ("a", "w", "x") for text in use.texts)
        found = self._resolve(use, function, variables)
        if is_write or use.is_log or use.path[-1] in _WRITING:
            return
        if use.arguments is None:
            self._record(found, use.receiver)
        elif found and _is_followed(found.value):
            if not found.is_named_by_code:
                self._record_name(found.value, found)
            self._call(found, given)
        else:
            self._record(found)
            for place, argument in uses.items():
                self._record(given[place], argument.receiver)

    def _inherited(self, function: FunctionType, variables: dict[str, _Value]) -> None:
        """Walk the methods that a call through `super()` may reach."""
        code = function.__code__
        this, kind = variables[code.co_varnames[0]], variables["__class__"].value
        actual = this.value.kind if isinstance(this.value, Unmade) else type(this.value)
        for base in (actual if issubclass(actual, kind) else kind).__mro__[:-1]:
            for name in code.co_names if base is not kind else ():
                if inspect.isfunction(method := vars(base).get(name)):
                    if is_users(method):
                        self._call(replace(this, value=method), {0: this})
                    elif not isinstance(this.value, Unmade):
                        held = members_of(this.value, self._purpose)
                        self._record(replace(this, value=held, label=f"{this.label}.{name}"))

    def _resolve(
        self, use: Use, function: FunctionType, variables: dict[str, _Value]
    ) -> _Value | None:
        """Return the value at the end of a path, or the last one on it that can be reached."""
        found, path = self._root(use, function, variables), use.path[1:]
        for at, step in enumerate(path):
            if found is None:
                break
            holder, following = found.value, path[at + 1 : at + 2]
            if found.is_named_by_code:  # It is a property, or a method whose result is used.
                self._record(found)
                return None
            if isinstance(holder, Mapping) and _is_lookup(step, following):
                continue
            if isinstance(step, Key) and isinstance(step.value, Use) and _is_environment(holder):
                name = self._resolve(step.value, function, variables)
                step = Key(name and name.value)
            if (member := self._member(found, step)) is None:
                return self._end(found, path[at:], use.is_assigned)
            found = member
        if found is None or not use.is_assigned:
            return found
        if found.places:
            self._changed[found.places[-1]] = function
        elif isinstance(found.value, _MUTABLE):
            self._changed[id(found.value), WHOLE] = found.value
        return None

    def _root(
        self, use: Use, function: FunctionType, variables: dict[str, _Value]
    ) -> _Value | None:
        name, scope = str(use.path[0]), function.__globals__
        if use.scope == "import":
            return _Value(os, "os", False)
        if use.scope == "global" and (name in scope or use.is_assigned):
            return self._named(
                _Value(scope.get(name), name, False, ((id(scope), name),)), name, scope
            )
        return variables.get(name) if use.scope == "own" else None

    def _member(self, found: _Value, step: str | Key) -> _Value | None:
        """Return an attribute or item, or None if it cannot be had without running code."""
        holder = os.environ if _is_environment(found.value) else found.value
        key = step.value if isinstance(step, Key) else step
        value = item_of(holder, key) if isinstance(step, Key) else attribute_of(holder, key)
        if value is WHOLE:
            return None
        is_method = isinstance(value, MethodType) and value.__name__ == key
        if is_method and is_users(inspect.unwrap(value.__func__)):
            self._record_name(class_of(value.__self__), found)
            return replace(found, value=value, is_named_by_code=True)
        places = (*found.places, (id(holder), key))
        member = replace(found, value=value, label=f"{found.label}.{key}", places=places)
        beside = holder if isinstance(holder, dict) else getattr(holder, "__dict__", ())
        # The environment's RANK is always a process's.
        return self._named(member, key, ("WORLD_SIZE",) if holder is os.environ else beside)

    def _end(self, found: _Value, rest: list[str | Key], is_assigned: bool) -> _Value | None:
        """Return a value that is used whole, since the rest of its path cannot be followed."""
        value, step = found.value, rest[0]
        is_attribute = isinstance(step, str)
        if is_assigned or (is_attribute and step in _CHANGING and isinstance(value, _MUTABLE)):
            self._changed[id(value), step if is_assigned and is_attribute else WHOLE] = value
            return None
        if found.is_bound:
            return found
        if isinstance(value, ModuleType):
            return None
        # A global has the label that the code gives it, whether it holds an object or None.
        keys = (each.value if isinstance(each, Key) else each for each in rest)
        names = (str(key) for key in keys if isinstance(key, str | int))
        return replace(found, label=".".join([found.label, *names]))


def _after(first: list[_Value], given: _Arguments) -> _Arguments:
    """Return the arguments, with some more in the first places."""
    moved = {p + len(first) if isinstance(p, int) else p: each for p, each in given.items()}
    return {**dict(enumerate(first)), **moved}


def _entry_points(kind: type) -> list[Any]:
    """Return those of a class's methods that are the user's and that Python or torch calls."""
    methods: Iterator[Any] = (getattr(kind, name, None) for name in _ENTRY_POINTS)
    return [each for each in methods if is_users(inspect.unwrap(each))]


def _is_lookup(method: str | Key, following: list[str | Key]) -> bool:
    """Tell whether a mapping's method gives one item, as in `config.pop("size")` but not a memo."""
    if method not in _LOOKUPS or not following or not isinstance(key := following[0], Key):
        return False
    return method == "get" or not isinstance(key.value, Use)


def _is_environment(value: Any) -> bool:
    return value is os.environ or value is os.getenv


def _is_code(value: Any) -> bool:
    return isinstance(value, type | functools.partial) or inspect.isroutine(value)


def _is_followed(fn: Any) -> bool:
    if isinstance(fn, MethodType):
        fn = fn.__func__
    is_wrapper = isinstance(fn, functools.partial) or _wrapped_by(fn) is not None
    return is_wrapper or is_users(fn) or is_users(inspect.unwrap(type(fn).__call__))


def _wrapped_by(fn: Any) -> Any:
    """Return the user's function that a decorator has wrapped, or None."""
    inner = getattr(fn, "__dict__", {}).get("__wrapped__")
    return inner if inner is not None and is_users(inspect.unwrap(inner)) else None


def _positional_names(fn: Any) -> dict[int, str]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):  # Many built-in functions have no signature.
        return {}
    return {at: p.name for at, p in enumerate(parameters) if p.kind <= p.POSITIONAL_OR_KEYWORD}


def _closure_of(callee: _Value) -> dict[str, _Value]:
    function, values = callee.value, {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not set yet.
            label = f"{callee.label}.{name}".lstrip(".")
            values[name] = _Value(cell.cell_contents, label, callee.is_bound, ((id(cell), ""),))
    return values
