"""From a recipe to a program: which steps run in which task."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

from raydata_feed.engine.composed import Composed
from raydata_feed.engine.consulting import Consulting, ConsultStep
from raydata_feed.engine.context import SOURCE, Context, Facts, Memory
from raydata_feed.engine.operations import Grouping, Operation, RowChain, Selecting
from raydata_feed.engine.recipe import Recipe
from raydata_feed.sources.arrays import Arrays
from raydata_feed.sources.protocol import Streamed
from raydata_feed.steps.cache import Cache
from raydata_feed.steps.protocol import GroupStep, RowStep, Step
from raydata_feed.steps.scale import Scale
from raydata_feed.steps.select import Select

_LONGEST_SPAN = 4096


@dataclass(frozen=True)
class Stage:
    """Work that comes before the batches are cut, since it decides counts or groups rows."""

    operations: tuple[Operation, ...]
    scale: Scale | None = None
    """Weighs the rows that come out."""
    peeks: bool = False
    """Whether it only weighs rows where they lie in the source's arrays, and makes no block."""

    @property
    def consulting(self) -> Consulting | None:
        """Such an operation starts a stage, whose rows can then be gathered again to conclude."""
        first = next(iter(self.operations), None)
        return first if isinstance(first, Consulting) else None


@dataclass(frozen=True, eq=False)
class Program:
    """Load, then each stage, then assemble. It is sent to every worker once."""

    recipe: Recipe
    loose_source: bool
    """Whether a generator's samples go to a per-row step as they are."""
    cached: bool
    load: tuple[Operation, ...]
    """What comes before `cache()`."""
    stages: tuple[Stage, ...]
    assemble: tuple[Operation, ...]
    """What runs only on the rows that the consumer gets."""
    span: int
    """Stages work on whole spans: this many consecutive places of a window."""
    load_span: int
    seed: int
    """Keys the draws of code that has no seed of its own."""
    weighs: bool = False
    """Whether stages report the size of each row."""
    parts: tuple["Program", ...] = ()
    """Of the feeds behind a composed source."""
    salt: tuple[int, ...] = ()
    """Keeps its draws apart from those of the other programs of a composed source."""
    refusals: Mapping[int, str] = field(default_factory=dict)
    cacheable_places: int = 0
    """These two are as in `Context`."""

    def context(self, memory: Memory, facts: Facts, epoch: int) -> Context:
        rules = self.salt, self.refusals, self.cacheable_places
        return Context(self.recipe.source, self.seed, memory, facts, epoch, *rules)

    @property
    def operations(self) -> tuple[Operation, ...]:
        return (
            *self.load,
            *(op for stage in self.stages for op in stage.operations),
            *self.assemble,
        )

    @property
    def consult_steps(self) -> list[ConsultStep]:
        """Those of its parts too."""
        steps = (step for recipe in self.recipe.family() for step in recipe.steps)
        return [step for step in steps if isinstance(step, ConsultStep)]

    @property
    def needs_probe(self) -> bool:
        recipe = self.recipe
        rewritten = any(step.rewrites for step in recipe.steps)
        is_open = recipe.source.schema is None or rewritten or bool(recipe.limits)
        return is_open or any(part.needs_probe for part in self.parts)


