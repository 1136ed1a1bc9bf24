"""The forms in which a teacher's outputs are kept, as its argument `outputs` asks for them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from numpy.typing import DTypeLike

from raydata_feed.columns.types import FieldType, dense
from raydata_feed.errors import ArgumentError, ArgumentTypeError
from raydata_feed.primitives.arguments import field_names
from raydata_feed.teachers.reduction import DETAILS, Distribution, Reduction

Form = FieldType | Reduction | None
"""A dtype is held as a dense type with no shape, and leaves an output's shape and nesting alone."""
_GivenForm = Reduction | FieldType | DTypeLike | None
GivenForms = _GivenForm | Sequence[_GivenForm] | Mapping[str, _GivenForm | Sequence[_GivenForm]]
"""This is what a user may give for one output."""


class Wanted(NamedTuple):
    """One form of one of the model's outputs, and the name that its fields begin with."""

    output: str
    name: str
    form: Form

    def fields(self) -> list[str]:
        suffixes = self.form.suffixes if isinstance(self.form, Reduction) else [""]
        return [self.name + suffix for suffix in suffixes]

    def details(self) -> list[str]:
        """Return the names of the fields that `distill` adds for the losses."""
        return [self.name + suffix for suffix in DETAILS if isinstance(self.form, Distribution)]


def wanted_of(outputs: Any) -> tuple[Wanted, ...]:
    """Return all that the argument `outputs` asks for, in order."""
    given = outputs if isinstance(outputs, Mapping) else {}
    wanted = tuple(
        each
        for output in field_names("outputs", outputs)
        for each in _wanted(output, output, given.get(output))
    )
    makers: dict[str, Wanted] = {}
    for each in wanted:
        for field in each.fields() + each.details():
            if (first := makers.setdefault(field, each)) is not each:
                raise ArgumentError(
                    f"outputs asks for {field!r} twice, from {first.output!r} as {first.form} and "
                    f"from {each.output!r} as {each.form}; give forms names of their own, as in "
                    f'{{"{each.output}": {{"top": rf.TopK(50), "drawn": rf.Sampled(50)}}}}'
                )
    return wanted


def _wanted(output: str, name: str, given: Any) -> Iterator[Wanted]:
    if isinstance(given, Mapping) and given:
        for own in field_names(f"outputs[{output!r}]", given):
            yield from _wanted(output, own, given[own])
    elif isinstance(given, list | tuple) and given:
        for each in given:
            yield from _wanted(output, name, each)
    else:
        yield Wanted(output, name, _form(output, given))


def _form(output: str, given: Any) -> Form:
    if isinstance(given, FieldType | Reduction | None):
        return given
    is_torch = type(given).__module__ == "torch"
    try:
        return dense(str(given).removeprefix("torch.") if is_torch else given)
    except ArgumentTypeError:
        raise ArgumentTypeError(
            f"the form of output {output!r} must be None, a NumPy dtype such as 'float16', a field "
            "type, rf.TopK(k), rf.Sampled(n) or rf.NextToken(), or a list or dict of those, not "
            f"{given!r}"
        ) from None
