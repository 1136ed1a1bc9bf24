"""Which rows or segments of a block each teacher gets, and how its knowledge becomes new fields.

Without a route every teacher gets every row. `packed.py` takes packed rows apart, and `routing.py`
chooses the teachers; this module combines the two for `distill`.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.column import Columns, Nested, offsets_of
from raydata_feed.columns.nulls import has_nulls
from raydata_feed.columns.types import Array, Schema
from raydata_feed.errors import SchemaError
from raydata_feed.recipe.recipe import Recipe
from raydata_feed.teachers.knowledge import details_of, without_details
from raydata_feed.teachers.lookup import no_knowledge
from raydata_feed.teachers.packed import PackedLayout, Segments, layout_of
from raydata_feed.teachers.packing_signs import Verdict
from raydata_feed.teachers.routing import Choices, interleaved
from raydata_feed.teachers.spec import Spec


@dataclass(frozen=True)
class TeacherProbe:
    """What the probe has found out about one teacher."""

    layout: PackedLayout | None
    """It says how packed rows are taken apart for the teacher, if they are."""
    verdict: Verdict
    schema: Schema | None = None
    """These are the types of its knowledge of one row or segment, unless it has got none."""
    per_token: frozenset[str] | None = None
    """If packed rows are taken apart, these outputs have an item for each token."""


def first_look(
    block: Block,
    specs: Sequence[Spec],
    choices: Choices | None,
    recipe: Recipe,
    packed: bool | None,
) -> list[TeacherProbe]:
    """Return what the feed's first rows show of each teacher before it is asked."""
    probes = []
    for number, spec in enumerate(specs):
        rows, names = block, spec.inputs or block.columns
        if choices and any(has_nulls(c) for name, c in block.columns.items() if name in names):
            rows = block.where(choices.rows_of(number, len(block)))
        probes.append(TeacherProbe(*layout_of(rows, spec, "the feed", recipe, packed)))
    by_rows = {probe.layout is None: spec for spec, probe in zip(specs, probes, strict=True)}
    if choices and len(by_rows) > 1:
        raise SchemaError(
            f"{by_rows[True]} gets whole packed rows, but {by_rows[False]} their segments; "
            "with route=, all teachers must get the same, or else distill before pack"
        )
    return probes


def inputs_of(
    block: Block, spec: Spec, layout: PackedLayout | None, choices: Choices | None, number: int
) -> tuple[Block, Array]:
    """Return the rows or segments for the teacher of that number, and the index of their rows."""
    is_own = choices.rows_of(number, len(block)) if choices else np.ones(len(block), bool)
    block, owners = block.where(is_own), np.flatnonzero(is_own)
    if not layout:
        return spec.sees(block, "the feed"), owners
    segments = Segments(block, layout, spec)
    rows, owners = segments.rows(), owners[segments.owners]
    if choices:
        is_own = choices.teachers[is_own[choices.owners]] == number
        rows, owners = rows.where(is_own), owners[is_own]
    return rows, owners


def fields_of(
    block: Block, spec: Spec, knowledge: Block, probe: TeacherProbe
) -> tuple[Columns, TeacherProbe]:
    """Return the fields from a teacher that has got every row, and its completed probe."""
    columns, probe = _packed(block, knowledge.columns, spec, probe)
    return columns | details_of(spec, columns, len(block)), probe


def routed_fields(
    block: Block,
    specs: Sequence[Spec],
    found: dict[int, Block],
    choices: Choices,
    probes: list[TeacherProbe],
) -> Columns:
    """Return the fields from teachers that have each got their own rows, and complete `probes`.

    `found` has the knowledge of each teacher that has rows in the block, under its number.
    """
    parts = [(specs[number], knowledge) for number, knowledge in found.items()]
    # The teacher that has decided the feed's types goes first, even if it has no row here.
    first = next((n for n, probe in enumerate(probes) if probe.schema), min(found, default=0))
    if probes[first].schema or not parts:
        parts.insert(0, (specs[first], no_knowledge(probes[first].schema or {})))
    spec, knowledge = specs[first], interleaved(parts, choices.teachers).columns
    columns = knowledge
    if probes[first].layout:
        # The segments of one row may have different teachers, so each keeps its own details.
        outputs = without_details(spec, knowledge)
        try:
            columns, probes[first] = _packed(block, outputs, spec, probes[first])
        except SchemaError as error:
            error.add_note(f"With route={choices.field!r}, another teacher may have given it.")
            raise
        offsets = offsets_of(np.bincount(choices.owners, minlength=len(block)))
        columns |= {name: Nested("sequence", offsets, knowledge[name]) for name in spec.details}
    require_new(columns, block.columns, spec)
    return columns


def require_new(names: Iterable[str], fields: Mapping[str, Any], spec: Spec) -> None:
    for name in names:
        if name in fields:
            raise SchemaError(
                f"{spec} emits {name!r}, which the feed has already; leave it out of outputs=, "
                'give its fields a prefix with distill({"teacher": teacher}), or pass all teachers '
                "to one distill with merge="
            )


def _packed(
    block: Block, knowledge: Columns, spec: Spec, probe: TeacherProbe
) -> tuple[Columns, TeacherProbe]:
    """Return the knowledge with a row for each of the block's, and the probe with `per_token`."""
    if not probe.layout:
        return knowledge, probe
    segments = Segments(block, probe.layout, spec)
    per_token = segments.per_token(knowledge) if probe.per_token is None else probe.per_token
    return segments.packed(knowledge, per_token), replace(probe, per_token=per_token)
