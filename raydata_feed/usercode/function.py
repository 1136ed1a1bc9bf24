"""The wrapper of a user's function or class, and the naming of it in errors."""

import functools
import inspect
import os
import pickle
from contextlib import suppress
from typing import Any

from raydata_feed.errors import ArgumentTypeError, FeedError, ReaderError
from raydata_feed.usercode.bound_values import bound_values
from raydata_feed.usercode.exclusions import Purpose
from raydata_feed.usercode.pickling import SharingPickler, dumps


class UserCode:
    """A user's function or class, with its `role`, such as "map".

    It is pickled by value where that is needed. An error in pickling or in loading names it.
    """

    def __init__(self, fn: Any, role: str, purpose: Purpose = Purpose.STEP) -> None:
        if not callable(fn):
            raise ArgumentTypeError(f"{role} needs a function or a class, not {repr(fn)[:80]}")
        self.fn, self.role = fn, role
        self.bound = bound_values(fn, purpose)
        """The bound values are taken now, since calls of the function may change them."""

    def __str__(self) -> str:
        return f"{self.role}({self.name})"

    @property
    def name(self) -> str:
        # The name leaves out the module, so that a script's function keeps its name when the script
        # is imported.
        return str(getattr(self._bare, "__name__", type(self._bare).__name__))

    @functools.cached_property
    def label(self) -> str:
        """Its name in `stats()`. A lambda's includes the file and line, to tell lambdas apart."""
        if self.name != "<lambda>" or not inspect.isfunction(fn := self._bare):
            return str(self)
        file, line = os.path.basename(fn.__code__.co_filename), fn.__code__.co_firstlineno
        return f"{self.role}(lambda at {file}:{line})"

    @property
    def _bare(self) -> Any:
        fn = self.fn
        while isinstance(fn, functools.partial):
            fn = fn.func
        return fn

    def captured(self) -> list[Any]:
        """Return the numbers and strings that it has bound, which tell apart those of one line."""
        fn, values = self.fn, []
        while isinstance(fn, functools.partial):
            values += [*fn.args, *fn.keywords.values()]
            fn = fn.func
        if inspect.isfunction(fn):
            values += fn.__defaults__ or ()
            for cell in fn.__closure__ or ():
                with suppress(ValueError):  # The variable is not set yet.
                    values.append(cell.cell_contents)
        return [value for value in values if isinstance(value, int | float | str)]

    def __reduce__(self) -> tuple[Any, ...]:
        data = dumps(self.fn, f"the function of {self}", SharingPickler)
        # The label goes along, since a function that is pickled by value loses its file's name.
        return _load, (data, self.role, str(self)), {"label": self.label, "bound": self.bound}

    @property
    def is_class(self) -> bool:
        fn = self.fn.func if isinstance(self.fn, functools.partial) else self.fn
        return isinstance(fn, type) and any("__call__" in vars(kind) for kind in fn.__mro__)


def _load(data: bytes, role: str, name: str) -> UserCode:
    try:
        fn = pickle.loads(data)
    except ImportError as error:
        raise ReaderError(
            f"{name} cannot be loaded in this process ({error}); install what it imports on every "
            "node, or ship it with Ray's runtime_env"
        ) from error
    # The bound values travel with it, and are not sampled again.
    code = UserCode.__new__(UserCode)
    code.fn, code.role = fn, role
    return code


def blame(error: BaseException, code: object, where: str) -> None:
    """Add to an exception where it came from. A user's own keeps its args, and gains a note."""
    # Left as it is, it would silently end the consumer's loop.
    if isinstance(error, StopIteration):
        raise ReaderError(f"{code} raised StopIteration on {where}") from error
    if isinstance(error, FeedError) and len(error.args) == 1:
        error.args = (f"{error.args[0]} (at {where})",)
    else:
        error.add_note(f"Raised by {code} on {where}.")
