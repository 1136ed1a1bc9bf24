"""What `accelerator.prepare` does to a `DataLoader`, which it would otherwise replace with torch's.

The loader gets the rows that Accelerate's own would get, and stays what it is.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset

from raydata_feed.dataloader.epochs import Epochs, samplers_of
from raydata_feed.dataloader.iterator import BatchIterator
from raydata_feed.dataloader.sampling import RankShare
from raydata_feed.errors import ArgumentError
from raydata_feed.loading.accelerate import join_checkpoints

_LEAVE_OUT = "leave the loader out of prepare, and pass it device=accelerator.device"


@dataclass(frozen=True)
class Prepared:
    """It does to each loop what the loader of Accelerate does."""

    device: Any
    non_blocking: bool
    remainder: int
    """This many rows of all ranks are real in the last step. It is 0 if all are, -1 if unknown."""

    def loop(self, batches: BatchIterator) -> Iterator[Any]:
        from accelerate.state import GradientState
        from accelerate.utils import send_to_device

        progress, state = _Progress(self.remainder), GradientState()
        state._add_dataloader(progress)
        try:
            for batch in batches:
                progress.end_of_dataloader = batches.is_at_end()
                if self.device is not None:
                    batch = send_to_device(batch, self.device, non_blocking=self.non_blocking)
                yield batch
        finally:
            state._remove_dataloader(progress)


@dataclass(eq=False)
class _Progress:
    """`accumulate` and `gather_for_metrics` read these attributes of the loader that is in use."""

    remainder: int
    end_of_dataloader: bool = False


def prepare(loader: Any, epochs: Epochs, accelerator: Any, places: bool | None) -> Prepared:
    """Shard the loader, give all ranks the first one's seeds, and add it to the checkpoints."""
    if not isinstance(samplers_of(loader).outermost, RankShare):
        _shard(loader, epochs, accelerator)
        _agree_on_seeds(loader, accelerator)
    join_checkpoints(loader, accelerator)
    share = samplers_of(loader).outermost
    rows, remainder = share.batch_size and share.batch_size * share.num_replicas, -1
    vars(loader)["total_batch_size"] = rows
    if hasattr(loader.dataset, "__len__"):
        vars(loader)["total_dataset_length"] = len(loader.dataset)
    # A sampler may give fewer rows than the data set has.
    indices = getattr(share.sampler, "sampler", None)
    if rows and not share.drop_last and hasattr(indices, "__len__"):
        remainder = len(indices) % rows  # type: ignore[arg-type]
    places = accelerator.device_placement if places is None else places
    return Prepared(accelerator.device if places else None, accelerator.non_blocking, remainder)


def _shard(loader: Any, epochs: Epochs, accelerator: Any) -> None:
    samplers, mesh = samplers_of(loader), accelerator._prepare_device_mesh()
    shared = {"tp", "cp"} & set(mesh.mesh_dim_names if mesh else ())
    replicas = math.prod(mesh[name].size() for name in shared)
    rank, ranks = accelerator.process_index // replicas, accelerator.num_processes // replicas
    if isinstance(loader.dataset, IterableDataset):
        raise ArgumentError(
            "accelerator.prepare cannot shard an rf.DataLoader of an iterable data set. Let the "
            f"data set take its rank's rows, {_LEAVE_OUT}; or use torch's loader"
        )
    if samplers.replicas > 1:
        raise ArgumentError(
            f"the loader's sampler already divides the rows among {samplers.replicas} ranks, and "
            f"Accelerate would divide them again, so that most are lost. Remove that sampler, or "
            f"{_LEAVE_OUT}"
        )
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    if ranks > 1 and name == "sampler" and not isinstance(loader.sampler, BatchSampler):
        raise ArgumentError(
            f"Accelerate shards only batches, but batch_size is None; set it, or {_LEAVE_OUT}"
        )
    if epochs.is_restored:
        raise ArgumentError("prepare changes the loader's steps, so load its state after prepare")
    share = RankShare(
        samplers.outermost, rank, ranks, accelerator.split_batches, accelerator.even_batches
    )
    vars(loader)[name] = share  # Torch refuses to set this attribute twice.
    epochs.choose(epochs.following)


def _agree_on_seeds(loader: Any, accelerator: Any) -> None:
    """Ranks that drew different orders would lose some rows and repeat others."""
    from accelerate.utils import broadcast_object_list

    if accelerator.num_processes > 1:
        (state,) = broadcast_object_list([loader.state_dict()])
        if loader.seed is not None and str(loader.seed) != state["seeds"]["data"]:
            raise ArgumentError(
                f"this rank's loader has seed={loader.seed}, but that of rank 0 has "
                f"{state['seeds']['data']}; the ranks divide one order, so give them one seed"
            )
        loader.load_state_dict(state)
