"""The fingerprint of a feed: what must be equal for saved state to apply to it.

Saved state holds these texts and digests, so neither their words nor their order may change.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

from raydata_feed.recipe.former import FormerSettings, with_former_chunks
from raydata_feed.recipe.mix import Mixed
from raydata_feed.recipe.outline import Outline, outline_of
from raydata_feed.recipe.pack import Packed
from raydata_feed.recipe.recipe import Composed, Recipe, digest, shortened
from raydata_feed.recipe.windows import can_seek

CONTENT, BOUND_VALUES = "content", "bound values"

Nesting = list["Nesting"] | dict[str, "Nesting"] | None
"""The form of a feed's bookmark. It is a list with that of the feed behind `pack`, a dict with that
of each feed of a mix that needs an entry, or None for any other source."""


class Fingerprint(dict[str, str]):
    """Short texts by the name of what they describe. Each feed of a mix has one of its own."""

    nesting: Nesting
    outline: Outline
    former: Iterable[dict[str, str]]
    """It has the entries that state of version 1 may hold for the same rows in the same order."""
    upgrade_steps: list[str]
    with_former_chunks: dict[str, str] | None
    """If the feed had other chunks in version 1, a run that began then saves these entries."""

    @classmethod
    def of(cls, recipe: Recipe) -> "Fingerprint":
        """Return the fingerprint. That reads a sample of the data, and runs no user code."""
        assert recipe.batching is not None
        batch = recipe.batching.settings() + (f" {recipe.weigher}" if recipe.weigher else "")
        settings, sample_of = _settings(recipe), cache(_sample_of)
        entries = cls(settings, batch=shortened(batch, 120))
        entries.nesting = _nesting(recipe)
        entries.outline = outline_of(recipe, lambda plain: _source_digests(plain, sample_of))
        entries.former = FormerSettings(recipe, _settings)
        steps = (each.source.upgrade_step() for each in recipe.family())
        entries.upgrade_steps = list(dict.fromkeys(filter(None, steps)))
        chain = [recipe]
        while isinstance(chain[-1].source, Packed):
            chain += chain[-1].parts
        if isinstance(mix := chain[-1].source, Mixed):
            entries["mix"] = mix.settings()
            for name, part in zip(mix.names, mix.parts, strict=True):
                members = list(part.family())
                content = _content(members, sample_of)
                entries[f"feed {name}"] += f" {content[:8]} {_bound(members)[:6] or '-'}"
            if mix.turn_seed is not None:
                entries["turns"] = f"seed={mix.turn_seed}"
        else:
            entries[CONTENT] = _content(chain, sample_of)
        if bound := _bound(chain):
            entries[BOUND_VALUES] = bound
        entries.with_former_chunks = None
        if entries.upgrade_steps and (former := with_former_chunks(recipe)) is not recipe:
            entries.with_former_chunks = entries | {
                name: entries[name].replace(settings[name], text, 1)
                for name, text in _settings(former).items()
            }
        return entries


def _settings(recipe: Recipe) -> dict[str, str]:
    """Return the entries that describe the feed's rows, as state version 1 has them too."""
    source, shuffle = recipe.source, recipe.shuffle
    steps = ", ".join(step.settings() for step in recipe.steps) or "none"
    if isinstance(source, Mixed):
        parts = zip(source.names, source.parts, strict=True)
        feeds = {f"feed {name}": _digests(part) for name, part in parts}
        return {"mix": shortened(source.settings(), 120), **feeds, "steps": shortened(steps)}
    if isinstance(source, Composed):
        packed = _settings(source.parts[0])
        earlier = f"{packed['pack']}, " if "pack" in packed else ""
        return {**packed, "pack": shortened(f"{earlier}{source.settings()}, then {steps}", 120)}
    return {
        "data": digest(source.identity()),
        "subset, take or split": digest(recipe.row_set()),
        "steps": shortened(steps),
        "shuffle": shortened(
            f"seed={shuffle.seed} window_bytes={shuffle.window_bytes}" if shuffle else "none"
        ),
        **({"sample": recipe.sampling.settings()} if recipe.sampling else {}),
    }


def _digests(part: Recipe) -> str:
    data, *rest = _settings(part).values()
    return "/".join([digest(data)[:10], *(digest(each)[:6] for each in (*rest[:3], rest[3:]))])


def _sample_of(recipe: Recipe) -> Any:
    return recipe.source.sampled_content()


def _source_digests(plain: Recipe, sample_of: Callable[[Recipe], Any]) -> tuple[str, str]:
    source = plain.source
    held = list(filter(None, (step.sampled_content() for step in plain.steps)))
    return digest(source.identity()), digest(
        [sample_of(plain), held, source.code and source.code.bound]
    )


def _content(members: Iterable[Recipe], sample_of: Callable[[Recipe], Any]) -> str:
    return digest(
        [
            member.source.names
            if isinstance(member.source, Mixed)
            else [
                sample_of(member),
                *filter(None, (step.sampled_content() for step in member.steps)),
            ]
            for member in members
        ]
    )


def _bound(members: Iterable[Recipe]) -> str:
    values = [own for member in members for own in bound_values_of(member) if own]
    return digest(values) if values else ""


def bound_values_of(recipe: Recipe) -> Iterator[Any]:
    """Yield the bound values of each function and teacher."""
    codes = recipe.source.code, *(step.code for step in recipe.steps)
    bound = [code.bound for code in (*codes, recipe.weigher and recipe.weigher.code) if code]
    bound += [own for step in recipe.steps for own in step.model_values()]
    return iter(bound)


def _nesting(recipe: Recipe) -> Nesting:
    nesting = _source_nesting(recipe)
    for _ in recipe.expansion_ends():
        nesting = [nesting]
    return nesting


def _source_nesting(recipe: Recipe) -> Nesting:
    if isinstance(mix := recipe.source, Mixed):
        feeds = zip(mix.names, mix.parts, mix.shares, strict=True)
        return {name: _nesting(part) for name, part, share in feeds if share and not can_seek(part)}
    return list(map(_nesting, recipe.parts)) or None
