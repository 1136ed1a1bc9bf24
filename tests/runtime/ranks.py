"""The batches of several ranks, from their loaders or from private ones."""

from tests.promises import epochs, record


def in_step(loaders, count=1):
    """Read the loaders in lockstep, and return each rank's records."""
    steps = [step for _ in range(count) for step in zip(*loaders, strict=True)]
    return [list(map(record, rank)) for rank in zip(*steps, strict=True)]


def alone(feed, world_size, count=1):
    """Return each rank's records from a loader of its own."""
    return [epochs(feed, count, rank=rank, world_size=world_size) for rank in range(world_size)]
