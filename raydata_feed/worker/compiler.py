"""The compiler, which turns a recipe into a program by deciding which steps run in which task."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from typing import Literal, cast

from raydata_feed.recipe.recipe import Recipe
from raydata_feed.recipe.windows import needs_spilling
from raydata_feed.steps.chain import cached_count, forbidden_draws, with_code_indices
from raydata_feed.steps.protocol import GroupStep, RowStep, Step
from raydata_feed.steps.weigher import Weigher
from raydata_feed.worker.context import Context, DrawRules, ProbeResult, WorkerCache
from raydata_feed.worker.cutoff import Cutoff
from raydata_feed.worker.expansion import ExpandOperation
from raydata_feed.worker.operations import GroupOperation, Operation, RowOperation, SelectOperation
from raydata_feed.worker.remote_step import RemoteOperation, RemoteStep

_LONGEST_SPAN = 4096
DRAW_NUMBERS = "\0draw numbers"


@dataclass(frozen=True)
class Phase:
    """Steps that run before the batches are cut, since they decide counts or see groups of rows."""

    operations: tuple[Operation, ...]
    weigher: Weigher | None = None
    """If it is set, it weighs the rows that come out."""
    weighs_in_place: bool = False
    """Whether the phase only weighs rows where they lie in the source's arrays, with no block."""
    stores_draw_numbers: bool = False
    """Whether its blocks have the column `DRAW_NUMBERS`, which tells spilled siblings apart."""

    @property
    def expands(self) -> bool:
        return any(isinstance(each, ExpandOperation) for each in self.operations)

    def around_expansion(self) -> tuple[Sequence[Operation], ExpandOperation, Sequence[Operation]]:
        """Return its expansion, between the selects before it and the cutoff after it."""
        operations = self.operations
        at = next(n for n, each in enumerate(operations) if isinstance(each, ExpandOperation))
        return operations[:at], cast(ExpandOperation, operations[at]), operations[at + 1 :]

    @property
    def remote(self) -> RemoteOperation | None:
        """Its remote operation. That comes first, so its input can be gathered a second time."""
        first = next(iter(self.operations), None)
        return first if isinstance(first, RemoteOperation) else None


@dataclass(frozen=True, eq=False)
class Program:
    """A compiled feed, which each worker gets once. Rows pass `load`, `phases` and `assemble`."""

    recipe: Recipe
    source_yields_samples: bool
    """Whether a generator's samples go to a per-row step as they are."""
    cached: bool
    load: tuple[Operation, ...]
    """These operations come before `cache()`."""
    phases: tuple[Phase, ...]
    assemble: tuple[Operation, ...]
    """These operations run only on the rows that the consumer gets."""
    span: int
    """Phases work on whole spans, which are this many consecutive places of a window."""
    load_span: int
    """This is the span of the operations in `load`."""
    draws: DrawRules
    parts: tuple["Program", ...] = ()
    """These are the programs of a composed source's parts."""
    reports_row_bytes: bool = False
    """Whether phases report the size of each row."""
    is_expanded: bool = False
    """Whether its rows are those of its one part, which has the same recipe and runs the steps up
    to one of `Recipe.expansion_ends`."""

    def context(self, cache: WorkerCache, probe: ProbeResult, epoch: int) -> Context:
        return Context(self.recipe, probe.draws or self.draws, cache, probe, epoch)

    @property
    def operations(self) -> tuple[Operation, ...]:
        """All operations of its recipe, including those of the part behind an expansion."""
        earlier = self.parts[0].operations if self.is_expanded else self.load
        in_phases = (operation for phase in self.phases for operation in phase.operations)
        return *earlier, *in_phases, *self.assemble

    @property
    def first(self) -> "Program":
        """The program that reads the recipe's source."""
        return self.parts[0].first if self.is_expanded else self

    @property
    def parts_siblings(self) -> bool:
        """Whether it shuffles siblings in spans. A cache's rows are shuffled one by one instead."""
        is_uncached = self.is_expanded and bool(self.parts[0].phases)
        return is_uncached and any(member.shuffle for member in self.recipe.family())

    @property
    def remote_steps(self) -> list[RemoteStep]:
        """Its remote steps, and then those of its parts."""
        own = [each.step for each in self.operations if isinstance(each, RemoteOperation)]
        return own + [step for part in self.first.parts for step in part.remote_steps]

    @property
    def needs_probe(self) -> bool:
        """Whether code must run to find its types, or the end of its `take`."""
        recipe = self.recipe
        rewritten = any(step.rewrites for step in recipe.steps)
        is_open = recipe.source.schema is None or rewritten or bool(recipe.limits)
        return is_open or any(part.needs_probe for part in self.parts)


