"""The step behind `Feed.distill`, which adds teachers' knowledge to the rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from raydata_feed.columns.block import Block
from raydata_feed.columns.types import Array, Schema
from raydata_feed.errors import ArgumentError, ArgumentTypeError
from raydata_feed.primitives.arguments import one_of, require_fields, whole_number
from raydata_feed.storage.disk import DEFAULT_CACHE_BYTES
from raydata_feed.storage.folder import Folder
from raydata_feed.teachers.backend import TeacherBackend
from raydata_feed.teachers.calls import span_for
from raydata_feed.teachers.exchange import (
    TeacherProbe,
    fields_of,
    first_look,
    inputs_of,
    require_new,
    routed_fields,
)
from raydata_feed.teachers.lookup import Lookup
from raydata_feed.teachers.merge import RULES, merged, require_rules
from raydata_feed.teachers.model import joined_response
from raydata_feed.teachers.packed import Segments
from raydata_feed.teachers.packing_signs import checked_packed
from raydata_feed.teachers.routing import Choices, Route, require_alike
from raydata_feed.teachers.spec import Spec
from raydata_feed.teachers.teacher import Teacher
from raydata_feed.worker.context import Context, RemoteProbe
from raydata_feed.worker.placed_rows import Rows
from raydata_feed.worker.remote_step import PendingResponse, RemoteStep, Request, RequestSet

if TYPE_CHECKING:
    from raydata_feed.teachers.cache import KnowledgeCache


@dataclass(frozen=True, eq=False)
class _Notes:
    """What `merge_responses` needs to know of a block's requests."""

    probes: list[TeacherProbe]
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
            require_new(names, fields or {}, spec)
        if fields and self.route:
            require_fields([self.route.field], fields, "route=", "the feed")

    def prepare_requests(
        self, given: Rows, spans: Array, key: int, known: object, context: Context
    ) -> RequestSet:
        block, name_row = given.block, context.source.name_row
        choices = self.route.choices(block, name_row) if self.route else None
        probes = cast(list[TeacherProbe], known)
        probes = probes or first_look(block, self._specs, choices, context.recipe, self.packed)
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
            rows, owners = inputs_of(block, spec, layout, choices, number)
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
            added = routed_fields(block, self._specs, found, notes.choices, probes)
            # A teacher that the probe has not asked need not be tried out again in each request.
            context.cache.instances.update({(self, n): each.schema for n, each in found.items()})
        else:
            emitted = []
            for number, (spec, prefix) in enumerate(zip(self._specs, self.prefixes, strict=True)):
                fields, probes[number] = fields_of(block, spec, found[number], probes[number])
                fields = {prefix + name: column for name, column in fields.items()}
                require_new(fields, block.columns, spec)
                emitted.append((spec, fields))
            name_row = context.source.name_row
            added = merged(emitted, self.rules, lambda row: name_row(int(block.ids[row])))
        for number, knowledge in found.items():
            probes[number] = replace(probes[number], schema=knowledge.schema)
        made = Block(block.columns | added, block.ids)
        shares = len(self.teachers) if self.route else 1
        return made, RemoteProbe(*span_for(self._specs, made, shares), probes)

    def _known_fields(self) -> list[list[str]]:
        pairs = zip(self.prefixes, self._specs, strict=True)
        return [[prefix + name for name in spec.fields()] for prefix, spec in pairs]

    def _cache_of(self, spec: Spec, rows: Block, context: Context) -> "KnowledgeCache | None":
        if self.cache is None:
            return None
        from raydata_feed.teachers.cache import KnowledgeCache

        fresh = KnowledgeCache(self.cache, spec, rows.schema, self.copy_bytes)
        return context.cache.instances.setdefault((self, id(spec), fresh.stem), fresh)  # type: ignore[no-any-return]
