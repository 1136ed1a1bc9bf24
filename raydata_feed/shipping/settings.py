"""What user code depends on beside its pickle: the globals of modules, and the environment."""

import os
import sys
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from types import FunctionType, ModuleType
from typing import Any

from raydata_feed.shipping.environment import may_be_forwarded
from raydata_feed.shipping.own_code import (
    function_of,
    functions_in,
    is_users,
    names_in,
    own_modules,
)
from raydata_feed.shipping.values import ABSENT, WITHHELD, Saved, Saver, public, withheld_flags
from raydata_feed.usercode.pickling import noting_code

GlobalName = tuple[str, str]
"""This is the name of a module, and that of one of its globals."""

_MOST_UNUSED_BYTES, _MOST_COMPARED_BYTES = 2**16, 2**20


@dataclass(frozen=True)
class Settings:
    """The program's module globals and environment variables, as they are sent to its actors."""

    values: dict[GlobalName, Saved] = field(default_factory=dict)
    used: dict[GlobalName, object] = field(default_factory=dict)
    """The code is seen to use these globals. Each has a signature that changes when it does."""
    changed: frozenset[GlobalName] = frozenset()
    """These globals have changed since the functions were pickled, which may hold old copies."""
    missing: frozenset[GlobalName] = frozenset()
    """These globals cannot be sent, and no function that the code may call sets them."""
    environment: dict[str, str] | None = None

    @classmethod
    def of(cls, code: list[Any]) -> "Settings":
        """Capture the settings for these functions, classes and modules.

        A name can be computed, so small values travel even if the code is not seen to use them.
        """
        modules = own_modules()
        if not (code := [c for c in code if isinstance(c, ModuleType) or is_users(c)]):
            return cls()
        used, values = _used_by(code, modules)
        saver = Saver(_MOST_UNUSED_BYTES, takes_foreign=False)
        for name, module in modules.items():
            for key, value in public(vars(module)).items():
                is_code = issubclass(type(value), FunctionType | ModuleType)
                if (name, key) not in values and not is_code:
                    values[name, key] = saver.save(key, value)
        values |= _withheld_flags(values, used)
        signatures = {global_name: _signature(global_name) for global_name in used}
        return cls(values, signatures, missing=_missing(values, used))

    def changes(self, with_environment: bool) -> "Settings | None":
        """Return what the program has changed since, or None if it has changed nothing."""
        now = {global_name: _signature(global_name) for global_name in self.used}
        used = {each: new for each, new in now.items() if new != self.used[each]}
        environment = None
        if with_environment:
            environment = {n: value for n, value in os.environ.items() if may_be_forwarded(n)}
        if not used and environment == self.environment:
            return None
        saver = Saver()
        values = {p: saver.save(p[1], _value(p)) for p in used if _value(p) is not ABSENT}
        values |= {p: WITHHELD for p in _withheld_flags(self.values | values, now) if p in values}
        return Settings(values, used, frozenset(used), _missing(values, now), environment)

    def __or__(self, later: "Settings | None") -> "Settings":
        if later is None:
            return self
        return replace(
            later,
            values=self.values | later.values,
            used=self.used | later.used,
            changed=self.changed | later.changed,
            missing=self.missing - later.values.keys() | later.missing,
            environment=self.environment if later.environment is None else later.environment,
        )


def _used_by(
    code: list[Any], modules: dict[str, ModuleType]
) -> tuple[set[GlobalName], dict[GlobalName, Saved]]:
    """Follow the code to the globals that it may name, and those to more code.

    The script's own globals are found but not saved, since they travel with its functions.
    """
    used: set[GlobalName] = set()
    values: dict[GlobalName, Saved] = {}
    saver, seen, reached, mentioned = Saver(), {}, set(), set[str]()
    while code:
        found: set[GlobalName] = set()
        for item in code:
            if id(item) in seen:
                continue
            seen[id(item)] = item
            if isinstance(item, ModuleType):
                reached.add(item.__name__)
            elif is_users(item):
                found.add((item.__module__, item.__qualname__.partition(".")[0]))
                if type(item) is FunctionType:
                    names, home = names_in(item.__code__), item.__globals__["__name__"]
                    found |= {(home, name) for name in names.of_globals}
                    mentioned |= names.mentioned
                else:
                    code += [*item.__bases__, *filter(None, map(function_of, vars(item).values()))]
        endings = {name.rpartition(".")[2] for name in mentioned}
        reached |= {name for name in modules if name.rpartition(".")[2] in endings}
        for name in reached & modules.keys():
            found |= {(name, key) for key in mentioned & vars(modules[name]).keys()}
        found = {p for p in found - used if _value(p) is not ABSENT and public({p[1]: None})}
        used |= found
        with noting_code() as code:
            for name, key in found:
                code += filter(None, [function_of(value := _value((name, key)))])
                if name in modules:
                    values[name, key] = saver.save(key, value)
    return {each for each in used if each[0] in modules or _is_data(each)}, values


def _withheld_flags(
    values: dict[GlobalName, Saved], used: Collection[GlobalName]
) -> dict[GlobalName, Saved]:
    """Return the flags that must not be sent, as `withheld_flags` finds them in the used code."""
    withheld: dict[GlobalName, Saved] = {}
    for name in {name for name, _ in used}:
        members = _used_members(name, used)
        saved = {key: values[name, key] for key in members if (name, key) in values}
        withheld |= {(name, key): WITHHELD for key in withheld_flags(saved, functions_in(members))}
    return withheld


def _value(global_name: GlobalName) -> Any:
    module = sys.modules.get(global_name[0])
    return ABSENT if module is None else vars(module).get(global_name[1], ABSENT)


def _is_data(global_name: GlobalName) -> bool:
    """Return whether to watch a global of the script. For a function, its globals are watched."""
    return not issubclass(type(_value(global_name)), FunctionType | ModuleType)


def _signature(global_name: GlobalName) -> object:
    """Return something that changes when the global does.

    A large value counts as changed only if it is another object, or has another length.
    """
    value = _value(global_name)
    saved = Saver(_MOST_COMPARED_BYTES).save(global_name[1], value)
    size = len(value) if isinstance(value, list | dict | set) else 0
    return _digests(saved), 0 if saved.is_whole or saved is WITHHELD else (id(value), size)


def _digests(saved: Saved) -> object:
    return saved.digest, [_digests(part) for part in saved.parts.values()]


def _missing(
    values: dict[GlobalName, Saved], used: Collection[GlobalName]
) -> frozenset[GlobalName]:
    missing = set()
    for name, key in used:
        saved = values.get((name, key), WITHHELD)
        if not (saved.is_whole or saved is WITHHELD or name == "__main__"):
            functions = functions_in(_used_members(name, used))
            if not any(key in names_in(function.__code__).stored for function in functions):
                missing.add((name, key))
    return frozenset(missing)


def _used_members(module: str, used: Collection[GlobalName]) -> dict[str, Any]:
    return {key: _value((name, key)) for name, key in used if name == module}
