"""The fingerprint of a model, which tells it from another without loading either."""

import dis
import functools
import hashlib
import inspect
import json
import os
import site
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from raydata_feed.errors import ArgumentTypeError
from raydata_feed.usercode.bound_values import bound_values, changed_names, plain_values
from raydata_feed.usercode.function import UserCode

_DEEPEST_CALL = 4
_SAMPLED_TENSORS, _SAMPLED_NUMBERS = 1024, 8
_INSTALLED = (
    "<frozen",
    *(str(Path(file).parents[up]) + os.sep for file, up in ((os.__file__, 0), (__file__, 1))),
    *site.getsitepackages(),
    site.getusersitepackages(),
)
"""The file names of the standard library, this package and other installed ones begin so."""
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST")
_Path = tuple[Any, ...]


@dataclass(frozen=True)
class ModelFingerprint:
    """What identifies a model. Caches store it, so it has hashes and not the values themselves."""

    name: str
    bound: str
    """This is the hash of the function's bound values, or of a hub model's revision and options."""
    reads: dict[str, str]
    """It has a hash for each further value that the code reads.

    Edits of the code add and remove entries, so one tells two models apart only if both have it.
    """
    same_as: tuple[str, ...] = ()
    """These are the labels of the models that the user has declared to be this one."""

    @classmethod
    def of(
        cls, name: str, bound: Mapping[str, Any], reads: Mapping[str, Any]
    ) -> "ModelFingerprint":
        hashes = {key: _hash(value) for key, value in sorted(plain_values(reads).items())}
        return cls(name, _hash(bound), hashes)

    @classmethod
    def of_code(cls, code: UserCode) -> "ModelFingerprint":
        reads = _ReadValues()
        reads.add(code.fn, "", _DEEPEST_CALL)
        return cls.of(code.name, code.bound, reads.unchanged())

    @classmethod
    def from_json(cls, entry: Any) -> "ModelFingerprint":
        return cls(entry["name"], entry["bound"], dict(entry["reads"]), tuple(entry["same_as"]))

    @property
    def digest(self) -> str:
        return _hash([self.name, self.bound, self.reads])

    @property
    def label(self) -> str:
        """The name by which `same_as=` refers to it."""
        return f"{self.name}@{self.digest}"

    def difference(self, other: "ModelFingerprint") -> str:
        """Say how `other` differs, or return "" if the two count as one model."""
        if {self.label, *self.same_as} & {other.label, *other.same_as}:
            return ""
        if self.name != other.name:
            return f"this one is {self.name}"
        if self.bound != other.bound:
            return "this one has other arguments"
        names = [name for name, own in self.reads.items() if other.reads.get(name, own) != own]
        return f"this one differs in {names[0]}" if names else ""


def labels_of(same_as: Any) -> tuple[str, ...]:
    """Check the argument `same_as=`, and return its labels."""
    labels = [] if same_as is None else same_as if isinstance(same_as, list | tuple) else [same_as]
    if not all(isinstance(label, str) and "@" in label for label in labels):
        raise ArgumentTypeError(
            "same_as must be the label that the cache's error gives, such as "
            f'"load@3f2a9c01d4e5b6a7", or a list of them, not {same_as!r}'
        )
    return tuple(labels)


def modules_named_by(fn: Any) -> set[str]:
    """Return the packages that the function's own statements import."""
    code = getattr(_unwrapped(fn)[0], "__code__", None)
    instructions = (
        each for part in (_nested(code) if code else ()) for each in dis.get_instructions(part)
    )
    return {each.argval.partition(".")[0] for each in instructions if each.opname == "IMPORT_NAME"}


class _ReadValues:
    """A collector of what user code reads from outside itself, such as `MODEL` or `args.model`."""

    def __init__(self) -> None:
        self._found: dict[str, tuple[_Path, Any]] = {}
        self._changed: set[str] = set()
        self._visited: set[int] = set()

    def unchanged(self) -> dict[str, Any]:
        """Return the values, less counters, memos and switches such as `verbose`.

        None of those identifies a model.
        """
        return {
            name: value
            for name, (path, value) in self._found.items()
            if not self._is_changed(path) and not isinstance(value, bool | None)
        }

    def _is_changed(self, path: _Path) -> bool:
        if path[:1] == ("self",):
            return any(f".{accessor}" in self._changed for accessor in path[1:])
        return not self._changed.isdisjoint(path[:1])

    def add(self, fn: Any, prefix: str, depth: int) -> None:
        function, given = _unwrapped(fn)
        if not inspect.isfunction(function) or id(fn) in self._visited or not depth:
            return
        self._visited.add(id(fn))
        code = function.__code__
        if not _is_users(code.co_filename):
            return
        if function.__name__ == "<lambda>":
            self._found[f"{prefix}the lambda's code"] = (), " ".join(_words(code))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable is not set yet.
                given[name] = cell.cell_contents
        self._changed.update(changed_names(code))
        for is_global, (root, *rest) in _paths(code):
            scope = function.__globals__ if is_global else given
            with suppress(Exception):  # Looking into a user's object runs its code, which may fail.
                if root in scope and (found := _followed((root,), scope[root], rest)):
                    self._add_value(*found, prefix, depth)

    def _add_value(self, path: _Path, value: Any, prefix: str, depth: int) -> None:
        name = prefix + ".".join(map(str, path))
        if not plain_values(dict.fromkeys(path, 0)).keys() >= set(map(str, path)):
            return  # It is named like a credential or a device.
        if (weights := _sample_of_weights(value)) is not None:
            self._found[name] = path, weights
        elif callable(value):
            if not inspect.isroutine(value) and not isinstance(value, type):
                self._found[name] = path, bound_values(value)
            self.add(value, f"{name}: ", depth - 1)
        else:
            self._found[name] = path, value


