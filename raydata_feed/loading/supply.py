"""`Supply`: where a loader gets its blocks. From readers of its own, or those of all ranks."""

import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from raydata_feed.arguments import whole_number
from raydata_feed.engine.chunks import check_shuffle
from raydata_feed.engine.compiler import compile_recipe
from raydata_feed.engine.counting import StepCounter
from raydata_feed.engine.hosts import Supplier
from raydata_feed.engine.recipe import Recipe, digest
from raydata_feed.engine.scheduler import DEFAULT_BUDGET
from raydata_feed.errors import ArgumentError, FeedWarning
from raydata_feed.loading.ranks import job_name
from raydata_feed.runtime.offer import Offer
from raydata_feed.runtime.staffing import Crew
from raydata_feed.runtime.starting import host_starter, shipped

_RANK_BUDGET = 32 * 2**20

# Feeds and teachers have no names that hold on all ranks, so they count in the order of their use.
_shared_feeds: Counter[str] = Counter()
_shared_teachers: dict[str, int] = {}


@dataclass(frozen=True)
class Supply:
    start: Callable[[], Supplier]
    fingerprint: dict[str, str]
    steps: Callable[[int], int]
    """Of an epoch."""
    is_started: bool = False


def private_supply(recipe: Recipe, crew: Crew, prefetch_bytes: int | None) -> Supply:
    warn_of_shuffle(recipe)
    start = host_starter(compile_recipe(recipe), crew, budget_for(prefetch_bytes, 1))
    return Supply(start, recipe.fingerprint(), StepCounter(recipe).steps)


def shared_supply(
    recipe: Recipe, crew: Crew, prefetch_bytes: int | None, world_size: int
) -> Supply:
    require_readers(crew, "shared=True")
    warn_of_shuffle(recipe)
    job, program, fingerprint = job_name(), compile_recipe(recipe), recipe.fingerprint()
    teachers = {
        service.key: f"{step} {_shared_teachers.setdefault(service.key, len(_shared_teachers))}"
        for step in program.consult_steps
        for service in step.services
    }
    offer = Offer(
        shipped(program), crew, budget_for(prefetch_bytes, world_size), world_size, teachers
    )
    kind = digest((str(recipe), fingerprint, world_size))
    _shared_feeds[kind] += 1
    key = f"{kind} {_shared_feeds[kind]}"

    def start() -> Supplier:
        from raydata_feed.runtime.connection import Connection

        return Connection.share(job, key, offer)

    return Supply(start, fingerprint, StepCounter(recipe).steps)


def budget_for(prefetch_bytes: int | None, ranks: int) -> int:
    if prefetch_bytes is None:
        return max(DEFAULT_BUDGET, _RANK_BUDGET * ranks)
    return whole_number("prefetch_bytes", prefetch_bytes, 1)


def require_readers(crew: Crew, use: str) -> None:
    if crew.size == 0:
        raise ArgumentError(
            f"{use} needs a reader, since no rank can do the work of the others; raise num_workers"
        )


def warn_of_shuffle(recipe: Recipe) -> None:
    if warning := check_shuffle(recipe):
        warnings.warn(warning, FeedWarning, stacklevel=4)
