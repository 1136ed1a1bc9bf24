"""The checks of the arguments of `Feed.batch`."""

from typing import Any

from raydata_feed.errors import ArgumentError, ArgumentTypeError
from raydata_feed.plan.batches import Batching
from raydata_feed.primitives.arguments import one_of, whole_number
from raydata_feed.steps.weigher import Weigher
from raydata_feed.usercode.function import UserCode


def batch_settings(
    size: Any, budget: Any, weight: Any, bucket: bool, drop_last: bool, overshoot: bool, heavy: str
) -> tuple[Batching, Weigher | None]:
    """Check the arguments, and return the batch settings and the weigher if one is needed."""
    heavy = one_of("heavy", heavy, ("raise", "skip", "alone"))
    if budget is None and size is None:
        raise ArgumentTypeError("batch needs a size, as batch(32), or budget= and weight=")
    if budget is None:
        if overshoot or heavy != "raise":
            raise ArgumentError("overshoot= and heavy= are for batches with budget=")
        batching = Batching(
            whole_number("the batch size", size, 1), bool(drop_last), 0, bool(bucket)
        )
    elif size is None:
        budget = whole_number("budget", budget, 1, bits=40)
        batching = Batching(0, bool(drop_last), budget, bool(bucket), bool(overshoot), heavy)
    else:
        raise ArgumentError(
            f"batch takes a size or a budget, but got size={size} and budget={budget}"
        )
    if weight is None:
        if budget or bucket:
            raise ArgumentError(
                f"{'budget=' if budget else 'bucket=True'} needs weight=, which is a field such as "
                'weight="ids", or a function of the sample'
            )
        return batching, None
    most = budget if heavy == "raise" and not overshoot else None
    advice = f'more than budget={budget}; raise the budget, or pass heavy="skip" or heavy="alone"'
    if isinstance(weight, str):
        return batching, Weigher(field=weight, most=most, advice=advice)
    if not callable(weight):
        raise ArgumentTypeError(
            f"weight must be a field's name or a function, not {repr(weight)[:60]}"
        )
    return batching, Weigher(code=UserCode(weight, "weight"), most=most, advice=advice)
