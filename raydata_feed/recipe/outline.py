"""`Outline`, which describes a feed closely enough to tell what a change has kept of it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from raydata_feed.columns.types import Dense
from raydata_feed.plan.ledger import Seeds
from raydata_feed.plan.marks import Mark
from raydata_feed.plan.provenance import Path
from raydata_feed.recipe.mix import Mixed
from raydata_feed.recipe.recipe import Recipe, digest
from raydata_feed.recipe.windows import ChunkPlan
from raydata_feed.shipping.own_code import body_of
from raydata_feed.steps.chain import cached_count
from raydata_feed.steps.protocol import Step

EXPANDS = "*"
"""The digest of a step that makes several rows of one begins with this."""
SOURCE_SETTINGS = "data", "set of rows", "shuffle", "content"
"""A source has a digest of each."""


class Outline(NamedTuple):
    """One level of a feed, whose rows have places of their own. Its tree is that of the program."""

    kind: Literal["source", "mix", "pack", "siblings"]
    settings: tuple[str, ...]
    """With its parts, they decide which row has which place."""
    steps: tuple[str, ...]
    """It has a digest of each step that follows, up to the next level."""
    rows: int | None = None
    """This many come out of those steps in a pass, if that is known."""
    seeds: Seeds | None = None
    name: str | int | None = None
    """A feed of a mix has its name, or else its number."""
    share: int = 0
    weigher: str = ""
    """This is a digest of any function that weighs the rows for their batches."""
    parts: tuple["Outline", ...] = ()
    length: int | None = None
    """This is a source's number of rows, if known. Saved state lacks it and all that follows."""
    windows: int = 1
    width: int | None = None
    """This is the number of tokens in each row, if that is fixed."""
    counts_tokens: bool = False
    """Whether the planners of its batches know each row's tokens."""

    @property
    def has_mix(self) -> bool:
        return self.kind == "mix" or any(part.has_mix for part in self.parts)

    @property
    def bottom(self) -> "Outline":
        """The source or the mix of whose rows its own are made."""
        return self if self.kind == "mix" or not self.parts else self.parts[0].bottom

    def blank(self) -> Mark:
        """Return the marks of a run that has not begun."""
        return Mark(is_mix=self.kind == "mix", parts=tuple(part.blank() for part in self.parts))

    def feeds(self, path: Path = (), label: str = "") -> Iterator[tuple[Path, str, "Outline"]]:
        """Yield the path, the label and the top level of each feed in it that holds no mix."""
        label = self.label_under(label)
        if not self.has_mix:
            yield path, label, self
            return
        for number, part in enumerate(self.parts):
            yield from part.feeds((*path, number), label)

    def label_under(self, label: str) -> str:
        return label if self.name is None else f"{label}/{self.name}" if label else str(self.name)


def outline_of(
    recipe: Recipe, digests: Callable[[Recipe], tuple[str, ...]], salt: tuple[int, ...] = ()
) -> Outline:
    """Return the outline. `digests` gives those of a source's data and of its content."""
    source, shuffle, steps = recipe.source, recipe.shuffle, recipe.steps
    if isinstance(source, Mixed):
        names: Sequence[str | int] = source.names if source.is_named else range(len(source.parts))
        feeds = zip(source.parts, source.part_keys, names, source.shares, strict=True)
        parts = tuple(
            outline_of(part, digests, (*salt, key))._replace(name=name, share=share)
            for part, key, name, share in feeds
        )
        level = Outline("mix", (str(source.num_rows),), (), parts=parts)
    elif composed := recipe.composed:
        part = outline_of(composed.parts[0], digests, salt)
        level = Outline("pack", (digest(composed.settings())[:6],), (), parts=(part,))
    else:
        order = "none"
        if shuffle:
            seed = shuffle.seed if shuffle.written_seed is None else shuffle.written_seed
            order = f"seed={seed} window_bytes={shuffle.window_bytes}"
        data, content = digests(recipe)
        settings = data[:10], digest(_row_set(recipe))[:6], order, content[:8]
        level = Outline(
            "source", settings, (), seeds=Seeds(shuffle.seed if shuffle else None, salt)
        )
        windows = 1 if source.chunks is None else len(ChunkPlan(recipe).windows(0))
        level = level._replace(length=replace(recipe, steps=()).num_rows, windows=max(windows, 1))
    levels = list(pairwise([0, *recipe.expansion_ends(), len(steps)]))
    for number, (start, stop) in enumerate(levels):
        level = Outline("siblings", (), (), parts=(level,)) if number else level
        level = level._replace(steps=tuple(map(_digest_of, steps[start:stop])))
    if recipe.weigher and recipe.weigher.code:
        level = level._replace(weigher=_digest_of(recipe.weigher))
    counts_tokens = bool(recipe.weigher) or recipe.has_packed_rows
    return level._replace(rows=recipe.num_rows, width=_width(recipe), counts_tokens=counts_tokens)


def _digest_of(step: Step) -> str:
    code = step.code and (step.code.bound, body_of(step.code.fn))
    values = step.settings(), code, step.model_values()
    return EXPANDS * step.expands + digest(values)[:6]


def _row_set(recipe: Recipe) -> list[Any]:
    """Return all that decides the places of a source's rows, beside its data and its shuffle."""
    steps = recipe.steps
    cached, counted = steps[: cached_count(steps)], max((n.steps for n in recipe.limits), default=0)
    # A cache numbers the rows that reach it, and the groups of `map_batches` cut a stream's chunks.
    placing = cached if any(step.changes_row_count for step in cached) else ()
    groups = [step.group_rows for step in steps if step.group_rows and recipe.source.is_sequential]
    sampling = recipe.sampling and recipe.sampling.settings()
    return [recipe.row_set(), sampling, list(map(_digest_of, (*steps[:counted], *placing))), groups]


def _width(recipe: Recipe) -> int | None:
    """Return the length of the feed's only field of token ids, if it has one of a fixed length."""
    dense = [kind for kind in (recipe.plain_schema() or {}).values() if isinstance(kind, Dense)]
    widths = {kind.shape[0] for kind in dense if len(kind.shape) == 1 and kind.dtype.kind in "iu"}
    return widths.pop() if len(widths) == 1 and not recipe.has_packed_rows else None
