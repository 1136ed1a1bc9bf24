"""`LoaderConfig`, which says where a loader gets blocks, from its own readers or shared ones."""

import sys
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from raydata_feed.errors import ArgumentError, FeedWarning
from raydata_feed.loading.ranks import RankFinder, job_name
from raydata_feed.plan.position import Position
from raydata_feed.primitives.arguments import whole_number
from raydata_feed.recipe.fingerprint import Fingerprint, bound_values_of
from raydata_feed.recipe.recipe import Recipe, digest, shortened
from raydata_feed.recipe.windows import check_shuffle, is_at_step
from raydata_feed.runtime.cluster.resources import PoolConfig
from raydata_feed.runtime.launch import host_starter, shipped
from raydata_feed.runtime.sharing.service_config import ServiceConfig
from raydata_feed.scheduler.client import SchedulerClient
from raydata_feed.scheduler.length import StepCounter
from raydata_feed.scheduler.scheduler import DEFAULT_BUDGET
from raydata_feed.worker.compiler import compile_recipe

_RANK_BUDGET = 32 * 2**20

# Feeds and teachers have no names that hold on all ranks, so they count in the order of their use.
_shared_feeds: Counter[str] = Counter()
_shared_teachers: dict[str, int] = {}


@dataclass(frozen=True)
class LoaderConfig:
    name: str
    start: Callable[[], SchedulerClient]
    fingerprint: Fingerprint
    steps: Callable[[int], int]
    """Of an epoch."""
    is_started: bool = False
    runs_on: bool = False
    """Whether readers may start on the second epoch before the loop asks for it."""
    is_at_step: Callable[[Position], bool | None] = lambda position: None
    """Whether a position's place is that of its step, where that can be computed."""


def private_config(
    recipe: Recipe, pool_config: PoolConfig, prefetch_bytes: int | None
) -> LoaderConfig:
    warn_of_shuffle(recipe)
    start = host_starter(compile_recipe(recipe), pool_config, budget_for(prefetch_bytes, 1))
    return _config(recipe, start, Fingerprint.of(recipe))


def shared_config(
    recipe: Recipe,
    pool_config: PoolConfig,
    prefetch_bytes: int | None,
    ranks: RankFinder,
    shared: bool | str,
) -> LoaderConfig:
    """If the process turns out to be the only rank, it gets readers of its own."""
    if ranks.known:
        require_readers(pool_config, "shared=True")
    warn_of_shuffle(recipe)
    program, fingerprint = compile_recipe(recipe), Fingerprint.of(recipe)
    early_job, own_budget = ranks.known and job_name(), budget_for(prefetch_bytes, 1)
    start_alone = None if ranks.known else host_starter(program, pool_config, own_budget)
    shipment = shipped(program) if pool_config.size != 0 else None
    teachers = {
        service.key: f"{step} {_shared_teachers.setdefault(service.key, len(_shared_teachers))}"
        for step in program.remote_steps
        for service in step.backends
    }
    kind = digest(_likeness(recipe))
    _shared_feeds[kind] += 1
    number = _shared_feeds[kind]

    def start() -> SchedulerClient:
        _, world_size = ranks.find()
        if start_alone and world_size == 1:
            return start_alone()
        require_readers(pool_config, "shared=True")
        from raydata_feed.runtime.sharing.connection import Connection

        service_config = ServiceConfig(
            shipment, pool_config, budget_for(prefetch_bytes, world_size), world_size, teachers
        )
        job, key = early_job or job_name(), f"{kind} {world_size} {number}"
        connection, service_info = Connection.share(job, key, service_config)
        if unlike := [
            p for p, own in fingerprint.items() if service_info.fingerprint.get(p) != own
        ]:
            connection.close()
            raise ArgumentError(
                f"another rank shares this loader with other {unlike[0]} settings: "
                f"{service_info.fingerprint.get(unlike[0])}, not {fingerprint[unlike[0]]}; "
                "all ranks need the same feed and seed, and each gets its own share of the rows"
            )
        return connection

    return _config(recipe, start, fingerprint)


def _config(
    recipe: Recipe, start: Callable[[], SchedulerClient], fingerprint: Fingerprint
) -> LoaderConfig:
    name, steps = shortened(str(recipe.source), 120), StepCounter(recipe).steps
    at_step = partial(is_at_step, recipe)
    return LoaderConfig(
        name, start, fingerprint, steps, runs_on=_runs_on(recipe), is_at_step=at_step
    )


def _runs_on(recipe: Recipe) -> bool:
    """A shuffled feed is seldom read only once. If it is, no user's code may have run in vain."""
    parts = list(recipe.family())
    return any(part.shuffle for part in parts) and not any(
        part.source.is_sequential
        or (part.weigher and part.weigher.code)
        or any(step.code or step.rewrites for step in part.steps)
        for part in parts
    )


def _likeness(recipe: Recipe) -> object:
    """What the ranks' feeds must have in common to be taken for one: where and how each was made.

    A rank with another gets a pool of its own, which is slower but gives it the right rows.
    """
    steps = [step for part in recipe.family() for step in part.steps]
    caller = sys._getframe(3)  # That of `Feed.loader`.
    functions = [(str(step), step.code and step.code.captured()) for step in steps]
    bound = [own for part in recipe.family() for own in bound_values_of(part)]
    return caller.f_code.co_name, caller.f_lineno, functions, bound


def budget_for(prefetch_bytes: int | None, ranks: int) -> int:
    if prefetch_bytes is None:
        return max(DEFAULT_BUDGET, _RANK_BUDGET * ranks)
    return whole_number("prefetch_bytes", prefetch_bytes, 1)


def require_readers(pool_config: PoolConfig, use: str) -> None:
    if pool_config.size == 0:
        raise ArgumentError(
            f"{use} needs a reader, since no rank can do the work of the others; raise num_workers"
        )


def warn_of_shuffle(recipe: Recipe) -> None:
    if warning := check_shuffle(recipe):
        warnings.warn(warning, FeedWarning, stacklevel=4)
