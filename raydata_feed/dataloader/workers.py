"""A `DataLoader`'s workers: the readers of a feed with no rows of its own, or this process."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import IO, Any, cast

import torch

from raydata_feed.dataloader.changes import checksum_of
from raydata_feed.dataloader.fetching import EpochSetup, Iterate, LookUp
from raydata_feed.dataloader.planner import EpochPlan
from raydata_feed.dataloader.sending import SentValue, shipment_of, with_library_settings
from raydata_feed.dataloader.turns import Loop, Turns
from raydata_feed.loading.device import DeviceCopier
from raydata_feed.loading.epoch_reader import EpochReader
from raydata_feed.loading.loaded_steps import Group, LoadedStep
from raydata_feed.loading.monitor import watch
from raydata_feed.loading.stats.counters import BLOCKS, CUTTING, DEVICE
from raydata_feed.plan.batches import Share
from raydata_feed.plan.position import Position
from raydata_feed.primitives.timing import GATHERING, TRANSFER, Spent
from raydata_feed.recipe.recipe import Recipe
from raydata_feed.runtime.cluster.resources import PoolConfig, Resources
from raydata_feed.runtime.launch import host_starter
from raydata_feed.scheduler.block_sizer import BlockSizer
from raydata_feed.scheduler.client import SchedulerClient
from raydata_feed.scheduler.hosts import Host
from raydata_feed.scheduler.jobs import BEFORE_ALL_EPOCHS, Job
from raydata_feed.scheduler.scheduler import DEFAULT_BUDGET, PlannerChain
from raydata_feed.scheduler.stats import StatsReport
from raydata_feed.shipping.settings import Settings
from raydata_feed.sources.arrays import RowNumbers
from raydata_feed.worker.compiler import Program, compile_recipe
from raydata_feed.worker.worker import Task, Worker

_BLOCK_BYTES, _MOST_BLOCK_BATCHES = 32 * 2**20, 1024
_STANDARD_STEPS = 256
"""Torch's own samplers are read this far ahead at least, since each reading costs time."""
_ADVICE = {
    TRANSFER: "return fewer bytes, such as uint8 images that the model converts, and a few large "
    "tensors in place of many small objects. Cheap samples may come faster with num_workers=0",
    CUTTING: "raise batch_size, or let collate_fn return a few large tensors",
    GATHERING: "raise batch_size",
    DEVICE: "let collate_fn return only what the model uses, in narrower types",
}
_numbers = itertools.count()


class Workers(EpochReader):
    """It serves one loop at a time."""

    _loop: Loop
    _turns: Turns

    def __init__(self, size: int, tags: dict[str, str], device: torch.device | None) -> None:
        copier = None if device is None else DeviceCopier([device], False, False)
        super().__init__(partial(_start_host, size), Share(), str, copier=copier)
        self.size = size
        watch(self, {**tags, "loader": f"DataLoader {next(_numbers)}"})

    def begin(self, loop: Loop, epoch: int) -> None:
        raise NotImplementedError

    def steps(self, start: Position) -> Iterator[LoadedStep]:
        """Yield the loop's steps from there on. A step's `info` is a `Failure`, or else False."""
        raise NotImplementedError

    def figures(self, fresh: bool = False) -> dict[str, Any]:
        """Return a feed's figures, with advice that names only this loader's arguments."""
        figures = super().figures(fresh)
        stage, verdict = figures["bottleneck"], figures["verdict"]
        if stage in _ADVICE and verdict.startswith("The limit is"):
            verdict = f"The limit is {stage}: {_ADVICE[stage]}."
        verdict = verdict.replace("prefetch_bytes or prefetch_steps", "prefetch_factor")
        return figures | {"verdict": verdict.replace("The feed", "The loader")}

    def _read_sampler_to(self, needed: int, block: int = 1) -> None:
        if (sampled := self._loop.sampled) and sampled.stop < needed:
            least = _STANDARD_STEPS * self._loop.has_standard_sampler
            sampled.read_to(needed + max(block - 1, least))


