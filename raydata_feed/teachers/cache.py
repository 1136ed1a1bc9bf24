"""`KnowledgeCache`, which finds the folders of a cache that one teacher may read and write.

Each model writes to a folder of its own, so two that start at the same moment cannot mix their
entries. A folder from before models were recorded goes to the first model that opens it, and gets
no new entry.
"""

import json
import re
from contextlib import suppress
from dataclasses import asdict

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.column import Columns, concat
from raydata_feed.columns.types import Array, Schema
from raydata_feed.errors import ArgumentError, StorageError
from raydata_feed.formats import segments
from raydata_feed.formats.manifest import check_seal, fields_to_json, sealed
from raydata_feed.formats.rows import encode_rows
from raydata_feed.storage.disk import DEFAULT_CACHE_BYTES
from raydata_feed.storage.filesystems import infos_in
from raydata_feed.storage.folder import Folder
from raydata_feed.storage.listing import naming_failures
from raydata_feed.teachers.fingerprint import ModelFingerprint
from raydata_feed.teachers.reduction import Distribution
from raydata_feed.teachers.spec import Spec
from raydata_feed.teachers.store import KnowledgeStore, Warn, hash_of

_MODEL = "model.json"
_LARGEST_MODEL = 2**24


class KnowledgeCache:
    """One teacher's view of a cache: its own folder, and perhaps an older one to read."""

    def __init__(
        self, root: Folder, spec: Spec, inputs: Schema, copy_bytes: int = DEFAULT_CACHE_BYTES
    ) -> None:
        """Describe the cache. No storage is touched until it is used."""
        self._root, self._spec, self._copy_bytes = root, spec, copy_bytes
        self._teacher = spec.identity() | {"inputs": fields_to_json(inputs)}
        label = re.sub(r"[^A-Za-z0-9]+", "-", str(spec.version))[:60].strip("-") or "v"
        self.stem = f"{label}-{hash_of(self._teacher):016x}"
        self._home: KnowledgeStore | None = None
        self._model = spec.model
        """This is the model on record for `_home`, which may be this one under another name."""
        self._earlier: KnowledgeStore | None = None
        self._earlier_schema: Schema | None = None

    @staticmethod
    def keys_of(inputs: Columns) -> Array:
        """Return the cache key of each row, which is a hash of its inputs."""
        return segments.keys_of(encode_rows(inputs))

    def schema(self, warn: Warn) -> Schema | None:
        """Return the types of the knowledge, if some is stored."""
        return self._opened(warn).schema(warn) or self._earlier_schema

    def get(
        self, keys: Array, schema: Schema, warn: Warn, rows: Block | None = None
    ) -> tuple[Array, Columns]:
        """Return which of the keys it has, in any order, and their knowledge.

        `rows` are the inputs that the keys were made of, for a teacher that audits earlier entries.
        """
        hits, columns = self._opened(warn).get(keys, schema, warn)
        if self._earlier is None or self._earlier_schema != schema or len(hits) == len(keys):
            return hits, columns
        rest = np.delete(np.arange(len(keys)), hits)
        if audit := self._spec.audit:
            rest = rest[:0] if rows is None else rest[audit.sound_rows(rows.take(rest))]
        found, more = self._earlier.get(keys[rest], schema, warn)
        joined = {name: concat([columns[name], more[name]]) for name in schema}
        return np.concatenate([hits, rest[found]]), joined

    def put(self, keys: Array, knowledge: Block, warn: Warn) -> None:
        self._opened(warn).put(keys, knowledge, warn, {_MODEL: _record_of(self._model)})

    def _opened(self, warn: Warn) -> KnowledgeStore:
        if self._home is None:
            self._home = self._open(warn)
        return self._home

    def _open(self, warn: Warn) -> KnowledgeStore:
        """Return the store of this model's folder, or raise if only other models have one."""
        own, stem = self._spec.model, self.stem
        home, names = f"{stem}-{own.digest}", self._folder_names()
        models = {name: model for name in names if (model := self._model_in(name, warn))}
        alike = [name for name, model in models.items() if not own.difference(model)]
        if models and not alike and home not in names:
            raise self._refusal(*next(iter(models.items())))
        if home not in names and (shared := [name for name in alike if name != stem]):
            home, self._model = shared[0], models[shared[0]]
        audit, earlier = self._spec.audit, self._store(stem)
        is_ours = stem in alike or (stem in names and stem not in models)
        if is_ours and (schema := earlier.schema(warn)) and (audit is None or audit.is_sound):
            self._earlier, self._earlier_schema = earlier, schema
            if stem not in models:
                with suppress(StorageError):  # A cache that cannot be written may still serve.
                    earlier.folder.put(_MODEL, _record_of(own))
        return self._store(home)

    def _folder_names(self) -> list[str]:
        """List the folders of this version, inputs and outputs, whichever model filled them."""
        with naming_failures(self._root.path, "listed"):
            names = [info.base_name for info in infos_in(self._root.filesystem, self._root.path)]
        return sorted(n for n in names if re.fullmatch(f"{self.stem}(-[0-9a-f]{{16}})?", n))

    def _store(self, name: str) -> KnowledgeStore:
        folder = Folder(self._root.filesystem, self._root / name)
        forms = [each.form for each in self._spec.wanted]
        compresses = any(isinstance(form, Distribution) and form._is_compact for form in forms)
        return KnowledgeStore(folder, self._teacher, str(self._spec), self._copy_bytes, compresses)

    def _model_in(self, name: str, warn: Warn) -> ModelFingerprint | None:
        store = self._store(name)
        if (file := store.folder.find(_MODEL)) is None:
            return None
        try:
            document = json.loads(file.read() if file.size < _LARGEST_MODEL else "")
            check_seal(document)
            return ModelFingerprint.from_json(document)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            warn(f"{file.path} is damaged; it is written again by the model that uses its folder")
            with suppress(StorageError):
                store.folder.delete(_MODEL)
            return None

    def _refusal(self, name: str, other: ModelFingerprint) -> ArgumentError:
        return ArgumentError(
            f"{self._root / name} holds the outputs of the model {other.name} under the version of "
            f"{self._spec}, but {self._spec.model.difference(other)}. Give each model a version of "
            "its own. If the two are the same model, say so by passing "
            f"same_as={json.dumps(other.label, ensure_ascii=False)} to the teacher"
        )


def _record_of(model: ModelFingerprint) -> bytes:
    return sealed(asdict(model) | {"same_as": list(model.same_as)})
