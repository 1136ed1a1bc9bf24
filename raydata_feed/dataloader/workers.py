"""A `DataLoader`'s workers, which are the readers of a feed that has no rows of its own."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import IO, Any, cast

import torch

from raydata_feed.dataloader.changes import checksum_of
from raydata_feed.dataloader.fetching import EpochSetup
from raydata_feed.dataloader.planner import EpochPlan
from raydata_feed.dataloader.sending import SentValue, shipment_of, with_library_settings
from raydata_feed.dataloader.turns import Loop, Turns
from raydata_feed.loading.device import DeviceCopier
from raydata_feed.loading.epoch_reader import EpochReader
from raydata_feed.loading.loaded_steps import Group, LoadedStep
from raydata_feed.loading.monitor import watch
from raydata_feed.plan.batches import Share
from raydata_feed.plan.position import Position
from raydata_feed.recipe.recipe import Recipe
from raydata_feed.runtime.cluster.resources import PoolConfig, Resources
from raydata_feed.runtime.launch import host_starter
from raydata_feed.scheduler.block_sizer import BlockSizer
from raydata_feed.scheduler.client import SchedulerClient
from raydata_feed.scheduler.hosts import Host
from raydata_feed.scheduler.jobs import BEFORE_ALL_EPOCHS, Job
from raydata_feed.scheduler.scheduler import DEFAULT_BUDGET, PlannerChain
from raydata_feed.shipping.settings import Settings
from raydata_feed.sources.arrays import RowNumbers
from raydata_feed.worker.compiler import compile_recipe
from raydata_feed.worker.worker import Task

_BLOCK_BYTES, _MOST_BLOCK_BATCHES = 32 * 2**20, 1024
_STANDARD_STEPS = 256
"""Torch's own samplers are read this far ahead at least, since each reading costs time."""
_numbers = itertools.count()


class Workers(EpochReader):
    """It serves one loop at a time, and keeps its readers from loop to loop."""

    _loop: Loop
    _plan: EpochPlan
    _turns: Turns

    def __init__(self, size: int, tags: dict[str, str], device: torch.device | None) -> None:
        copier = None if device is None else DeviceCopier([device], False, False)
        super().__init__(partial(_start_host, size), Share(), str, copier=copier)
        self.size = size
        self._sizer = BlockSizer(1, _MOST_BLOCK_BATCHES, _BLOCK_BYTES)
        self._sent = Job(Task(), BEFORE_ALL_EPOCHS)
        self._checksum: str | None = None
        self._settings = Settings()
        self._file: IO[bytes] | None = None
        watch(self, {**tags, "loader": f"DataLoader {next(_numbers)}"})

    def begin(self, loop: Loop, epoch: int) -> None:
        """Send the data set as it is now, unless the readers have it already."""
        if self.size:
            self._send(loop)
        else:
            self._sent = Job(Task(), BEFORE_ALL_EPOCHS, handle=loop.fetching, done=True)
        setup = EpochSetup(
            epoch, loop.seeds, self.size, loop.is_persistent, next(_numbers), self._sent.number
        )
        self._loop, self._timeout = loop, loop.timeout
        self._plan = EpochPlan(setup, self._sent, loop.sampled, self._sizer, loop.prefetch_factor)

    def steps(self, start: Position) -> Iterator[LoadedStep]:
        """Yield the loop's steps from there on. A step's `info` is a `Failure`, or else False."""
        self._resting_at, self._turns = None, Turns(self._loop, start)
        self._read_sampler()
        for step in self.epoch(start, repeats=False):
            yield step
            self._read_sampler()

    def close(self) -> None:
        super().close()
        if self._file is not None:
            self._file.close()

    def _send(self, loop: Loop) -> None:
        from raydata_feed.runtime.session import connect

        value = with_library_settings(loop.fetching)
        checksum = checksum_of(value, is_thorough=not loop.is_persistent)
        if checksum and checksum == self._checksum and not self._settings.changes(False):
            return
        if checksum:  # The readers start while the data set is pickled.
            self.host()
        shipment, session = shipment_of(value), connect()
        sent, file = SentValue.of(shipment, session.cluster.is_embedded)
        handle = session.put(sent, is_kept=True)
        if self._file is not None:
            self._file.close()
        self._sent = Job(Task(), BEFORE_ALL_EPOCHS, handle=handle, done=True)
        self._checksum, self._settings, self._file = checksum, shipment.settings, file

    def _read_sampler(self) -> None:
        """Keep the sampler ahead of the planner. With no reader, a user's is not read ahead."""
        if (sampled := self._loop.sampled) is None:
            return
        block, least = self._sizer.rows, _STANDARD_STEPS * self._loop.has_standard_sampler
        needed = self._turns.position.step + (self._loop.prefetch_factor * self.size + 1) * block
        if sampled.stop < needed:
            sampled.read_to(needed + max(block - 1, least))

    def _open(self, start: Position, first_step: int) -> int:
        (host := cast(Host, self.host())).leave(self._consumer)
        chain = PlannerChain(self._plan.planner, last=None)
        self._consumer = host.open(start, self._share, first_step, None, chain)
        self._turns = Turns(self._loop, start, self._consumer)
        return self._consumer

    def _fetch(self, host: SchedulerClient, ready: Any, timeout: float | None) -> Iterator[Group]:
        turns, self._is_fetching = self._turns, True
        try:
            results = [host.fetch(handle, timeout) for handle in ready.handles]
        finally:
            self._is_fetching = False
        self.counters.fetched_rows += sum(sum(result.rows) for result in results)
        self.counters.fetched_bytes += ready.nbytes
        # The prefetching thread may come with a block of a loop that has been left.
        steps = turns.steps(ready, results) if turns.consumer == ready.consumer else iter(())
        if self._copier:  # It asks for the next block before the trainer has had this one.
            self._read_sampler()
        return iter([steps])


def _start_host(size: int) -> Host:
    """Start readers that hold no CPU and run on this node, like the workers of torch's loader."""
    labels = {}
    if size:
        from raydata_feed.runtime.session import connect

        labels["ray.io/node-id"] = connect().cluster.node_id
    pool_config = PoolConfig(size, Resources({"CPU": 0}, labels))
    return host_starter(compile_recipe(Recipe(RowNumbers(0))), pool_config, DEFAULT_BUDGET)()
