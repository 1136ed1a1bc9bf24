"""The conversion of a model's result into columns, in the forms that its teacher asks for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from raydata_feed.columns.arrays import as_array
from raydata_feed.columns.block import Block
from raydata_feed.columns.cast import cast
from raydata_feed.columns.column import Column, Columns, Nested, offsets_of
from raydata_feed.columns.field_type import type_of
from raydata_feed.columns.fit import as_columns, fit_inferred
from raydata_feed.columns.mismatch import Mismatch
from raydata_feed.columns.nulls import first_null
from raydata_feed.columns.ragged import Ragged, unchecked
from raydata_feed.columns.types import Array, Dense, FieldType, Schema, Sequence
from raydata_feed.errors import SchemaError
from raydata_feed.primitives.arguments import require_fields
from raydata_feed.teachers.forms import Form, Wanted
from raydata_feed.teachers.logits import Logits, Reduced, is_tensor
from raydata_feed.teachers.reduction import CLASSES, TEMPERATURE, Distribution, Reduction, reduced
from raydata_feed.teachers.spec import Spec

_EARLIER = "earlier rows of this version had"
_UNPAD = "return outputs for each token as rf.Ragged.from_padded(output, mask)"


def knowledge_of(made: Any, rows: Block, spec: Spec, schema: Schema | None) -> Block:
    """Return the model's result for these inputs as a copy, since it may reuse its arrays."""
    if not isinstance(made, Mapping) or not made:
        kind = "no field" if isinstance(made, Mapping) else f"a {type(made).__name__}"
        raise SchemaError(
            f"{spec} returned {kind}; it must return a dict of columns, such as "
            '{"logits": logits}'
        )
    names, ids = (spec.outputs or made).keys(), rows.ids
    if not names <= made.keys():
        require_fields(names, made, "outputs=", f"the result of {spec}")
    is_plain = schema and names == schema.keys() and not spec.renames
    if schema and is_plain and (plain := _as_they_are(made, ids, schema)):
        return Block(plain, ids)
    columns = _in_forms(made, rows, spec)
    if schema:
        # A cache of format version 1 has no place for the number of classes.
        kept = {n: c for n, c in columns.items() if n in schema or n not in spec.details}
        columns = conformed(kept, schema, ids, spec)
    return Block(columns, ids).take(np.arange(len(ids)))


def details_of(spec: Spec, knowledge: Columns, rows: int) -> Columns:
    """Return the fields that tell the losses each distribution's temperature and classes."""
    details: Columns = {}
    for _, name, form in spec.wanted:
        if isinstance(form, Distribution):
            details[name + TEMPERATURE] = np.full(rows, form.temperature, np.float32)
            details[name + CLASSES] = knowledge.get(name + CLASSES, np.zeros(rows, np.int32))
    return details


def without_details(spec: Spec, knowledge: Columns) -> Columns:
    return {name: column for name, column in knowledge.items() if name not in spec.details}


def _as_they_are(made: Mapping[str, Any], ids: Array, schema: Schema) -> Columns | None:
    """Return copies of the outputs if all are arrays of the known types, and otherwise None.

    This fast path for the common case matters to a quick model.
    """
    columns: Columns = {}
    for name, kind in schema.items():
        array = as_array(made[name]) if isinstance(kind, Dense) else None
        if type(array) is not np.ndarray or array.shape[:1] != ids.shape or type_of(array) != kind:
            return None
        columns[name] = array.copy()
    return columns


def _in_forms(made: Mapping[str, Any], rows: Block, spec: Spec) -> Columns:
    columns: dict[str, Any] = {}
    forms: dict[str, Form] = {}
    ids, reductions = rows.ids, {}
    for wanted in spec.wanted or [Wanted(name, name, None) for name in made]:
        output, name, form = wanted
        if isinstance(form, Reduction):
            if output not in reductions:
                reductions[output] = _reduced(made, output, rows, spec)
            columns.update(zip(wanted.fields(), reductions[output].fields[form], strict=True))
            if wanted.details():
                columns[name + CLASSES] = np.full(len(ids), reductions[output].classes, np.int32)
        elif isinstance(values := made[output], Logits):
            columns[name], forms[name] = values.whole(), form
        else:
            columns[name], forms[name] = _joined(values, form, f"output {output!r} of {spec}"), form
    knowledge: Columns = {}
    for name, values in columns.items():
        given = as_columns({name: values}, f"the result of {spec}")
        _require_rows(len(next(iter(given.values()))), name, ids, spec)
        made = fit_inferred(given, str(spec), lambda row: f"row {ids[row]} from {spec}")
        for field, column in made.items():
            if (row := first_null(column)) is not None:
                raise SchemaError(f"output {field!r} of {spec} has a null in row {ids[row]}")
        knowledge |= made
    schema = {name: _formed(type_of(column), forms.get(name)) for name, column in knowledge.items()}
    return conformed(knowledge, schema, ids, spec, "outputs= asks for")


