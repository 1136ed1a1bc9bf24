"""Where a `DataLoader` stands, and how that is saved and restored."""

import warnings
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from raydata_feed.dataloader.draws import LIBRARIES, PrivateStream, Seeds
from raydata_feed.dataloader.sampling import RankShare, SampledSteps, Samplers
from raydata_feed.errors import FeedWarning, StateError
from raydata_feed.loading.lightning import LookAhead
from raydata_feed.loading.ranks import global_rank
from raydata_feed.plan.position import Position
from raydata_feed.recipe.recipe import digest
from raydata_feed.usercode.seeding import states_kept

STATE_VERSION = 1


@dataclass
class Epoch:
    """An epoch that has begun."""

    position: Position
    sampler_epochs: dict[str, int]
    generators: dict[str, str]
    """These are the states that the samplers' own generators had at its start."""
    stream: PrivateStream
    sampled: SampledSteps | None
    first_batches: dict[str, str] = field(default_factory=dict)
    look_ahead: LookAhead | None = None


class Epochs:
    """The epochs of one loader. Its methods get the loader, whose attributes may change."""

    def __init__(self, seed: int | None) -> None:
        self._seed = seed
        self.seeds = None if seed is None else Seeds(seed, {})
        self.following = 0
        """This is the number of the next epoch to begin."""
        self.current: Epoch | None = None
        """It is None once a loop has come to its end."""
        self.is_restored = False
        """Whether the next loop goes on with the current epoch."""
        self.loads = 0
        """This counts the states that were loaded. A loop under way jumps to a new one."""

    def __getstate__(self) -> dict[str, Any]:
        """Leave out an epoch under way, whose sampler's iterator cannot be copied."""
        return {**vars(self), "following": self.upcoming, "current": None, "is_restored": False}

    @property
    def number(self) -> int:
        return self.current.position.epoch if self.current else self.following

    @property
    def upcoming(self) -> int:
        """The number of the epoch that the next loop yields."""
        return self.number if self.is_restored else self.following

    def choose(self, epoch: int) -> None:
        """Make the next loop begin that epoch, unless it would go on with it."""
        if not (self.is_restored and epoch == self.number):
            self.following, self.current, self.is_restored = epoch, None, False

    def begin(self, loader: DataLoader[Any]) -> Epoch:
        """Return the epoch that a new loop yields."""
        if self.current and self.current.look_ahead and self.current.look_ahead.is_unused:
            self.load(loader, self.save(loader))
        samplers, epoch = samplers_of(loader), self.current
        # A program that has moved its sampler to another epoch does not want the restored one.
        if not (epoch and self.is_restored and epoch.sampler_epochs == samplers.epochs()):
            self._draw(loader)
            epoch = self._begun(loader, Position(self.following), checks=False)
        self.current, self.is_restored = epoch, False
        epoch.look_ahead = LookAhead.of_caller(epoch.position)
        return epoch

    def end(self, epoch: Epoch) -> None:
        epoch.stream.finish()
        if epoch.look_ahead:
            epoch.look_ahead.advance(epoch.position)
        elif self.current is epoch:
            self.current = None

    def save(self, loader: DataLoader[Any]) -> dict[str, Any]:
        samplers, seeds = samplers_of(loader), self.seeds or self._draw(loader)
        if (epoch := self.current) is None:
            position, epochs = Position(self.following), samplers.epochs()
            generators, first_batches = _generator_states(samplers), {}
        else:
            position = epoch.look_ahead.trained if epoch.look_ahead else epoch.position
            epochs, generators = epoch.sampler_epochs, epoch.generators
            first_batches = epoch.first_batches
        state = {
            "version": STATE_VERSION,
            **position.to_json(),
            "begun": epoch is not None,
            # They are stored as text, since some JSON parsers keep numbers as doubles.
            "seeds": {
                name: str(seed) for name, seed in {"data": seeds.data, **seeds.order}.items()
            },
            "initial_seed": self._initial_seed(loader),
            "rank": _rank_of(samplers),
            "sampler_epochs": dict(epochs),
            "generators": dict(generators),
            "first_batches": dict(first_batches),
            "dataloader": _settings_of(loader),
        }
        return {**state, "check": _check_of(state)}

    def load(self, loader: DataLoader[Any], state: Any) -> None:
        _require_fit(state, _settings_of(loader))
        samplers, position = samplers_of(loader), Position.from_json(state)
        is_own = state["rank"] == _rank_of(samplers)
        order = {name: int(seed) for name, seed in state["seeds"].items()}
        seeds, generators = Seeds(order.pop("data"), order), state["generators"]
        if self._seed is not None and is_own and seeds.data != self._seed:
            raise StateError(f"the state is of seed={seeds.data}, and not of seed={self._seed}")
        # Ranks that the sampler tells apart cannot get each other's rows, whatever their seeds.
        is_told_apart = samplers.replicas > 1 or _rank_of(samplers) == "0 of 1"
        is_shared = is_own or is_told_apart or self._draws_alike(loader, state)
        if not is_shared:
            if self._seed is None or generators:
                warnings.warn(_OTHER_RANK.format(state["rank"]), FeedWarning, stacklevel=3)
            with states_kept():
                self._draw(loader)
        elif self._seed is None:
            self.seeds = seeds
        try:
            samplers.restore(state["sampler_epochs"], generators if is_shared else {})
        except (IndexError, KeyError, RuntimeError, TypeError, ValueError, zlib.error) as error:
            raise StateError(f"the state does not fit the sampler: {error!r}") from error
        self.following, self.current, self.is_restored = position.epoch, None, state["begun"]
        self.loads += 1
        if state["begun"]:
            self.current = self._begun(loader, position, checks=is_own)
            self.current.first_batches.update(state["first_batches"] if is_own else {})

    def _draw(self, loader: DataLoader[Any]) -> Seeds:
        """Return the seeds, which are drawn once, so that saved state decides all later epochs.

        Later epochs draw too, so the program's own draws do not depend on where it resumed.
        """
        if self._seed is None:
            is_inline = isinstance(loader.dataset, IterableDataset) and not loader.num_workers
            libraries = LIBRARIES if is_inline else samplers_of(loader).libraries
            drawn = Seeds.drawn(loader.generator, libraries)
            self.seeds = self.seeds or drawn
        assert self.seeds is not None
        return self.seeds

    def _begun(self, loader: DataLoader[Any], start: Position, checks: bool) -> Epoch:
        assert self.seeds is not None
        samplers = samplers_of(loader)
        epochs, generators = samplers.epochs(), _generator_states(samplers)
        own = list(samplers.generators().values())
        stream, sampled = PrivateStream(self.seeds.order_keys(start.epoch), own), None
        if not isinstance(loader.dataset, IterableDataset):
            sampled = SampledSteps(samplers.outermost, stream, start, checks)
        self.following = start.epoch + 1
        return Epoch(start, epochs, generators, stream, sampled)

    def _initial_seed(self, loader: DataLoader[Any]) -> str:
        generator = loader.generator or torch.default_generator
        return str(generator.initial_seed() if self._seed is None else self._seed)

    def _draws_alike(self, loader: DataLoader[Any], state: Mapping[str, Any]) -> bool:
        """Tell whether this rank is seen to have had the seeds of the rank that saved the state."""
        is_of_torch = state["seeds"].keys() <= {"data", "torch"} and not state["generators"]
        return is_of_torch and state["initial_seed"] == self._initial_seed(loader)


