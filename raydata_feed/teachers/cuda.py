"""Repeatable draws from torch's CUDA generators inside a teacher's model."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def seed_cuda(key: int) -> None:
    """Seed each GPU that this process sees. Torch keeps the seed until CUDA is initialised."""
    cuda = _cuda()
    if cuda and (os.environ.get("CUDA_VISIBLE_DEVICES") or cuda.is_available()):
        cuda.manual_seed_all(key)


@contextmanager
def cuda_states_kept(wants_gpu: bool) -> Iterator[bool]:
    """Restore the trainer's generators at the end, and yield whether they may be seeded.

    Reading their state initialises CUDA, after which the trainer could no longer fork. So that is
    done only where it is initialised already, or the teacher has asked for a GPU.
    """
    cuda = _cuda()
    is_used = cuda and (cuda.is_initialized() or (wants_gpu and cuda.is_available()))
    states = cuda.get_rng_state_all() if is_used else None
    try:
        yield states is not None
    finally:
        if states is not None:
            cuda.set_rng_state_all(states)


def _cuda() -> Any:
    return getattr(sys.modules.get("torch"), "cuda", None)
