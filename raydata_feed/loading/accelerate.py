"""Support for Accelerate, whose `prepare` passes on any object that is no DataLoader of torch's.

That is right for a loader's rows, which are sharded already. But `save_state` would then leave out
its position in silence. `prepare` has no hook, and only asks each object for its class. So that is
where a loader looks for Accelerate among its callers, as it does for Lightning.
"""

import json
import sys
import weakref
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raydata_feed.errors import ArgumentError, StateError

_prepared: "weakref.WeakKeyDictionary[Any, list[Any]]" = weakref.WeakKeyDictionary()
"""It holds weak references to the loaders that each `Accelerator` has prepared, in order."""


class Preparable:
    """The base of a loader, by which it answers `prepare` and `skip_first_batches`."""

    if not TYPE_CHECKING:

        @property
        def __class__(self):
            caller = sys._getframe().f_back
            if caller and caller.f_code.co_qualname == "Accelerator.prepare":
                _prepare(self, caller.f_locals["self"])
            return type(self)

        def __getattr__(self, name):
            if sys._getframe(1).f_code.co_qualname == "skip_first_batches":
                raise ArgumentError(
                    "skip_first_batches cannot take this loader, which resumes by itself; pass it "
                    "to accelerator.prepare, and after load_state just loop over it"
                )
            return object.__getattribute__(self, name)


def _prepare(loader: Any, accelerator: Any) -> None:
    """Check that the loader is sharded as Accelerate would shard it, and join its checkpoints."""
    config = accelerator.parallelism_config
    ranks = accelerator.num_processes // (config.non_data_parallel_size if config else 1)
    if loader.world_size != ranks:
        raise ArgumentError(
            f"accelerator.prepare does not shard this loader, whose world_size is "
            f"{loader.world_size}, but there are {ranks} data parallel ranks; give it their group= "
            "or their rank= and world_size=, or leave it out of prepare"
        )
    if ranks > 1:  # A scheduler may be prepared after the loader.
        loader._ranks.check_loop = partial(_check_schedulers, weakref.ref(accelerator), ranks)
    join_checkpoints(loader, accelerator)


def _check_schedulers(accelerator: "weakref.ref[Any]", ranks: int) -> None:
    for scheduler in getattr(accelerator(), "_schedulers", ()):
        if getattr(scheduler, "step_with_optimizer", False) and not scheduler.split_batches:
            raise ArgumentError(
                f"the prepared scheduler would take {ranks} steps for each batch, but len(loader) "
                "does not shrink in prepare, since a feed's batch is the global one; say so with "
                "Accelerator(dataloader_config=DataLoaderConfiguration(split_batches=True))"
            )


def join_checkpoints(loader: Any, accelerator: Any) -> None:
    """Make `save_state` and `load_state` keep the loader's state."""
    known = _prepared.setdefault(accelerator, [])
    if any(each() is loader for each in known):
        return
    checkpoint = _Checkpoint(loader, accelerator, f"raydata_feed_{len(known)}.json")
    known.append(weakref.ref(loader))
    accelerator.register_save_state_pre_hook(checkpoint.save)
    accelerator.register_load_state_pre_hook(checkpoint.load)


class _Checkpoint:
    """It keeps one loader's state in a file of each checkpoint, for as long as the loader lives."""

    def __init__(self, loader: Any, accelerator: Any, name: str) -> None:
        self._loader, self._accelerator, self._name = weakref.ref(loader), accelerator, name

    def save(self, models: Any, weights: Any, folder: str) -> None:
        accelerator, loader = self._accelerator, self._loader()
        on_each_node = accelerator.project_configuration.save_on_each_node
        writes = accelerator.is_local_main_process if on_each_node else accelerator.is_main_process
        if loader is not None and writes:
            Path(folder, self._name).write_text(json.dumps(loader.state_dict()))

    def load(self, models: Any, folder: str) -> None:
        loader, path = self._loader(), Path(folder, self._name)
        if loader is None or any(each is loader for each in self._accelerator._custom_objects):
            return
        if not path.exists():
            raise StateError(
                f"{path} is missing, so the checkpoint has no position for a loader that was "
                "prepared; to start that loader anew, prepare it after load_state"
            )
        try:
            loader.load_state_dict(json.loads(path.read_text()))
        except StateError as error:
            error.add_note(
                f"That state is from {path}. Prepare the loaders in the order of the run that "
                "saved it. To start a loader anew, prepare it after load_state."
            )
            raise
