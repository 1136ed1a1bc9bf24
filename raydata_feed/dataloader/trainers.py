"""What Lightning, Accelerate and Hugging Face's `Trainer` do to a `DataLoader` without saying so.

They take it for torch's, and have no hook for other loaders. So it looks at who is calling.
"""

from dataclasses import dataclass
from types import FrameType
from typing import Any

from raydata_feed.dataloader.epochs import Epochs
from raydata_feed.errors import ArgumentError
from raydata_feed.loading.lightning import begin_epoch_anew


def refuse_hugging_face_trainer(caller: FrameType) -> None:
    if _module_of(caller).startswith("transformers.trainer"):
        raise ArgumentError(
            "Hugging Face's Trainer would not shard an rf.DataLoader, and would resume it with "
            "other rows. Use rf.huggingface.with_feeds(Trainer), and pass rf.from_items(dataset) "
            "as its train_dataset or eval_dataset"
        )


def preparing(caller: FrameType) -> tuple[Any, bool | None] | None:
    """Return the `Accelerator` that is about to replace a loader, and its `device_placement`."""
    if caller.f_code.co_qualname != "Accelerator.prepare_data_loader":
        return None
    return caller.f_locals["self"], caller.f_locals["device_placement"]


def refuse_rebuilding(caller: FrameType) -> None:
    """Raise if Accelerate is reading the loader's arguments to make torch's loader."""
    if _module_of(caller) == "accelerate.data_loader":
        raise ArgumentError(
            f"{caller.f_code.co_qualname.partition('.')[0]} would make torch's loader of this one, "
            "with other rows. Pass it to accelerator.prepare. It resumes by itself, so after "
            "load_state just loop over it"
        )


def loop_that_sets_epoch(caller: FrameType) -> Any:
    """Return Lightning's loop or trainer, if it is about to tell a sampler which epoch begins."""
    outer = caller.f_back if caller.f_code.co_name == "_set_sampler_epoch" else None
    if outer and _module_of(outer).startswith(("lightning.pytorch.", "pytorch_lightning.")):
        return outer.f_locals.get("self") or outer.f_locals.get("trainer")
    return None


@dataclass(frozen=True)
class EpochSetter:
    """Lightning tells only a loader's sampler which epoch begins. It gets this in its place."""

    loader: Any
    epochs: Epochs
    loop: Any

    def set_epoch(self, epoch: int) -> None:
        ahead = self.epochs.current.look_ahead if self.epochs.current else None
        # Without a length, Lightning takes a batch before it says which epoch it wants.
        is_unused = ahead is not None and ahead.is_unused
        has_loaded = self._load_ignored_state()
        if callable(set_epoch := getattr(self.loader.sampler, "set_epoch", None)):
            set_epoch(epoch)
        if epoch != self.epochs.number:
            begin_epoch_anew()
        elif is_unused and not has_loaded:
            return
        self.epochs.choose(epoch)
        if ahead and is_unused:
            ahead.fetch_again()

    def _load_ignored_state(self) -> bool:
        """Lightning ignores state that was saved at an epoch's end, but it has the seeds."""
        states = getattr(self.loop, "_combined_loader_states_to_load", None)
        if not (states and getattr(self.loop, "is_resuming", False)):
            return False
        loaders = self.loop._combined_loader.flattened
        stateful = [loader for loader in loaders if hasattr(loader, "load_state_dict")]
        for loader, state in zip(stateful, states, strict=False):
            if loader is self.loader:
                loader.load_state_dict(state)
        return True


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
