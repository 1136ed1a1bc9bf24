"""The passing over of steps, for `Loader.skip` and for `Feed.batch_at` with a state."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from raydata_feed.errors import ArgumentError, OutOfRangeError
from raydata_feed.plan.ledger import change_of, ledger_of
from raydata_feed.plan.position import Position
from raydata_feed.scheduler.planners.skip import Skipped


def skipped(start: Position, steps: int, ask: Callable[[Position], Any]) -> Position:
    """Return the position that many steps on. After an epoch's last, that is the next one's start.

    `ask` returns the scheduler's first answer to a consumer at the position that it is given.
    """
    while True:
        answer: Skipped = ask(
            start._replace(history=replace(ledger_of(start), steps_to_skip=steps))
        )
        at, steps = answer.position, steps - answer.steps
        if not steps:
            at = at._replace(history=replace(ledger_of(at), follows_skip=True))
            return at.start_of(at.epoch + 1) if answer.ends_epoch else at
        if not at.step:
            raise ArgumentError(f"skip() cannot go on, since epoch {at.epoch} has no batch")
        start = at.start_of(at.epoch + 1)


def epoch_start(at: Position, epoch: int) -> Position:
    """Return the first position of that epoch that the run can still reach."""
    return at.start_of(epoch) if change_of(at) else Position(epoch)


def require_since_change(at: Position, epoch: int, step: int | None = None) -> None:
    """Raise if that epoch, or that step of it, lies before the run's last change."""
    if (change := change_of(at)) is None:
        return
    if epoch < change.at.epoch or (step is not None and (epoch, step) < change.at[:2]):
        raise OutOfRangeError(
            f"the run was changed at step {change.at.step} of epoch {change.at.epoch}, and its "
            "state makes no batch before that; use the earlier feed with an earlier state"
        )


def start_of_step(
    saved: Position, epoch: int, step: int, ask: Callable[[Position], Any]
) -> Position:
    """Return the position before that step of a run."""
    require_since_change(saved, epoch, step)
    start = saved if saved.epoch == epoch and saved.step <= step else saved.start_of(epoch)
    if steps := step - start.step:
        start = ask(start._replace(history=replace(ledger_of(start), steps_to_skip=steps))).position
    if start[:2] != (epoch, step):
        raise OutOfRangeError(f"step {step} is past the end of epoch {epoch}")
    return start