def _unwrapped(fn: Any) -> tuple[Any, dict[str, Any]]:
    """Return the function that a call of `fn` runs, and the values that its parameters have."""
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = {}
    while isinstance(fn, functools.partial):
        arguments, keywords, fn = (*fn.args, *arguments), fn.keywords | keywords, fn.func
    if isinstance(fn, type):
        fn, arguments = fn.__init__, (None, *arguments)  # type: ignore[misc]
    elif inspect.ismethod(fn):
        fn, arguments = fn.__func__, (fn.__self__, *arguments)
    elif not inspect.isroutine(fn):
        fn, arguments = type(fn).__call__, (fn, *arguments)
    fn = inspect.unwrap(fn)
    if not inspect.isfunction(fn):
        return fn, {}
    parameters = inspect.signature(fn).parameters
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
    return fn, defaults | dict(zip(parameters, arguments, strict=False)) | keywords


def _is_users(file: Any) -> bool:
    """Tell whether a source file is the user's own.

    A library's values are left out, since they change with its version and with the process.
    """
    return isinstance(file, str) and not file.startswith(_INSTALLED)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _paths(code: CodeType) -> Iterator[tuple[bool, list[Any]]]:
    """Yield whether each variable that is read is global, and its name, attributes and keys."""
    for part in _nested(code):
        instructions = list(dis.get_instructions(part))
        for at, each in enumerate(instructions):
            is_global = each.opname == "LOAD_GLOBAL"
            is_parameter = part is code and each.opname.startswith("LOAD_FAST")
            if not (is_global or is_parameter or each.opname == "LOAD_DEREF"):
                continue
            *others, name = each.argval if isinstance(each.argval, tuple) else [each.argval]
            yield from ((False, [other]) for other in others)
            path = [name]
            for accessor, following in pairwise(islice(instructions, at + 1, None)):
                if accessor.opname in _ATTRIBUTES or (
                    _is_key(following) and accessor.opname in _CONSTANTS
                ):
                    path.append(accessor.argval)
                elif not _is_key(accessor):
                    break
            yield is_global, path


def _is_key(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"


def _followed(path: _Path, value: Any, accessors: list[Any]) -> tuple[_Path, Any] | None:
    """Follow attributes and keys as far as that runs no property, which might load the model."""
    for accessor in accessors:
        if issubclass(type(value), ModuleType) and not _is_users(vars(value).get("__file__")):
            return None
        if isinstance(value, Mapping) and isinstance(accessor, str | int) and accessor in value:
            value = value[accessor]
        elif isinstance(accessor, str) and accessor in getattr(value, "__dict__", ()):
            value = vars(value)[accessor]
        else:
            method = getattr(type(value), accessor, None) if isinstance(accessor, str) else None
            if inspect.isfunction(method) and _is_users(method.__code__.co_filename):
                return (*path, accessor), getattr(value, accessor)
            break
        path = (*path, accessor)
    return path, value


def _words(code: CodeType) -> Iterator[str]:
    """Yield the names, constants and operators of the code, which stand in for a lambda's name."""
    for part in _nested(code):
        for each in dis.get_instructions(part):
            if each.opname in ("LOAD_GLOBAL", *_ATTRIBUTES):
                yield each.argval
            elif each.opname in _CONSTANTS and isinstance(each.argval, str | int | float):
                yield from map(ascii, plain_values({"": each.argval}).values())
            elif each.opname == "BINARY_OP" and not _is_key(each):
                yield each.argrepr


def _sample_of_weights(value: Any) -> str | None:
    """Return a few numbers of a tensor or of each parameter of a module, whatever their device."""
    kinds = {f"{kind.__module__}.{kind.__name__}" for kind in type(value).__mro__}
    if kinds.isdisjoint({"torch.Tensor", "torch.nn.modules.module.Module"}):
        return None
    tensors = [value] if "torch.Tensor" in kinds else islice(value.parameters(), _SAMPLED_TENSORS)
    return repr(
        [
            tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLED_NUMBERS + 1].tolist()
            for tensor in tensors
            # Reading a sharded tensor would wait for the other ranks.
            if type(tensor).__name__ in ("Tensor", "Parameter")
        ]
    )


def _hash(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]
