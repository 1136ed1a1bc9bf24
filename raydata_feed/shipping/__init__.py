"""A value on its way to a reader, with what the reader needs to run the code in it as here."""

import os
import pickle
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from raydata_feed.shipping.own_code import own_modules
from raydata_feed.shipping.receiving import receiver
from raydata_feed.shipping.settings import Settings
from raydata_feed.usercode.pickling import dumps_apart, noting_code


@dataclass(frozen=True)
class Shipment:
    """A pickled value, with the sender's folder, import path, own modules and settings."""

    data: bytes
    buffers: list[Any]
    folder: str
    import_path: list[str]
    modules: dict[str, tuple[str, bytes]]
    """It holds the file name and text of each of the program's own modules, for other nodes."""
    settings: Settings

    @classmethod
    def of(cls, value: Any, what: str) -> "Shipment":
        """Pickle the value. `what` names it in the error if that fails."""
        import_path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
        with noting_code() as code:
            data, buffers = dumps_apart(value, what)
        # A service passes on what it was sent, also of the modules that it has not imported.
        settings = Settings.of(code) | replace(
            receiver.settings, changed=frozenset(), environment=None
        )
        return cls(data, buffers, os.getcwd(), import_path, _texts() | receiver.texts, settings)

    def up_to_date(self, with_environment: bool) -> "Shipment":
        """Return a copy with the settings that the program has now."""
        if receiver.texts or receiver.settings.used:  # This process only passes it on.
            return replace(self, settings=self.settings | Settings().changes(with_environment))
        return replace(self, settings=self.settings | self.settings.changes(with_environment))

    def digest(self) -> str:
        """Return a hash of the value, the modules and the globals that its code uses."""
        state = xxhash.xxh3_128(self.data)
        for part in (*self.buffers, *(text for _, text in self.modules.values())):
            state.update(part)
        for global_name in sorted(self.settings.used.keys() & self.settings.values.keys()):
            state.update(self.settings.values[global_name].digest)
        return state.hexdigest()

    def unpack(self, moves: bool = True) -> Any:
        """Make this process import as the sender does, and load the value.

        With `moves`, it also works in the sender's folder, and all the sender's settings count.
        """
        if moves and os.path.isdir(self.folder):
            os.chdir(self.folder)
        # Ahead of this process's own only where the sender has them ahead of the standard library.
        library = os.path.dirname(os.__file__)
        ahead = self.import_path.index(library) if library in self.import_path else 0
        sys.path[:] = dict.fromkeys(
            [*self.import_path[:ahead], *sys.path, *self.import_path[ahead:]]
        )
        settings = self.settings if moves else receiver.without_conflicts(self.settings)
        with receiver.applying(settings, self.modules):
            return pickle.loads(self.data, buffers=self.buffers)


def apply_changes(changes: Settings) -> None:
    """Apply what the program has changed since it sent its shipment."""
    with receiver.applying(changes, {}):
        pass


def _texts() -> dict[str, tuple[str, bytes]]:
    files = {name: str(module.__file__) for name, module in own_modules().items()}
    return {name: (f, Path(f).read_bytes()) for name, f in files.items() if os.path.isfile(f)}