_OTHER_RANK = (
    "the state is of rank {}, whose seeds could give this rank the same rows. So this loader goes "
    "on at the saved step with seeds of its own, and will not repeat the draws of the saved run. "
    "To resume exactly, pass seed= or save the state of each rank"
)


def samplers_of(loader: DataLoader[Any]) -> Samplers:
    return Samplers(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)


def _generator_states(samplers: Samplers) -> dict[str, str]:
    return {name: generator.to_text() for name, generator in samplers.generators().items()}


def _rank_of(samplers: Samplers) -> str:
    is_prepared = isinstance(samplers.outermost, RankShare)
    if (samplers.replicas > 1 or is_prepared) and samplers.rank is not None:
        return f"{samplers.rank} of {samplers.replicas}"
    return "{} of {}".format(*global_rank())


def _settings_of(loader: DataLoader[Any]) -> dict[str, str]:
    """Return what must be equal for a saved step to mean the same rows."""
    samplers, dataset = samplers_of(loader), loader.dataset
    size = getattr(loader.batch_sampler, "batch_size", None)
    settings = {
        "rows of a step on all ranks": size * samplers.replicas if isinstance(size, int) else None,
        "drop_last": getattr(loader.batch_sampler, "drop_last", None),
    }
    if isinstance(dataset, IterableDataset):
        settings["num_workers of an iterable data set"] = max(loader.num_workers, 1)
    else:
        settings["len(dataset)"] = len(dataset) if hasattr(dataset, "__len__") else None
        settings["sampler"] = samplers.names()
    return {name: str(value) for name, value in settings.items()}


def _check_of(state: Mapping[str, Any]) -> str:
    entries = ((name, value) for name, value in state.items() if name != "check")
    return digest(
        sorted((n, sorted(v.items()) if isinstance(v, Mapping) else v) for n, v in entries)
    )


def _require_fit(state: Any, ours: dict[str, str]) -> None:
    if not isinstance(state, Mapping) or not isinstance(state.get("dataloader"), Mapping):
        raise StateError(f"this is not what DataLoader.state_dict() returns: {repr(state)[:200]}")
    if state.get("version") != STATE_VERSION:
        raise StateError(
            f"the state has version {state.get('version')!r}, but this release reads version "
            f"{STATE_VERSION}; upgrade raydata_feed"
        )
    if state.get("check") != _check_of(state):
        raise StateError(
            "the state was changed after it was saved. Load it as state_dict() returned it, and "
            "call set_epoch to choose another epoch"
        )
    theirs = state["dataloader"]
    if differences := [
        f"{name} is {ours.get(name, 'absent')} here but was {theirs.get(name, 'absent')}"
        for name in {**ours, **theirs}
        if ours.get(name) != theirs.get(name)
    ]:
        raise StateError(
            f"the state is of another loader: {'; '.join(differences)}. To go on with this loader "
            "from the start of an epoch, call set_epoch instead"
        )
