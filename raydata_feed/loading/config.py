"""`LoaderConfig`, which says where a loader gets blocks, from its own readers or shared ones."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from raydata_feed.errors import ArgumentError, ArgumentTypeError, FeedWarning
from raydata_feed.loading.ranks import RankFinder, job_name
from raydata_feed.plan.position import Position
from raydata_feed.primitives.arguments import whole_number
from raydata_feed.recipe.fingerprint import Fingerprint, bound_values_of
from raydata_feed.recipe.former import with_former_chunks
from raydata_feed.recipe.live_values import LiveValues
from raydata_feed.recipe.recipe import Recipe, digest, shortened
from raydata_feed.recipe.windows import check_shuffle, is_at_step
from raydata_feed.runtime.cluster.resources import PoolConfig
from raydata_feed.runtime.launch import host_starter, shipped
from raydata_feed.runtime.sharing.declarations import FUNCTIONS, Declaration
from raydata_feed.runtime.sharing.service_config import ServiceConfig
from raydata_feed.scheduler.client import SchedulerClient
from raydata_feed.scheduler.hosts import LocalHost
from raydata_feed.scheduler.length import StepCounter
from raydata_feed.scheduler.scheduler import DEFAULT_BUDGET
from raydata_feed.shipping.own_code import body_of
from raydata_feed.worker.compiler import Program, compile_recipe

_UNNAMED = "unnamed"
_DECLARED_LOADERS = 16
"""A starting loader also declares the latest loaders before it, which may never have started."""

_shared_loaders: dict[str, list[Mapping[str, str]]] = {}
"""By series, it holds the settings of each shared loader that this process has made, in order."""
_shared_teachers: dict[str, dict[str, int]] = {}
"""A teacher's key differs by rank, so this numbers like teachers in order of first use."""


@dataclass(frozen=True)
class LoaderConfig:
    """All that a `Loader` knows about its feed. `start` starts or connects to the scheduler."""

    name: str
    start: Callable[[], SchedulerClient]
    fingerprint: Fingerprint
    steps: Callable[[Position], int]
    """It returns the number of steps in the epoch whose start it is given."""
    is_started: bool = False
    """Whether `start` returns a client that exists already, which the loader must close."""
    prefetches_next_epoch: bool = False
    """Whether readers may start on the second epoch before the loop asks for it."""
    reads_in_place: bool = False
    """Whether threads read the user's own arrays, which may change between two loops."""
    is_at_step: Callable[[Position], bool | None] = lambda position: None
    """It tells whether a position's row agrees with its step, or None if only reading can tell."""
    is_outdated: Callable[[], bool] = lambda: False
    """It tells whether the readers have a stale copy of the feed, and must be started again."""
    name_row: Callable[[int], str] = "row {}".format
    """It takes a row's id, and returns the words with which an error points to that row."""
    with_former_chunks: "Callable[[], LoaderConfig | None]" = lambda: None
    """It returns the config for a run that began with the chunks of version 1, if they differ."""


def private_config(
    recipe: Recipe, pool_config: PoolConfig, prefetch_bytes: int | None, wants_readers: bool = True
) -> LoaderConfig:
    """Return the config of a loader that has readers or threads of its own, or neither.

    It has threads if the feed only copies rows, unless `pool_config` says anything about readers or
    the loader `wants_readers` for another reason.
    """
    warn_of_shuffle(recipe)
    is_open = pool_config == PoolConfig(None) and not wants_readers
    config_of = partial(
        _private_config,
        pool_config=None if is_open and only_copies(recipe) else pool_config,
        prefetch_bytes=prefetch_bytes,
    )

    def with_chunks_as_before() -> LoaderConfig | None:
        former = with_former_chunks(recipe)
        return None if former is recipe else config_of(former)

    return replace(config_of(recipe), with_former_chunks=with_chunks_as_before)


def only_copies(recipe: Recipe) -> bool:
    """Tell whether the feed has nothing to decode and no user code.

    Sending its rows from another process would then cost more than gathering them.
    """
    return all(
        (part.composed or part.source.only_copies)
        and not (part.weigher and part.weigher.code)
        and not any(step.runs_code for step in part.steps)
        for part in recipe.family()
    )


def _private_config(
    recipe: Recipe, pool_config: PoolConfig | None, prefetch_bytes: int | None
) -> LoaderConfig:
    program, budget = compile_recipe(recipe), budget_for(prefetch_bytes)
    if pool_config is None:
        config = _config(recipe, partial(LocalHost, program, budget), Fingerprint.of(recipe))
        return replace(config, reads_in_place=True)
    if pool_config.size == 0:
        return _config(recipe, host_starter(program, pool_config, budget), Fingerprint.of(recipe))
    readers = _OwnReaders(program, pool_config, budget)
    config = _config(recipe, readers.start, Fingerprint.of(recipe))
    return replace(config, is_outdated=readers.is_outdated)


class _OwnReaders:
    """It starts a loader's readers, with a copy of the feed that it renews when that changes."""

    def __init__(self, program: Program, pool_config: PoolConfig, budget: int) -> None:
        self._recipe = program.recipe
        self._copy = partial(host_starter, program, pool_config, budget)
        self._values, self._start = LiveValues.of(self._recipe), self._copy()
        self._has_started = False

    def start(self) -> SchedulerClient:
        self._has_started = True
        return self._start()

    def is_outdated(self) -> bool:
        values = LiveValues.of(self._recipe)
        if values == self._values or (
            self._has_started and values.uncached == self._values.uncached
        ):
            return False
        if self._has_started and values.cached != self._values.cached:
            raise ArgumentError(
                "values have changed in the code both before and after cache(). The readers must "
                "start again for the later ones, and would then cache other rows; make a new "
                "loader, and load this one's state_dict()"
            )
        self._values, self._start = values, self._copy()
        return True


