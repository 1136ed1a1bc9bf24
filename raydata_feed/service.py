"""`Service` and `connect` let all the ranks of a job use one pool of readers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

from raydata_feed.columns.batch import Batch
from raydata_feed.errors import ArgumentTypeError
from raydata_feed.loading.config import LoaderConfig, budget_for, require_readers, warn_of_shuffle
from raydata_feed.loading.loader import Loader
from raydata_feed.loading.options import BatchOptions
from raydata_feed.loading.ranks import RankFinder, find_rank
from raydata_feed.loading.stats.figures import service_figures
from raydata_feed.loading.stats.table import table_of
from raydata_feed.primitives.arguments import amount, whole_number
from raydata_feed.primitives.constructors import private_constructor
from raydata_feed.recipe.recipe import Recipe
from raydata_feed.runtime.cluster.resources import PoolConfig
from raydata_feed.runtime.launch import acquire_backends, acquire_own, shipped
from raydata_feed.runtime.sharing.service_config import ServiceConfig
from raydata_feed.worker.compiler import compile_recipe

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup

_open: set[Service] = set()
"""This keeps each service alive until it is closed, even if the program drops its reference."""


@private_constructor
class Service:
    """A service is a running pool of readers, from which ranks get the batches of one feed.

    Get one from `Feed.serve`, and not by calling this class. Each rank then calls `rf.connect`. The
    service goes on until it is closed, its `with` block ends or its program ends.

    Attributes:
        name: The name by which ranks find the service.
        world_size: The number of ranks that divide each batch.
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
        budget, program = budget_for(prefetch_bytes), compile_recipe(recipe)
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
        """Stop the readers at once, so that ranks which still read get a `ReaderError`."""
        _open.discard(self)
        self._holds.close()

    def resize(self, num_workers: int) -> None:
        """Change the number of readers, which is allowed in mid-epoch and changes no batch.

        Args:
            num_workers: The new number of readers.

        Raises:
            ArgumentError: `num_workers` is no whole number from 1 up.
            ReaderError: The service is closed or has died.
        """
        self._connection.resize(whole_number("num_workers", num_workers, 1))

    def stats(self, *, show: bool = True) -> dict[str, Any]:
        """Return figures on where the time of the readers and teachers has gone.

        Args:
            show: Whether to print the figures as a table too.

        Returns:
            A dict with figures such as `readers`, `reader_seconds`, `teacher_seconds` and
            `bytes_ahead`. `bottleneck` names the busiest stage, and `loaders` counts the loaders
            that are reading now. A closed service returns the figures of the last call.
        """
        figures = service_figures(self._connection.report(fresh=True))
        if show:
            print(table_of(figures))
        return figures


def connect(
    name: str,
    rank: int | None = None,
    *,
    framework: Literal["numpy", "torch", "arrow"] = "numpy",
    device: torch.device | str | int | Sequence[torch.device | str | int] | None = None,
    group: ProcessGroup | None = None,
    pad: Mapping[str, float] | None = None,
    collate: Callable[[Batch], Any] | type | None = None,
    micro_batch_size: int | None = None,
    timeout: float | None = None,
    wait: float = 30.0,
) -> Loader:
    """Return one rank's loader for a feed that `Feed.serve` offers on this Ray cluster.

    Args:
        name: The name under which the feed is served.
        rank: This process's number among those that divide each batch. By default it is that of
            `torch.distributed`, which must then be initialised, unless the service has only one
            rank.
        framework: The form of a batch's columns: "numpy" arrays, "torch" tensors or "arrow" arrays.
        device: The torch device to copy each batch to, which needs `framework="torch"`. A list of
            devices divides this rank's rows, and each step is then a list with one batch on each
            device.
        group: The `torch.distributed` process group whose ranks divide the batches. By default it
            is the whole job.
        pad: The number with which to pad each of some sequence fields, as in `{"ids": 0}`.
            Such a field becomes an array as wide as the batch's longest sequence, and the
            batch gets a field such as "ids_mask", which is True for the real items.
        collate: A function that turns this rank's batch into whatever the loop should get. It runs
            in the readers. `Loader.last` keeps the batch's attributes.
        micro_batch_size: If given, each step is a list of batches of at most this many rows, for
            gradient accumulation. The list is equally long on all ranks.
        timeout: The seconds to wait for the readers' next rows. By default there is no limit.
        wait: The seconds to wait for a service of that name to appear.

    Returns:
        A `Loader`. Closing it leaves the service running.

    Raises:
        ArgumentError: The rank cannot be found or is outside the service's `world_size`, or an
            argument has the wrong type or value.
        ReaderError: No feed is served under that name within `wait` seconds. In the loop, it means
            that the service has been closed or has died.
        ResourceError: torch, the device or the Ray cluster is not available.
        pickle.PicklingError: `collate` cannot be sent to the readers.
    """
    options = BatchOptions.of(
        framework, device, collate, micro_batch_size, timeout, is_remote=True, pad=pad
    )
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
