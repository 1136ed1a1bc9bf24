"""Keep a constructor that only the library calls out of its public class's help."""

import inspect
from typing import Any, TypeVar

T = TypeVar("T")


def private_constructor(cls: type[T]) -> type[T]:
    """Return the class, whose constructor then shows no arguments in `help` or in a notebook.

    The arguments are private objects, which a reader would otherwise take for something to pass.
    Calls of the constructor, and the type checks of those calls, are not affected.
    """
    init: Any = cls.__init__
    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    init.__signature__ = inspect.Signature([own])
    init.__doc__ = f"Only the library calls this. The help of `{cls.__name__}` says how to get one."
    return cls