def shared_config(
    recipe: Recipe,
    pool_config: PoolConfig,
    prefetch_bytes: int | None,
    ranks: RankFinder,
    shared: bool | str,
) -> LoaderConfig:
    """Return the config of a loader whose readers all ranks of the job share.

    Loaders form series: those with one name, and the unnamed ones with equal functions. The n-th
    loader of a series shares its readers with the n-th of that series on the other ranks. The n-th
    unnamed loaders must have the same steps too. So a rank whose functions only hold other values,
    or have other code under one name, gets readers of its own and the right rows. Any other
    difference is an error when the loader starts.

    If the process turns out to be the only rank, the loader is a private one.
    """
    name, use = _shared_name(shared), f"shared={shared!r}"
    if ranks.known:
        require_readers(pool_config, use)
    warn_of_shuffle(recipe)
    program, fingerprint = compile_recipe(recipe), Fingerprint.of(recipe)
    early_job, own_budget = ranks.known and job_name(), budget_for(prefetch_bytes)
    start_alone = None if ranks.known else host_starter(program, pool_config, own_budget)
    shipment = shipped(program) if pool_config.size != 0 else None
    teachers = _teacher_names(program)
    functions = _digest_functions(recipe)
    series = functions if name is None else repr(name)
    declared = [] if name else _declare(_UNNAMED, {"step": _step_names(recipe)})
    declared += _declare(series, {**fingerprint, FUNCTIONS: functions})

    def start() -> SchedulerClient:
        rank, world_size = ranks.find()
        if start_alone and world_size == 1:
            return start_alone()
        require_readers(pool_config, use)
        from raydata_feed.runtime.sharing.connection import Connection

        service_config = ServiceConfig(shipment, pool_config, own_budget, world_size, teachers)
        declarations = [
            Declaration(f"{key} {world_size}", name, rank, settings) for key, settings in declared
        ]
        return Connection.share(early_job or job_name(), declarations, service_config)

    return _config(recipe, start, fingerprint)


def _declare(series: str, settings: Mapping[str, str]) -> list[tuple[str, Mapping[str, str]]]:
    """Add a loader to the series, and return the keys and settings of the series' latest ones."""
    made = _shared_loaders.setdefault(series, [])
    made.append(settings)
    return [(f"{series} {n}", made[n]) for n in range(len(made))[-_DECLARED_LOADERS:]]


def _step_names(recipe: Recipe) -> str:
    return ", ".join(str(step) for part in recipe.family() for step in part.steps) or "no step"


def _shared_name(shared: object) -> str | None:
    """Return the name that `shared=` gives, or None if it is just True."""
    if isinstance(shared, str) and shared.strip():
        return shared
    if isinstance(shared, int | np.bool_) and shared == 1:
        return None
    raise ArgumentTypeError(f'shared must be True, False or a name such as "train", not {shared!r}')


def _teacher_names(program: Program) -> dict[str, str]:
    """Return, by each teacher's key, a name that the same teacher has on every rank."""
    names = {}
    for step in program.remote_steps:
        identity = f"{step} {digest((step.settings(), step.model_labels(), step.model_values()))}"
        alike = _shared_teachers.setdefault(identity, {})
        for backend in step.backends:
            number = alike.setdefault(backend.key, len(alike))
            names[backend.key] = f"{identity} {number}"
    return names


def _digest_functions(recipe: Recipe) -> str:
    """Return a digest of the feed's steps, and of the code and plain values of its functions."""
    entries: list[object] = []
    for part in recipe.family():
        weight = part.weigher.code if part.weigher else None
        codes = part.source.code, *(step.code for step in part.steps), weight
        entries += map(str, part.steps)
        entries += [(code.captured(), body_of(code.fn)) for code in codes if code]
        entries += bound_values_of(part)
    return digest(entries)


def _config(
    recipe: Recipe, start: Callable[[], SchedulerClient], fingerprint: Fingerprint
) -> LoaderConfig:
    name, steps = shortened(str(recipe.source), 120), StepCounter(recipe).steps
    at_step = partial(is_at_step, recipe)
    return LoaderConfig(
        name,
        start,
        fingerprint,
        steps,
        prefetches_next_epoch=_prefetches_next_epoch(recipe),
        is_at_step=at_step,
        name_row=recipe.source.name_row,
    )


def _prefetches_next_epoch(recipe: Recipe) -> bool:
    """Return whether readers may begin the second epoch before the loop asks for it.

    A shuffled feed is seldom read only once. But it may be, so the feed must have no user code,
    which would then have run on rows that nobody takes.
    """
    parts = list(recipe.family())
    return any(part.shuffle for part in parts) and not any(
        part.source.is_sequential
        or (part.weigher and part.weigher.code)
        or any(step.code or step.rewrites for step in part.steps)
        for part in parts
    )


def budget_for(prefetch_bytes: int | None) -> int:
    """Return the `budget` of a scheduler that may prefetch so much."""
    if prefetch_bytes is None:
        return DEFAULT_BUDGET
    return whole_number("prefetch_bytes", prefetch_bytes, 1)


def require_readers(pool_config: PoolConfig, use: str) -> None:
    if pool_config.size == 0:
        raise ArgumentError(
            f"{use} needs a reader, since no rank can do the work of the others; raise num_workers"
        )


def warn_of_shuffle(recipe: Recipe) -> None:
    if warning := check_shuffle(recipe):
        warnings.warn(warning, FeedWarning, stacklevel=4)
