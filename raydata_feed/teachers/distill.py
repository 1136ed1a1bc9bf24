"""The step behind `Feed.distill`, which adds teachers' knowledge to the rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from raydata_feed.columns.block import Block, join
from raydata_feed.columns.column import Columns, take
from raydata_feed.columns.types import Array, Schema
from raydata_feed.errors import ArgumentError, ArgumentTypeError, SchemaError
from raydata_feed.primitives.arguments import one_of, whole_number
from raydata_feed.primitives.timing import count
from raydata_feed.storage.disk import DEFAULT_CACHE_BYTES
from raydata_feed.storage.folder import Folder
from raydata_feed.teachers.backend import TeacherBackend
from raydata_feed.teachers.calls import plan_calls, span_for
from raydata_feed.teachers.knowledge import details_of
from raydata_feed.teachers.merge import RULES, merged, require_rules
from raydata_feed.teachers.model import joined_response
from raydata_feed.teachers.packed import PackedLayout, Segments, layout_of
from raydata_feed.teachers.packing_signs import Verdict, checked_packed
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

    schema: Schema
    """These are the types of its knowledge of one row, or of one segment."""
    layout: PackedLayout | None
    """It says how packed rows are taken apart for the teacher, if they are."""
    per_token: frozenset[str] | None
    """If they are, these outputs have an item for each token."""
    verdict: Verdict


@dataclass(frozen=True, eq=False)
class _RequestNote:
    """What `merge_responses` needs to know of one teacher's request.

    Row or segment i gets row `sources[i]` of the cached knowledge and the response, joined.
    """

    cached: Block | None
    sources: Array
    keys: Array | None
    """These are the cache keys of the rows in the request."""
    known: _TeacherProbe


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

    @classmethod
    def of(
        cls, teachers: Any, cache: Any, merge: Any, filesystem: Any, packed: Any, cache_bytes: Any
    ) -> "Distill":
        """Check the arguments of `Feed.distill`, and return the step."""
        is_named = isinstance(teachers, Mapping)
        listed = list(
            teachers.values()
            if is_named
            else teachers
            if isinstance(teachers, list | tuple)
            else [teachers]
        )
        if not listed or not all(isinstance(teacher, Teacher) for teacher in listed):
            raise ArgumentTypeError(
                f"distill needs an rf.Teacher, or a list or dict of them, not {repr(teachers)[:80]}"
            )
        if not isinstance(merge, Mapping | None):
            raise ArgumentTypeError(
                f'merge must be a dict like {{"logits": "mean"}}, not {merge!r}'
            )
        copy_bytes = DEFAULT_CACHE_BYTES if cache_bytes is None else cache_bytes
        step = cls(
            teachers=tuple(teacher._backend for teacher in listed),
            prefixes=tuple(f"{name}_" for name in teachers) if is_named else ("",) * len(listed),
            cache=None if cache is None else Folder.of(cache, filesystem),
            copy_bytes=whole_number("cache_bytes", copy_bytes),
            rules={n: one_of(f"merge[{n!r}]", rule, RULES) for n, rule in (merge or {}).items()},
            packed=checked_packed(packed),
        )
        if len({teacher.key for teacher in step.teachers}) < len(listed):
            raise ArgumentError("distill was given one teacher twice")
        require_rules(zip(step._specs, step._known_fields(), strict=True), step.rules)
        return step

    def __str__(self) -> str:
        return f"distill({', '.join(spec.name for spec in self._specs)})"

    def settings(self) -> str:
        """Return the teachers' identities and the merge rules.

        The functions' names and the cache are left out: a version is the same teacher wherever it
        runs.
        """
        teachers = [
            prefix + " ".join(str(part) for part in spec.identity().values() if part)
            for prefix, spec in zip(self.prefixes, self._specs, strict=True)
        ]
        merge = f" merge={sorted(self.rules.items())}" * bool(self.rules)
        packed = f" packed={self.packed}" * (self.packed is not None)
        return f"distill({'; '.join(teachers)}){merge}{packed}"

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

    def prepare_requests(
        self, given: Rows, spans: Array, key: int, known: object, context: Context
    ) -> RequestSet:
        block, numbers = given.block, given.draw_numbers
        requests, notes, probes = {}, [], cast(list[_TeacherProbe] | None, known)
        for number, teacher in enumerate(self.teachers):
            spec, own = teacher.spec, probes[number] if probes else None
            if own:
                layout, verdict = own.layout, own.verdict
                verdict.require_of(block, spec, context.source.name_row)
            else:
                layout, verdict = layout_of(block, spec, "the feed", context.recipe, self.packed)
            if layout:
                segments = Segments(block, layout, spec)
                rows, owners = segments.rows(), segments.owners
            else:
                rows, owners = spec.sees(block, "the feed"), np.arange(len(block))
            cached, keys, asked = None, None, np.arange(len(rows))
            schema, sources = own.schema if own else None, np.empty_like(asked)
            missing = copies = asked
            if cache := self._cache_of(spec, rows, context):
                schema, keys = schema or cache.schema(context.warn), cache.keys_of(rows.columns)
                if schema:
                    hits, columns = cache.get(keys, schema, context.warn, rows)
                    cached, sources[hits] = Block(columns, rows.ids[hits]), np.arange(len(hits))
                    missing = np.delete(missing, hits)
                # Rows with equal content are requested only once.
                _, firsts, copies = np.unique(keys[missing].view("V16")[:, 0], True, True)
                asked = missing[firsts]
            if len(asked):
                order, calls = self._calls(rows, asked, spans[owners], spec, context)
                arrays = layout.arrays if layout else None
                own_numbers = None if numbers is None else numbers[owners[asked[order]]]
                requests[teacher.key] = Request(
                    rows.take(asked[order]), calls, key, schema, arrays, draw_numbers=own_numbers
                )
                sources[missing] = len(rows) - len(missing) + np.argsort(order)[copies]
                keys = None if keys is None else keys[asked[order]]
            notes.append(
                _RequestNote(
                    cached, sources, keys, own or _TeacherProbe(schema or {}, layout, None, verdict)
                )
            )
        return RequestSet(requests, notes)

    def merge_responses(
        self,
        block: Block,
        request_set: RequestSet,
        responses: Mapping[str, PendingResponse],
        context: Context,
    ) -> tuple[Block, RemoteProbe]:
        emitted: list[tuple[Spec, Columns]] = []
        probes = []
        for teacher, prefix, note in zip(
            self.teachers, self.prefixes, cast(list[_RequestNote], request_set.notes), strict=True
        ):
            spec, parts, asked = teacher.spec, [note.cached] if note.cached else [], 0
            if request := request_set.requests.get(teacher.key):
                parts.append(response := joined_response(responses[teacher.key](), request, spec))
                if cache := self._cache_of(spec, request.rows, context):
                    cache.put(cast(Array, note.keys), response, context.warn)
                asked = len(response)
            count("scored_rows", asked)
            if self.cache:
                count("cached_rows", len(note.sources) - asked)
                count("uncached_rows", asked)
            columns, known = _knowledge_for(block, join(parts), note, spec)
            columns |= details_of(spec, columns, len(block))
            columns = {prefix + name: column for name, column in columns.items()}
            _require_new(columns, block.columns, spec)
            emitted.append((spec, columns))
            probes.append(known)
        added = merged(
            emitted, self.rules, lambda row: context.source.name_row(int(block.ids[row]))
        )
        made = Block(block.columns | added, block.ids)
        return made, RemoteProbe(*span_for(self._specs, made), probes)

    def _calls(
        self, rows: Block, asked: Array, spans: Array, spec: Spec, context: Context
    ) -> tuple[Array, Array]:
        chosen = rows.take(asked) if self.cache else rows
        return plan_calls(chosen, spans[asked], spec, context.source.name_row)

    def _known_fields(self) -> list[list[str]]:
        pairs = zip(self.prefixes, self._specs, strict=True)
        return [[prefix + name for name in spec.fields()] for prefix, spec in pairs]

    def _cache_of(self, spec: Spec, rows: Block, context: Context) -> "KnowledgeCache | None":
        if self.cache is None:
            return None
        from raydata_feed.teachers.cache import KnowledgeCache

        fresh = KnowledgeCache(self.cache, spec, rows.schema, self.copy_bytes)
        return context.cache.instances.setdefault((self, id(spec), fresh.stem), fresh)  # type: ignore[no-any-return]


def _knowledge_for(
    block: Block, found: Block, note: _RequestNote, spec: Spec
) -> tuple[Columns, _TeacherProbe]:
    """Return a teacher's columns for the block's rows, and what they show of all other rows."""
    known = note.known
    # Packed rows that hold only padding have no segment, so nothing was found for them.
    given = found.columns or {name: kind.empty() for name, kind in known.schema.items()}
    columns = {name: take(column, note.sources) for name, column in given.items()}
    per_token = known.per_token
    if known.layout:
        segments = Segments(block, known.layout, spec)
        per_token = segments.per_token(columns) if per_token is None else per_token
        columns = segments.packed(columns, per_token)
    return columns, _TeacherProbe(found.schema, known.layout, per_token, known.verdict)


def _require_new(names: Iterable[str], fields: Mapping[str, Any], spec: Spec) -> None:
    for name in names:
        if name in fields:
            raise SchemaError(
                f"{spec} emits {name!r}, which the feed has already; leave it out of outputs=, "
                'give its fields a prefix with distill({"teacher": teacher}), or pass all teachers '
                "to one distill with merge="
            )