def compile_recipe(
    recipe: Recipe,
    ends_loose: bool = False,
    all_staged: bool = False,
    salt: tuple[int, ...] = (),
) -> Program:
    """With `ends_loose`, the last samples are not made into columns: only their ids matter.

    With `all_staged`, no step is left to the task that takes the finished rows.
    """
    marks = [number for number, step in enumerate(recipe.steps) if isinstance(step, Cache)]
    steps = [step for step in recipe.steps if not isinstance(step, Cache)]
    loaded = marks[-1] - len(marks) + 1 if marks else 0
    source, scale = recipe.source, recipe.scale
    peeks = isinstance(source, Arrays) and all(isinstance(step, Select) for step in recipe.steps)
    peeks = peeks and scale is not None and scale.field is not None
    all_staged = all_staged or (scale is not None and not peeks)
    early = [n + 1 for n, step in enumerate(steps) if all_staged or _is_early(step)]
    staged = max([loaded, *early])
    loose = _loose_points(recipe, steps, ends_loose)
    load_span, span = _span(steps[:loaded]), _span(steps[loaded:])

    def operations(numbers: range, span: int) -> tuple[Operation, ...]:
        return _operations(steps, list(numbers), loose, span)

    consulting = [n for n in range(loaded, staged) if isinstance(steps[n], ConsultStep)]
    bounds = pairwise(sorted({loaded, *consulting, staged}))
    stages = [Stage(operations(range(*stage), span)) for stage in bounds]
    if scale or (all_staged and recipe.parts):
        stages[-1:] = [replace((stages or [Stage(())])[-1], scale=scale, peeks=peeks)]
    parts, seed = [], recipe.shuffle.seed if recipe.shuffle else 0
    if isinstance(source, Composed):
        parts = [
            compile_recipe(
                replace(part, scale=source.scale), salt=salt + (key,) * source.repeats_rows
            )
            for key, part in zip(source.part_keys, source.parts, strict=True)
        ]
        seed, salt = parts[0].seed, (*salt, -1 - source.depth)
    return Program(
        recipe=recipe,
        loose_source=loose[0],
        cached=bool(marks),
        load=operations(range(loaded), load_span),
        stages=tuple(stages),
        assemble=operations(range(staged, len(steps)), span),
        span=span,
        load_span=load_span,
        seed=seed,
        parts=tuple(parts),
        salt=salt,
        refusals=_refusals(recipe),
        cacheable_places=0
        if parts
        else min((p for p, step in placed(steps) if step.seed is not None), default=len(steps)),
    )


def placed(steps: Sequence[Step]) -> list[tuple[int, Step]]:
    """Return each step with its place, which keys its random draws.

    A step that runs no user code must not shift the others.
    """
    places = accumulate((not isinstance(step, Select | Cache) for step in steps), initial=0)
    return list(zip(places, steps, strict=False))


def _refusals(recipe: Recipe) -> dict[int, str]:
    """Code must not draw if the next `cache()` would keep its draws, and was not asked to."""
    source, refusals = recipe.source, {}
    pending: dict[int, object] = {SOURCE: source} if source.code else {}
    for place, step in placed(recipe.steps):
        if isinstance(step, Cache):
            for at, code in () if step.freeze_draws else pending.items():
                refusals[at] = step.refusal(f"{code}, which draws from a global generator,")
            pending = {}
        elif not isinstance(step, Select):
            pending[place] = step
    return refusals


def _is_early(step: Step) -> bool:
    return step.drops_rows or isinstance(step, GroupStep | ConsultStep)


def _span(steps: list[Step]) -> int:
    sizes = [step.rows for step in steps if isinstance(step, GroupStep)]
    common = math.lcm(*sizes)
    return common if common <= _LONGEST_SPAN else max(sizes)


def _loose_points(recipe: Recipe, steps: list[Step], ends_loose: bool) -> list[bool]:
    """Whether rows are loose samples before each step, and after the last.

    They stay loose from one per-row step to the next, so that an image may be a PIL object, or of
    any size, on its way. A declared schema makes them columns.
    """
    source = recipe.source
    wants_samples = [isinstance(step, RowStep) for step in steps] + [ends_loose]
    yields_samples = isinstance(source, Streamed) and not source.batched and not source.declared
    loose = [yields_samples and wants_samples[0]]
    for step, wanted in zip(steps, wants_samples[1:], strict=True):
        is_row_step = isinstance(step, RowStep)
        loose.append(is_row_step and (loose[-1] or step.rewrites) and not step.declared and wanted)
    return loose


def _operations(
    steps: list[Step], numbers: list[int], loose: list[bool], span: int
) -> tuple[Operation, ...]:
    operations: list[Operation] = []
    chain: list[tuple[int, RowStep]] = []
    with_places = placed(steps)
    for number in numbers:
        place, step = with_places[number]
        if isinstance(step, GroupStep):
            operations.append(Grouping(step, place, number, span))
        elif isinstance(step, ConsultStep):
            operations.append(Consulting(step, place, number))
        elif isinstance(step, Select) and not loose[number]:
            operations.append(Selecting(step))
        else:
            assert isinstance(step, RowStep)
            chain.append((place, step))
            stays_loose = loose[number + 1]
            if not stays_loose or number == numbers[-1]:
                typed = not stays_loose and (loose[number] or step.rewrites)
                operations.append(RowChain(tuple(chain), typed, stays_loose, number))
                chain = []
    return tuple(operations)
