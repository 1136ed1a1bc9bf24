"""`Spec`, which describes a teacher without its code, and so is all that a student needs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from raydata_feed.columns.advice import require_no_nulls
from raydata_feed.columns.block import Block
from raydata_feed.columns.types import Array, FieldType, dense
from raydata_feed.errors import ArgumentError, ArgumentTypeError
from raydata_feed.primitives.arguments import field_names, one_of, require_fields, whole_number
from raydata_feed.teachers.fingerprint import ModelFingerprint, labels_of
from raydata_feed.teachers.topk import SUFFIXES, TEMPERATURE, TopK

Form = FieldType | TopK | None
"""The form says how an output is kept.

A dtype is held as a dense type with no shape, and leaves the output's shape and nesting alone.
"""


class Audit(Protocol):
    """A check of which entries are right, among those cached before models were recorded."""

    @property
    def is_sound(self) -> bool:
        """Whether any of those entries can be right."""

    def sound_rows(self, rows: Block) -> Array:
        """Return whether the entry for each of these inputs is right."""


class ReadyLoad:
    """A `load` function that this library provides, and that describes its own model.

    Its model takes sequences, and ignores the fields that mark a packed row's segments.
    """

    def bound(self) -> dict[str, Any]:
        """Return the plain values that choose its model, as `bound_values` does for a function."""
        raise NotImplementedError

    def fingerprint(self) -> ModelFingerprint:
        raise NotImplementedError

    def audit(self) -> Audit:
        raise NotImplementedError


@dataclass(frozen=True)
class Spec:
    """A teacher's name, version, fields and batch limits, and its model's fingerprint."""

    name: str
    version: str | int
    inputs: tuple[str, ...] | None
    outputs: dict[str, Form] | None
    batch_size: int
    budget: int | None
    framework: str
    model: ModelFingerprint
    bound: dict[str, Any] = field(default_factory=dict)
    """These are the plain values that its `load` has bound."""
    audit: Audit | None = None
    is_ready_made: bool = False
    """Whether its `load` is a `ReadyLoad`."""

    @classmethod
    def of(
        cls,
        name: str,
        version: Any,
        inputs: Any,
        outputs: Any,
        batch_size: Any,
        budget: Any,
        framework: Any,
        model: ModelFingerprint,
    ) -> "Spec":
        if not isinstance(version, str | int) or version == "":
            raise ArgumentTypeError(
                f"version must be a str or an int that names the model's weights, not {version!r}"
            )
        return cls(
            name,
            version,
            None if inputs is None else field_names("inputs", inputs),
            None if outputs is None else _forms(outputs),
            whole_number("batch_size", batch_size, 1),
            None if budget is None else whole_number("budget", budget, 1),
            one_of("framework", framework, ("numpy", "torch")),
            model,
        )

    def same_as(self, labels: Any) -> "Spec":
        """Return a copy whose model is declared to be the same as those with these labels."""
        known = (*self.model.same_as, *labels_of(labels))
        return replace(self, model=replace(self.model, same_as=known))

    def __str__(self) -> str:
        return f"teacher {self.name} (version {self.version!r})"

    def identity(self) -> dict[str, Any]:
        """Return what decides its knowledge of a row, as JSON data. Caches are keyed on it."""
        forms = self.outputs and [[name, repr(form)] for name, form in self.outputs.items()]
        return {"version": str(self.version), "inputs": self.inputs, "outputs": forms}

    def fields(self) -> list[str]:
        """Return the names of the fields that it is known to add."""
        return [
            name + suffix
            for name, form in (self.outputs or {}).items()
            for suffix in ((*SUFFIXES, TEMPERATURE) if isinstance(form, TopK) else [""])
        ]

    def require_inputs(self, fields: Mapping[str, Any], holder: str) -> None:
        require_fields(self.inputs or (), fields, f"inputs= of {self}", holder)

    def sees(self, block: Block, holder: str) -> Block:
        """Return the block with only the teacher's inputs. `holder` names the block in an error."""
        self.require_inputs(block.columns, holder)
        inputs = {name: block.columns[name] for name in self.inputs or block.columns}
        taker = f"{self}" if self.inputs else f"{self}, whose inputs= is every field by default,"
        require_no_nulls(inputs, lambda row: f"row {block.ids[row]}", taker)
        return Block(inputs, block.ids)


def _forms(outputs: Any) -> dict[str, Form]:
    forms: dict[str, Form] = dict.fromkeys(field_names("outputs", outputs))
    for name, form in outputs.items() if isinstance(outputs, Mapping) else ():
        try:
            is_dtype = not isinstance(form, FieldType | TopK | None)
            is_torch = type(form).__module__ == "torch"
            forms[name] = (
                dense(str(form).removeprefix("torch.") if is_torch else form) if is_dtype else form
            )
        except ArgumentTypeError:
            raise ArgumentTypeError(
                f"the form of output {name!r} must be None, a NumPy dtype such as 'float16', a "
                f"field type or an rf.TopK, not {form!r}"
            ) from None
        for suffix in (*SUFFIXES, TEMPERATURE) if isinstance(form, TopK) else ():
            if name + suffix in forms:
                raise ArgumentError(f"outputs names {name + suffix!r}, which {form} makes too")
    return forms
