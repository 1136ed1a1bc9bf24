"""The fingerprint of a model, which tells it from another without loading either."""

import functools
import hashlib
import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raydata_feed.errors import ArgumentTypeError
from raydata_feed.usercode.bound_values import plain_values, sampler_for
from raydata_feed.usercode.code_uses import packages_imported_by
from raydata_feed.usercode.exclusions import Purpose
from raydata_feed.usercode.function import UserCode
from raydata_feed.usercode.reads import Reads

_CODE = "its code or where that is defined"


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
        reads = Reads(Purpose.MODEL)
        bound = sampler_for(reads, Purpose.MODEL).sample(reads.bound_in(code.fn))
        name = sampler_for(reads, Purpose.MODEL).sample(reads.name(code.fn))
        hashes: dict[str, set[str]] = {}
        sampled: dict[tuple[str, int], Any] = {}
        for label, value in reads.outside():
            if (label, id(value)) not in sampled:
                sampled[label, id(value)] = value
                # Each has a budget of its own, so that an edit that reads more changes no hash.
                sample = sampler_for(reads, Purpose.MODEL).sample(value)
                hashes.setdefault(label, set()).add(_hash(sample))
        joined = {label: _hash(sorted(hashes[label])) for label in sorted(hashes)}
        return cls(code.name, _hash(bound), {_CODE: _hash(name), **joined})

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
    while isinstance(fn, functools.partial):
        fn = fn.func
    if not inspect.isroutine(fn):
        fn = fn.__init__ if isinstance(fn, type) else type(fn).__call__  # type: ignore[misc]
    code = getattr(inspect.unwrap(fn), "__code__", None)
    return packages_imported_by(code) if code else set()


def _hash(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]
