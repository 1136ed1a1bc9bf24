"""The compiler, which turns a recipe into a program by deciding which steps run in which task."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from typing import Literal, cast

from raydata_feed.errors import ArgumentError
from raydata_feed.recipe.recipe import Recipe
from raydata_feed.recipe.windows import needs_spilling
from raydata_feed.steps.chain import cached_count, forbidden_draws, with_code_indices
from raydata_feed.steps.protocol import GroupStep, RowStep, Step
from raydata_feed.steps.weigher import Weigher
from raydata_feed.worker.context import Context, DrawRules, ProbeResult, WorkerCache
from raydata_feed.worker.operations import GroupOperation, Operation, RowOperation, SelectOperation
from raydata_feed.worker.remote_step import RemoteOperation, RemoteStep

_LONGEST_SPAN = 4096


@dataclass(frozen=True)
class Phase:
    """Steps that run before the batches are cut, since they decide counts or see groups of rows."""

    operations: tuple[Operation, ...]
    weigher: Weigher | None = None
    """If it is set, it weighs the rows that come out."""
    weighs_in_place: bool = False
    """Whether the phase only weighs rows where they lie in the source's arrays, with no block."""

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

    def context(self, cache: WorkerCache, probe: ProbeResult, epoch: int) -> Context:
        return Context(self.recipe, self.draws, cache, probe, epoch)

    @property
    def operations(self) -> tuple[Operation, ...]:
        in_phases = (operation for phase in self.phases for operation in phase.operations)
        return *self.load, *in_phases, *self.assemble

    @property
    def remote_steps(self) -> list[RemoteStep]:
        """Its remote steps, and then those of its parts."""
        own = [each.step for each in self.operations if isinstance(each, RemoteOperation)]
        return own + [step for part in self.parts for step in part.remote_steps]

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
    loaded = sum(not step.caches for step in recipe.steps[: cached_count(recipe.steps)])
    source, weigher = recipe.source, recipe.weigher
    in_place = source.columns is not None or source.has_outline
    in_place = in_place and all(step.only_selects for step in recipe.steps)
    in_place = in_place and weigher is not None and weigher.field is not None
    all_in_phases = all_in_phases or (weigher is not None and not in_place)
    early = [n + 1 for n, step in enumerate(steps) if all_in_phases or _needs_phase(step)]
    phased = max([loaded, *early])
    are_samples = _where_samples(recipe, steps, ends_as_samples)
    load_span, span = _span(steps[:loaded]), _span(steps[loaded:])

    def operations(numbers: range, span: int) -> tuple[Operation, ...]:
        return _operations(steps, numbers, are_samples, span)

    remote = [n for n in range(loaded, phased) if steps[n].mode == "remote"]
    bounds = pairwise(sorted({loaded, *remote, phased}))
    phases = [Phase(operations(range(*phase), span)) for phase in bounds]
    if weigher or (all_in_phases and recipe.parts):
        last = (phases or [Phase(())])[-1]
        phases[-1:] = [replace(last, weigher=weigher, weighs_in_place=in_place)]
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
    return Program(
        recipe=recipe,
        source_yields_samples=are_samples[0],
        cached=len(steps) < len(recipe.steps),
        load=operations(range(loaded), load_span),
        phases=tuple(phases),
        assemble=operations(range(phased, len(steps)), span),
        span=span,
        load_span=load_span,
        draws=DrawRules(seed, salt, forbidden, cacheable),
        parts=tuple(parts),
    )


def compile_for_writing(recipe: Recipe) -> tuple[Program, int | None]:
    """Return a writer's program; and if its shuffle spills, how many phases come before that.

    All steps run as phases, so that slow code keeps every worker busy however few the shards.
    """
    is_plain = recipe.source.schema and not recipe.parts
    if is_plain and all(step.only_selects for step in recipe.steps):
        recipe = replace(recipe, steps=())  # The source reads only the selected fields already.
    program = replace(compile_recipe(recipe, all_in_phases=True), reports_row_bytes=True)
    if not needs_spilling(recipe):
        return program, None
    if expanding := next((step for step in recipe.steps if step.expands), None):
        raise ArgumentError(
            f"shuffle(full=True) moves rows by their ids, which the rows of {expanding} share; "
            "write the rows first, and shuffle those"
        )
    # Steps that see one row at a time give the same in any order. They run first, since what a
    # generator yields to them need not fit a schema, and so could not be stored.
    phases = program.phases
    early: tuple[Phase, ...] = ()
    if phases:
        operations = phases[0].operations
        by_row = tuple(takewhile(lambda each: each.steps[0].mode == "row", operations))
        early = (Phase(by_row),) if by_row else ()
        rest = operations[len(by_row) :]
        phases = (*early, *([Phase(rest)] if rest else []), *phases[1:])
    return replace(program, recipe=replace(recipe, shuffle=None), phases=phases), len(early)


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
    steps: list[Step], numbers: range, are_samples: list[bool], span: int
) -> tuple[Operation, ...]:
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
            elif number == numbers[-1] or step.expands:
                output = "samples"
            else:
                continue
            operations.append(RowOperation(tuple(fused), output, number))
            fused = []
    return tuple(operations)
