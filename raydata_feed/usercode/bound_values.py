"""The plain values that a function carries, which tell two functions of one name apart."""

from collections.abc import Mapping
from typing import Any

from raydata_feed.usercode.exclusions import Purpose
from raydata_feed.usercode.reads import Reads
from raydata_feed.usercode.sampler import OPAQUE, Sampler


def bound_values(fn: Any, purpose: Purpose = Purpose.STEP) -> dict[str, Any]:
    """Return a sample of the bound values that `fn` reads, by paths such as "args.size".

    They come from the arguments of a `functools.partial`, defaults, the variables of a closure, and
    the attributes of a callable object or of a method's object. Credentials, devices and what the
    function itself changes, such as a counter or a memo, are left out.
    """
    reads = Reads(purpose)
    return dict(sampler_for(reads, purpose).sample(reads.bound_in(fn)) or {})


def plain_values(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Return a sample of those among a model's named options that are plain."""
    samples = sampler_for(Reads(Purpose.MODEL), Purpose.MODEL).sample(dict(values))
    return {
        name: sample
        for name, sample in samples.items()
        if not (isinstance(sample, str) and sample.startswith(OPAQUE))
        and (sample is not None or values.get(name) is None)
    }


def sampler_for(reads: Reads, purpose: Purpose) -> Sampler:
    """Return a sampler that follows the code of the functions and objects that it meets."""
    return Sampler(purpose, reads.members, reads.is_changed)
