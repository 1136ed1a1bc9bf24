"""`Service` and `connect`: one pool of readers for all ranks."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

from raydata_feed.errors import ArgumentTypeError
from raydata_feed.loading.config import LoaderConfig, budget_for, require_readers, warn_of_shuffle
from raydata_feed.loading.loader import Loader
from raydata_feed.loading.options import BatchOptions
from raydata_feed.loading.ranks import RankFinder, find_rank
from raydata_feed.loading.stats.figures import service_figures
from raydata_feed.loading.stats.table import table_of
from raydata_feed.primitives.arguments import amount, whole_number
from raydata_feed.recipe.recipe import Recipe
from raydata_feed.runtime.cluster.resources import PoolConfig
from raydata_feed.runtime.launch import acquire_backends, acquire_own, shipped
from raydata_feed.runtime.sharing.service_config import ServiceConfig
from raydata_feed.worker.compiler import compile_recipe

_open: set["Service"] = set()
"""Each goes on until it is closed, also if nobody keeps it."""


class Service:
    """A feed that ranks can `connect` to, until this is closed or its program ends.

    `Feed.serve` makes one.
    """

    name: str
    world_size: int

    def __init__(
        self,
        recipe: Recipe,
        name: str,
        world_size: int,
        pool_config: PoolConfig,
        prefetch_bytes: int | None,
    ) -> None:
        self.name, self.world_size = _name(name), whole_number("world_size", world_size, 1)
        require_readers(pool_config, "serve")
        warn_of_shuffle(recipe)
        budget, program = budget_for(prefetch_bytes, self.world_size), compile_recipe(recipe)
        shipment = shipped(program)
        from raydata_feed.runtime.sharing.connection import Connection

        with ExitStack() as holds:
            links = {
                key: link
                for key, (link, _) in acquire_backends(program, acquire_own, holds).items()
            }
            service_config = ServiceConfig(shipment, pool_config, budget, self.world_size, links)
            self._connection = Connection.serve(name, service_config)
            holds.callback(self._connection.stop)
            self._holds = holds.pop_all()
        _open.add(self)

    def __repr__(self) -> str:
        state = "" if self in _open else ", closed"
        return f"<Service {self.name!r} for {self.world_size} rank(s){state}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the readers at once. Ranks that still read get an error."""
        _open.discard(self)
        self._holds.close()

    def resize(self, num_workers: int) -> None:
        """Add or remove readers, also in mid-epoch. No batch changes."""
        self._connection.resize(whole_number("num_workers", num_workers, 1))

    def stats(self, *, show: bool = True) -> dict[str, Any]:
        """The readers' and teachers' part of `Loader.stats`; and `loaders`, which read now."""
        figures = service_figures(self._connection.report(fresh=True))
        if show:
            print(table_of(figures))
        return figures


def connect(
    name: str,
    rank: int | None = None,
    *,
    framework: str = "numpy",
    device: Any = None,
    group: Any = None,
    collate: Callable[..., Any] | None = None,
    micro_batch_size: int | None = None,
    timeout: float | None = None,
    wait: float = 30.0,
) -> Loader:
    """A rank's loader of the feed that is served as `name` on this Ray cluster.

    Args:
        rank: By default that of an initialised `torch.distributed`, or of `group`.
        wait: Seconds for the name to appear. The other arguments are as for `Feed.loader`.
    """
    options = BatchOptions.of(framework, device, collate, micro_batch_size, timeout, is_remote=True)
    name, seconds = _name(name), amount("wait", wait) or 0
    from raydata_feed.runtime.sharing.connection import Connection

    connection, service_info = Connection.find(name, seconds)
    try:
        rank, _ = find_rank(rank, service_info.world_size, group, served=name)
    except BaseException:
        connection.close()
        raise
    steps = partial(connection.call, "steps")
    config = LoaderConfig(
        name, lambda: connection, service_info.fingerprint, steps, is_started=True
    )
    return Loader(config, RankFinder(rank, service_info.world_size, None), options)


def _name(name: Any) -> str:
    if not isinstance(name, str) or not name:
        raise ArgumentTypeError(f"a service's name must be a str that is not empty, not {name!r}")
    return name