class InProcess(Workers):
    """It runs the tasks on the trainer's thread, one batch when that is asked for.

    As in torch, nothing is made ahead. So there is nothing to schedule, which would cost more than
    a cheap batch does.
    """

    def __init__(self, size: int, tags: dict[str, str], device: torch.device | None) -> None:
        self._worker, self._spent = Worker(_no_rows()), Spent()
        self._task: Task = Task()
        super().__init__(size, tags, device)

    def begin(self, loop: Loop, epoch: int) -> None:
        self._loop, self._epoch = loop, epoch
        self._setup = EpochSetup(epoch, loop.seeds, 0, False, next(_numbers), 0)

    def steps(self, start: Position) -> Iterator[LoadedStep]:
        groups = self._groups(self._loop, start)
        if self._copier:
            return self._copier.steps(groups, self.counters)
        return itertools.chain.from_iterable(groups)

    def figures(self, fresh: bool = False) -> dict[str, Any]:
        seconds = dict(self._spent.seconds)
        self.report = StatsReport(seconds=seconds, active_seconds=sum(seconds.values()))
        return super().figures(fresh)

    def activity(self) -> str:
        if self.counters.part == DEVICE:
            return "it is being copied to the device"
        return f"this process is {self._task}"

    def close(self) -> None:
        super().close()
        self._worker.cache.instances.clear()

    def _groups(self, loop: Loop, start: Position) -> Iterator[Group]:
        turns, sampled = Turns(loop, start), loop.sampled
        for number in itertools.count(start.step if sampled else start.window):
            with self.counters.timed(BLOCKS):
                self._read_sampler_to(number + 1)
                if sampled is None:
                    self._task = Iterate(self._setup, 0, number, 1)
                elif number < sampled.stop:
                    self._task = LookUp(self._setup, 0, number, 1, [sampled.steps[number]])
                else:
                    return
                result, summary = self._worker.run(self._task, [loop.fetching])
            self._spent.add(summary.spent)
            yield turns.steps([self._task], [result])
            if not summary.rows:
                return


class Readers(Workers):
    """It keeps its readers from loop to loop."""

    _plan: EpochPlan

    def __init__(self, size: int, tags: dict[str, str], device: torch.device | None) -> None:
        self._sizer = BlockSizer(1, _MOST_BLOCK_BATCHES, _BLOCK_BYTES)
        self._sent = Job(Task(), BEFORE_ALL_EPOCHS)
        self._checksum: str | None = None
        self._settings = Settings()
        self._file: IO[bytes] | None = None
        super().__init__(size, tags, device)

    def begin(self, loop: Loop, epoch: int) -> None:
        """Send the data set as it is now, unless the readers have it already."""
        self._send(loop)
        setup = EpochSetup(
            epoch, loop.seeds, self.size, loop.is_persistent, next(_numbers), self._sent.number
        )
        self._loop, self._timeout = loop, loop.timeout
        self._plan = EpochPlan(setup, self._sent, loop.sampled, self._sizer, loop.prefetch_factor)

    def steps(self, start: Position) -> Iterator[LoadedStep]:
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
        """Keep the sampler ahead of the planner."""
        block, blocks = self._sizer.rows, self._loop.prefetch_factor * self.size + 1
        self._read_sampler_to(self._turns.position.step + blocks * block, block)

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
        steps = turns.steps(ready.tasks, results) if turns.consumer == ready.consumer else iter(())
        if self._copier:  # It asks for the next block before the trainer has had this one.
            self._read_sampler()
        return iter([steps])


def _start_host(size: int) -> Host:
    """Start readers that hold no CPU and run on this node, like the workers of torch's loader."""
    from raydata_feed.runtime.session import connect

    resources = Resources({"CPU": 0}, {"ray.io/node-id": connect().cluster.node_id})
    return host_starter(_no_rows(), PoolConfig(size, resources), DEFAULT_BUDGET)()


def _no_rows() -> Program:
    return compile_recipe(Recipe(RowNumbers(0)))