def compile_recipe(
    recipe: Recipe,
    ends_as_samples: bool = False,
    all_in_phases: bool = False,
    salt: tuple[int, ...] = (),
) -> Program:
    """Return the recipe's program.

    Args:
        recipe: The feed to compile.
        ends_as_samples: Do not make columns of the last samples, since only their ids matter.
        all_in_phases: Leave no step to the task that takes the finished rows.
        salt: For a part of a composed source, the numbers that keep its draws apart from others'.
    """
    steps = [step for step in recipe.steps if not step.caches]
    source, weigher = recipe.source, recipe.weigher
    in_place = (source.columns is not None or source.has_outline) and not recipe.sampling
    in_place = in_place and all(step.only_selects for step in recipe.steps)
    in_place = in_place and weigher is not None and weigher.field is not None
    all_in_phases = all_in_phases or (weigher is not None and not in_place)
    are_samples = _where_samples(recipe, steps, ends_as_samples)
    loaded = _without_caches(recipe, cached_count(recipe.steps))
    ends = [_without_caches(recipe, end) for end in recipe.expansion_ends()]
    cutoffs = {
        _without_caches(recipe, limit.steps) - 1: limit.steps
        for limit in recipe.limits
        if any(step.expands for step in recipe.steps[: limit.steps])
    }

    def operations(numbers: range, span: int) -> tuple[Operation, ...]:
        return _operations(steps, numbers, are_samples, span, cutoffs)

    def with_steps(program: Program, start: int, stop: int, is_last: bool) -> Program:
        span, numbers = _span(steps[start:stop]), range(start, stop)
        phased = max([start, *(n + 1 for n in numbers if _needs_phase(steps[n]))])
        phased = stop if all_in_phases else phased
        bounds = sorted({start, *(n for n in numbers if steps[n].mode == "remote"), phased})
        phases = [own for p in pairwise(bounds) for own in _phases(operations(range(*p), span))]
        if is_last and (weigher or (all_in_phases and (program.parts or recipe.sampling))):
            last = (phases or [Phase(())])[-1]
            phases[-1:] = [replace(last, weigher=weigher, weighs_in_place=in_place)]
        assemble = operations(range(phased, stop), span)
        return replace(program, phases=tuple(phases), assemble=assemble, span=span)

    parts, draws = _parts_and_draws(recipe, steps, salt)
    load_span, is_cached = _span(steps[:loaded]), len(steps) < len(recipe.steps)
    load = operations(range(loaded), load_span)
    program = Program(recipe, are_samples[0], is_cached, load, (), (), 1, load_span, draws, parts)
    for start, stop in pairwise([loaded, *ends]):
        part = with_steps(program, start, stop, is_last=False)
        program = Program(recipe, False, False, (), (), (), 1, 1, draws, (part,), is_expanded=True)
    return with_steps(program, max([loaded, *ends]), len(steps), is_last=True)


def _without_caches(recipe: Recipe, count: int) -> int:
    """Return how many of the recipe's first `count` steps are no `cache()`."""
    return sum(not step.caches for step in recipe.steps[:count])


def _phases(operations: tuple[Operation, ...]) -> list[Phase]:
    """Return one phase, or two if work precedes an expansion, whose task may stop at any row."""
    whole = Phase(operations)
    before = whole.around_expansion()[0] if whole.expands else ()
    if all(isinstance(operation, SelectOperation) for operation in before):
        return [whole]
    return [Phase(tuple(before)), Phase(operations[len(before) :])]


def _parts_and_draws(
    recipe: Recipe, steps: list[Step], salt: tuple[int, ...]
) -> tuple[tuple[Program, ...], DrawRules]:
    source = recipe.source
    parts, seed = [], recipe.shuffle.seed if recipe.shuffle else 0
    seeded = (index for index, step in with_code_indices(steps) if step.seed is not None)
    cacheable = min(seeded, default=len(steps))
    if composed := recipe.composed:
        parts = [
            compile_recipe(
                replace(part, weigher=composed.weigher), salt=salt + (key,) * source.repeats_rows
            )
            for key, part in zip(composed.part_keys, composed.parts, strict=True)
        ]
        seed, salt, cacheable = parts[0].draws.seed, (*salt, -1 - composed.depth), 0
    forbidden = forbidden_draws(source if source.code else None, recipe.steps)
    return tuple(parts), DrawRules(seed, salt, forbidden, cacheable)


