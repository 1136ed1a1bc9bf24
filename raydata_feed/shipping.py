"""A value on its way to a reader, with what the reader needs to import the code in it."""

import importlib.abc
import importlib.machinery
import importlib.util
import os
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash

from raydata_feed.pickling import dumps_apart


@dataclass(frozen=True)
class Shipment:
    data: bytes
    buffers: list[Any]
    folder: str
    import_path: list[str]
    modules: dict[str, tuple[str, bytes]]
    """The file name and text of each module beside the script, for nodes that lack the files."""

    @classmethod
    def of(cls, value: Any, what: str) -> "Shipment":
        import_path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
        return cls(*dumps_apart(value, what), os.getcwd(), import_path, _modules_beside_script())

    def digest(self) -> str:
        state = xxhash.xxh3_128(self.data)
        for part in (*self.buffers, *(text for _, text in self.modules.values())):
            state.update(part)
        return state.hexdigest()

    def unpack(self, moves: bool = True) -> Any:
        """Make this process import as the sender does, and load the value.

        With `moves`, it also works in the sender's folder.
        """
        if moves and os.path.isdir(self.folder):
            os.chdir(self.folder)
        # Ahead of this process's own only where the sender has them ahead of the standard library.
        library = os.path.dirname(os.__file__)
        ahead = self.import_path.index(library) if library in self.import_path else 0
        sys.path[:] = dict.fromkeys(
            [*self.import_path[:ahead], *sys.path, *self.import_path[ahead:]]
        )
        sys.meta_path.append(_ShippedModules(self.modules))
        return pickle.loads(self.data, buffers=self.buffers)


def _modules_beside_script() -> dict[str, tuple[str, bytes]]:
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    folders = {os.getcwd(), *([os.path.dirname(os.path.abspath(script))] if script else [])}
    modules = {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        if not isinstance(file, str) or not file.startswith(tuple(folders)) or name == "__main__":
            continue
        stem = file.removesuffix(".py").removesuffix(os.sep + "__init__")
        is_beside = any(stem == os.path.join(folder, *name.split(".")) for folder in folders)
        if is_beside and os.path.isfile(file):
            modules[name] = file, Path(file).read_bytes()
    return modules


class _ShippedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, modules: dict[str, tuple[str, bytes]]) -> None:
        self._modules = modules

    def find_spec(
        self, name: str, path: Any = None, target: Any = None
    ) -> importlib.machinery.ModuleSpec | None:
        is_package = any(other.startswith(f"{name}.") for other in self._modules)
        if name not in self._modules and not is_package:
            return None
        return importlib.util.spec_from_loader(name, self, is_package=is_package)

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in self._modules:
            module.__file__, text = self._modules[module.__name__]
            exec(compile(text, module.__file__, "exec", dont_inherit=True), vars(module))