def _reduced(made: Mapping[str, Any], output: str, rows: Block, spec: Spec) -> Reduced:
    """Return the output in all the reduced forms that are asked for."""
    forms = [form for form in spec.outputs[output] if isinstance(form, Reduction)]
    what, logits = f"output {output!r} of {spec}", made[output]
    if isinstance(logits, Reduced):
        return logits
    if not isinstance(logits, Logits):
        if (logits := Logits.of(_joined(logits, None, what))) is None:
            raise SchemaError(
                f"{forms[0]} needs numbers with an axis of classes, which {what} lacks"
            )
        _require_rows(len(logits.layout.bounds) - 1, output, rows.ids, spec)
        # A model that takes text says which tokens it has made of it.
        tokens = _joined(made.get("token_ids"), None, what)
        tokens = tokens.values if isinstance(tokens, Ragged) else tokens
        if getattr(tokens, "shape", None) == logits.layout.shape:
            logits = replace(logits, token_ids=as_array(tokens))
    return reduced(logits, forms, rows, what)


def _require_rows(rows: int, name: str, ids: Array, spec: Spec) -> None:
    if rows != len(ids):
        raise SchemaError(
            f"{spec} returned {rows} rows of {name!r} for {len(ids)}; it must return one for each "
            f"row, in order, and {_UNPAD}"
        )


def refuse_padding(knowledge: Block, rows: Block, spec: Spec) -> None:
    """Raise if rows of unequal length all got as many items as the longest, which is padding."""
    given = [lengths for lengths in _lengths(rows).values() if len(set(lengths.tolist())) > 1]
    for name, lengths in _lengths(knowledge).items():
        if any((lengths == each.max()).all() for each in given):
            raise SchemaError(
                f"output {name!r} of {spec} has {lengths[0]} items in every row, as the padded "
                f"input has; {_UNPAD}, and others as one array"
            )


def _lengths(block: Block) -> dict[str, Array]:
    return {
        name: np.diff(column.offsets)
        for name, column in block.columns.items()
        if isinstance(column, Nested) and column.kind == "sequence"
    }


def conformed(
    columns: Columns, schema: Schema, ids: Array, spec: Spec, whose: str = _EARLIER
) -> Columns:
    """Return the columns cast to the schema. `whose` tells in an error where that comes from."""
    if columns.keys() != schema.keys():
        raise SchemaError(f"{spec} returned {list(columns)}, but {whose} {list(schema)}")
    return {
        name: _cast(name, columns[name], kind, ids, spec, whose) for name, kind in schema.items()
    }


def _cast(name: str, column: Column, kind: FieldType, ids: Array, spec: Spec, whose: str) -> Column:
    have = type_of(column)
    try:
        if isinstance(kind, Sequence) and isinstance(have, Dense) and len(column):
            # As a sequence, its padding would pass for knowledge.
            raise Mismatch(0, f"shape {have.shape}")
        return cast(column, kind)
    except Mismatch as mismatch:
        fix = ""
        if mismatch.found.startswith("the value"):
            fix = ", which cannot hold it; ask for a wider type in outputs="
        elif isinstance(have, Dense) and have.shape:
            fix = f"; if the shape follows the padding, {_UNPAD}"
        raise SchemaError(
            f"output {name!r} of {spec} has {mismatch.found} in row {ids[mismatch.row]}, but "
            f"{whose} {kind!r}{fix}"
        ) from None


def _formed(have: FieldType, form: Form) -> FieldType:
    """Return the type that `form` means for values of type `have`."""
    if isinstance(form, Sequence):
        return Sequence(_formed(have.item, form.item)) if isinstance(have, Sequence) else form
    if isinstance(form, Dense) and not form.shape:
        if isinstance(have, Sequence):
            return Sequence(_formed(have.item, form))
        return Dense(form.dtype, have.shape if isinstance(have, Dense) else ())
    return form if isinstance(form, FieldType) else have


def _joined(values: Any, form: Form, what: str) -> Any:
    """Join a list of arrays into a `Ragged`, even if all rows of this call are equally long."""
    is_arrays = isinstance(values, list | tuple) and all(getattr(v, "ndim", 0) for v in values)
    if not is_arrays or not values or (isinstance(form, Dense) and form.shape):
        return values
    if len(shapes := {tuple(row.shape[1:]) for row in values if len(row)}) > 1:
        raise SchemaError(
            f"the rows of {what} may differ in length, but have items of shapes {shapes}"
        )
    offsets = offsets_of(list(map(len, values)))
    rows = [row for row in values if len(row)] or values[:1]
    if is_tensor(rows[0]):
        import torch

        return unchecked(torch.cat(rows), [offsets])
    return unchecked(np.concatenate(rows), [offsets])
