"""The step behind `Feed.distill`, which adds teachers' knowledge to the rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from raydata_feed.columns.block import Block
from raydata_feed.columns.column import Columns, Nested, offsets_of
from raydata_feed.columns.nulls import has_nulls
from raydata_feed.columns.types import Array, Schema
from raydata_feed.errors import ArgumentError, ArgumentTypeError, SchemaError
from raydata_feed.primitives.arguments import one_of, require_fields, whole_number
from raydata_feed.storage.disk import DEFAULT_CACHE_BYTES
from raydata_feed.storage.folder import Folder
from raydata_feed.teachers.backend import TeacherBackend
from raydata_feed.teachers.calls import span_for
from raydata_feed.teachers.knowledge import details_of, without_details
from raydata_feed.teachers.lookup import Lookup, no_knowledge
from raydata_feed.teachers.merge import RULES, merged, require_rules
from raydata_feed.teachers.model import joined_response
from raydata_feed.teachers.packed import PackedLayout, Segments, layout_of
from raydata_feed.teachers.packing_signs import Verdict, checked_packed
from raydata_feed.teachers.routing import Choices, Route, interleaved, require_alike
from raydata_feed.teachers.spec import Spec
from raydata_feed.teachers.teacher import Teacher
from raydata_feed.worker.context import Context, RemoteProbe
from raydata_feed.worker.placed_rows import Rows
from raydata_feed.worker.remote_step import PendingResponse, RemoteStep, Request, RequestSet

if TYPE_CHECKING:
    from raydata_feed.teachers.cache import KnowledgeCache


@dataclass(frozen=True)
class _TeacherProbe:
    """What the probe has found out about one teacher."""

    layout: PackedLayout | None
    """It says how packed rows are taken apart for the teacher, if they are."""
    verdict: Verdict
    schema: Schema | None = None
    """These are the types of its knowledge of one row or segment, unless it has got none."""
    per_token: frozenset[str] | None = None
    """If packed rows are taken apart, these outputs have an item for each token."""


@dataclass(frozen=True, eq=False)
class _Notes:
    """What `merge_responses` needs to know of a block's requests."""

    probes: list[_TeacherProbe]
    lookups: dict[int, Lookup]
    """It has an entry under the number of each teacher that has rows in the block."""
    choices: Choices | None


