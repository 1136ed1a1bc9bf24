"""`Spec`, which describes a teacher without its code, and so is all that a student needs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Protocol

from raydata_feed.columns.advice import require_no_nulls
from raydata_feed.columns.block import Block
from raydata_feed.columns.types import Array
from raydata_feed.errors import ArgumentTypeError
from raydata_feed.primitives.arguments import field_names, one_of, require_fields, whole_number
from raydata_feed.teachers.fingerprint import ModelFingerprint, labels_of
from raydata_feed.teachers.forms import Form, Wanted, wanted_of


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


class ReadyModel:
    """The model of a `ReadyLoad`. Called by a user's code, it gives all its outputs whole."""

    def outputs(self, names: Collection[str], batch: Any) -> Mapping[str, Any]:
        """Return the outputs for a teacher that asks for these by name. They may be `Logits`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Spec:
    """A teacher's name, version, fields and batch limits, and its model's fingerprint."""

    name: str
    version: str | int
    inputs: tuple[str, ...] | None
    wanted: tuple[Wanted, ...]
    """It is empty if all outputs are kept as they are."""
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
            () if outputs is None else wanted_of(outputs),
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
        forms = [
            [name, repr(form), *[output] * (output != name)] for output, name, form in self.wanted
        ]
        return {"version": str(self.version), "inputs": self.inputs, "outputs": forms or None}

    @cached_property
    def outputs(self) -> dict[str, list[Form]]:
        """The forms of each of the model's outputs that is asked for by name."""
        forms: dict[str, list[Form]] = {}
        for each in self.wanted:
            forms.setdefault(each.output, []).append(each.form)
        return forms

    @cached_property
    def renames(self) -> bool:
        """Whether any of its fields has another name than the output that it comes from."""
        return any(each.fields() != [each.output] for each in self.wanted)

    def fields(self) -> list[str]:
        """Return the names of the fields that it is known to add."""
        return [name for each in self.wanted for name in each.fields() + each.details()]

    @cached_property
    def details(self) -> list[str]:
        """The names of those among its fields that are there for the losses."""
        return [name for each in self.wanted for name in each.details()]

    def labels(self, prefix: str = "") -> dict[str, str]:
        """Return its label by the name of each output, or by the prefix if it names none."""
        return {prefix + name: str(self) for name in [each.name for each in self.wanted] or [""]}

    def require_inputs(self, fields: Mapping[str, Any], holder: str) -> None:
        require_fields(self.inputs or (), fields, f"inputs= of {self}", holder)

    def sees(self, block: Block, holder: str) -> Block:
        """Return the block with only the teacher's inputs. `holder` names the block in an error."""
        self.require_inputs(block.columns, holder)
        inputs = {name: block.columns[name] for name in self.inputs or block.columns}
        taker = f"{self}" if self.inputs else f"{self}, whose inputs= is every field by default,"
        require_no_nulls(inputs, lambda row: f"row {block.ids[row]}", taker)
        return Block(inputs, block.ids)
