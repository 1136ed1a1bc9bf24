"""The audit of a user's `load` that calls a ready one, found by reading its code and running none.

Old cache entries of such a `load` have the faults that the ready one had. Where the code only hands
on the ready model, they get that model's audit. Where it does more, none of them is trusted.
"""

import ast
import functools
import inspect
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.types import Array
from raydata_feed.teachers.ready_uses import READY_MODULE, uses_ready_load
from raydata_feed.teachers.spec import Audit, ReadyLoad

_Scope = dict[str, Any]


class Distrust:
    """The audit of a model whose inputs cannot be known."""

    is_sound = False

    def sound_rows(self, rows: Block) -> Array:
        return np.zeros(len(rows), bool)


@dataclass(frozen=True)
class _Model:
    """It stands for a function that gives its batches unchanged to the model of this `load`."""

    load: ReadyLoad


class _Opaque(Exception):
    """Only running the code could tell what it does."""


def audit_of(load: Any) -> Audit | None:
    """Return the audit for a user's `load`, or None if it uses no ready one."""
    if not uses_ready_load(load):
        return None
    with suppress(_Opaque, LookupError, AttributeError, TypeError, ValueError, RecursionError):
        if isinstance(model := _called(load, [], {}), _Model):
            return model.load.audit()
    return Distrust()


def _called(fn: Any, args: list[Any], keywords: dict[str, Any]) -> Any:
    """Return what the call would, with a `_Model` in place of a loaded model."""
    if isinstance(fn, functools.partial):
        return _called(fn.func, [*fn.args, *args], fn.keywords | keywords)
    if isinstance(fn, ReadyLoad):
        return _Model(fn)
    if inspect.ismethod(fn):
        return _called(fn.__func__, [fn.__self__, *args], keywords)
    if not inspect.isfunction(fn):
        if not inspect.isfunction(call := inspect.getattr_static(type(fn), "__call__")):
            raise _Opaque
        return _called(call, [fn, *args], keywords)
    if fn.__module__ == READY_MODULE:
        return fn(*args, **keywords)
    bound = inspect.signature(fn, follow_wrapped=False).bind(*args, **keywords)
    bound.apply_defaults()
    cells = zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
    scope = fn.__globals__ | {name: cell.cell_contents for name, cell in cells} | bound.arguments
    node = _definition_of(fn)
    return _value(node.body, scope) if isinstance(node, ast.Lambda) else _result(node.body, scope)


def _definition_of(fn: Any) -> ast.Lambda | ast.FunctionDef:
    try:
        tree, code = ast.parse("".join(inspect.findsource(fn.__code__)[0])), fn.__code__
    except (OSError, SyntaxError):
        raise _Opaque from None
    (node,) = (
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Lambda | ast.FunctionDef)
        and getattr(node, "name", "<lambda>") == code.co_name
        and (node.lineno, len(node.args.args)) == (code.co_firstlineno, code.co_argcount)
    )
    return node


def _result(body: list[ast.stmt], scope: _Scope) -> Any:
    for statement in body:
        match statement:
            case ast.Return(value=ast.expr() as value):
                return _value(value, scope)
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                scope[name] = _value(value, scope)
            case ast.FunctionDef(name=name, decorator_list=[]):
                scope[name] = statement
            case ast.Import(names=aliases):
                for alias in aliases:
                    module = alias.name if alias.asname else alias.name.partition(".")[0]
                    scope[alias.asname or module] = sys.modules[module]
            case ast.ImportFrom(module=str(module), names=aliases, level=0):
                for alias in aliases:
                    scope[alias.asname or alias.name] = _attribute(sys.modules[module], alias.name)
            # A docstring or a call such as `print` is passed over, unless it may change a value.
            case ast.Expr() if not any(
                isinstance(scope.get(name), _Model | ReadyLoad | dict) for name in _names(statement)
            ):
                pass
            case _:
                raise _Opaque
    raise _Opaque


def _value(node: ast.expr, scope: _Scope) -> Any:
    match node:
        case ast.Constant(value=constant):
            return constant
        case ast.Name(id=name):
            value = scope[name]
            return _scoring(value, scope) if isinstance(value, ast.FunctionDef) else value
        case ast.Lambda():
            return _scoring(node, scope)
        case ast.Attribute(value=owner, attr=name):
            return _attribute(_value(owner, scope), name)
        case ast.Subscript(value=owner, slice=key) if type(held := _value(owner, scope)) is dict:
            return held[_value(key, scope)]
        case ast.Call(func=fn, args=args, keywords=keywords):
            named: dict[str, Any] = {}
            for keyword in keywords:
                value = _value(keyword.value, scope)
                named |= {keyword.arg: value} if keyword.arg else value
            return _called(_value(fn, scope), [_value(arg, scope) for arg in args], named)
    raise _Opaque


def _attribute(owner: Any, name: str) -> Any:
    """Return a stored attribute. A property is not run, since it might load the model."""
    if inspect.ismodule(owner):
        return getattr(owner, name)
    if hasattr(value := inspect.getattr_static(owner, name), "__get__"):
        raise _Opaque
    return value


def _scoring(node: ast.Lambda | ast.FunctionDef, scope: _Scope) -> _Model:
    """Return the model of a scoring function whose only use of its batch is `model(batch)`."""
    (batch,), names = (arg.arg for arg in node.args.args), _names(node)
    (model,) = {name for name in names if isinstance(scope.get(name), _Model)}
    calls = sum(
        isinstance(each, ast.Call) and ast.unparse(each) == f"{model}({batch})"
        for each in ast.walk(node)
    )
    others = [scope.get(name) for name in set(names) - {model, batch}]
    has_more = any(isinstance(other, ast.AST) for other in others) or uses_ready_load(others)
    if not calls == names.count(model) == names.count(batch) or has_more:
        raise _Opaque
    if READY_MODULE.rpartition(".")[2] in ast.unparse(node):
        raise _Opaque
    return _Model(scope[model].load)


def _names(node: ast.AST) -> list[str]:
    return [each.id for each in ast.walk(node) if isinstance(each, ast.Name)]