@dataclass(frozen=True, kw_only=True, eq=False)
class Distill(RemoteStep):
    """The step that takes each teacher's knowledge from the cache or else requests it."""

    teachers: tuple[TeacherBackend, ...]
    prefixes: tuple[str, ...]
    cache: Folder | None
    copy_bytes: int
    rules: dict[str, str]
    packed: bool | None
    """It is set if the user has said whether the rows are packed."""
    route: Route | None

    @classmethod
    def of(
        cls,
        teachers: Any,
        cache: Any,
        merge: Any,
        filesystem: Any,
        packed: Any,
        cache_bytes: Any,
        route: Any,
    ) -> "Distill":
        """Check the arguments of `Feed.distill`, and return the step."""
        is_named = isinstance(teachers, Mapping)
        listed = teachers if isinstance(teachers, list | tuple) else [teachers]
        given = dict(teachers if is_named else enumerate(listed))
        if not given or not all(isinstance(teacher, Teacher) for teacher in given.values()):
            raise ArgumentTypeError(
                f"distill needs an rf.Teacher, or a list or dict of them, not {repr(teachers)[:80]}"
            )
        if not isinstance(merge, Mapping | None):
            raise ArgumentTypeError(
                f'merge must be a dict like {{"logits": "mean"}}, not {merge!r}'
            )
        backends = {teacher._backend.key: teacher._backend for teacher in given.values()}
        prefixes = [f"{name}_" if is_named else "" for name in given]
        if route is not None:
            if merge:
                raise ArgumentError(
                    "with route=, each row has one teacher, so there is nothing for merge= to "
                    "combine; leave out one of the two"
                )
            numbers = [list(backends).index(teacher._backend.key) for teacher in given.values()]
            route, prefixes = Route.of(route, list(given), numbers), [""] * len(backends)
        elif len(backends) < len(given):
            raise ArgumentError("distill was given one teacher twice")
        copy_bytes = DEFAULT_CACHE_BYTES if cache_bytes is None else cache_bytes
        step = cls(
            teachers=tuple(backends.values()),
            prefixes=tuple(prefixes),
            cache=None if cache is None else Folder.of(cache, filesystem),
            copy_bytes=whole_number("cache_bytes", copy_bytes),
            rules={n: one_of(f"merge[{n!r}]", rule, RULES) for n, rule in (merge or {}).items()},
            packed=checked_packed(packed),
            route=route,
        )
        if route:
            require_alike(step._specs)
        else:
            require_rules(zip(step._specs, step._known_fields(), strict=True), step.rules)
        return step

    def __str__(self) -> str:
        return f"distill({', '.join(spec.name for spec in self._specs)})"

    def settings(self) -> str:
        """Return the teachers' identities, and how their knowledge is combined.

        The functions' names and the cache are left out: a version is the same teacher wherever it
        runs.
        """
        teachers = [
            prefix + " ".join(str(part) for part in spec.identity().values() if part)
            for prefix, spec in zip(self.prefixes, self._specs, strict=True)
        ]
        merge = f" merge={sorted(self.rules.items())}" * bool(self.rules)
        packed = f" packed={self.packed}" * (self.packed is not None)
        route = f" route={self.route.field!r} by {self.route.teachers}" if self.route else ""
        return f"distill({'; '.join(teachers)}){merge}{packed}{route}"

    def model_labels(self) -> list[str]:
        return [spec.model.label for spec in self._specs]

    def teacher_labels(self) -> dict[str, str]:
        labels: dict[str, str] = {}
        for prefix, spec in zip(self.prefixes, self._specs, strict=True):
            for name, label in spec.labels(prefix).items():
                labels[name] = f"{labels[name]} or {label}" if name in labels else label
        return labels

    def model_values(self) -> list[dict[str, Any]]:
        return [spec.bound for spec in self._specs]

    @property
    def backends(self) -> Sequence[TeacherBackend]:
        return self.teachers

    @property
    def caches_responses(self) -> bool:
        return self.cache is not None

    @property
    def _specs(self) -> list[Spec]:
        return [teacher.spec for teacher in self.teachers]

    def check(self, earlier: Iterable[object], fields: Schema | None) -> None:
        """Raise if it conflicts with the earlier steps, or with their `fields` if known."""
        twins = [s for s in earlier if isinstance(s, Distill) and s.cache == self.cache]
        seen = [teacher for step in twins for teacher in step.teachers]
        for teacher in self.teachers if self.cache else ():
            for other in seen:
                if other.key != teacher.key and other.spec.identity() == teacher.spec.identity():
                    raise ArgumentError(
                        f"{other.spec} and {teacher.spec} have the same inputs and outputs, so the "
                        "cache cannot tell them apart; give each a version of its own"
                    )
            seen.append(teacher)
        for spec, names in zip(self._specs, self._known_fields(), strict=True) if fields else ():
            spec.require_inputs(fields or {}, "the feed")
            _require_new(names, fields or {}, spec)
        if fields and self.route:
            require_fields([self.route.field], fields, "route=", "the feed")

    def prepare_requests(
        self, given: Rows, spans: Array, key: int, known: object, context: Context
    ) -> RequestSet:
        block, name_row = given.block, context.source.name_row
        choices = self.route.choices(block, name_row) if self.route else None
        probes = cast(list[_TeacherProbe], known) or self._first_look(block, choices, context)
        for spec, probe in zip(self._specs, probes, strict=True) if known else ():
            probe.verdict.require_of(block, spec, name_row)
        if choices:
            layout = probes[0].layout
            owners = Segments(block, layout, self._specs[0]).owners if layout else None
            choices = choices.of_segments(owners, block, name_row)
        requests, lookups = {}, {}
        for number, (teacher, probe) in enumerate(zip(self.teachers, probes, strict=True)):
            if choices and number not in choices.teachers:
                continue
            spec, layout = teacher.spec, probe.layout
            rows, owners = _inputs_of(block, spec, layout, choices, number)
            schema = probe.schema or context.cache.instances.get((self, number))
            cache = self._cache_of(spec, rows, context)
            lookup = lookups[number] = Lookup.of(rows, spans[owners], spec, schema, cache, context)
            if len(asked := lookup.asked):
                numbers = None if given.draw_numbers is None else given.draw_numbers[owners[asked]]
                arrays = layout.arrays if layout else None
                requests[teacher.key] = Request(
                    rows.take(asked), lookup.calls, key, lookup.schema, arrays, draw_numbers=numbers
                )
        return RequestSet(requests, _Notes(probes, lookups, choices))

    def merge_responses(
        self,
        block: Block,
        request_set: RequestSet,
        responses: Mapping[str, PendingResponse],
        context: Context,
    ) -> tuple[Block, RemoteProbe]:
        notes, found = cast(_Notes, request_set.notes), {}
        probes = list(notes.probes)
        for number, lookup in notes.lookups.items():
            teacher, response, cache = self.teachers[number], None, None
            if request := request_set.requests.get(teacher.key):
                response = joined_response(responses[teacher.key](), request, teacher.spec)
                cache = self._cache_of(teacher.spec, request.rows, context)
            found[number] = lookup.knowledge(response, cache, context)
        if notes.choices:
            added = self._routed(block, found, notes.choices, probes)
            # A teacher that the probe has not asked need not be tried out again in each request.
            context.cache.instances.update({(self, n): each.schema for n, each in found.items()})
        else:
            added = self._merged(block, found, probes, context)
        for number, knowledge in found.items():
            probes[number] = replace(probes[number], schema=knowledge.schema)
        made = Block(block.columns | added, block.ids)
        shares = len(self.teachers) if self.route else 1
        return made, RemoteProbe(*span_for(self._specs, made, shares), probes)

    def _first_look(
        self, block: Block, choices: Choices | None, context: Context
    ) -> list[_TeacherProbe]:
        """Return what the first rows show of each teacher before it is asked."""
        probes = []
        for number, spec in enumerate(self._specs):
            rows, names = block, spec.inputs or block.columns
            if choices and any(has_nulls(c) for name, c in block.columns.items() if name in names):
                rows = block.where(choices.rows_of(number, len(block)))
            probes.append(
                _TeacherProbe(*layout_of(rows, spec, "the feed", context.recipe, self.packed))
            )
        by_rows = {p.layout is None: spec for spec, p in zip(self._specs, probes, strict=True)}
        if choices and len(by_rows) > 1:
            raise SchemaError(
                f"{by_rows[True]} gets whole packed rows, but {by_rows[False]} their segments; "
                "with route=, all teachers must get the same, or else distill before pack"
            )
        return probes

    def _merged(
        self, block: Block, found: dict[int, Block], probes: list[_TeacherProbe], context: Context
    ) -> Columns:
        """Return the new fields where each teacher knows every row. It completes `probes`."""
        emitted = []
        for number, (spec, prefix) in enumerate(zip(self._specs, self.prefixes, strict=True)):
            columns, probes[number] = _packed(block, found[number].columns, spec, probes[number])
            columns = columns | details_of(spec, columns, len(block))
            columns = {prefix + name: column for name, column in columns.items()}
            _require_new(columns, block.columns, spec)
            emitted.append((spec, columns))
        return merged(emitted, self.rules, lambda row: context.source.name_row(int(block.ids[row])))

    def _routed(
        self, block: Block, found: dict[int, Block], choices: Choices, probes: list[_TeacherProbe]
    ) -> Columns:
        """Return the new fields where each teacher knows its own rows. It completes `probes`."""
        specs = self._specs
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
            columns |= {n: Nested("sequence", offsets, knowledge[n]) for n in spec.details}
        _require_new(columns, block.columns, spec)
        return columns

    def _known_fields(self) -> list[list[str]]:
        pairs = zip(self.prefixes, self._specs, strict=True)
        return [[prefix + name for name in spec.fields()] for prefix, spec in pairs]

    def _cache_of(self, spec: Spec, rows: Block, context: Context) -> "KnowledgeCache | None":
        if self.cache is None:
            return None
        from raydata_feed.teachers.cache import KnowledgeCache

        fresh = KnowledgeCache(self.cache, spec, rows.schema, self.copy_bytes)
        return context.cache.instances.setdefault((self, id(spec), fresh.stem), fresh)  # type: ignore[no-any-return]


def _inputs_of(
    block: Block, spec: Spec, layout: PackedLayout | None, choices: Choices | None, number: int
) -> tuple[Block, Array]:
    """Return the rows or segments that a teacher gets, and the index of each one's row."""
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


def _packed(
    block: Block, knowledge: Columns, spec: Spec, probe: _TeacherProbe
) -> tuple[Columns, _TeacherProbe]:
    """Return the knowledge with a row for each of the block's, and what it shows of all others."""
    if not probe.layout:
        return knowledge, probe
    segments = Segments(block, probe.layout, spec)
    per_token = segments.per_token(knowledge) if probe.per_token is None else probe.per_token
    return segments.packed(knowledge, per_token), replace(probe, per_token=per_token)


def _require_new(names: Iterable[str], fields: Mapping[str, Any], spec: Spec) -> None:
    for name in names:
        if name in fields:
            raise SchemaError(
                f"{spec} emits {name!r}, which the feed has already; leave it out of outputs=, "
                'give its fields a prefix with distill({"teacher": teacher}), or pass all teachers '
                "to one distill with merge="
            )
