"""`Load` holds a model's name and options, and tells it from other models in a cache."""

import importlib.util
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raydata_feed.columns.batch import Batch
from raydata_feed.errors import ResourceError
from raydata_feed.huggingface._audit import ConfigAudit
from raydata_feed.storage.folder import Folder
from raydata_feed.storage.sampling import content_sample
from raydata_feed.teachers.fingerprint import ModelFingerprint
from raydata_feed.teachers.spec import ReadyLoad
from raydata_feed.usercode.bound_values import plain_values

Score = Callable[[Batch], dict[str, Any]]

_OF_THE_MACHINE = {"cache_dir", "force_download", "local_files_only", "low_cpu_mem_usage"}
_OF_THE_MACHINE |= {"max_memory", "offload_folder", "proxies", "trust_remote_code"}
"""These options say how a model is fetched and where it is held, and not which model it is."""
_MODEL_FILES = ("config.json", "tokenizer.json", "*.safetensors", "*_model*.bin")


@dataclass
class Load(ReadyLoad):
    name: str
    per_token: bool
    max_length: int | None
    options: dict[str, Any] = field(repr=False)

    def __post_init__(self) -> None:
        if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
            raise ResourceError(
                'this needs torch and transformers; pip install "raydata-feed[huggingface]"'
            )
        self.__name__ = self.name

    def __call__(self) -> Score:
        from raydata_feed.huggingface._scoring import Scorer

        return Scorer(self.name, self.per_token, self.max_length, self.options)

    def bound(self) -> dict[str, Any]:
        options = {
            name: value.to_diff_dict() if hasattr(value, "to_diff_dict") else value
            for name, value in self.options.items()
            if name not in _OF_THE_MACHINE and value is not None
        }
        bound = {
            "model": os.path.normpath(self.name),
            "kind": "causal_lm" if self.per_token else "classifier",
            "max_length": self.max_length,
            "options": plain_values({"revision": "main"} | options),
        }
        return plain_values(bound)

    def fingerprint(self) -> ModelFingerprint:
        return ModelFingerprint.of(os.path.normpath(self.name), self.bound(), dict(self._files()))

    def audit(self) -> ConfigAudit:
        # The audit is sent to other jobs, so it must hold no credential.
        kept = self.options.keys() & plain_values(self.options).keys() - {"proxies"}
        return ConfigAudit(self.name, self.per_token, {name: self.options[name] for name in kept})

    def _files(self) -> Iterator[tuple[str, str]]:
        """Yield a sample of each file of a local model, since training may overwrite its folder."""
        folder = Path(self.name, self.options.get("subfolder") or "")
        for path in (path for pattern in _MODEL_FILES for path in folder.glob(pattern)):
            if file := Folder.of(folder, None).find(path.name):
                yield path.name, content_sample([file])
