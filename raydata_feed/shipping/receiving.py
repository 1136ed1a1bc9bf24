"""How a process takes over a program's settings, and imports that program's modules."""

import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import ModuleType
from typing import Any, NoReturn

from raydata_feed.errors import ArgumentError, DataError, PicklingError, ReaderError, StorageError
from raydata_feed.shipping.environment import may_be_forwarded
from raydata_feed.shipping.settings import GlobalName, Settings
from raydata_feed.shipping.values import ABSENT, Restorer, kind_of
from raydata_feed.usercode.pickling import functions_sent_by_value

_SCALARS = {f"builtins.{name}" for name in ("NoneType", "bool", "int", "float", "str", "bytes")}


class Receiver(importlib.abc.MetaPathFinder):
    """An import hook that gives each of the program's modules the program's globals.

    It imports no module itself, but waits until user code does. It sets the globals after the
    outermost import, as does a script that first imports and then configures.
    """

    def __init__(self) -> None:
        self.settings = Settings()
        self.texts: dict[str, tuple[str, bytes]] = {}
        self._local = threading.local()

    @contextmanager
    def applying(self, settings: Settings, texts: dict[str, tuple[str, bytes]]) -> Iterator[None]:
        """Apply the settings, also to the modules and functions loaded inside the block."""
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        if settings.environment is not None:
            self._set_environment(settings.environment)
        self.settings, self.texts = self.settings | settings, texts | self.texts
        with self._importing() as due:
            due.update(settings.values)
            yield
        restorer = Restorer()
        for function in list(functions_sent_by_value):
            copies = function.__globals__
            for global_name in self.settings.changed:
                if global_name[0] == copies.get("__name__") and global_name[1] in copies:
                    self._restore(copies, global_name, restorer)

    def without_conflicts(self, settings: Settings) -> Settings:
        """Return those of a `collate` function's settings that change nothing for the feed."""
        known, values = self.settings, {}
        for global_name, saved in settings.values.items():
            if global_name not in known.values or (
                global_name in settings.used and global_name not in known.used
            ):
                values[global_name] = saved
            elif global_name in settings.used and global_name not in known.changed:
                other = known.values[global_name]
                if {saved.kind, other.kind} <= _SCALARS and saved.digest != other.digest:
                    raise ArgumentError(
                        f"collate uses {'.'.join(global_name)}, which has another value in this "
                        "rank than in the readers that it shares; pass the value to the function, "
                        "with functools.partial"
                    )
        used = {
            global_name: signature
            for global_name, signature in settings.used.items()
            if global_name in values
        }
        return replace(settings, values=values, used=used, missing=settings.missing & used.keys())

    def find_spec(
        self, name: str, path: Any = None, target: Any = None
    ) -> importlib.machinery.ModuleSpec | None:
        is_package = any(other.startswith(f"{name}.") for other in self.texts)
        if name not in self.texts and not is_package:
            return None
        for finder in sys.meta_path:
            is_other = finder is not self and hasattr(finder, "find_spec")
            if is_other and (spec := finder.find_spec(name, path, target)):
                if name in self.texts and spec.loader:
                    spec.loader = _Loader(self, spec.loader)
                return spec
        # This node lacks the file.
        return importlib.util.spec_from_loader(name, _Loader(self, None), is_package=is_package)

    def execute(self, module: ModuleType, loader: Any) -> None:
        with self._importing() as due:
            if loader is not None:
                module.__loader__ = module.__spec__.loader = loader  # type: ignore[union-attr]
                loader.exec_module(module)
            elif module.__name__ in self.texts:
                module.__file__, text = self.texts[module.__name__]
                exec(compile(text, module.__file__, "exec", dont_inherit=True), vars(module))
            due.update(
                global_name
                for global_name in self.settings.values
                if global_name[0] == module.__name__
            )

    @contextmanager
    def _importing(self) -> Iterator[set[GlobalName]]:
        """Yield the set of the globals to restore when the outermost such block ends."""
        if (due := getattr(self._local, "due", None)) is not None:
            yield due
            return
        due = self._local.due = set()
        # An import may append to another module's list, whose restored copy has that item already.
        lists = [(each, len(each)) for each in self._restored_lists()]
        try:
            yield due
            for each, length in lists:
                del each[length:]
            restorer = Restorer()
            while due:  # Loading a value may import more.
                global_name = due.pop()
                if global_name[0] in self.texts and (module := sys.modules.get(global_name[0])):
                    self._restore(vars(module), global_name, restorer)
        finally:
            self._local.due = None

    def _restored_lists(self) -> Iterator[list[Any]]:
        for (name, key), saved in self.settings.values.items():
            if saved.kind == "builtins.list" and saved.is_whole and name in sys.modules:
                value = vars(sys.modules[name]).get(key)
                yield from [value] if type(value) is list else []

    def _restore(
        self, members: dict[str, Any], global_name: GlobalName, restorer: Restorer
    ) -> None:
        own, saved = members.get(global_name[1], ABSENT), self.settings.values.get(global_name)
        if saved is None or (own is ABSENT and saved.kind == "builtins.module"):
            return
        try:
            value = restorer.restored(own, saved)
        except Exception as error:
            if global_name not in self.settings.used:
                return
            if isinstance(error, DataError | StorageError):  # A memmap's file is not as it was.
                raise
            raise ReaderError(
                f"the program's value of {'.'.join(global_name)} cannot be loaded in this process "
                f"({error!r}); install what it imports on every node"
            ) from error
        if global_name in self.settings.missing and (
            value is ABSENT or kind_of(value) != saved.kind
        ):
            value = _Missing(".".join(global_name), saved.kind)
        if value is not own:
            members[global_name[1]] = value

    def _set_environment(self, wanted: dict[str, str]) -> None:
        """Set the program's variables. Later calls change only those that it has changed since."""
        before = self.settings.environment
        before = dict(os.environ) if before is None else before
        for name in filter(may_be_forwarded, before.keys() - wanted.keys()):
            os.environ.pop(name, None)
        os.environ.update({n: value for n, value in wanted.items() if before.get(n) != value})
        if before.get("TZ") != wanted.get("TZ"):
            time.tzset()


class _Loader(importlib.abc.Loader):
    def __init__(self, receiver: Receiver, loader: Any) -> None:
        self._receiver, self._loader = receiver, loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._receiver.execute(module, self._loader)


class _Missing:
    """Stands in for a value that the program has put into a module, and that cannot travel."""

    def __init__(self, name: str, kind: str) -> None:
        self._text = (
            f"the program has set {name} to a {kind}, which cannot be pickled or is too large to "
            "send; make it in the module itself, or in the __init__ of a class that you pass"
        )

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise PicklingError(self._text)

    __getattr__ = __call__ = __bool__ = __getitem__ = __iter__ = __contains__ = _refuse
    __enter__ = __exit__ = __len__ = _refuse


receiver = Receiver()