def compile_for_writing(recipe: Recipe) -> tuple[Program, int | None]:
    """Return a writer's program; and if its shuffle spills, how many phases come before that.

    All steps run as phases, so that slow code keeps every worker busy however few the shards.
    """
    is_plain = recipe.source.schema and not (recipe.parts or recipe.sampling)
    if is_plain and all(step.only_selects for step in recipe.steps):
        recipe = replace(recipe, steps=())  # The source reads only the selected fields already.
    program = replace(compile_recipe(recipe, all_in_phases=True), reports_row_bytes=True)
    # Only reading can tell whether the rows of an expansion fit one window.
    if not (
        needs_spilling(recipe) or (program.is_expanded and recipe.shuffle and recipe.shuffle.full)
    ):
        return program, None
    # Steps that see one row at a time give the same in any order. They run first, since what a
    # generator yields to them need not fit a schema, and so could not be stored.
    phases = program.phases
    early: tuple[Phase, ...] = ()
    if phases:
        operations = phases[0].operations
        by_row = tuple(takewhile(lambda each: all(s.mode == "row" for s in each.steps), operations))
        if by_row or program.is_expanded:
            early = (Phase(by_row, stores_draw_numbers=program.is_expanded),)
        rest = operations[len(by_row) :]
        phases = (*early, *([Phase(rest)] if rest else []), *phases[1:])
    return _unshuffled(replace(program, phases=phases)), len(early)


def _unshuffled(program: Program) -> Program:
    parts = tuple(map(_unshuffled, program.parts)) if program.is_expanded else program.parts
    return replace(program, recipe=replace(program.recipe, shuffle=None), parts=parts)


def _needs_phase(step: Step) -> bool:
    return step.changes_row_count or step.mode != "row"


def _span(steps: list[Step]) -> int:
    sizes = [rows for step in steps if (rows := step.group_rows)]
    common = math.lcm(*sizes)
    return common if common <= _LONGEST_SPAN else max(sizes)


def _where_samples(recipe: Recipe, steps: list[Step], ends_as_samples: bool) -> list[bool]:
    """Tell whether the rows are samples, and not columns, before each step and after the last.

    They stay samples from one per-row step to the next, so that an image may be a PIL object, or of
    any size, on its way. A declared schema makes them columns.
    """
    wants_samples = [step.mode == "row" for step in steps] + [ends_as_samples]
    are_samples = [recipe.source.yields_samples and wants_samples[0]]
    for step, wanted in zip(steps, wants_samples[1:], strict=True):
        has_samples = step.mode == "row" and (are_samples[-1] or step.rewrites)
        are_samples.append(has_samples and not step.declared and wanted)
    return are_samples


def _operations(
    steps: list[Step], numbers: range, are_samples: list[bool], span: int, cutoffs: dict[int, int]
) -> tuple[Operation, ...]:
    """`cutoffs` has `Cutoff.after` for the number of each step that a cutoff follows."""
    operations: list[Operation] = []
    fused: list[tuple[int, RowStep]] = []
    indexed = with_code_indices(steps)
    for number in numbers:
        code_index, step = indexed[number]
        if step.mode == "group":
            operations.append(GroupOperation(cast(GroupStep, step), code_index, number, span))
        elif step.mode == "remote":
            operations.append(RemoteOperation(cast(RemoteStep, step), code_index, number))
        elif step.only_selects and not are_samples[number]:
            operations.append(SelectOperation(step, number))
        else:
            fused.append((code_index, cast(RowStep, step)))
            if not are_samples[number + 1]:
                is_new = are_samples[number] or step.rewrites
                output: Literal["columns", "samples", "input"] = "columns" if is_new else "input"
            elif number == numbers[-1] or step.expands or number in cutoffs:
                output = "samples"
            else:
                continue
            kind = ExpandOperation if step.expands else RowOperation
            operations.append(kind(tuple(fused), output, number))
            fused = []
        if number in cutoffs:
            operations.append(Cutoff(cutoffs[number], number))
    return tuple(operations)
